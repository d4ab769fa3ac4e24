"""Scheduling, and the mappings onto a GPU."""
