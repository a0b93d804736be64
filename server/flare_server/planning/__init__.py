"""Fitting a run to its data plan and its pace."""
