"""Modules generated from proto/ by `make proto`."""
