"""Loops that carry a dependence, and that a parallel primitive can run all the same."""
