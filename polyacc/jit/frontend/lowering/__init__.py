"""Lowering a copy of a region to LLVM IR in which loops and array accesses are marker calls.

Scalar arithmetic, casts and checks are numba's own lowering, which is how its semantics carry over.
Arrays, slices and iterators exist only while lowering, as the Python objects of `values`.
"""

from . import formulas, joining, linalg, masks, numerics, running, sorting, views  # noqa: F401 - importing a module puts its functions on the allow-list
