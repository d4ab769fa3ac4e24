"""The product of a sparse matrix in CSR form and a dense one."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from ...usage import UsageError
from ..distributions import Inputs
from ..sweeps import Parameter, Problem, reals
from ..tensors import MATRIX_LAYOUTS, Array, ArraySpec, tensor_parameter
from .base import ACCUMULATOR, SCALARS, Arguments, Contraction, Function, widened
from .gemm import MATRIX_SIZES


def spmm(alpha: Any, starts: Array, columns: Array, values: Array, B: Array, beta: Any, C: Array) -> None:
    for i in range(C.shape[0]):
        for j in range(C.shape[1]):
            total = type(alpha)(0)
            for p in range(starts[i], starts[i + 1]):
                total += values[p] * B[columns[p], j]
            C[i, j] = alpha * total + beta * C[i, j]


def _by_rows(_: Any, alpha: Any, starts: Array, columns: Array, values: Array, B: Array, beta: Any, C: Array) -> None:
    values, B = widened(values, alpha), widened(B, alpha)
    for i, (start, stop) in enumerate(itertools.pairwise(starts)):
        C[i] = alpha * (values[start:stop] @ B[columns[start:stop]]) + beta * C[i]


class Spmm(Contraction):
    name = "spmm"
    summary = "C = alpha A B + beta C, with A sparse (CSR)"
    parameters = (
        *MATRIX_SIZES,
        Parameter("density", reals(least=0), 0.01, "the share of each row of A that is stored"),
        tensor_parameter("A", {"csr": (0,)}, "the matrix A"),
        *(tensor_parameter(name, MATRIX_LAYOUTS, f"the matrix {name}") for name in "BC"),
        *SCALARS,
        ACCUMULATOR,
    )

    def function(self, problem: Problem) -> Function:
        return spmm

    def completed(self, problem: Problem) -> Problem:
        if problem["density"] > 1:
            raise UsageError(f"--density is a share between 0 and 1, so it cannot be {problem['density']:g}")
        return super().completed(problem)

    def outlines(self, problem: Problem) -> Arguments:
        m, n, k, A, B, C = (problem[name] for name in "mnkABC")
        stored = m * _row_length(problem)
        index = np.dtype(np.int32 if max(stored, k) < 1 << 31 else np.int64)
        alpha, beta = self.scalars(problem)
        sparse = ArraySpec((m + 1,), index), ArraySpec((stored,), index), A.outline(stored)
        return alpha, *sparse, B.outline(k, n), beta, C.outline(m, n)

    def arguments(self, problem: Problem, inputs: Inputs) -> Arguments:
        """A row is cut into equal parts, and has one element at a random place in each."""
        arguments = super().arguments(problem, inputs)
        starts, columns, length = *arguments[1:3], _row_length(problem)
        cuts = np.arange(length + 1) * problem["k"] // max(length, 1)
        starts[:] = np.arange(len(starts)) * length
        columns[:] = inputs.random().integers(cuts[:-1], cuts[1:], (problem["m"], length), columns.dtype).ravel()
        return arguments

    def library(self, problem: Problem) -> Function:
        return _by_rows

    def tensor_unit(self, problem: Problem) -> None:
        """They take dense matrices only."""

    def terms(self, problem: Problem) -> int:
        return int(problem["m"] * _row_length(problem) * problem["n"])


def _row_length(problem: Problem) -> int:
    length: int = round(problem["density"] * problem["k"])
    return max(length, problem["density"] > 0)
