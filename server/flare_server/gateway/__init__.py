"""The devices' gRPC streams."""
