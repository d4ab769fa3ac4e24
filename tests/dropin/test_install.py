"""`polyacc.install`, which changes numba for good, and so has a process of its own."""

import os
import pickle
from pathlib import Path
from types import FunctionType

import numba
import numpy as np
import pytest
from numba import guvectorize, njit, stencil, vectorize
from numba.core import decorators
from numba.experimental import jitclass

import polyacc
from polyacc.jit.dispatcher import Function
from tests.support.isolation import run_alone


def double(a):
    for i in range(len(a)):
        a[i] *= 2


def one():
    return 1


class Empty:
    def __init__(self):
        pass


def is_ours(decorated):
    return type(decorated).__module__.startswith("polyacc.")


def of_module(name):
    return FunctionType(one.__code__, {"__name__": name})


def installed():
    njit(cache=True, _dbg_optnone=False)(one)()
    plain = set(Path(os.environ["NUMBA_CACHE_DIR"]).rglob("*.nb?"))
    polyacc.install()
    polyacc.install(target="emulate")

    spellings = (njit, numba.jit, decorators.njit, numba.jit(nopython=True), njit(parallel=True, cache=1, nogil=True))
    assert all(type(each(double)) is Function for each in spellings)
    declared = njit("void(f8[:])", fastmath=True, locals={"unused": numba.int32})(double)
    declared(a := np.ones(9))
    assert declared.stats.calls == {"emulate": 1} and (a == 2).all()
    assert njit(double).targetoptions["boundscheck"] is None  # so that a helper inherits it

    ufuncs = [
        vectorize(lambda x: x + 1),
        vectorize(["f8(f8)"], target="cpu")(lambda x: x + 1),
        guvectorize(["void(f8, f8[:])"], "()->()")(add_one),
        stencil(lambda x: x[0] + 1),
    ]
    for each in ufuncs:
        assert (each(a) == 3).all() and each.stats.calls == {"emulate": 1}
    assert is_ours(guvectorize("()->()")(add_one))

    others = (numba.jit(forceobj=True), njit(no_rewrites=True), njit(exact=True), vectorize([], forceobj=True))
    assert not any(is_ours(each(double)) for each in others)
    with pytest.raises(TypeError, match="already jitted"):
        njit(declared)
    assert not is_ours(jitclass(Empty).class_type.jit_methods["__init__"])

    again = njit(cache=True, _dbg_optnone=False)(one)
    assert again() == 1 and not again.stats.cache_hits
    assert len(set(Path(os.environ["NUMBA_CACHE_DIR"]).rglob("*.nb?")) - plain) == len(plain) == 2

    polyacc.install(only=["a", "b.c"], skip="a.b")
    names = ("a", "a.c", "ab", "a.b", "a.b.c", "b", "b.c")
    assert [name for name in names if is_ours(njit(of_module(name)))] == ["a", "a.c", "b.c"]
    assert pickle.loads(pickle.dumps(declared)) is declared


def add_one(x, out):
    out[0] = x + 1


def test_numbas_decorators_become_ours_and_its_cache_stays_apart(tmp_path):
    run_alone(installed, NUMBA_CACHE_DIR=str(tmp_path), POLYACC_CACHE_DIR=str(tmp_path / "ours"))


@pytest.mark.parametrize(
    ("options", "error"), [({"target": "gpu"}, ValueError), ({"only": "a.py"}, ValueError), ({"skip": [np]}, TypeError)]
)
def test_wrong_arguments_change_nothing(options, error):
    with pytest.raises(error):
        polyacc.install(**options)
    assert not is_ours(njit(double))
