"""What both ends need of Flower."""
