"""Run a function under numba, and under `distribute` with random chunks, and compare the results."""

import inspect
from collections import Counter
from functools import cache

import dask
import dask.array as da
import numba
import numpy as np

import polyacc
from polyacc.distribution import running
from tests.support.compare import assert_same, clone

reference = cache(numba.njit)


def random_chunks(rng, shape, most=4):
    """Uneven ones, now and then of size 0 or 1."""
    cuts = (np.sort(rng.integers(0, extent + 1, rng.integers(0, most))) for extent in shape)
    return tuple(tuple(np.diff([0, *inner, extent]).tolist()) for inner, extent in zip(cuts, shape, strict=True))


def chunked(args, seed):
    """Odd seeds give arrays of one shape the same chunks. With others, some arrays stay NumPy's."""
    rng, made, by_shape = np.random.default_rng(seed), {}, {}

    def one(array):
        if seed % 2 == 0 and made and rng.random() < 0.2:
            return array
        chunks = random_chunks(rng, array.shape)
        return da.from_array(array, chunks=by_shape.setdefault(array.shape, chunks) if seed % 2 else chunks)

    for arg in args:
        if isinstance(arg, np.ndarray) and id(arg) not in made:
            made[id(arg)] = one(arg)
    return [made.get(id(arg), arg) for arg in args]


def computed(value):
    return dask.compute(value, scheduler="synchronous")[0]


def as_arrays(value):
    return (
        tuple(map(as_arrays, value))
        if isinstance(value, tuple)
        else None
        if value is None
        else np.array(value, order="C")
    )


def agrees(function, args, lazy_args, *, tolerance=200, compute=computed, **kwargs):
    """Returns the tiles that ran in this process, by target."""
    python, before, kept = getattr(function, "py_func", function), Counter(running.LAUNCHED), clone(tuple(args))
    expected = clone(tuple(args))
    returned = reference(python)(*expected, **kwargs)
    lazy = polyacc.distribute(function, *lazy_args, **kwargs)
    assert running.LAUNCHED == before
    results = compute(lazy)
    for name, given, old, new in zip(inspect.signature(python).parameters, lazy_args, kept, expected, strict=False):
        if name in results:
            assert_same(as_arrays(results[name]), as_arrays(new), tolerance)
            assert not isinstance(given, da.Array) or lazy[name].chunks == given.chunks
        elif isinstance(new, np.ndarray):
            assert_same(old, new)
    assert ("return" in results) == (returned is not None)
    if returned is not None:
        actual = as_arrays(results["return"])
        assert_same(actual, _like(as_arrays(returned), actual), tolerance)
    assert_same(tuple(args), kept)
    return Counter(running.LAUNCHED) - before


def _like(expected, actual):
    """numba returns Python's numbers, where a lazy value has the type that numba computed with."""
    if isinstance(expected, tuple):
        return tuple(map(_like, expected, actual))
    return expected if expected is None or expected.ndim else expected.astype(actual.dtype)
