"""Which inputs put a kernel to the test, and when its results count as numba's."""

import numpy as np

from polyacc.measurement.verification import Tolerance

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


def revealing_arguments(benchmark: Benchmark, size: str, seed: int = 0, **extents: int) -> Arguments:
    """The standard arguments, with repeatable noise on them if a wrong kernel could otherwise pass."""
    arguments = benchmark.arguments(size, **extents)
    if benchmark.name in TRIVIAL_INPUTS:
        random = np.random.default_rng(seed)
        for argument in arguments:
            if isinstance(argument, np.ndarray):
                argument *= random.uniform(0.5, 1.5, argument.shape)
    return arguments


def tolerance(benchmark: Benchmark, *, exact: bool) -> Tolerance:
    bitwise = exact and benchmark.name not in NEVER_EXACT
    return Tolerance(0 if bitwise else LOOSER_TOLERANCES.get(benchmark.name, TOLERANCE))
