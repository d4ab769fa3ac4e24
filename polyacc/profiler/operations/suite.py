"""PolyBench's kernels as operations. No other module of polyacc imports `polybench`."""

from __future__ import annotations

import inspect
from collections.abc import Collection
from typing import Any

import numpy as np

from polybench import KERNELS, Benchmark
from polybench.benchmark import SIZES
from polybench.verify import LOOSER_TOLERANCES, revealing_arguments

from ..distributions import Inputs
from ..sweeps import Parameter, Problem, names, reals
from ..tensors import ArraySpec
from .base import Arguments, Function, Operation, size

_PROBES = (11, 13, 17, 19, 23)
"""Distinct extents. Where they turn up in the arguments tells what each shape depends on."""


class PolyBenchOperation(Operation):
    def __init__(self, name: str, benchmark: Benchmark) -> None:
        self.name, self._benchmark = name, benchmark
        self.summary = (inspect.getdoc(benchmark.function) or "").partition("\n")[0].rstrip(".")
        self.epsilon = LOOSER_TOLERANCES.get(benchmark.name)
        self._extents = dict(zip(_PROBES, benchmark.extents("MINI"), strict=False))
        sample = benchmark.arguments("MINI", **{name: probe for probe, name in self._extents.items()})
        self._sample = dict(zip(inspect.signature(benchmark.function).parameters, sample, strict=True))
        self._scalars = [
            name for name, value in self._sample.items() if isinstance(value, float) and value not in self._extents
        ]
        self.parameters = (
            Parameter("size", names(SIZES, "size"), "MEDIUM", ", ".join(SIZES)),
            *(size(name, None, "an extent, in place of that of --size") for name in self._extents.values()),
            *(Parameter(name, reals(), self._sample[name], "a scalar") for name in self._scalars),
        )

    def function(self, problem: Problem) -> Function:
        return self._benchmark.function

    def completed(self, problem: Problem) -> Problem:
        standard = self._benchmark.extents(problem["size"])
        return {name: standard.get(name) if value is None else value for name, value in problem.items()}

    def outlines(self, problem: Problem) -> Arguments:
        def scaled(value: Any) -> Any:
            if isinstance(value, np.ndarray):
                return ArraySpec(tuple(map(scaled, value.shape)), value.dtype)
            return type(value)(problem[self._extents[value]]) if value in self._extents else value

        return self._with_scalars(problem, tuple(map(scaled, self._sample.values())))

    def arguments(self, problem: Problem, inputs: Inputs) -> Arguments:
        extents = {name: problem[name] for name in self._extents.values()}
        arguments = revealing_arguments(self._benchmark, problem["size"], inputs.seed, **extents)
        inputs.refill(arguments)
        return self._with_scalars(problem, arguments)

    def _with_scalars(self, problem: Problem, arguments: Arguments) -> Arguments:
        pairs = zip(self._sample, arguments, strict=True)
        return tuple(problem[name] if name in self._scalars else value for name, value in pairs)


def operations(taken: Collection[str]) -> list[Operation]:
    """A name that is taken gets a prefix."""
    return [PolyBenchOperation(f"polybench-{name}" if name in taken else name, each) for name, each in KERNELS.items()]
