"""`flare-client check`."""
