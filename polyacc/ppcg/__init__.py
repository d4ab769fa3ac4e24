"""Scheduling, and mapping onto kernels."""
