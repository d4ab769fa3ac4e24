"""The flags of a floating-point operation. One without any has numba's bits, or on a GPU those of libdevice.

The first three are LLVM's fast-math flags. The user gives them with `fastmath`, and `assign_flags` settles them.
"""

from collections.abc import Collection

from .expr import Expr, flagged

CONTRACT = "contract"
"""A product and a sum that both have it may become a fused multiply-add."""
REASSOCIATE = "reassoc"
"""An accumulation may be reordered at any cost in accuracy."""
APPROXIMATE = "afn"
"""`exp` or `log` may be a polynomial that errs by one unit in the last place."""
ROUNDED = "rounded"
"""A library function's result is rounded to an integer or tested for equality, so it must be correctly rounded."""
TIED = "tied"
"""Its result may tie with another's, so a kernel computes both itself, correctly rounded if it can."""
DECISIVE = frozenset({ROUNDED, TIED})

_ARITHMETIC = frozenset({CONTRACT, REASSOCIATE})
_APPROXIMATED = ("exp", "log")


def applicable(node: Expr) -> frozenset[str]:
    """The fast-math flags that mean something for this operation."""
    if node.op in ("fadd", "fsub", "fmul"):
        return _ARITHMETIC
    return frozenset([APPROXIMATE] if node.op == "call" and node.value in _APPROXIMATED else [])


def permitted(node: Expr, flags: Collection[str]) -> Expr:
    """The operation with those of `flags` added that apply to it. `fast` stands for all."""
    own = applicable(node) if "fast" in flags else applicable(node).intersection(flags)
    return flagged(node, node.flags | own)
