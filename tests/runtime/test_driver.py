"""When a context is opened, which errors end it, and which of several GPUs is used."""

import ctypes
import gc
import os
import sys
import tempfile
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import polyacc
from polyacc.abi.target import Target, TargetKind, TargetPolicy
from polyacc.distribution import running
from polyacc.runtime import cuda
from polyacc.runtime.device import Fault
from polyacc.runtime.driver import Driver
from tests.support.compare import Pair, floats
from tests.support.isolation import in_fork, recorded_warnings, run_alone, simulate
from tests.support.producers import driver

LARGE = 1_100_000


def oscillate(a):
    for i in range(len(a)):
        a[i] = np.sin(np.exp(np.cos(a[i])))


def recurrence(a):
    for i in range(1, len(a)):
        a[i] += abs(a[i - 1])


def has_context():
    from cuda.bindings import driver as bindings

    driver("cuInit", 0)
    return bool(bindings.cuDevicePrimaryCtxGetState(0)[2])


def stay_on_the_cpu():
    with tempfile.TemporaryDirectory() as os.environ["POLYACC_CACHE_DIR"]:
        jitted = polyacc.jit(oscillate, cache=True)
        jitted(np.ones(10))
        jitted.timings(np.ones(10))
        assert polyacc.device_name()
        assert "runs on the GPU" in str(jitted.explain(np.ones(LARGE)))
        assert polyacc.jit(oscillate, target="cuda").explain(np.ones(10)).kernels
        with recorded_warnings(), polyacc.profile():
            polyacc.jit(recurrence, target="cuda")(np.ones(10))
        assert not has_context()

        def in_the_child():
            with recorded_warnings() as warned:
                jitted(np.ones(LARGE))
            assert jitted.stats.calls == {"numba": 1, "cpu": 1} and not warned and not polyacc.device_name()

        assert in_fork(in_the_child)
        assert not has_context()
        jitted(np.ones(LARGE))
        assert jitted.stats.calls == {"numba": 1, "cuda": 1} and has_context()


@pytest.mark.cuda
def test_only_work_on_the_gpu_opens_a_context():
    run_alone(stay_on_the_cpu)


def test_only_work_on_the_simulated_gpu_opens_a_context():
    simulate(stay_on_the_cpu)


def find_no_room_for_a_context():
    assert in_fork(lambda: np.testing.assert_equal(polyacc.to_device(np.ones(3)).__dlpack_device__(), (1, 0)))
    pair = Pair(oscillate, "auto")
    pair.agrees(floats(LARGE))
    pair.agrees(floats(LARGE))
    assert pair.jitted.stats.calls == {"cpu": 2} and not polyacc.device_name()
    assert [("cuDevicePrimaryCtxRetain" in why, n) for why, n in pair.jitted.stats.fallbacks.items()] == [(True, 1)]
    with pytest.raises(polyacc.DeviceError, match="OUT_OF_MEMORY"):
        polyacc.jit(oscillate, target="cuda")(np.ones(10))


def test_a_gpu_without_room_for_a_context_is_left_alone():
    simulate(find_no_room_for_a_context, "--fail", "cuDevicePrimaryCtxRetain:1+:OUT_OF_MEMORY")


@pytest.fixture
def four_gpus():
    """A driver whose GPU k has the addresses from (k + 1) << 40 on, behind bindings that misread the ordinal."""

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_int), ctypes.c_int, ctypes.c_uint64)
    def pointer_attribute(answer, attribute, address):
        answer[0] = (address >> 40) - 1
        return int(attribute != 9 or answer[0] not in range(4))

    functions = {b"cuPointerGetAttribute": ctypes.cast(pointer_attribute, ctypes.c_void_p).value}
    bindings = SimpleNamespace(
        cuInit=lambda flags: (0,),
        cuDeviceGetCount=lambda: (0, 4),
        cuGetProcAddress=lambda name, version, flags: (0, functions[name], 0),
        cuPointerGetAttribute=lambda attribute, address: (0, 0),
        CUresult=lambda status: SimpleNamespace(name=f"ERROR_{status}"),
    )
    with mock.patch.dict(sys.modules, {"cuda.bindings": SimpleNamespace(driver=bindings)}):
        yield Driver()


def test_the_gpu_that_holds_an_address(four_gpus):
    assert [four_gpus.holder_of((k + 1 << 40) + 512) for k in range(4)] == [0, 1, 2, 3]
    with pytest.raises(Fault, match="cuPointerGetAttribute failed with ERROR_1"):
        four_gpus.holder_of(512)


@contextmanager
def machine(*bus_ids, old=()):
    """A process that sees the GPUs at these places on the bus, in this order. Yields those that get a context."""
    opened = []

    def attribute(name, ordinal):
        known = {"PCI_DOMAIN_ID": os.getpid(), "PCI_BUS_ID": bus_ids[ordinal]}
        known["COMPUTE_CAPABILITY_MAJOR"] = 6 if bus_ids[ordinal] in old else 8
        return 0, known.get(name.removeprefix("CU_DEVICE_ATTRIBUTE_"), 0)

    class Names:
        def __getattr__(self, name):
            return name

    bindings = SimpleNamespace(
        cuInit=lambda flags: (0,),
        cuDeviceGetCount=lambda: (0, len(bus_ids)),
        cuDeviceGet=lambda ordinal: (0, ordinal),
        cuDeviceGetName=lambda room, device: (0, b"mock"),
        cuDeviceGetAttribute=attribute,
        cuDeviceTotalMem=lambda device: (0, 1 << 30),
        cuGetProcAddress=lambda name, version, flags: (0, 1, 0),
        cuDevicePrimaryCtxRetain=lambda device: (0, opened.append(bus_ids[device]) or 1),
        CUdevice_attribute=Names(),
    )
    with (
        mock.patch.dict(sys.modules, {"cuda.bindings": SimpleNamespace(driver=bindings)}),
        mock.patch.multiple(cuda, _devices={}, _absent=set(), atexit=mock.Mock()),
    ):
        yield opened


class Worker:
    def gpu(self, *bus_ids, target="cuda", old=()):
        """The one that its tasks use."""
        dask = SimpleNamespace(get_worker=lambda: self)
        with machine(*bus_ids, old=old) as opened, mock.patch.dict(sys.modules, {"distributed": dask}):
            device = running._device(running.Where(TargetPolicy(target), Target(TargetKind.CPU, False), ""))
            assert opened == ([bus_ids[device.ordinal]] if target == "cuda" else [])
            return bus_ids[device.ordinal]


@pytest.mark.parametrize("target", ["cuda", "auto"])
def test_dask_workers_spread_over_the_gpus(target):
    workers, gpus = [Worker() for _ in range(7)], (1, 2, 3) if target == "cuda" else (4, 5, 6)
    for _ in range(2):
        assert [worker.gpu(*gpus, target=target) for worker in workers] == [*gpus, *gpus, gpus[0]]
    del workers[1]
    gc.collect()
    assert Worker().gpu(*gpus, target=target) == gpus[1]


def test_dask_workers_that_number_the_gpus_differently():
    workers, views = [Worker() for _ in range(4)], [(12, 13, 11), (11, 12, 13), (12, 11, 13), (11,)]
    assert [worker.gpu(*view) for worker, view in zip(workers, views, strict=True)] == [12, 11, 13, 11]


def test_dask_workers_pass_over_a_gpu_that_is_too_old():
    workers = [Worker() for _ in range(3)]
    assert [worker.gpu(21, 22, 23, old={21}) for worker in workers] == [22, 23, 22]


@pytest.mark.parametrize("status", [226, 700, 721, 810, 911])
def test_a_sticky_error_loses_the_device(four_gpus, status):
    for passing in (1, 2, 701, 900):
        four_gpus.fault("cuLaunchKernel", passing)
    assert not four_gpus.lost
    four_gpus.fault("cuLaunchKernel", status)
    assert four_gpus.lost == f"cuLaunchKernel failed with ERROR_{status}"
