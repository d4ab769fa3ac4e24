"""Programs whose loops depend on their data."""

from .scans import scans

KINDS = (scans,)
"""Each takes a `random.Random` and `exact`, and gives a `Program`."""
