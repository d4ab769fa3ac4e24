"""Stores of a part of a float's bits, which ptxas miscompiles unless the register is cut first."""

import re

import numpy as np
import pytest

import polyacc
from tests.support.compare import floats, offloads
from tests.support.records import records


def misaligned(dtype):
    return records(np.dtype([("tag", "u1"), ("x", dtype)]), 70)


def double(p):
    for i in range(len(p)):
        p[i].x += p[i].x


def low_bits(a, out):
    for i in range(len(a)):
        out[i] = np.float64(a[i] + 1).view(np.int64)


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (double, [misaligned("f8")]),
        (double, [misaligned("f4")]),
        (low_bits, [floats(70), np.zeros(70, np.int32)]),
        (low_bits, [floats(70), np.zeros(70, np.uint16)]),
    ],
)
def test_no_store_is_narrower_than_its_register(function, args, device):
    ptx = offloads(function, device, *args, exact=True).jitted.inspect_ptx(*args)
    stores = re.findall(r"\bst\.global\.[bu](\d+)\s+\[.*\], (%[a-z]+)", ptx)
    assert stores
    assert [(bits, kind) for bits, kind in stores if int(bits) < {"%rs": 16, "%r": 32, "%rd": 64}.get(kind, 0)] == []


def scale(out, a):
    for i in range(len(a)):
        out[i] = a[i] * 1.5


def test_both_bytes_of_a_misaligned_half_are_its_bits(device):
    out, a, function = misaligned("f2")["x"], floats(70), polyacc.jit(scale, target=device)
    function(out, a)
    assert function.stats.calls == {device: 1} and np.array_equal(out, (a * 1.5).astype("f2"))
    assert not re.search(r"st\.global\.b8\s+\[.*\], %rs", function.inspect_ptx(out, a))
