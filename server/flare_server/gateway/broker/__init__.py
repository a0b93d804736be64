"""Gateways in processes of their own, which reach the run through NATS."""
