"""What differential privacy costs, and whether it holds."""
