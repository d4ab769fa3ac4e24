"""Which inputs put a kernel to the test, and when its results count as numba's."""

import inspect
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .benchmark import Arguments, Benchmark

# An error is measured against the largest value in its array, since several kernels have results near
# zero. Reordering and fusing moves most of them by less than 1e-10 on that scale, at any size.
TOLERANCE = 1e-9
LOOSER_TOLERANCES = {
    "durbin": 1e-6,  # Its recursion amplifies rounding errors, to about 1e-8.
    "deriche": 1e-5,  # float32
}

# This calls `exp`, whose last bit depends on the math library.
NEVER_EXACT = {"deriche"}

# The standard inputs of the two stencils are fixed points, and correlation's gives a matrix of ones.
TRIVIAL_INPUTS = {"correlation", "heat-3d", "seidel-2d"}


def revealing_arguments(benchmark: Benchmark, size: str) -> Arguments:
    """The standard arguments, with repeatable noise on them if a wrong kernel could otherwise pass."""
    arguments = benchmark.arguments(size)
    if benchmark.name in TRIVIAL_INPUTS:
        random = np.random.default_rng(0)
        for argument in arguments:
            if isinstance(argument, np.ndarray):
                argument *= random.uniform(0.5, 1.5, argument.shape)
    return arguments


def find_mismatch(benchmark: Benchmark, actual: Arguments, expected: Arguments, *, exact: bool) -> str | None:
    """Describe the first array that two calls left different, or return None if they agree."""
    bitwise = exact and benchmark.name not in NEVER_EXACT
    tolerance = LOOSER_TOLERANCES.get(benchmark.name, TOLERANCE)
    names = inspect.signature(benchmark.function).parameters
    for name, ours, theirs in zip(names, actual, expected, strict=True):
        if not isinstance(theirs, np.ndarray):
            continue
        if bitwise or theirs.dtype.kind != "f":
            wrong = _bits(ours) != _bits(theirs)
        else:
            wrong = ~(abs(ours - theirs) <= tolerance * abs(theirs).max())  # A NaN is wrong too.
        if wrong.any():
            first = np.unravel_index(wrong.argmax(), wrong.shape)
            return (
                f"{name}[{', '.join(map(str, first))}] is {ours[first]}, expected {theirs[first]}"
                f" ({wrong.sum()} of {wrong.size} elements differ)"
            )
    return None


def _bits(array: NDArray[Any]) -> NDArray[Any]:
    return array.view(f"u{array.itemsize}")
