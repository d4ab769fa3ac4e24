"""Arrays of 16-bit and 8-bit floats. numba has no answer for them, so NumPy and `ml_dtypes` give it."""

import pickle
from collections import namedtuple

import ml_dtypes
import numba
import numpy as np
import pytest
from ml_dtypes import bfloat16
from numba.extending import overload, register_jitable

import polyacc
from polyacc.jit.redecorating import without_polyacc
from tests.support.compare import floats
from tests.support.narrow import TYPES, assert_equal, cast, every_pattern, narrow

TABLE = narrow(bfloat16, 8, seed=5)
THIRD = np.float16(1 / 3)


@pytest.fixture(params=["emulate", "cpu", "fallback", pytest.param("cuda", marks=pytest.mark.cuda)])
def run(request):
    """Calls a function, and checks that all its loops ran on a target. The fallback is the host code alone."""

    def call(function, *args, **options):
        if request.param == "fallback":
            return without_polyacc(polyacc.jit(function, **options), function)(*args)
        jitted = polyacc.jit(function, target=request.param, exact=True, **options)
        result = jitted(*args)
        assert (jitted.stats.calls, jitted.stats.fallbacks) == ({request.param: 1}, {})
        return result

    return call


def near_ties():
    """Each value of each format and each tie between two, with their neighbours in float32 and in float64."""
    values = [np.unique(cast(every_pattern(dtype), np.float64)) for dtype in TYPES]
    values = [each[np.isfinite(each)] for each in values]
    values = [np.r_[2 * each[0] - each[1], each, 2 * each[-1] - each[-2]] for each in values]  # the first to overflow
    ties = np.concatenate([*values, *((each[1:] + each[:-1]) / 2 for each in values)])
    ties = np.unique(ties)
    singles = cast(ties, np.float32)
    near = [np.nextafter(each, each.dtype.type(side)) for each in (ties, singles) for side in (-np.inf, np.inf)]
    return np.concatenate([ties, *near, [np.nan, -np.nan, np.inf, -np.inf, -0.0, 1e300, -1e-300]])


def near_integer_ties():
    ties = [(256 + odd << shift) + step for shift in range(55) for odd in (1, 3, 255) for step in (-1, 0, 1)]
    return np.array([*range(-4200, 4200), 65519, 65520, *ties, *(-each for each in ties), -(2**63), 2**63 - 1])


@numba.njit
def store_all(outputs, row, i, value):
    outputs[0][row, i] = value
    outputs[1][row, i] = value
    outputs[2][row, i] = value
    outputs[3][row, i] = value


def convert(stored, loaded, doubles, singles, rounded, longs, unsigned, ints, whole):
    for i in range(loaded.shape[1]):
        loaded[0, i] = stored[0][i]
        loaded[1, i] = stored[1][i]
        loaded[2, i] = stored[2][i % 256]
        loaded[3, i] = stored[3][i % 256]
    for i in range(len(doubles)):
        store_all(rounded, 0, i, doubles[i])
        store_all(rounded, 1, i, singles[i])
    for i in range(len(longs)):
        store_all(whole, 0, i, longs[i])
        store_all(whole, 1, i, unsigned[i])
        store_all(whole, 2, i, ints[i])
        store_all(whole, 3, i, ints[i] > 0)


def test_every_pattern_loads_and_each_store_rounds_once(run):
    stored, loaded = tuple(map(every_pattern, TYPES)), np.zeros((4, 1 << 16), np.float32)
    doubles, longs = near_ties(), near_integer_ties()
    reals, integers = (doubles, cast(doubles, np.float32)), (longs, longs.view(np.uint64), longs.astype(np.int32))
    rounded = tuple(np.zeros((2, len(doubles)), dtype) for dtype in TYPES)
    whole = tuple(np.zeros((4, len(longs)), dtype) for dtype in TYPES)
    run(convert, stored, loaded, *reals, rounded, *integers, whole)
    for k, dtype in enumerate(TYPES):
        assert_equal(loaded[k], np.resize(cast(stored[k], np.float32), 1 << 16))
        assert_equal(rounded[k], [cast(each, dtype) for each in reals])
        assert_equal(whole[k], [cast(each, dtype) for each in (*integers, integers[-1] > 0)])


def products(a, b, stepwise, once):
    for i in range(a.shape[0]):
        for j in range(b.shape[1]):
            total = np.float32(0)
            for k in range(a.shape[1]):
                stepwise[i, j] += a[i, k] * b[k, j]
                total += a[i, k] * b[k, j]
            once[i, j] = total


def test_an_element_rounds_at_each_step_and_a_scalar_does_not(run):
    a, b = narrow(np.float16, 9, 40), narrow(ml_dtypes.float8_e4m3fn, 7, 40).T
    stepwise, once = np.zeros((2, 9, 7), bfloat16)
    run(products, a, b, stepwise, once)
    steps, total = np.zeros((9, 7), bfloat16), np.zeros((9, 7), np.float32)
    for term in map(np.outer, cast(a.T, np.float32), cast(b, np.float32)):
        steps, total = cast(cast(steps, np.float32) + term, bfloat16), total + term
    assert_equal(stepwise, steps)
    assert_equal(once, cast(total, bfloat16))
    assert (stepwise != once).any()


def whole_arrays(a, v, scale):
    new = np.empty_like(a)
    new[:] = a * v + scale
    new[1:, ::2] += a[:-1, ::2]
    np.multiply(new[0], v, new[0])
    ones = np.ones(len(v), dtype="float16")
    ones[::2] = 0.1
    for i, (x, y) in enumerate(zip(v, a.T[:, 0])):  # noqa: B905
        ones[i] += np.float16(x * y) - TABLE[i] * THIRD
    return new, ones, a.astype(ml_dtypes.float8_e5m2), np.abs(a).max()


@pytest.mark.parametrize("run", ["cpu", "fallback", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True)
def test_expressions_are_float32_and_results_have_their_types(run):
    a, v, scale = narrow(bfloat16, 5, 8), narrow(np.float16, 8), np.float16(0.3)
    new, ones, short, most = run(whole_arrays, a, v, scale)
    x, y = cast(a, np.float32), cast(v, np.float32)
    wanted = cast(x * y + np.float32(scale), bfloat16)
    wanted[1:, ::2] = cast(wanted[1:, ::2], np.float32) + x[:-1, ::2]
    wanted[0] = cast(wanted[0], np.float32) * y
    assert_equal(new, wanted)
    terms = cast(cast(y * x[0], np.float16), np.float32) - cast(TABLE, np.float32) * np.float32(THIRD)
    assert_equal(ones, cast(cast(np.array([0.1, 1] * 4, np.float16), np.float32) + terms, np.float16))
    assert_equal(short, cast(x, ml_dtypes.float8_e5m2))
    assert most == abs(x).max()


def moved(a, picks, dtype=bfloat16):
    filled = np.zeros((2, 3), dtype)
    filled[0].fill(0.3)
    filled.flat[4] = a.flat[5]
    first, second = a[0, :2]
    views = a.T, a.reshape(-1, 2)[::-1], a.view(np.uint16).view(dtype)
    copies = a.T.copy(), a[picks], np.concatenate((a, a)), np.full_like(a, first * second), np.array([0.1, 7.0], dtype)
    return (filled, *views, *copies)


def test_what_only_moves_elements_keeps_the_type():
    a, picks = narrow(bfloat16, 3, 4), np.array([2, 0])
    for ours, theirs in zip(polyacc.jit(moved, target="cpu")(a, picks), moved(a, picks), strict=True):
        assert_equal(ours, theirs)


@register_jitable
def norm(row):
    return np.sqrt((row * row).sum())


@numba.njit
def halved_sum(row, n):
    return row[0] if n == 1 else halved_sum(row[: n // 2], n // 2) + halved_sum(row[n // 2 :], n - n // 2)


@polyacc.jit(target="cpu")
def normalise(row, scale):
    row /= scale


Model = namedtuple("Model", "weights bias")
LIMITS = Model(TABLE, np.float16(0))


def test_helpers_of_every_kind_read_float32():
    @polyacc.jit(target="cpu", exact=True)
    def f(model):
        if not isinstance(model.weights[0], np.float32):
            return "this is pruned"
        model.weights[1:] += LIMITS.bias * LIMITS.weights[0]
        normalise(model.weights, norm(model.weights))
        return halved_sum(model.weights, 4) + model.bias

    weights = narrow(np.float16, 4)
    x = cast(weights, np.float32)
    x = cast(cast(x / np.sqrt((x * x).sum()), np.float16), np.float32)
    assert f(Model(weights, bfloat16(1.5))) == (x[0] + x[1]) + (x[2] + x[3]) + np.float32(1.5)
    assert_equal(cast(weights, np.float32), x)


def opaque(a):
    raise NotImplementedError


overload(opaque)(lambda a: lambda a: a.sum())


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (lambda a: a.sort(), "`sort` cannot take an array of float16"),
        (lambda a: np.random.shuffle(a), "`shuffle` cannot take an array of float16"),
        (lambda a: np.clip(a, 0, 1, a), "`clip` cannot take an array of float16"),
        (lambda a: a.sum(dtype=a.dtype), "`sum` cannot take the type float16"),
        (lambda a: np.arange(3, dtype=bfloat16), "`arange` cannot take the type bfloat16"),
        (lambda a: opaque(a), "`opaque` cannot take an array of float16"),
        (lambda a: [pair for pair in zip(a, a)], "cannot take tuples of elements of float16"),  # noqa: B905, C416
    ],
)
def test_any_other_use_is_refused(function, complaint):
    with pytest.raises(numba.TypingError, match=f"{complaint}. .*astype"):
        polyacc.jit(function)(np.ones(3, np.float16))


def scale(a, factor):
    for i in numba.prange(len(a)):
        a[i] *= factor
    return a[0]


def test_numba_itself_refuses_them_as_before():
    half, plain = np.ones(3, np.float16), numba.njit(scale)
    for _ in range(2):
        assert polyacc.jit(scale, target="cpu")(half, 1.0) == 1
        with pytest.raises(NotImplementedError, match="float16"):
            plain(half, 1.0)
    with pytest.raises(numba.TypingError, match="pyobject"):
        plain(np.ones(3, bfloat16), 1.0)
    halved = polyacc.jit(lambda a: a.astype(np.float16), target="cpu")
    with pytest.raises(numba.TypingError, match="returns float16, which numba's `<lambda>` cannot take"):
        numba.njit(lambda a: np.sort(halved(a)))(np.ones(3))
    assert polyacc.jit(lambda a: halved(a)[0])(np.full(3, 0.3)) == np.float16(0.3)
    assert numba.typeof(half).dtype == numba.types.float16


def test_signatures_name_them_and_are_pickled():
    signatures = [numba.float32(numba.types.float16[:], numba.float64), "float32(bfloat16[::1], bfloat16)"]
    function = pickle.loads(pickle.dumps(polyacc.jit(signatures, target="emulate")(scale)))
    assert function(np.ones(3, np.float16), 0.3) == np.float16(0.3)
    assert function(np.full(3, 3, bfloat16), 0.3) == bfloat16(3 * np.float32(bfloat16(0.3)))
    assert "bfloat16" in str(function.signatures[1]) and function.stats.calls == {"emulate": 2}
    with pytest.raises(TypeError, match=r"`a` is array\(float8_e5m2, 1d, C\), not"):
        function(np.ones(3, ml_dtypes.float8_e5m2), 0.3)


def on_threads(a, out):
    sums = np.zeros(len(a), a.dtype)
    for i in numba.prange(len(a)):
        sums[i] = np.exp2(a[i, 0] * 0) + len(str(i)) + a[i].max()
    out[:] = sums + 1
    return sums


def reducing(a, total):
    for i in numba.prange(len(a)):
        total += a[i]


@pytest.mark.filterwarnings("error::numba.NumbaWarning")
@pytest.mark.parametrize("dtype", TYPES[:2])
def test_numbas_threads_take_them_but_do_not_reduce_into_them(dtype):
    a, out = narrow(dtype, 9, 4), np.zeros(9, dtype)
    wanted = cast(2.0 + cast(a, np.float64).max(axis=1), dtype)
    assert_equal(polyacc.jit(on_threads, parallel=True, target="cpu")(a, out), wanted)
    assert_equal(out, cast(cast(wanted, np.float32) + 1, dtype))
    with pytest.raises(numba.TypingError, match=r"a `prange` cannot reduce into an array of b?float16"):
        polyacc.jit(reducing, parallel=True)(a, a[0].copy())


def widen_and_round(a):
    return (a * TABLE[0]).astype(bfloat16)


@pytest.mark.filterwarnings("error::numba.NumbaWarning")
def test_the_cache_tells_the_formats_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("POLYACC_CACHE_DIR", str(tmp_path))
    for hits in (0, 2):
        function = polyacc.jit(widen_and_round, target="cpu", cache=True)
        for a in (cast(floats(9), dtype) for dtype in TYPES[:2]):
            assert_equal(function(a), cast(cast(a, np.float32) * np.float32(TABLE[0]), bfloat16))
        assert (sum(function.stats.cache_hits.values()), function.stats.calls) == (hits, {"cpu": 2})
