"""Stores of a part of a float's bits, which ptxas miscompiles unless the register is cut first."""

import re

import numpy as np
import pytest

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
    assert [(bits, kind) for bits, kind in stores if int(bits) < {"%r": 32, "%rd": 64}.get(kind, 0)] == []
