"""Measurements of polyacc beyond PolyBench. They are not installed with the package."""
