"""Servers, devices and networks that both the tests and the benchmarks set up."""
