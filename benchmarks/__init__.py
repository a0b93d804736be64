"""Measurements. This file keeps the package that Opacus installs under this name from winning."""
