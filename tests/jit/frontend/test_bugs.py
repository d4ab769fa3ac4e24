"""An exception in any of our own passes ends in numba's code and a `BugWarning`."""

import sys
from unittest import mock

import numba
import numpy as np
import pytest
from numba import prange
from numba.core import types
from numba.extending import intrinsic

import polyacc
from tests.support.compare import Pair, floats
from tests.support.producers import OnDevice


def smooth(a, b):
    for _ in range(3):
        for i in prange(1, len(a)):
            b[i] = a[i] + a[i - 1]
        a, b = b, a
    return a[-1]


def broken(place):
    """`place` is a module of `polyacc.jit`, a colon, and a name in it."""
    module, path = place.split(":")
    *owners, name = path.split(".")
    owner = sys.modules[f"polyacc.jit.{module}"]
    for each in owners:
        owner = getattr(owner, each)
    return mock.patch.object(owner, name, side_effect=KeyError("oops"))


def assert_right(jitted):
    with pytest.warns(polyacc.BugWarning, match="KeyError: 'oops'") as warned:
        assert jitted(np.ones(9), np.ones(9)) == 8
        assert jitted(2 * np.ones(9), 2 * np.ones(9)) == 16
    assert len([each for each in warned if each.category is polyacc.BugWarning]) == 1


@pytest.mark.parametrize(
    ("place", "options"),
    [
        ("frontend.extraction:slice_shapes", {}),
        ("frontend.search:split_statements", {}),
        ("frontend.finder:Finder._weight", {}),
        ("frontend.residency:Residency.host_uses", {"target": "emulate"}),
        ("frontend.numba_pipeline:insert_asks", {"target": "emulate"}),
        ("frontend.extraction:costs", {"target": "auto"}),
        ("frontend.rewrite:_guard", {}),
        ("frontend.parfors:_end_copies_at_cuts", {"parallel": True}),
        ("frontend.region_calls:RegionCall.lower", {}),
        ("frontend.region_calls:chooser", {"target": "auto"}),
        ("call.variants:Program.__init__", {}),
    ],
)
def test_a_bug_leaves_the_function_to_numba(place, options):
    jitted = polyacc.jit(smooth, **{"target": "cpu", **options})
    with broken(place):
        assert_right(jitted)
        assert any(each.bug for each in jitted.explain(np.ones(9), np.ones(9)).rejections)
    assert jitted.stats.calls == {"numba": 2}
    assert ("numba_parallel_for" in jitted.inspect_llvm(jitted.signatures[0])) == ("parallel" in options)


@pytest.mark.parametrize("place", ["frontend.entries:Entries.leave", "call.glue:load", "frontend.attempts:Executor"])
def test_a_bug_in_what_every_function_needs(place):
    with broken(place):
        assert_right(jitted := polyacc.jit(smooth, target="cpu"))
    assert numba.njit(lambda a: jitted(a, a.copy()))(np.ones(9)) == 8


@pytest.mark.parametrize("place", ["cache.host_code:circumstances", "cache.host_code:_entry"])
def test_a_bug_in_the_cache_costs_no_kernel(place, tmp_path, monkeypatch):
    monkeypatch.setenv("POLYACC_CACHE_DIR", str(tmp_path))
    with broken(place):
        assert_right(jitted := polyacc.jit(smooth, target="cpu", cache=True))
    assert jitted.stats.calls == {"cpu": 2}


def test_a_bug_is_not_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("POLYACC_CACHE_DIR", str(tmp_path))
    with broken("frontend.rewrite:_guard"):
        assert_right(polyacc.jit(smooth, target="cpu", cache=True))
    assert Pair(smooth, "cpu", cache=True).agrees(floats(9), floats(9)).calls == {"cpu": 1}


def test_a_bug_within_a_with_block():
    def shifted(a):
        with numba.objmode(shift="float64"):
            shift = float(len(a))
        for i in range(len(a)):
            a[i] += shift

    with broken("frontend.rewrite:_guard"), pytest.warns(polyacc.BugWarning, match="oops"):
        polyacc.jit(shifted, target="cpu")(a := np.zeros(9))
    assert set(a) == {9}


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore::polyacc.OffloadWarning")
def test_after_a_bug_arguments_on_the_gpu_are_fetched():
    with broken("frontend.extraction:Residency"), pytest.warns(polyacc.BugWarning, match="oops"):
        assert OnDevice(polyacc.jit(smooth, target="cuda"))(a := np.ones(9), np.ones(9)) == 8
    assert a[-1] == 4


def test_an_error_that_numba_has_too_is_no_bug():
    @intrinsic
    def unfinished(context):
        def generate(*_):
            raise NotImplementedError("to do")

        return types.none(), generate

    def double(a):
        for i in range(len(a)):
            a[i] *= 2
        unfinished()

    with pytest.raises(NotImplementedError, match="to do"):
        polyacc.jit(double, target="cpu")(np.ones(9))


def test_an_array_can_be_stored_in_a_container():
    def keep(a):
        by_key, by_place, typed = {1: a}, [a, a], numba.typed.List([a])
        for i in range(len(a)):
            a[i] += 1
        by_key[0], by_place[1], typed[0] = a[1:], np.zeros(2), 2 * a
        by_place[:1] = [a[2:]]
        return by_key[0], by_place, typed[0]

    assert Pair(keep, "cpu").agrees(floats(9)).calls == {"cpu": 1}
