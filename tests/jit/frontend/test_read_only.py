"""An immutable array of another library never changes, whichever way numba's types would let a write through."""

import ctypes

import numba
import numpy as np
import pytest
from numba.extending import register_jitable

import polyacc
from tests.support.compare import assert_same, floats
from tests.support.producers import Block, Described

memset = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t)(
    ("memset", ctypes.CDLL(None))
)


class Immutable:
    __module__ = "jaxlib._jax"

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


@numba.njit
def clear(a):
    a.flat[0] = 0


@register_jitable
def clear_too(a):
    a.flat[0] = 0


@numba.njit
def first(a):
    return a[0]


def through_flat(a):
    for i in range(a.size):
        a.flat[i] = 0


def through_nditer(a):
    for cell in np.nditer(a):
        cell[()] = 0


def through_a_writable_view(a):
    b = np.ascontiguousarray(a)
    for i in range(len(b)):
        b[i] = 0


def through_an_address(a):
    memset(a.ctypes.data, 0, 8)


def through_a_row(a):
    for k, row in enumerate(a):
        row.flat[k] = 0


def through_a_list(a):
    arrays = [a]
    arrays[0].flat[0] = 0


def through_a_tuple(a):
    for row, _ in zip(a, np.ones((9, 9))):  # noqa: B905
        (row, a)[0].flat[0] = 0


def by_a_helper(a):
    clear(a)


def by_an_overload(a):
    clear_too(a)


def by_sorting(a):
    a[0].sort()


def by_filling(a):
    a.fill(0)


def as_an_output(a):
    np.add(a, 1.0, a)


def by_shuffling(a):
    np.random.shuffle(a.ravel())


@pytest.mark.parametrize(
    "write",
    [
        *(through_flat, through_nditer, through_a_writable_view, through_an_address, through_a_row, through_a_list),
        *(through_a_tuple, by_a_helper, by_an_overload, by_sorting, by_filling, as_an_output, by_shuffling),
    ],
)
def test_a_write_is_refused(write):
    tensor = Immutable(floats(6, 40))
    with pytest.raises((ValueError, numba.TypingError), match=r"read-?only|Cannot modify"):
        polyacc.jit(write, target="cpu")(tensor)
    assert_same(tensor.array, floats(6, 40))


def test_a_kernel_does_not_write_either(target):
    tensor, jitted = Immutable(floats(300)[::-3]), polyacc.jit(through_flat, target=target)
    with pytest.raises(ValueError, match=r"`through_flat` would write to a read-only array \(`a`\)"):
        jitted(tensor)
    assert_same(tensor.array.base, floats(300))
    assert jitted.stats.calls == {target: 1}


@pytest.mark.cuda
def test_beside_an_array_on_the_gpu():
    @polyacc.jit(target="cuda")
    def move(a, out):
        for i in range(len(out)):
            out[i] = a[i]
            a.flat[i] = 0

    tensor, block = Immutable(floats(50)), Block(np.zeros(50))
    with pytest.raises(ValueError, match="read-only"):
        move(tensor, Described(block))
    assert_same((tensor.array, block.read()), (floats(50), floats(50)))


def test_a_function_that_only_reads_gets_no_copy():
    def read(a, out, at):
        for i, row in enumerate(a):
            out[i] = first(row) + np.sum(row * row) + a.flat[i] + row.max() + np.sqrt(np.abs(a.T[1]))[i]
        for row, x in zip(a, out):  # noqa: B905
            out[0] += row[at].sum() * x
        out += a[:, 0]
        return a.reshape(-1)[1:]

    tensor, out, expected, at = Immutable(floats(6, 40)), np.zeros(6), np.zeros(6), np.arange(3)
    assert np.shares_memory(polyacc.jit(read, target="cpu")(tensor, out, at), tensor.array)
    read(tensor.array, expected, at)
    assert_same(out, expected, 200)


def test_a_use_that_is_not_known_reads_a_copy():
    @polyacc.jit(target="cpu")
    def doubled(a):
        b, out = np.ascontiguousarray(a), np.empty(len(a))
        for i in range(len(b)):
            out[i] = 2 * b[i]
        return out, a

    out, same = doubled(tensor := Immutable(floats(90)))
    assert_same(out, 2 * floats(90))
    assert same is tensor and doubled.stats.calls == {"cpu": 1}
