"""What the profiler needs to know of something that it runs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ...ppcg.plan.tensor_cores import HALF_FORMATS
from ...usage import UsageError
from ..distributions import Inputs
from ..sweeps import Parameter, Problem, integers, names, reals
from ..tensors import TYPES, ArraySpec

Arguments: TypeAlias = tuple[Any, ...]
Function: TypeAlias = Callable[..., Any]

SCALARS = (
    Parameter("alpha", reals(), 1.0, "the factor of the product"),
    Parameter("beta", reals(), 0.0, "the factor of the output's old value"),
)
ACCUMULATOR = Parameter(
    "accum",
    names(("f32", "f64", "cf32", "cf64", "s64"), "type of sum"),
    None,
    "the type that sums are kept in (default: the widest of the arrays', and f32 for narrower floats)",
)


class Work(NamedTuple):
    """Of one call. None stands for a count that is not known."""

    flops: int | None = None
    bytes: int | None = None


class Operation:
    """A loop function, and the way from a problem to its arguments."""

    name: str
    summary: str
    parameters: Sequence[Parameter]
    epsilon: float | None = None
    """If the operation needs another tolerance than its types do."""
    has_cublas = False

    def function(self, problem: Problem) -> Function:
        """Undecorated."""
        raise NotImplementedError

    def numba_options(self, exact: bool) -> dict[str, Any]:
        """For both decorators, since some of them decide the answer."""
        return {}

    def completed(self, problem: Problem) -> Problem:
        """With the defaults that depend on other values. Raises `UsageError` if the values do not go together."""
        return problem

    def outlines(self, problem: Problem) -> Arguments | None:
        """The arguments with an `ArraySpec` for each array, or None if only making them would tell."""
        return None

    def arguments(self, problem: Problem, inputs: Inputs) -> Arguments:
        random, outlines = inputs.random(), self.outlines(problem) or ()
        return tuple(inputs.fill(each.empty(), random) if isinstance(each, ArraySpec) else each for each in outlines)

    def library(self, problem: Problem) -> Function | None:
        """The same with whole arrays. It takes the module `numpy` or `cupy`, and then the arguments."""
        return None

    def work(self, problem: Problem) -> Work | None:
        """In place of the polyhedral model's counts, where it has none or they would mislead."""
        return None

    def tensor_unit(self, problem: Problem) -> str | None:
        """The fastest format of tensor cores that has its factors exactly, if they are narrow floats."""
        return None


def size(name: str, default: int | None, help: str, least: int = 1) -> Parameter:
    return Parameter(name, integers(least), default, help)


class Contraction(Operation):
    """`out = alpha * sum + beta * out`, where the sum is of products. `out` is the last array."""

    tensors: Sequence[str] = "ABC"
    """The parameters that give the arrays' types and layouts."""

    def terms(self, problem: Problem) -> int:
        """The number of products in all the sums."""
        raise NotImplementedError

    def completed(self, problem: Problem) -> Problem:
        kind, out = self._sum_type(problem), self.tensors[-1]
        is_exact = kind.kind != "i" or _has_whole_scalars(problem)
        if problem["accum"] and not (is_exact and all(np.can_cast(problem[n].read_as, kind) for n in self.tensors[:2])):
            raise UsageError(f"--accum={problem['accum']} cannot hold the products. Leave it out, or give a wider type")
        most = float(np.finfo(kind).max) if kind.kind in "fc" else (1 << 63) - 1
        for name in (each.name for each in SCALARS if abs(problem[each.name]) > most):
            raise UsageError(f"--{name}={problem[name]:g} is too large for {kind}, in which the sums are kept")
        if kind.kind == "c" and problem[out].dtype.kind != "c":
            raise UsageError(f"--{out}={problem[out]} cannot hold a complex product: use cf32 or cf64")
        return problem

    def work(self, problem: Problem) -> Work | None:
        *read, out = (each for each in self.outlines(problem) or () if isinstance(each, ArraySpec))
        times, plus = (6, 2) if out.dtype.kind == "c" else (1, 1)
        flops = (times + plus) * self.terms(problem) + (2 * times + plus) * math.prod(out.shape)
        return Work(flops, sum(each.nbytes for each in read) + 2 * out.nbytes)

    def tensor_unit(self, problem: Problem) -> str | None:
        formats = [problem[name].format for name in self.tensors[:2]]
        if not all(formats) or self._sum_type(problem) != np.float32:
            return None
        holding = (unit for unit, half in HALF_FORMATS.items() if all(map(half.holds, formats)))
        return "f8" if all(each.width == 8 for each in formats) else next(holding, "tf32")

    def scalars(self, problem: Problem) -> tuple[Any, Any]:
        """`alpha` and `beta`, in the type that sums are kept in."""
        kind = self._sum_type(problem)
        return kind.type(problem["alpha"]), kind.type(problem["beta"])

    def _sum_type(self, problem: Problem) -> np.dtype[Any]:
        if problem["accum"]:
            return np.dtype(TYPES[problem["accum"]])
        kind = np.result_type(*(problem[name].read_as for name in self.tensors))
        if kind.kind in "iu":
            return np.dtype(np.int64 if _has_whole_scalars(problem) else np.float64)
        return kind


def _has_whole_scalars(problem: Problem) -> bool:
    return all(problem[each.name].is_integer() for each in SCALARS)


def widened(array: Any, like: Any) -> Any:
    """In the type of the scalar `like`, since NumPy would let a product of small integers wrap."""
    return array.astype(like.dtype, copy=False)
