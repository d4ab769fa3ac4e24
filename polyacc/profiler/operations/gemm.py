"""Products of dense matrices."""

from __future__ import annotations

import math
from typing import Any

from ..sweeps import Problem
from ..tensors import MATRIX_LAYOUTS, Array, tensor_parameter
from .base import ACCUMULATOR, SCALARS, Arguments, Contraction, Function, Work, size, widened

MATRIX_SIZES = (
    size("m", 1024, "the rows of A and C"),
    size("n", 1024, "the columns of B and C"),
    size("k", 1024, "the columns of A and rows of B"),
)


def gemm(alpha: Any, A: Array, B: Array, beta: Any, C: Array) -> None:
    for i in range(C.shape[0]):
        for j in range(C.shape[1]):
            total = type(alpha)(0)
            for k in range(A.shape[1]):
                total += A[i, k] * B[k, j]
            C[i, j] = alpha * total + beta * C[i, j]


def batched_gemm(alpha: Any, A: Array, B: Array, beta: Any, C: Array) -> None:
    for b in range(C.shape[0]):
        for i in range(C.shape[1]):
            for j in range(C.shape[2]):
                total = type(alpha)(0)
                for k in range(A.shape[2]):
                    total += A[b, i, k] * B[b, k, j]
                C[b, i, j] = alpha * total + beta * C[b, i, j]


def _matmul(module: Any, alpha: Any, A: Array, B: Array, beta: Any, C: Array) -> None:
    if alpha == 1 and beta == 0 and A.dtype == B.dtype == C.dtype == alpha.dtype:
        module.matmul(A, B, out=C)
    else:
        C[...] = alpha * module.matmul(widened(A, alpha), widened(B, alpha)) + beta * C


class Gemm(Contraction):
    name = "gemm"
    summary = "C = alpha A B + beta C"
    has_cublas = True
    parameters = (
        *MATRIX_SIZES,
        *(tensor_parameter(name, MATRIX_LAYOUTS, f"the matrix {name}") for name in "ABC"),
        *SCALARS,
        ACCUMULATOR,
        size("batch_count", 1, "the number of independent products"),
    )

    def function(self, problem: Problem) -> Function:
        return gemm if problem["batch_count"] == 1 else batched_gemm

    def outlines(self, problem: Problem) -> Arguments:
        m, n, k, A, B, C = (problem[name] for name in "mnkABC")
        batch = [problem["batch_count"]] if problem["batch_count"] > 1 else []
        alpha, beta = self.scalars(problem)
        return alpha, A.outline(*batch, m, k), B.outline(*batch, k, n), beta, C.outline(*batch, m, n)

    def library(self, problem: Problem) -> Function:
        return _matmul

    def terms(self, problem: Problem) -> int:
        return math.prod(int(problem[name]) for name in ("batch_count", *"mnk"))

    def work(self, problem: Problem) -> Work | None:
        """The model counts no arithmetic on integers."""
        return None if any(problem[name].read_as.kind in "fc" for name in "AB") else super().work(problem)
