"""The decorated functions as numba's users meet them."""

import pickle

import numba
import numpy as np
import pytest

import polyacc
from tests.support.compare import assert_same, floats, integers, offloads
from tests.support.isolation import recorded_warnings

_LARGE = 1 << 18


def ratio(a, b):
    """One over the other."""
    return a // b


def running(row, step, sums):
    total = 0.0
    for i in range(len(row)):
        total += row[i] * step[0]
        row[i] = 0
        sums[i] += total


def slope(a):
    return a[1] - a[-1]


def test_njit_and_prange_stand_in_for_numbas():
    @polyacc.njit(parallel=True, target="cpu")
    def double(a):
        for i in polyacc.prange(len(a)):
            a[i] *= 2

    double(a := floats(999))
    assert_same(a, 2 * floats(999))
    assert double.stats.calls == {"cpu": 1}


def test_it_is_numbas_ufunc_to_all_but_large_calls_on_plain_arrays():
    ours, theirs = (by.vectorize("i8(i8, i8)", identity=1, target="cpu")(ratio) for by in (polyacc, numba))
    for name in ("nin", "nout", "nargs", "types", "identity", "signature", "__name__", "__doc__", "__wrapped__"):
        assert getattr(ours, name) == getattr(theirs, name)
    a, b = integers(-99, 99, _LARGE), integers(-2, 3, _LARGE)
    masked = np.ma.masked_less(a, 0)
    assert_same(
        (ours(7, 2), ours(a[:9], [2]), ours.reduceat(a, [0, 2, 4])[:2]),
        (theirs(7, 2), a[:9] // 2, a[0:4:2] // a[1:4:2]),
    )
    assert (ours(masked, 3).mask == masked.mask).all()
    assert set(ours.stats.calls) == {"numba"} and "too small" in str(ours.explain(a[:9], 2))
    assert_same(ours(a, b), theirs(a, b))  # which divides by zero
    assert ours.stats.calls["cpu"] == 1
    assert [kernel.name for kernel in ours.explain(a, b).kernels] == ["ratio_kernel_0"]


def test_a_wrapper_of_arrays_gets_its_call_offloaded():
    class Wrapper:
        def __array_ufunc__(self, ufunc, method, *args):
            return "wrapped", getattr(ufunc, method)(floats(50), *args[1:])

    ours = polyacc.vectorize(target="emulate")(ratio)
    assert_same(ours(Wrapper(), 0.25), ("wrapped", floats(50) // 0.25))
    assert ours.stats.calls["emulate"] == 1
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        ours(floats(50), 0.0)


def test_what_is_refused_goes_to_numbas_threads_and_is_an_error_if_strict():
    def digits(n):
        return len(str(n))

    numbers = integers(0, 999, 1 << 16)
    threaded = polyacc.vectorize(["i8(i8)"], target="parallel")(digits)
    assert_same(threaded(numbers), np.char.str_len(numbers.astype(str)).astype(np.int64))
    assert threaded.stats.calls == {"numba": 1} and len(threaded.stats.fallbacks) == 1
    with pytest.raises(polyacc.OffloadError, match="`ratio` offloads nothing: elements of the type float16"):
        polyacc.vectorize(["f8(f8, f8)"], strict=True)(ratio)(np.ones(3, "f2"), 1)


def test_a_body_keeps_the_globals_that_numba_compiled_it_with():
    table = np.arange(4.0)
    looked_up = polyacc.vectorize(["f8(i8)"], target="emulate")(lambda k: table[k & 3])
    table += 1
    assert looked_up(np.arange(4)).tolist() == [0, 1, 2, 3]
    assert list(looked_up.stats.fallbacks) == ["it was compiled when its globals had other values"]


def test_a_gufunc_writes_to_inputs_through_casts_and_keeps_the_values_of_outputs():
    def outcome(by, **options):
        decorate = by.guvectorize("void(f8[:], f8[:], f8[:])", "(n),()->(n)", writable_args=("row",), **options)
        function, rows, sums = decorate(running), floats(5, 9, dtype=np.float32), floats(5, 9)
        assert function(rows, 2, sums) is sums
        return function, (rows, sums)

    ours, arrays = outcome(polyacc, target="emulate", exact=True)
    assert_same(arrays, outcome(numba)[1])
    assert ours.stats.calls == {"emulate": 1} and not arrays[0].any() and ours.signature == "(n),()->(n)"


def test_a_body_sees_the_types_of_its_signature_whatever_the_arrays_are():
    def spoil(row, first):
        flat = row.ravel()  # a copy, as the signature does not say that the row is contiguous
        flat[0] = 9
        first[0] = row[0]

    ours = polyacc.guvectorize("void(f8[:], f8[:])", "(n)->()", target="emulate")(spoil)
    assert ours(np.ones((2, 3))).tolist() == [1, 1] and ours.stats.calls == {"emulate": 1}


def test_compiled_code_calls_them_and_fuses_them_into_its_regions():
    floored = polyacc.vectorize(ratio)
    summed = polyacc.guvectorize("(n)->()")(lambda row, total: total.fill(row.sum()))
    sloped = polyacc.stencil(slope)

    def caller(a, out):
        summed(floored(a, 0.125), out)
        return sloped(out)

    offloads(caller, "emulate", floats(9, 20), np.zeros(9))


def test_pickles_keep_the_signatures_and_the_options():
    lazy = polyacc.vectorize(target="emulate")(ratio)
    lazy(np.int8(5), np.int8(2))
    declared = polyacc.guvectorize("void(f8[:], f8[:], f8[:])", "(n),()->(n)", target="emulate")(running)
    for function in (lazy, declared, polyacc.stencil(slope, cval=2.0, target="emulate")):
        copy = pickle.loads(pickled := pickle.dumps(function))
        assert pickle.loads(pickled) is copy and repr(copy) == repr(function)
        assert getattr(copy, "types", None) == getattr(function, "types", None)
    assert copy(np.arange(4.0)).tolist() == [2, 2, 2, 2] and copy.stats.calls == {"emulate": 1}


def test_mistakes_are_named():
    for mistake, error, text in [
        (lambda: polyacc.vectorize(target="gpu")(ratio), ValueError, "Did you mean `cuda`"),
        (lambda: polyacc.vectorize(identity=7)(ratio), ValueError, "Invalid identity"),
        (lambda: polyacc.vectorize()(len), TypeError, "takes a plain Python function"),
        (lambda: polyacc.guvectorize(), TypeError, "one or two positional"),
        (lambda: polyacc.guvectorize("(n),()->(n)", target="emulate")(running)(floats(3), 1), TypeError, "Too few"),
        (lambda: polyacc.stencil("wrap"), numba.NumbaError, "Unsupported mode"),
        (lambda: polyacc.stencil(slope, cvall=1), numba.NumbaError, "Unknown stencil option"),
        (lambda: polyacc.stencil(slope)(floats(3), 1), TypeError, "takes 1 positional"),
        (lambda: polyacc.stencil(slope)(floats(3, 3)), numba.NumbaError, "must return a scalar"),
    ]:
        with pytest.raises(error, match=text), recorded_warnings():
            mistake()


def differences(row, out):
    out[0] = 0
    for i in range(1, len(row)):
        out[i] = row[i] - row[i - 1]


def test_a_gufunc_reads_the_old_elements_of_its_output():
    ours, rows = polyacc.guvectorize("void(f8[:], f8[:])", "(n)->(n)", target="cpu")(differences), floats(512, 512)
    expected = np.diff(rows, prepend=rows[:, :1])
    assert ours(rows, out=rows) is rows and ours.stats.calls["cpu"] == 1
    assert_same(rows, expected)
