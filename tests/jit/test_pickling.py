"""A decorated function arrives whole in another process, however it was made and whatever carries it."""

import copy
import multiprocessing
import pickle
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numba
import numpy as np
import pytest

import polyacc
from polyacc.jit import dispatcher, pickling
from polybench import KERNELS
from tests.support.paths import ROOT, SAMPLES


@polyacc.jit(target="cpu")
def double(a):
    for i in range(len(a)):
        a[i] *= 2
    return a


class Shapes:
    @staticmethod
    @polyacc.jit
    def area(r):
        return 3 * r * r

    @polyacc.jit
    def unbound(self):
        return self + 1


def elsewhere(value):
    """What a process that has never seen the functions in `value` would load."""
    pickled = pickle.dumps(value)
    with mock.patch.dict(dispatcher.Function._memo, clear=True):
        return pickle.loads(pickled)


@pytest.mark.parametrize("function", [double, Shapes.area, Shapes.unbound])
def test_an_importable_function_goes_by_name(function):
    assert elsewhere(function) is function and len(pickle.dumps(function)) < 100


def test_a_module_that_cloudpickle_sends_by_value_takes_its_functions_along():
    cloudpickle = pytest.importorskip("cloudpickle")
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    try:
        assert elsewhere(double) is not double
    finally:
        cloudpickle.unregister_pickle_by_value(sys.modules[__name__])


def test_a_copy_is_the_function_itself():
    local = polyacc.jit(lambda x: x)
    assert copy.copy(local) is local and copy.deepcopy({"f": local})["f"] is local
    assert pickle.loads(pickle.dumps(local)) is local


def test_a_closure_keeps_its_values_defaults_and_options():
    weights = np.arange(3.0)

    @polyacc.jit(target="cpu", strict=True)
    def weigh(a, scale=2.0):
        """Weigh."""
        for i in range(len(a)):
            a[i] = scale * weights[i]

    loaded, a = elsewhere(weigh), np.zeros(3)
    loaded(a)
    assert loaded is not weigh and a.tolist() == [0, 2, 4] and loaded.stats.calls == {"cpu": 1}
    assert (type(loaded), loaded.__doc__, loaded._options) == (type(weigh), "Weigh.", weigh._options)


@pytest.mark.parametrize("first", [0, 1])
def test_functions_that_call_themselves_and_each_other(first):
    @polyacc.jit
    def is_even(n, step=1):
        return True if n == 0 else is_odd(n - step)

    @polyacc.jit
    def is_odd(n):
        return False if n == 0 else is_even(n - 1, 1)

    @polyacc.jit
    def factorial(n):
        return 1 if n < 2 else n * factorial(n - 1)

    assert elsewhere([is_even, is_odd][first])(7) == bool(first)
    assert elsewhere(factorial)(5) == 120


def test_declared_signatures_are_compiled_once_the_helpers_are_whole():
    inner = polyacc.jit("f8(f8)")(lambda x: x + 1)
    between = numba.njit("f8(f8)")(lambda x: inner(x) * 2)
    outer = elsewhere(polyacc.jit("f8(f8)")(lambda x: between(x) + inner(x)))
    assert outer.signatures == [(numba.float64,)] and outer(1) == 6.0
    with pytest.raises(TypeError):
        outer(1j)


def test_an_interrupted_load_leaves_nothing_behind():
    pickled = pickle.dumps(polyacc.jit("f8(f8)")(lambda x: x))
    with mock.patch.dict(dispatcher.Function._memo, clear=True):
        with mock.patch.object(dispatcher.Function, "compile", side_effect=KeyboardInterrupt):
            with pytest.raises(KeyboardInterrupt):
                pickle.loads(pickled)
        assert pickle.loads(pickled).signatures == [(numba.float64,)]


def test_a_pickle_of_the_released_version_loads():
    """It has options, a signature and a schedule. Its Python function goes by name, so it holds no bytecode."""
    gemm, loaded = KERNELS["gemm"], pickle.loads((SAMPLES / "gemm-2.pickle").read_bytes())
    actual, expected = gemm.arguments("MINI"), gemm.arguments("MINI")
    loaded(*actual), gemm.function(*expected)
    assert (actual[2] == expected[2]).all() and loaded.stats.calls == {"cpu": 1} and len(loaded.signatures) == 1
    assert loaded._options.strict and loaded._options.config == {"fusion": False}
    assert loaded.targetoptions["error_model"] == "numpy" and "as scheduled" in str(loaded.explain(*actual))


def test_a_pickle_of_a_later_version_is_refused():
    with mock.patch.object(pickling, "VERSION", 99):
        pickled = pickle.dumps(polyacc.jit(lambda x: x))
    with pytest.raises(pickle.UnpicklingError, match="has version 99"):
        pickle.loads(pickled)


def test_an_executor_with_a_fork_server():
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        assert pool.submit(double, np.ones(2)).result().tolist() == [2, 2]


SCRIPT = """
import joblib, numpy as np, polyacc

@polyacc.jit(target="cpu", nogil=True)
def total(a):
    s = 0.0
    for i in range(len(a)):
        s += a[i]
    return s

def task(a):
    return total(a), total.stats.calls["cpu"]

large = np.ones(300_000)  # joblib hands it over as a read-only memory map
print(joblib.Parallel(2, backend="loky")(joblib.delayed(task)(large) for _ in range(1)))
print(sorted(joblib.Parallel(2, backend="threading")(joblib.delayed(total)(large[:n]) for n in (1, 200_000))))
"""


def test_joblib_with_a_function_of_the_main_script():
    pytest.importorskip("joblib")
    result = subprocess.run([sys.executable, "-c", SCRIPT], cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert result.stdout.splitlines() == ["[(300000.0, 1)]", "[1.0, 200000.0]"], result.stderr
