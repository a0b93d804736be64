"""Differential privacy, as far as both ends need it: accounting, noise and what may be told."""
