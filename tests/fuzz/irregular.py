"""Programs whose loops depend on their data."""

from .masks import lists, masks
from .ragged import ragged
from .scans import scans
from .scatters import exits, scatters
from .sorts import ranks, sorts

KINDS = (scans, masks, lists, scatters, exits, ragged, sorts, ranks)
"""Each takes a `random.Random` and `exact`, and gives a `Program`."""
