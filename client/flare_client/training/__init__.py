"""Local training on the device's data."""
