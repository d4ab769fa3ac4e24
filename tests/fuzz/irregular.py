"""Programs whose loops depend on their data."""

from .scans import scans
from .scatters import exits, scatters

KINDS = (scans, scatters, exits)
"""Each takes a `random.Random` and `exact`, and gives a `Program`."""
