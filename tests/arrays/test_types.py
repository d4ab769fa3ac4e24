"""Device arrays of records and of times."""

import warnings

import numba
import numpy as np

import polyacc
from polyacc import DeviceArray, to_device
from tests.support.isolation import Log, simulate
from tests.support.records import PACKED, records

MINUTE = np.timedelta64(1, "m")


def advanced(p, times):
    q = p.copy()
    for i in range(len(p)):
        q[i].x += p[i].place[1]
        p[i].key += 1
    np.random.random()
    return q, times + MINUTE, q[3].x


def add(x, y):
    for i in range(len(x)):
        x[i] += y[i]


def they_stay_on_the_gpu():
    warnings.simplefilter("error")
    p, times = records(PACKED, 300), np.arange(300).astype("M8[s]")
    ours = to_device((p, times))
    log = Log()
    q, gaps, probed = polyacc.jit(advanced, target="cuda")(*ours)
    polyacc.jit(add, target="cuda")(q["x"], q["place"][:, 0])
    assert (type(q), type(gaps)) == (DeviceArray, DeviceArray)
    assert sum(copies := log.copies("h2d") + log.copies("d2h")) <= 16, copies
    expected = numba.njit(advanced)(p, times)
    add(expected[0]["x"], expected[0]["place"][:, 0])
    for got, want in zip((ours[0], q, gaps), (p, *expected[:2]), strict=True):
        assert (got.dtype, got.copy_to_host().tobytes()) == (want.dtype, want.tobytes())
    assert (probed, q[3], gaps[0]) == (expected[2], expected[0][3], expected[1][0])

    blank = polyacc.zeros(3, PACKED)
    blank[1], blank["key"][2] = p[7], 5
    assert [each["key"] for each in blank[::-1].copy()] == [5, p[7]["key"], 0]
    assert ours[1].astype("M8[m]")[130] == np.datetime64(2, "m")


def test_they_stay_on_the_gpu():
    simulate(they_stay_on_the_gpu)
