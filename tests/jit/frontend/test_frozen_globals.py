"""A kernel gives its helpers the globals that numba froze for them."""

import importlib.util
import sys
import warnings
from contextlib import contextmanager

import numba
import numpy as np
import pytest

import polyacc
from polyacc.jit.frontend.frozen_globals import SNAPSHOTS

SOURCE = """
import numba, numpy as np, polyacc, types
from numba.extending import register_jitable

K, TABLE, LARGE = 1.0, np.ones(4), np.ones(200_000)
PAIR = (np.ones(4), 1.0)
settings = types.ModuleType("settings")
settings.scale, settings.inner = 1.0, types.ModuleType("settings.inner")
settings.inner.table = np.ones(4)

def enclosing(table):
    return lambda k: table[k & 3]

ENCLOSED = np.ones(4)
closure = numba.njit(enclosing(ENCLOSED))
array = numba.njit(lambda k: TABLE[k & 3])
in_a_tuple = numba.njit(lambda k: PAIR[0][k & 3])
attribute = numba.njit(lambda k: settings.scale)
nested_attribute = numba.njit(lambda k: settings.inner.table[k & 3])
indirect = numba.njit(lambda k: array(k))
jitable = register_jitable(lambda k: TABLE[k & 3])
by_an_overload = numba.njit(lambda k: jitable(k))
ours = polyacc.jit(lambda k: TABLE[k & 3] * K, target="cpu")
large = numba.njit(lambda k: LARGE[k & 3])
always = numba.njit(lambda k: TABLE[k & 3], inline="always")
inlining = numba.njit(lambda k: always(k))
default = numba.njit(lambda k, table=TABLE: table[k & 3])

@numba.njit(parallel=True)
def parallel(k):
    total = 0.0
    for i in numba.prange(4):
        total += TABLE[i] * K / 4
    return total

@numba.njit(cache=True)
def stored(k):
    if k < 0:
        raise ValueError("negative")
    return TABLE[k & 3] * K

def change():
    global K
    K = settings.scale = 7.0
    for each in (TABLE, LARGE, PAIR[0], ENCLOSED, settings.inner.table):
        each[:] = 7
"""


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """Imports the source anew, as another process would."""
    monkeypatch.setenv("POLYACC_CACHE_DIR", str(tmp_path / "cache"))
    (file := tmp_path / "weights.py").write_text(SOURCE)

    def imported():
        spec = importlib.util.spec_from_file_location("weights", file)
        monkeypatch.setitem(sys.modules, "weights", module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module

    return imported


def applied(weight, target="cpu", **options):
    """The values that a loop gets from the helper, and the statistics of that call."""

    @polyacc.jit(target=target, **options)
    def apply(out):
        for i in range(len(out)):
            out[i] = weight(i)

    apply(out := np.zeros(100))
    return set(out), apply.stats


@contextmanager
def not_cached(reason):
    with pytest.warns(numba.NumbaWarning, match=f"is not cached, because .*{reason}"):
        yield


@pytest.mark.parametrize(
    "name",
    [
        *("array", "closure", "in_a_tuple", "attribute", "nested_attribute"),
        *("indirect", "by_an_overload", "ours", "parallel"),
    ],
)
def test_a_later_change_does_not_reach_a_kernel(imported, name):
    (weight := getattr(module := imported(), name))(0)
    module.change()
    values, stats = applied(weight)
    assert (values, weight(0), stats.calls) == ({1.0}, 1.0, {"cpu": 1})


def test_a_change_between_two_callers(imported, target):
    module = imported()
    for _ in range(2):
        values, stats = applied(module.array, target)
        assert (values, stats.calls) == ({1.0}, {target: 1})
        module.change()


def test_a_large_array_is_not_frozen(imported):
    (module := imported()).large(0)
    module.change()
    values, stats = applied(module.large)
    assert (values, module.large(0), stats.calls) == ({7.0}, 7.0, {"cpu": 1})


@pytest.mark.parametrize(("name", "what"), [("inlining", "`TABLE`"), ("default", "a default of `<lambda>`")])
def test_what_cannot_be_restored_is_left_to_numba(imported, name, what):
    weight = getattr(module := imported(), name)
    assert applied(weight)[1].calls == {"cpu": 1}
    module.change()
    values, stats = applied(weight)
    assert values == {1.0} and f"was compiled when {what} had another value" in next(iter(stats.fallbacks))


@pytest.mark.parametrize("name", ["array", "attribute"])
def test_the_cache_does_not_mix_early_and_late_values(imported, name):
    for is_early, hits in (True, 0), (False, 0), (True, 0), (False, 1):
        weight = getattr(module := imported(), name)
        if is_early:
            weight(0)
        module.change()
        with not_cached("had another value") if is_early else warnings.catch_warnings(action="error"):
            values, stats = applied(weight, cache=True)
        assert (values, stats.calls) == ({1.0 if is_early else 7.0}, {"cpu": 1})
        assert stats.cache_hits.total() == hits


def test_a_helper_from_our_cache_keeps_its_values(imported):
    for _ in range(2):
        (weight := polyacc.jit((module := imported()).array.py_func, cache=True))(0)
    module.change()
    values, stats = applied(weight)
    assert weight.stats.cache_hits and (values, stats.calls) == ({1.0}, {"cpu": 1})


def test_a_helper_from_numbas_cache_is_offloaded_only_with_the_same_values(imported):
    imported().stored(0)
    values, stats = applied(weight := imported().stored)
    assert weight.stats.cache_hits and (values, stats.calls) == ({1.0}, {"cpu": 1})
    (module := imported()).change()
    with not_cached("other values"):
        values, stats = applied(module.stored, cache=True)
    assert values == {module.stored(0)} == {1.0} and "other values" in next(iter(stats.fallbacks))


@pytest.mark.parametrize("name", ["array", "parallel"])
@pytest.mark.parametrize("is_changed", [False, True])
def test_a_helper_that_was_compiled_before_polyacc_was_imported(imported, name, is_changed):
    (weight := getattr(module := imported(), name))(0)
    del SNAPSHOTS[next(iter(weight.overloads.values())).library]
    if is_changed:
        module.change()
    values, stats = applied(weight)
    assert (values, stats.calls) == ({1.0}, {"numba" if is_changed else "cpu": 1})


def test_such_a_helper_whose_global_has_another_type(imported):
    (weight := (module := imported()).array)(0)
    del SNAPSHOTS[next(iter(weight.overloads.values())).library]
    module.TABLE = 1.0
    values, stats = applied(weight)
    assert values == {1.0} and "other values" in next(iter(stats.fallbacks))
