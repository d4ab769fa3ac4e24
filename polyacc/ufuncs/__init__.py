"""`vectorize`, `guvectorize` and `stencil`: numba's own objects, whose calls from Python run as jitted loop nests.

Compiled code sees only numba's classes, so `jit/frontend/lowering/decorators.py` fuses its calls into regions.
"""

from .decorators import guvectorize, stencil, vectorize

__all__ = ["guvectorize", "stencil", "vectorize"]
