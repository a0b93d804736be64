"""The server as a Flower strategy, and Flower's grids as transports."""
