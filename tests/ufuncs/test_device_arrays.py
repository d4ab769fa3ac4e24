"""Ufuncs and stencils use arrays on the GPU in place, and their results stay there."""

import numba
import numpy as np
import pytest

import polyacc
from polyacc import to_device
from tests.support.compare import assert_same, floats
from tests.support.isolation import Log, recorded_warnings, simulate
from tests.support.producers import Block, Described, OnDevice


def blend(a, b):
    return 0.25 * a + b if a > 0 else b


def add(a, b):
    return a + b


def centre(row, scale, centred, mean):
    mean[0] = row.sum() / len(row)
    for i in range(len(row)):
        centred[i] = (row[i] - mean[0]) * scale


def slope(a):
    return a[0, 1] - a[-1, 0]


def _decorated(by):
    return (
        by.vectorize(["f4(f4, f4)", "f8(f8, f8)"])(blend),
        by.vectorize(["f8(f8, f8)"], identity=0)(add),
        by.guvectorize(["void(f8[:], f8, f8[:], f8[:])"], "(n),()->(n),()")(centre),
        by.stencil(slope),
    )


def _pipeline(functions, image, row):
    blended, added, centred, sloped = functions
    field = blended(image, row)
    assert blended(field[:-1], 2, out=field[1:]).shape == (29, 40)  # it overlaps
    field, means = centred(field, 3, axis=0)
    return added.reduce(sloped(field), axis=1), added.accumulate(means)


def launch_without_copies():
    ours, host = _decorated(polyacc), (floats(30, 40), floats(40, dtype=np.float32))
    moved = to_device(host)
    polyacc.synchronize()
    log = Log()
    with recorded_warnings() as warned:
        results = _pipeline(ours, *moved)
    polyacc.synchronize()
    assert (warned, log.copies("h2d"), log.copies("d2h")) == ([], [], [])
    assert {"blend", "add", "centre", "slope"} <= {name.partition("_kernel_")[0] for name in log.launches()}
    assert [each.stats.calls for each in ours] == [{"cuda": 2}, {"cuda": 2}, {"cuda": 1}, {"cuda": 1}]
    assert_same(tuple(each.copy_to_host() for each in results), _pipeline(_decorated(numba), *host), 200)


def test_kernels_are_named_after_the_function_and_nothing_crosses_the_bus():
    simulate(launch_without_copies)


@pytest.mark.cuda
def test_arrays_of_another_library_are_read_and_written_in_place():
    ours, theirs = polyacc.vectorize(blend), numba.vectorize(blend)
    a, expected = floats(6, 50), floats(6, 50)
    assert OnDevice(ours)(a[::-1], floats(50), out=a) is a
    assert_same(a, theirs(expected[::-1], floats(50), out=expected), 4)
    transposed = ours(Described(Block(floats(4, 6, 50)), None), to_device(floats(50, 6, 4)).T, order="F")
    assert transposed.strides == (8, 32, 192)
    assert ours(to_device(np.array(4.0)), 1).copy_to_host() == 2
    assert ours.stats.calls["cuda"] >= 2


@pytest.mark.cuda
def test_what_is_not_offloaded_runs_on_copies_and_warns_once():
    added, a = polyacc.vectorize(["f8(f8, f8)"])(add), to_device(np.arange(6.0))
    with recorded_warnings() as warned:
        for _ in range(2):
            added.at(a, [0, 0, 5], 1.0)
        sums = added.reduceat(a, [0, 3])
    assert (a.copy_to_host().tolist(), sums.copy_to_host().tolist()) == ([4, 1, 2, 3, 4, 7], [7, 14])
    assert [str(each.message) for each in warned] == [
        f"`add`: this call copied 48 bytes from the GPU to the host, as `{name}` is not offloaded."
        for name in ("at", "reduceat")
    ]
    with pytest.raises(ValueError, match=r"could not be broadcast together with shapes \(6,\) \(2,\)"):
        added(a, sums)
