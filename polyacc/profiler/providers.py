"""The implementations that polyacc is compared with: numba, NumPy, cuBLAS, and functions of the user's."""

from __future__ import annotations

import functools
import importlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np

from ..jit.frontend.narrow import passes as narrow
from ..jit.narrow_types import narrow_type_of, type_of
from ..measurement.stopwatch import Sample, clocked
from .operations.base import Arguments, Function, Operation
from .operations.user import by_position
from .results import Disposition
from .sweeps import Problem
from .tensors import has_narrow_floats


@dataclass(frozen=True)
class Case:
    """A problem whose arguments have been made."""

    operation: Operation
    problem: Problem
    arguments: Arguments

    @property
    def function(self) -> Function:
        return self.operation.function(self.problem)


@dataclass(frozen=True)
class Candidate:
    """A provider's code for one case, compiled. A call leaves its results in the case's arguments."""

    call: Callable[[], Sample]
    compile_seconds: float | None = None
    kernel: str = ""
    notes: Callable[[], list[str]] = list
    """What there is to say after the calls."""


class Unavailable(Exception):
    """The provider cannot take the case, through no fault of the case."""

    def __init__(self, disposition: Disposition, reason: str) -> None:
        super().__init__(reason)
        self.disposition = disposition


class Provider:
    name: str

    def check(self, operation: Operation, problem: Problem) -> None:
        """Raise `Unavailable` if there is nothing to run. Nothing is compiled or launched."""

    def candidate(self, case: Case) -> Candidate:
        raise NotImplementedError


class Numba(Provider):
    """The same loops under `numba.njit`, on one thread. For narrow floats it has polyacc's types."""

    name = "numba"

    def __init__(self) -> None:
        self._compiled: dict[object, tuple[Function, float]] = {}

    def candidate(self, case: Case) -> Candidate:
        kinds = tuple(map(type_of, case.arguments))
        if (case.function, kinds) not in self._compiled:
            start, options = time.perf_counter(), case.operation.numba_options(exact=True)
            njit: Function = numba.njit if narrow_type_of(case.arguments) is None else narrow.njit
            function = njit(case.function, **options)
            function.compile(tuple(function.fold_argument_types(kinds, {})[1]))
            self._compiled[case.function, kinds] = function, time.perf_counter() - start
        compiled, seconds = self._compiled[case.function, kinds]
        return Candidate(lambda: clocked(compiled, case.arguments), seconds)


class NumPy(Provider):
    name = "numpy"

    def check(self, operation: Operation, problem: Problem) -> None:
        if not operation.library(problem):
            raise Unavailable(Disposition.NOT_SUPPORTED, f"There is no NumPy version of {operation.name}.")

    def candidate(self, case: Case) -> Candidate:
        library = case.operation.library(case.problem)
        assert library
        return Candidate(lambda: clocked(functools.partial(library, np), case.arguments))


class Cublas(Provider):
    """`cupy.matmul`, timed by CuPy's events. The output is the last argument."""

    name = "cublas"

    def check(self, operation: Operation, problem: Problem) -> None:
        if isinstance(self._cupy, str):
            raise Unavailable(Disposition.NOT_AVAILABLE, self._cupy)
        if not operation.has_cublas:
            raise Unavailable(Disposition.NOT_SUPPORTED, f"There is no cuBLAS version of {operation.name}.")
        if has_narrow_floats(problem):
            raise Unavailable(Disposition.NOT_SUPPORTED, "CuPy has no product of narrow floats with a float32 sum.")

    def candidate(self, case: Case) -> Candidate:
        cupy, library = self._cupy, case.operation.library(case.problem)
        assert library

        def call() -> Sample:
            start, events = time.perf_counter(), [cupy.cuda.Event() for _ in range(4)]
            events[0].record()
            resident = [cupy.asarray(each) if isinstance(each, np.ndarray) else each for each in case.arguments]
            events[1].record()
            library(cupy, *resident)
            events[2].record()
            output = cupy.asnumpy(resident[-1], order="A")
            events[3].record()
            events[3].synchronize()
            case.arguments[-1][...] = output
            upload, kernels, download = (cupy.cuda.get_elapsed_time(*events[at : at + 2]) / 1e3 for at in range(3))
            return Sample(None, "cuda", time.perf_counter() - start, kernels, upload + download)

        return Candidate(call)

    @functools.cached_property
    def _cupy(self) -> Any:
        """The module, or else why it cannot be used."""
        try:
            cupy = importlib.import_module("cupy")
            return cupy if cupy.cuda.runtime.getDeviceCount() else "CuPy finds no GPU."
        except Exception as error:
            if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
                return "CuPy is not installed, and cuBLAS is called through it."
            return f"CuPy cannot be used: {error}"


class Custom(Provider):
    """Any callable that takes the operation's arguments."""

    def __init__(self, name: str, function: Function) -> None:
        self.name, self._function = name, by_position(function)

    def candidate(self, case: Case) -> Candidate:
        return Candidate(lambda: clocked(self._function, case.arguments))
