"""Mapping kernels onto a GPU's grid, threads and memories."""
