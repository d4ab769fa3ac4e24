"""New arrays come back where the arguments are, with numba's layout and without crossing the bus."""

import sys
import types
import warnings
from unittest import mock

import numba
import numpy as np
import pytest

import polyacc
from polyacc import DeviceArray, to_device
from polyacc.arrays import dlpack
from polyacc.runtime import cuda
from tests.runtime.test_captures import Graph, finish
from tests.support.compare import assert_same, floats
from tests.support.isolation import Log, run_without_gpu, simulate
from tests.support.producers import Block, Described, Packed, fetched, new_stream

TABLE = np.arange(3.0)


@polyacc.jit
def doubled(x):
    out = np.empty(len(x))
    for i in range(len(x)):
        out[i] = 2 * x[i]
    return out


def views(a):
    out = np.empty(a.shape)
    for i in range(a.shape[0]):
        for j in range(a.shape[1]):
            out[i, j] = a[i, j] + i
    return out.T, [out[1:], out[:0]], out[::-1, 1]


def made_on_the_host(a):
    np.random.random()
    noise = np.random.random(len(a)) * 0
    for i in range(1, len(a) // 2):
        noise[i] += a[i, 0]
    return noise, np.asfortranarray(np.random.random((3, 2)) * 0), np.array(np.random.random() * 0), np.empty((0, 2))


def in_pieces(a):
    out = np.random.random((2, len(a))) * 0
    first, column = out[0, 1:], out[1, ::350]
    np.random.random()
    for i in range(len(first)):
        first[i] = a[i, 0]
    for i in range(2):
        column[i] = a[i, 1]
    return out, first


@polyacc.jit
def decay(u, steps):
    for _ in range(steps):
        rate = np.random.randint(1, 2) / 2
        u = u + rate * u[::-1]
    return u


def flat(result):
    return [each for item in result for each in flat(item)] if isinstance(result, tuple | list) else [result]


@pytest.mark.cuda
@pytest.mark.parametrize("function", [views, made_on_the_host, in_pieces])
def test_results_have_numbas_layout_and_share_what_its_results_share(function):
    jitted, a = polyacc.jit(function), floats(700, 4)
    expected, actual = flat(numba.njit(function)(a)), flat(jitted(to_device(a)))
    assert jitted.stats.calls == {"cuda": 1} and {each.__dlpack_device__() for each in actual} == {(dlpack.CUDA, 0)}
    for ours, theirs in zip(actual, expected, strict=True):
        assert_same(fetched(ours), theirs)
        if np.shares_memory(theirs, expected[0]):
            assert ours._view.address - actual[0]._view.address == theirs.ctypes.data - expected[0].ctypes.data


@pytest.mark.cuda
def test_an_array_that_the_host_can_reach_stays_there():
    @polyacc.jit(target="cuda")
    def filed(x, host, typed, plain):
        kept, both, listed = np.empty(len(x)), np.empty(len(x)), np.empty(len(x))
        typed.append(kept)
        typed.append(both)
        plain.append(listed)
        for i in range(len(x)):
            kept[i], both[i], listed[i], host[i] = x[i], 2 * x[i], 3 * x[i], 4 * x[i]
        return both, plain, host, host[1:], host[:0], TABLE

    host, typed, plain = np.zeros(5), numba.typed.List([np.zeros(1)]), [np.zeros(1)]
    with warnings.catch_warnings(action="ignore"):
        both, same_list, same, *parts = filed(to_device(np.ones(5)), host, typed, plain)
    assert filed.stats.calls == {"cuda": 1} and same is host and same_list is plain
    assert_same([typed[1], both, plain[1], host], [np.full(5, float(k)) for k in (1, 2, 3, 4)])
    assert_same(parts, [host[1:], host[:0], TABLE])
    assert np.shares_memory(both, typed[2]) and np.shares_memory(parts[0], host)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", [Described, Packed])
def test_the_result_for_another_library_is_ready_on_the_default_stream(kind):
    stream, ones, x = new_stream(), Block(np.ones(999)), Block(np.zeros(999))
    x.fill_later(ones, stream)
    result = doubled(kind(x, stream=stream))
    assert type(result) is DeviceArray and result._view.stream == cuda.LEGACY_STREAM
    assert_same(result.copy_to_host(), np.full(999, 2.0))


def library(name, stream, narrows=False):
    """A module that takes arrays by DLPack, and its class of arrays."""

    class Array:
        __module__, device = name, None

        def __init__(self, array):
            self._capsule = array.__dlpack__(stream=stream, max_version=(1, 0))
            self.view = dlpack.view_in(self._capsule, stream, True)
            self.dtype = np.dtype(np.float32) if narrows else self.view.dtype
            self.__cuda_array_interface__ = self.view.interface | ({} if name == "torch" else {"stream": stream})

        is_conj = is_neg = staticmethod(bool)

    module = types.ModuleType(name)
    module.from_dlpack, module.dlpack = Array, module
    module.cuda = types.SimpleNamespace(current_stream=lambda _: types.SimpleNamespace(cuda_stream=stream))
    return mock.patch.dict(sys.modules, {name: module}), Array


def follow_each_library():
    backwards = polyacc.jit(lambda x: (x + 1.0)[::-1])
    for name in ("cupy", "torch", "jax"):
        imported, Array = library(name, stream := new_stream())
        doubled(x := to_device(np.ones(999)))
        with imported, warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            y, log = Array(x), Log()
            for _ in range(3):
                y = doubled(y)
            assert type(y) is Array and y.view.stream == stream and "doubled_kernel_0" not in log.launches()[1:]
            assert_same(to_device(y).copy_to_host(), np.full(999, 8.0))
            result = backwards(y)
            assert_same(to_device(result).copy_to_host(), np.full(999, 9.0))
        assert type(result) is (DeviceArray if name == "torch" else Array)
        assert ["negative stride" in str(each.message) for each in warned] == [True] * (name == "torch")
    imported, Array = library("jax", new_stream(), narrows=True)
    with imported, pytest.warns(polyacc.OffloadWarning, match="would lose bits"):
        assert type(doubled(Array(x))) is DeviceArray


def chain_without_the_bus():
    expected = floats(5000)
    u = to_device(expected)
    for steps in (3, 3, 3, 40):
        finish()
        log, u = Log(), doubled(decay(u, steps))
        assert not log.launches()  # they are logged when something waits for them
        finish()
        assert len(log.launches()) == steps + 1 and not log.events("copy")
        expected = 2 * decay.py_func(expected, steps)
    assert not log.events("alloc") + log.events("free") + log.events("error")
    assert_same(u.copy_to_host(), expected)


def return_from_a_capture():
    x = to_device(np.ones(5000), stream=(stream := new_stream()))
    grid = polyacc.jit(lambda x: np.logspace(0, 1, len(x)))
    decay(doubled(x), 2), grid(x)
    with Graph().capturing(stream) as graph:
        y = decay(doubled(x), 4)
        with pytest.raises(polyacc.DeviceError, match="host code makes one of its results"):
            grid(x)
    others = [to_device(np.zeros(5000), stream=stream) for _ in range(6)]
    graph.replay(stream)
    assert_same(y.copy_to_host(), np.full(5000, 2 * 1.5**4))
    graph.destroy()
    others += [to_device(np.zeros(5000), stream=stream) for _ in range(6)]
    assert y.copy_to_host()[0] == 2 * 1.5**4 and not any(each.copy_to_host().any() for each in others)


def on_the_simulated_driver():
    chain_without_the_bus()
    return_from_a_capture()
    follow_each_library()
    with warnings.catch_warnings(action="ignore"):
        result = polyacc.jit(doubled.py_func, target="cpu")(to_device(np.ones(4)))
    assert (result.__dlpack_device__(), result.copy_to_host()[0]) == ((dlpack.CUDA, 0), 2.0)


def test_chains_captures_and_libraries():
    simulate(on_the_simulated_driver)


def return_device_arrays_on_the_host():
    a = floats(5, 4)
    actual = flat(polyacc.jit(views)(to_device(a)))
    assert {type(each) for each in actual} == {DeviceArray}
    assert_same(list(map(fetched, actual)), flat(numba.njit(views)(a)))
    assert type(doubled(doubled(actual[-1]))) is DeviceArray and type(doubled(a[0])) is np.ndarray


def test_one_script_runs_without_a_gpu():
    run_without_gpu(return_device_arrays_on_the_host)
