"""float32 arrays in float64 arithmetic."""

import sys

import numpy as np
import pytest

from polyacc.abi.chip import Chip
from tests.support.compare import Pair, described, floats


def axpy(alpha, x, y):
    for i in range(len(x)):
        y[i] += alpha * x[i]


def halves(alpha, x, y):
    for i in range(len(x)):
        y[i] = 0.5 * x[i] + i


def totals(alpha, x, y):
    for i in range(len(x)):
        total = 0.0
        for j in range(i):
            total += x[j]
        y[i] = total


@pytest.mark.parametrize(
    ("function", "cause"), [(axpy, "`alpha`."), (halves, "the constant 0.5, an integer."), (totals, "`total`.")]
)
def test_the_report_names_what_is_float64(function, cause, monkeypatch):
    monkeypatch.setattr(sys.modules["polyacc.jit.call.specialization"], "Chip", lambda: Chip(89, 128, 99 << 10))
    x = floats(50, dtype=np.float32)
    text = described(Pair(function, "emulate"), 2.0, x, x.copy())
    assert f"float32 arrays, float64 arithmetic, because of {cause} This GPU does that at 1/64" in text


@pytest.mark.parametrize(("alpha", "dtype"), [(np.float32(2), np.float32), (2.0, np.float64)])
def test_one_precision_gets_no_note(alpha, dtype):
    x = floats(50, dtype=dtype)
    assert "float64 arithmetic" not in described(Pair(axpy, "emulate").offloads(alpha, x, x.copy()), alpha, x, x.copy())
