"""What a device and the server say to each other."""
