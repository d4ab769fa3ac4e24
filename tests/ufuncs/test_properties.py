"""Random shapes, layouts, types and outputs: each call gives what numba's gives, or raises what it raises.

A nest takes up to a second to compile. So a few calls run as kernels, and many more with their nests interpreted.
"""

import warnings
from collections import Counter

import numba
import numpy as np
import pytest
from numba.np.ufunc import wrappers

import polyacc
from polyacc.ufuncs import offloading
from tests.support.compare import clone

pytestmark = pytest.mark.filterwarnings("ignore:Compilation requested")  # after each TypeError of a lazy ufunc

_DTYPES = ["?", "i1", "u1", "i4", "i8", "u8", "f4", "f8", "f8", "f4", "c16"]
_NUMBERS = [True, 3, -2, 300, 0, 1.5, 0.0, 2j, np.float32(2.5), np.int8(3), np.uint64(7), np.float64(0.5)]


@pytest.fixture(autouse=True)
def strided_outputs(monkeypatch):
    """numba's loop for dense inputs takes the output for dense too, and writes beside one that is not."""

    def general_loop(*args, env):
        wrappers.build_slow_loop_body(*args[:8], args[9], env=env)

    monkeypatch.setattr(wrappers, "build_fast_loop_body", general_loop)


def _mixed(a, b):
    return a * 3 - b


def _added(a, b):
    return a + b


def _weighted(rows, weights, bias, sums, total):
    total[0] = 0
    for i in range(rows.shape[0]):
        sums[i] = bias
        for j in range(len(weights)):
            sums[i] += rows[i, j] * weights[j]
        total[0] += sums[i]


_ELEMENTS = ["u1(u1, u1)", "i4(i4, i4)", "i8(i8, i8)", "f4(f4, f4)", "f8(f8, f8)", "c16(c16, c16)"]
_ROWS = [f"void({t}[:, :], {t}[:], {t}, {t}[:], {t}[:])" for t in ("i4", "f4", "f8")]
_LAYOUT, _CORES = "(m,n),(n),()->(m),()", ["mn", "n", "", "m", ""]
_KINDS = {
    "declared": (lambda by, **options: by.vectorize(_ELEMENTS, **options)(_mixed), 2, ["", "", ""]),
    "lazy": (lambda by, **options: by.vectorize(**options)(_mixed), 2, ["", "", ""]),
    "generalised": (lambda by, **options: by.guvectorize(_ROWS, _LAYOUT, **options)(_weighted), 3, _CORES),
}


def _pick(rng, items):
    return items[rng.integers(len(items))]


def _array(rng, shape, dtype):
    """Of small whole numbers, which every order of summing gets right. It is dense, transposed, strided or reversed."""
    axes = rng.permutation(len(shape)) if rng.random() < 0.4 else np.arange(len(shape))
    steps = [_pick(rng, [1, 1, 1, 1, 2, -1]) for _ in shape]
    memory = rng.integers(0, 9, [shape[axis] * abs(steps[axis]) for axis in axes]).astype(dtype)
    return memory.transpose(np.argsort(axes))[(*(slice(None, None, step) for step in steps), ...)]


def _random_call(rng, inputs, cores):
    loops = [_pick(rng, [0, 1, 2, 2, 3, 3, 3, 4, 4, 5, 5]) for _ in range(rng.integers(4))]
    named, usual = {name: int(rng.integers(1, 4)) for name in "mn"}, _pick(rng, _DTYPES)
    args, kwargs = [], {}

    def array(own, core, dtype):
        shape = [*own, *(named[name] for name in core)]
        if shape and rng.random() < 0.03:
            shape[rng.integers(len(shape))] += 1
        return _array(rng, shape, dtype)

    for core in cores[:inputs]:
        own = [extent if rng.random() < 0.8 else 1 for extent in loops[_pick(rng, [0, 0, 0, 1, 2]) :]]
        args.append(array(own, core, usual if rng.random() < 0.6 else _pick(rng, _DTYPES)))
        args[-1].flags.writeable = rng.random() < 0.9
        if not core and rng.random() < 0.25:
            args[-1] = _pick(rng, _NUMBERS)
    outs = [
        array(loops, core, _pick(rng, ["i8", "f4", "f8", "c16" if usual == "c16" else "f8"])) for core in cores[inputs:]
    ]
    if inputs == 2 and np.ndim(args[0]) and args[0].itemsize > 1 and rng.random() < 0.4:
        outs[0] = _pick(rng, [args[0], args[0][::-1], args[0][...]])
    match rng.integers(6):
        case 0:
            args += outs
        case 1:
            kwargs["out"] = tuple(out if rng.random() < 0.8 else None for out in outs)
        case 2:
            kwargs["out"] = outs[0] if len(outs) == 1 else tuple(outs)
    if rng.random() < 0.2:
        kwargs |= _pick(
            rng, [{"dtype": "f4"}, {"dtype": np.float64}, {"order": "F"}, {"order": "C"}, {"casting": "no"}]
        )
    if inputs == 3 and not kwargs and len(args) == 3 and np.ndim(args[0]) > 2 and args[1].ndim > 1:
        args[:2] = np.moveaxis(args[0], -2, 0), np.moveaxis(args[1], -1, -2)
        kwargs["axes"] = [(0, -1), -2, (), _pick(rng, [0, -1, 7]), ()]
    return args, kwargs


def _random_fold(rng):
    """A method and its arguments."""
    array = _array(rng, [_pick(rng, [0, 1, 2, 2, 3, 3, 3, 4]) for _ in range(rng.integers(4))], _pick(rng, _DTYPES))
    if (method := _pick(rng, ["reduce", "reduce", "accumulate", "outer"])) == "outer":
        return method, [array, _array(rng, rng.integers(1, 4, rng.integers(3)), _pick(rng, _DTYPES))], {}
    choices = {"axis": [0, 1, -1, -1, None, (0, -1)], "dtype": ["f8"], "keepdims": [True], "initial": [5, None]}
    chances = {"axis": 0.7, "dtype": 0.2} | ({"keepdims": 0.3, "initial": 0.3} if method == "reduce" else {})
    return method, [array], {name: _pick(rng, choices[name]) for name in chances if rng.random() < chances[name]}


def _described(value, given):
    """What a caller can see of a result. The strides of axes of one element mean nothing."""
    if isinstance(value, tuple):
        return [_described(each, given) for each in value]
    if isinstance(value, Exception):
        return type(value), str(value)
    strides = [stride for stride, n in zip(value.strides, value.shape, strict=True) if n > 1 and value.size]
    return type(value), value.dtype, value.shape, strides, value.tolist(), any(value is each for each in given)


def _outcome(function, args, kwargs):
    memory = {}
    args, values = clone((tuple(args), tuple(kwargs.values())), memory)
    given = [*args, *values, *(each for value in values if isinstance(value, tuple) for each in value)]
    try:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of casts and overflows
            result = function(*args, **dict(zip(kwargs, values, strict=True)))
    except (TypeError, ValueError, OverflowError, RuntimeError, numba.TypingError) as error:
        result = error
    return _described(result, given), [each.tolist() for each in memory.values()]


def _compare(kind, target, seed, count):
    decorated, inputs, cores = _KINDS[kind]
    ours, theirs, rng = decorated(polyacc, target=target), decorated(numba), np.random.default_rng(seed)
    for _ in range(count):
        args, kwargs = _random_call(rng, inputs, cores)
        actual, expected = _outcome(ours, args, kwargs), _outcome(theirs, args, kwargs)
        has_two_errors = expected[0][0] is OverflowError and len(actual[0]) == 2  # which may come in either order
        assert actual == expected or has_two_errors, (args, kwargs)
    assert ours.types == theirs.types
    return ours


@pytest.fixture
def interpreted(monkeypatch):
    """Counts the calls of nests."""
    calls = Counter()

    def make_function(function, *_):
        def nest(*args):
            calls["nests"] += 1
            return function(*args)

        nest.stats = None
        return nest

    monkeypatch.setattr(offloading, "make_function", make_function)
    return calls


@pytest.mark.parametrize(("kind", "count"), [("declared", 500), ("lazy", 20), ("generalised", 200)])
def test_the_nests_broadcast_cast_and_lay_out_as_numba_does(kind, count, interpreted):
    _compare(kind, "emulate", 1, count)
    assert interpreted["nests"] > count / 4


def _compare_folds(identity, target, seed, count):
    """Only a function that says so may have its elements in any order."""
    signatures, body = ["i8(i8, i8)", "f8(f8, f8)", "c16(c16, c16)"], _mixed if identity is None else _added
    ours = polyacc.vectorize(signatures, identity=identity, target=target)(body)
    theirs, rng = numba.vectorize(signatures, identity=identity)(body), np.random.default_rng(seed)
    for _ in range(count):
        method, *given = _random_fold(rng)
        assert _outcome(getattr(ours, method), *given) == _outcome(getattr(theirs, method), *given), (method, given)
    return ours


@pytest.mark.parametrize("identity", [None, 1, "reorderable"])
def test_the_nests_of_methods_agree_with_numba(identity, interpreted):
    _compare_folds(identity, "emulate", 3, 250)
    assert interpreted["nests"] > 60


def test_a_fold_that_has_an_order_keeps_it_in_kernels(device):
    ours, theirs = polyacc.vectorize(["i8(i8, i8)"], target=device)(_mixed), numba.vectorize(["i8(i8, i8)"])(_mixed)
    args = [_array(np.random.default_rng(0), (9, 40), "i4")]
    assert _outcome(ours.accumulate, args, {}) == _outcome(theirs.accumulate, args, {})
    assert ours.stats.calls == {device: 1}


@pytest.mark.filterwarnings("ignore::polyacc.OffloadWarning")
@pytest.mark.parametrize(("kind", "count"), [("declared", 3), ("generalised", 1)])
def test_kernels_agree_with_numba(kind, count, device):
    assert _compare(kind, device, 2, count).stats.calls[device] >= count / 3


def _slope(a, weights, scale):
    return (a[-1, 0] - a[2, 1]) * weights[1] * scale


def _window(a, b):
    total = 0
    for k in range(-1, 2):
        total += a[k] * b[0]
    return total


@pytest.mark.parametrize("seed", range(2))
def test_stencils_agree_with_numba(seed, device):
    rng = np.random.default_rng(seed)
    function, rank, options = [
        (_slope, 2, {"standard_indexing": ("weights",), "cval": 7}),
        (_window, 1, {"neighborhood": ((-1, 1),)}),
    ][seed % 2]
    ours, dtype = polyacc.stencil(function, target=device, **options), _pick(rng, ["i4", "f4", "f8"])
    theirs = numba.stencil(function, **options)
    shape = rng.integers(4, 9, rank)
    args = [_array(rng, shape, dtype), *([_array(rng, shape, "i1")] if rank == 1 else [np.arange(3.0), 2])]
    kwargs = {"out": _array(rng, shape, "f8")} if rank == 2 else {}
    assert _outcome(ours, args, kwargs) == _outcome(theirs, args, kwargs)
    assert (ours.stats.calls, ours.stats.fallbacks) == ({device: 1}, {})
