"""What a loop in Python does with a `DeviceArray`, against NumPy."""

import copy
import random
import warnings
from collections import namedtuple

import numpy as np
import pytest

import polyacc
from polyacc import DeviceArray, to_device
from polyacc.arrays import loops
from polyacc.arrays.device_array import on_host
from tests.support.compare import assert_same, floats
from tests.support.isolation import Log, run_alone, simulate
from tests.support.producers import Block, Described, new_stream


@pytest.fixture(params=["host", pytest.param("gpu", marks=pytest.mark.cuda)])
def move(request):
    return to_device if request.param == "gpu" else lambda array: on_host(np.array(array))


def subscript(draw, extent):
    def end():
        return draw.choice([None, None, draw.randint(-extent - 1, extent + 1)])

    return draw.randint(-extent, extent) if draw.random() < 0.3 else slice(end(), end(), draw.choice([1, 1, 2, -1, -3]))


def key_for(draw, shape):
    items = [subscript(draw, extent) for extent in shape[: draw.randint(0, len(shape))]]
    for extra in (None, ..., 0):
        if draw.random() < 0.12:
            items.insert(draw.randint(0, len(items)), extra)
    return items[0] if len(items) == 1 else tuple(items)


def step_for(draw, array):
    """An operation on either kind of array, given the way to make a value of that kind."""
    key, other, number = key_for(draw, array.shape), key_for(draw, array.shape), draw.choice([0, 1, 2.5])
    shape = draw.choice([(-1,), (2, -1), (-1, 3), (2, 1, -1, 2), array.shape[::-1]])
    order, dropped = draw.choice("CFAK"), draw.randint(0, 2)

    def values(a):
        sizes = np.shape(a[key])[dropped:]
        return np.arange(np.prod(sizes), dtype=array.dtype).reshape(sizes)

    return draw.choice(
        [
            *[lambda a, make: a[key]] * 3,
            lambda a, make: a.T,
            lambda a, make: a.reshape(shape),
            lambda a, make: a.copy(order),
            lambda a, make: a.fill(number),
            lambda a, make: a.__setitem__(key, number),
            lambda a, make: a.__setitem__(key, values(a)),
            lambda a, make: a.__setitem__(key, make(values(a))),
            lambda a, make: a.__setitem__((other, ...) if type(other) is slice else ..., a.T),
            lambda a, make: a.__setitem__(slice(1, None), a[:-1]),
            lambda a, make: a.__setitem__(..., a[::-1]),
        ]
    )


def attempt(step, *args):
    try:
        return step(*args)
    except (IndexError, ValueError) as error:
        return type(error)


def steps_of(array):
    return [stride for stride, extent in zip(array.strides, array.shape, strict=True) if extent > 1 and array.size]


def test_random_operations_give_numpys_results(move):
    for seed in range(120):
        draw = random.Random(seed)
        host = floats(*draw.choice([(12,), (4, 6), (2, 3, 4)]), dtype=draw.choice([np.float64, np.complex128]))
        pairs = [(move(host), host)]
        for _ in range(10):
            ours, theirs = draw.choice(pairs)
            step = step_for(draw, theirs)
            actual, expected = attempt(step, ours, move), attempt(step, theirs, np.array)
            if isinstance(expected, np.ndarray):
                assert (actual.shape, actual.nbytes) == (expected.shape, expected.nbytes), seed
                assert steps_of(actual) == steps_of(expected), seed
                pairs.append((actual, expected))
            else:
                assert type(actual) is type(expected) and actual == expected, seed
        for ours, theirs in pairs:
            np.testing.assert_array_equal(ours.copy_to_host(), theirs, str(seed), strict=True)
    for loop in (loops.assign, loops.fill) if move is to_device else ():
        assert set(loops.compiled(loop).stats.calls) == {"cuda"}


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
def test_conversions(move):
    array = move(host := np.asfortranarray([[0, 1.5, 200.25], [3j, 0, 7]]))
    for dtype in (bool, "f4", "u1", "c8", "f2", "c16"):
        assert_same(array.astype(dtype).copy_to_host(), host.astype(dtype))
    assert_same(array.astype(bool).astype("c8").copy_to_host(), host.astype(bool).astype("c8"))
    assert array.astype(complex, copy=False) is array
    small = move(np.zeros(5, np.int8))
    small[1:4], small[0] = 2.9, -3
    assert list(small) == [-3, 2, 2, 2, 0]


def test_errors(move):
    a = move(np.zeros((3, 4), np.int8))
    for key in ([0, 1], np.arange(2), True, a, (0, np.ones(4, bool))):
        with pytest.raises(TypeError, match="integers, slices, None and"):
            a[key]
    for error, message, action in [
        (IndexError, "index 3 is out of bounds for axis 0 with size 3", lambda: a[3]),
        (IndexError, "too many indices", lambda: a[0, 0, 0]),
        (IndexError, "only integers, slices", lambda: a[1.0]),
        (OverflowError, "out of bounds for int8", lambda: a.fill(300)),
        (ValueError, "could not broadcast", lambda: a.__setitem__(0, a[:, 0])),
        (ValueError, "cannot reshape", lambda: a.reshape(5)),
        (ValueError, "ambiguous", lambda: bool(a)),
        (ValueError, r"`out` is float64 of shape \(3, 4\)", lambda: a.copy_to_host(np.zeros((3, 4)))),
        (ValueError, "non-negative", lambda: polyacc.zeros(-1)),
        (TypeError, "array of numbers", lambda: polyacc.empty(3, object)),
    ]:
        with pytest.raises(error, match=message):
            action()
    assert not a.copy_to_host().any() and a[np.int8(1), np.array(2)] == 0


def test_copies_to_the_host(move):
    array, host = move(values := floats(4, 6)), np.zeros((4, 12))
    for out in (np.empty((4, 6)), np.empty((4, 6), order="F"), host[:, ::2]):
        assert array.copy_to_host(out) is out and (out == values).all()
    assert not host[:, 1::2].any()
    copy.deepcopy(array).fill(0)
    assert_same([row.copy_to_host() for row in array], list(values))


def make_arrays():
    named = namedtuple("Named", "a step inner")
    moved = to_device(named(np.ones(3), 0.5, (np.arange(2), np.float32(2))))
    assert (type(moved), moved.step, type(moved.inner[1])) == (named, 0.5, np.float32)
    assert_same([moved.a.copy_to_host(), moved.inner[0].copy_to_host()], [np.ones(3), np.arange(2)])
    assert to_device((1, 2)).shape == (2,)
    assert_same(polyacc.zeros((2, 3), np.int16, "F").copy_to_host(), np.zeros((2, 3), np.int16, "F"))
    assert (polyacc.empty(4).strides, polyacc.zeros(()).copy_to_host(np.ones(()))) == ((8,), 0)
    polyacc.synchronize()


def test_making_arrays():
    make_arrays()
    assert type(polyacc.zeros(1)) is DeviceArray
    run_alone(make_arrays, NUMBA_DISABLE_JIT="1")


def move_only_what_is_asked_for():
    log, host = Log(), floats(3000, 2000)
    u = to_device(host)
    assert_same(u.copy_to_host(), host)
    assert [each["pinned"] for each in log.events("copy")] == [True] * 24
    log = Log()
    u[3, 4] += 1.0
    v = u[:40, :40].copy()
    v[1:, 0], v[0] = 0.1, u[5, :40]
    w = polyacc.zeros((40, 40), "f4", stream=new_stream())
    with warnings.catch_warnings(action="error"):
        w[...] = v.T
    assert not log.launches()  # they are logged when something waits for them
    polyacc.synchronize()
    assert len(log.launches()) == 3 and (log.copies("h2d"), log.copies("d2h")) == ([], [8])
    host[3, 4] += 1.0
    host[0, :40], host[1:40, 0] = host[5, :40], 0.1
    assert_same(w.copy_to_host(), host[:40, :40].T.astype("f4", "C"))
    w[0] = Described(Block(np.ones(40)))
    assert w[0, -1] == 1 and not log.events("error")


def test_only_what_is_asked_for_crosses_the_bus():
    simulate(move_only_what_is_asked_for)
