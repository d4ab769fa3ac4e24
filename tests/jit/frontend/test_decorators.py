"""Calls of `@vectorize`, `@guvectorize` and `@stencil` functions."""

import numba
import numpy as np

import polyacc
from tests.support.compare import Pair, falls_back, floats, integers, offloads

_WEIGHTS = np.arange(5.0)


@numba.vectorize
def _shrunk(x, level):
    return np.sign(x) * max(abs(x) - level, 0.0)


@numba.vectorize(["f4(f4, i4)", "f8(f8, i8)"])
def _series(x, n):
    total = 0.0
    for k in range(n):
        total += x / k + _WEIGHTS[k % 5] if k != 2 else 1 // (n - 3)
    return total


def test_lazy_vectorize_on_scalars_in_expressions_and_with_an_output(target):
    def shrink(x, levels, out, narrow):
        for i in range(len(levels)):
            levels[i] = _shrunk(levels[i], 0.25)
        out[:] = 2 * _shrunk(x - 0.1 * out, levels) + _shrunk(x, 1)
        _shrunk(out, 0.5, narrow)

    narrow = floats(7, 40, dtype=np.float32)
    offloads(shrink, target, floats(7, 40), floats(40), floats(7, 40, seed=1), narrow, exact=True)


def test_vectorize_picks_a_declared_loop_and_divides_by_zero_as_numpy_does(device):
    def tabulate(x, n, out):
        out[0], out[1] = _series(x, n), _series(x, 1)

    counts = integers(0, 7, 50, dtype=np.int16)
    offloads(tabulate, device, floats(50, dtype=np.float32), counts, np.zeros((2, 50)), exact=True)


def test_vectorize_keeps_the_globals_that_it_was_compiled_with(device):
    table = np.arange(4.0)
    looked_up = numba.vectorize(["f8(i8)"])(lambda k: table[k & 3])

    def look_up(keys, out):
        out[:] = looked_up(keys)

    args = integers(0, 9, 30), np.zeros(30)
    offloads(look_up, device, *args)
    table += 1
    offloads(look_up, device, *args)
    looked_up = numba.vectorize(["f8(i8)"])(lambda k: table[k & 3])
    table += 1
    falls_back(look_up, device, *args, because="its globals had other values")


@numba.guvectorize(["void(f8[:], f8[:], f8, f8[:], f8[:])"], "(n),(n),()->(n),()")
def _blend(x, y, share, out, total):
    total[0] = 0.0
    for k in range(len(x)):
        out[k] = share * x[k] + y[k] / share
        total[0] += out[k]


def test_guvectorize_broadcasts_over_loop_dimensions(target):
    def blend(x, y, shares, out, totals):
        _blend(x, y, shares, out, totals)

    pair, out = Pair(blend, target, exact=True), (np.zeros((6, 9, 5)), np.zeros((6, 9)))
    pair.offloads(floats(6, 9, 5), floats(5), integers(0, 3, 6, 9, dtype=np.int32), *out)
    for x, y in (floats(6, 9, 5), floats(4)), (floats(6, 8, 5), floats(5)):
        assert pair.agrees(x, y, np.ones((6, 9), np.int32), *out).fallbacks


@numba.guvectorize("(n)->()")
def _variation(row, out):
    out[0] = np.abs(row[1:] - row[:-1]).sum()


def test_lazy_guvectorize_in_a_loop(device):
    def rows(a, out):
        for i in range(len(a)):
            _variation(a[i], out[i : i + 1])

    offloads(rows, device, floats(40, 7), np.zeros(40))


@numba.stencil
def _peak(v):
    return max(v[0, 0], v[-1, 0], v[0, 2])


@numba.stencil(neighborhood=((-2, 1),), cval=7.0, standard_indexing=["w"])
def _filtered(a, b, w):
    total = 0.0
    for k in range(-2, 2):
        total += w[k + 2] * a[k] / b[0]
    return total


def test_stencil(target):
    def peaks(a, out):
        out[:] = _peak(a) + 1

    offloads(peaks, target, floats(12, 17), np.zeros((12, 17))).agrees(floats(1, 1), np.zeros((1, 1)))


def test_stencil_with_options_raises_as_numba_does(device):
    def filtered(a, b, w, out):
        _filtered(a, b, w, out=out)

    pair = Pair(filtered, device).offloads(floats(40), floats(41), floats(4), np.zeros(40))
    assert pair.agrees(floats(40), floats(39), floats(4), np.zeros(40)).fallbacks
    assert pair.agrees(floats(40), np.arange(40.0) - 20, floats(4), np.zeros(40)).fallbacks


def test_stencil_of_slices(device):
    """numba can compile such a stencil only once, so NumPy is the reference."""
    box = numba.stencil(lambda a: np.sum(a[-1:2, 0:2]), neighborhood=((-1, 1), (0, 1)))

    @polyacc.jit(target=device, strict=True)
    def boxes(a, out):
        out[:] = box(a)

    a, out = integers(0, 9, 8, 9), np.ones((8, 9), np.int64)
    boxes(a, out)
    sums = np.lib.stride_tricks.sliding_window_view(a, (3, 2)).sum((2, 3))
    np.testing.assert_array_equal(out, np.pad(sums, ((1, 1), (0, 1))))
    assert boxes.stats.calls == {device: 1}


def test_stencil_in_a_helper_whose_global_array_has_changed(device):
    weights = np.ones(2)
    smoothed = numba.stencil(lambda a: weights[0] * a[-1] + weights[1] * a[1])
    helper = numba.njit(lambda a: smoothed(a))

    def smooth(a, out):
        out[:] = helper(a)

    offloads(smooth, device, floats(30), np.zeros(30))
    weights *= 2
    falls_back(smooth, device, floats(30), np.zeros(30), because="`weights` had another value")
