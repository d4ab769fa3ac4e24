"""The convolutions of neural networks, which are cross-correlations, in two and three dimensions."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np

from ...usage import UsageError
from ..sweeps import Problem
from ..tensors import Array, tensor_parameter
from .base import ACCUMULATOR, SCALARS, Arguments, Contraction, Function, size, widened

Steps: TypeAlias = tuple[int, ...]
"""A number for each axis of space."""


@cache
def conv2d_with(stride: Steps, dilation: Steps) -> Function:
    """The steps are constants, and the input is padded first, so that the main nest is affine and can be tiled."""

    def conv2d(alpha: Any, X: Array, F: Array, beta: Any, Y: Array, pad: Steps) -> None:
        padded = np.zeros((X.shape[0], X.shape[1] + 2 * pad[0], X.shape[2] + 2 * pad[1], X.shape[3]), X.dtype)
        for n, h, w, c in np.ndindex(X.shape):
            padded[n, h + pad[0], w + pad[1], c] = X[n, h, w, c]
        for n, p, q, k in np.ndindex(Y.shape):
            total = type(alpha)(0)
            for r, s, c in np.ndindex(F.shape[1:]):
                total += padded[n, p * stride[0] + r * dilation[0], q * stride[1] + s * dilation[1], c] * F[k, r, s, c]
            Y[n, p, q, k] = alpha * total + beta * Y[n, p, q, k]

    return conv2d


@cache
def conv3d_with(stride: Steps, dilation: Steps) -> Function:
    def conv3d(alpha: Any, X: Array, F: Array, beta: Any, Y: Array, pad: Steps) -> None:
        depth, height, width = X.shape[1] + 2 * pad[0], X.shape[2] + 2 * pad[1], X.shape[3] + 2 * pad[2]
        padded = np.zeros((X.shape[0], depth, height, width, X.shape[4]), X.dtype)
        for n, d, h, w, c in np.ndindex(X.shape):
            padded[n, d + pad[0], h + pad[1], w + pad[2], c] = X[n, d, h, w, c]
        for n, z, p, q, k in np.ndindex(Y.shape):
            total = type(alpha)(0)
            for t, r, s, c in np.ndindex(F.shape[1:]):
                d = z * stride[0] + t * dilation[0]
                h = p * stride[1] + r * dilation[1]
                w = q * stride[2] + s * dilation[2]
                total += padded[n, d, h, w, c] * F[k, t, r, s, c]
            Y[n, z, p, q, k] = alpha * total + beta * Y[n, z, p, q, k]

    return conv3d


def _by_taps(
    _: Any, alpha: Any, X: Array, F: Array, beta: Any, Y: Array, pad: Steps, *, stride: Steps, dilation: Steps
) -> None:
    """A matrix product over the channels for each position in the filter."""
    padded = np.pad(widened(X, alpha), [(0, 0), *((each, each) for each in pad), (0, 0)])
    total = np.zeros(Y.shape, alpha.dtype)
    for tap in np.ndindex(F.shape[1:-1]):
        axes = zip(tap, dilation, stride, Y.shape[1:-1], strict=True)
        window = [slice(at * gap, at * gap + count * step, step) for at, gap, step, count in axes]
        total += np.tensordot(padded[:, *window], widened(F[:, *tap], alpha), (-1, -1))
    Y[...] = alpha * total + beta * Y


class Convolution(Contraction):
    """`axes` has the letters of the input's axes of space, and `taps` those of the filter's."""

    tensors = ("Activation", "Filter", "Output")

    def __init__(self, specialised: Callable[[Steps, Steps], Function], axes: str, taps: str) -> None:
        self._specialised, self._axes, self._taps = specialised, axes, taps
        self.name = f"conv{len(axes)}d"
        self.summary = f"Output = alpha (Activation * Filter) + beta Output, a {len(axes)}-D convolution"
        space = range(1, len(axes) + 1)
        layouts = {f"n{axes}c": (0, *space, len(axes) + 1), f"nc{axes}": (0, len(axes) + 1, *space)}
        self.parameters = (
            size("n", 1, "the images in the batch"),
            *(size(axis, 16, f"the input's extent along {axis}") for axis in axes),
            size("c", 64, "the input's channels"),
            size("k", 64, "the output's channels"),
            *(size(tap, 3, f"the filter's extent along {axis}") for axis, tap in zip(axes, taps, strict=True)),
            *(size(f"pad_{axis}", None, "the zeros on each side (default: half the filter)", 0) for axis in axes),
            *(size(f"stride_{axis}", 1, "the step from one output to the next") for axis in axes),
            *(size(f"dilation_{axis}", 1, "the step from one element of the filter to the next") for axis in axes),
            *(tensor_parameter(name, layouts, f"the {name.lower()}") for name in self.tensors),
            *SCALARS,
            ACCUMULATOR,
        )

    def function(self, problem: Problem) -> Function:
        return self._specialised(self._steps(problem, "stride"), self._steps(problem, "dilation"))

    def completed(self, problem: Problem) -> Problem:
        problem = dict(super().completed(problem))
        for axis, tap in zip(self._axes, self._taps, strict=True):
            if problem[f"pad_{axis}"] is None:
                problem[f"pad_{axis}"] = problem[tap] // 2
            if _output_extent(problem, axis, tap) < 1:
                given = ", ".join(
                    f"--{name}={problem[name]}" for name in (tap, f"dilation_{axis}", axis, f"pad_{axis}")
                )
                raise UsageError(f"the filter is larger than the padded input: {given}")
        return problem

    def outlines(self, problem: Problem) -> Arguments:
        extents = [_output_extent(problem, *pair) for pair in zip(self._axes, self._taps, strict=True)]
        X = problem["Activation"].outline(*(problem[name] for name in f"n{self._axes}c"))
        F = problem["Filter"].outline(*(problem[name] for name in f"k{self._taps}c"))
        Y = problem["Output"].outline(problem["n"], *extents, problem["k"])
        alpha, beta = self.scalars(problem)
        return alpha, X, F, beta, Y, self._steps(problem, "pad")

    def library(self, problem: Problem) -> Function:
        return partial(_by_taps, stride=self._steps(problem, "stride"), dilation=self._steps(problem, "dilation"))

    def terms(self, problem: Problem) -> int:
        _, _, F, _, Y, _ = self.outlines(problem)
        return int(math.prod(Y.shape) * math.prod(F.shape[1:]))

    def _steps(self, problem: Problem, kind: str) -> Steps:
        return tuple(problem[f"{kind}_{axis}"] for axis in self._axes)


def _output_extent(problem: Problem, axis: str, tap: str) -> int:
    reach = (problem[tap] - 1) * problem[f"dilation_{axis}"] + 1
    extent: int = (problem[axis] + 2 * problem[f"pad_{axis}"] - reach) // problem[f"stride_{axis}"] + 1
    return extent
