"""What Python's own tools see of a decorated function: notebooks, introspection and numba."""

import doctest
import inspect
import pydoc
import sys

import numba
import numpy as np
import pytest

import polyacc
from tests.support.isolation import run_alone


@polyacc.jit(target="cpu", nogil=True)
def scale(a: np.ndarray, by: float = 2.0) -> None:
    """Multiply in place.

    >>> scale.__name__
    'scale'
    """
    for i in range(len(a)):
        a[i] *= by


@pytest.mark.parametrize("function", [scale, polyacc.jit(scale.py_func, strict=True)])
def test_it_looks_like_the_function(function):
    plain = scale.py_func
    assert inspect.signature(function) == inspect.signature(plain) and function.__wrapped__ is plain
    for name in ("__name__", "__qualname__", "__module__", "__doc__"):
        assert getattr(function, name) == getattr(plain, name)
    assert inspect.get_annotations(function) == plain.__annotations__
    assert "by: float = 2.0) -> None\n    Multiply in place." in pydoc.plaintext.document(function)


def test_doctest_finds_its_examples():
    assert doctest.testmod(sys.modules[__name__]) == (0, 1)


def test_an_ordinary_call_runs_no_python():
    assert inspect.ismethoddescriptor(type(scale).__call__) and not inspect.isfunction(type(scale).__call__)


@pytest.mark.parametrize("signatures", [(), ("void(f8[:], f8)",), (["void(f8[:], f8)", (numba.f4[:], numba.f4)],)])
def test_disabling_the_jit_gives_plain_python(signatures, monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    options = {"target": "cuda", "strict": True, "cache": True, "parallel": True, "fastmath": True, "nogil": True}
    assert polyacc.jit(*signatures, **options)(scale.py_func) is polyacc.jit(scale.py_func) is scale.py_func


def test_numba_code_calls_it_as_a_value_and_from_its_threads():
    jitted = polyacc.jit(scale.py_func, target="cpu")

    @numba.njit(parallel=True, nogil=True)
    def each_row(function, a):
        for i in numba.prange(len(a)):
            function(a[i], 3.0)

    each_row(jitted, a := np.ones((6, 200_000)))
    polyacc.jit(lambda function, a: function(a, 2.0), target="cpu", strict=True)(jitted, a.ravel())
    assert np.unique(a).tolist() == [6.0] and jitted.stats.calls == {"cpu": 6}


CELL = """
@polyacc.jit(target="cpu", cache=True)
def step(a):
    for i in range(len(a)):
        a[i] = helper(a[i]) {}
"""


def redefine_in_a_notebook():
    from IPython.core.interactiveshell import InteractiveShell

    shell, names = InteractiveShell.instance(), InteractiveShell.instance().user_ns

    def run(cell):
        shell.run_cell(cell, store_history=True).raise_error()

    def result(function):
        function(a := np.ones(4))
        assert set(function.stats.calls) == {"cpu"}
        return a[0]

    def winners(function):
        return next(iter(function.overloads.values())).metadata["polyacc"].choices._winners

    run("import numba, polyacc")
    run("helper = numba.njit(lambda x: x + 1)")
    run(CELL.format("* 10"))
    (first := names["step"]).tune(np.ones(4), budget=0.01)
    assert result(first) == 20 and winners(first)
    run(CELL.format("* 100"))
    assert result(second := names["step"]) == 200 and not winners(second)
    run("helper = numba.njit(lambda x: x + 2)")
    run(CELL.format("* 10"))
    assert result(third := names["step"]) == 30 and not winners(third)
    assert (result(first), result(second)) == (20, 200)
    assert "helper(a[i]) * 100" in str(second.explain(np.ones(4)))
    assert "helper(a[i]) * 10\n" in f"{third.explain(np.ones(4))}\n"
    run("helper = numba.njit(lambda x: x + 1)")
    run(CELL.format("* 10"))
    assert result(again := names["step"]) == 20 and winners(again) and sum(again._cache_hits.values()) == 1


def test_a_function_and_its_helper_are_redefined_in_a_notebook(tmp_path):
    pytest.importorskip("IPython")
    run_alone(redefine_in_a_notebook, POLYACC_CACHE_DIR=str(tmp_path), IPYTHONDIR=str(tmp_path))
