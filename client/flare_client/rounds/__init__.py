"""The device's side of the round protocol, and what it keeps between rounds."""
