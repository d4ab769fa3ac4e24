"""A failing driver costs time, and never data."""

import gc
import os
import resource
import sys
import weakref
from collections import Counter
from unittest import mock

import numba
import numpy as np
import pytest

import polyacc
from polyacc.runtime import cuda, memory, staging
from polyacc.runtime.device import Fault
from polyacc.runtime.emulator import Emulator
from tests.support.compare import Pair, assert_same, clone, floats, integers
from tests.support.isolation import Log, in_fork, recorded_warnings, simulate

BINDINGS = "import cuda.bindings.driver"
"""This does not start the driver, and would otherwise take most of the time of each forked child."""
INVALID_VALUE, OUT_OF_MEMORY, ILLEGAL_ADDRESS = 1, 2, 700
OPENING = {
    "cuInit",
    "cuDeviceGetCount",
    "cuDeviceGet",
    "cuDeviceGetName",
    "cuDeviceGetAttribute",
    "cuDeviceTotalMem",
    "cuGetProcAddress",
    "cuDevicePrimaryCtxRetain",
}


def update_both(a, b):
    """Running any part of this twice, or leaving one out, shows in the result."""
    for i in range(len(a)):
        a[i] += b[i]
        b[i] *= 3.0


def sweep(a, b, limit):
    sweeps, largest = 0, 0.0
    while largest < limit:
        for i in range(1, len(a) - 1):
            b[i] += a[i - 1] + a[i + 1] + 1.0
            largest = max(largest, b[i])
        a, b = b, a
        sweeps += 1
    return sweeps, largest


def sweep_arguments(size=100):
    return np.abs(floats(size)), np.abs(floats(size, seed=1)), 20.0


class Subject:
    """A function that is compiled for the GPU without the driver having been started."""

    def __init__(self, function, *args, **options):
        self.jitted, self._args = polyacc.jit(**{"target": "cuda", **options})(function), args
        with mock.patch.object(cuda, "usable_device", return_value=None):
            assert self.jitted.explain(*args).kernels
        self._after = clone(args)
        self._result = numba.njit(function)(*self._after)

    def call(self):
        """Where the call ran, or what it raised. Either it is numba's answer, or the arguments are untouched."""
        args, before = clone(self._args), self.jitted.stats.calls
        try:
            result = self.jitted(*args)
        except (polyacc.DeviceError, polyacc.OffloadError) as error:
            assert_same(args, self._args)
            return type(error)
        assert_same((result, args), (self._result, self._after))
        (where,) = self.jitted.stats.calls - before
        return where


def count_driver_calls(subject):
    """How often a first call makes each driver call. They are counted in a child, so the driver stays unstarted."""
    reading, writing = os.pipe()

    def count():
        log, original = Log(), cuda.Cuda._call
        with mock.patch.object(cuda.Cuda, "_call", autospec=True, side_effect=original) as spy:
            assert subject.call() == "cuda"
        names = [call.args[1] for call in spy.call_args_list] + ["cuLaunchKernel"] * len(log.launches())
        names += ["cuMemsetD8Async", "cuMemcpyDtoHAsync", "cuStreamSynchronize"] * len(log.events("memset"))  # native
        os.write(writing, " ".join(names).encode())

    assert in_fork(count)
    return Counter(os.read(reading, 1 << 16).decode().split())


def survive(subject, name, when, code):
    os.environ["CUDASIM_FAIL"] = f"{name}:{when}:{code}"  # what `cudasim --fail` sets
    log = Log()
    with recorded_warnings() as warned:
        first, second, third = subject.call(), subject.call(), subject.call()
    assert log.events("injected") and not log.events("error")
    assert {warning.category for warning in warned} <= {polyacc.OffloadWarning}
    if name in OPENING:
        assert (first, third) == (polyacc.DeviceError, "cuda")
    elif code == ILLEGAL_ADDRESS:
        assert (second, third) == ("numba", "numba")
        assert len(warned) == 1 and name in str(warned[0].message)
    elif when.endswith("+"):
        assert third == "numba" or name in ("cuCtxPopCurrent", "cuMemAlloc")
    else:
        assert (second, third) == ("cuda", "cuda")
        assert first == "cuda" or name in str(warned[0].message)
        cuda.open_device()._at_exit()
        assert len(log.events("alloc")) == len(log.events("free"))


def fail_each_call():
    tried = set()
    for subject in (Subject(update_both, floats(100), floats(100, seed=1)), Subject(sweep, *sweep_arguments())):
        for name, count in count_driver_calls(subject).items():
            if name == "cuGetProcAddress" or (name in OPENING and name in tried):
                continue  # the bindings use it to find every other function
            faults = [(str(n), INVALID_VALUE) for n in sorted({1, count // 2 + 1, count})]
            if name not in OPENING:
                faults += [(f"{count // 2 + 1}+", OUT_OF_MEMORY), (str(count), ILLEGAL_ADDRESS)]
            for fault in faults:
                assert in_fork(survive, subject, name, *fault), (subject.jitted, name, fault)
            tried.add(name)
    print(*tried)


def test_each_driver_call_fails_in_turn():
    expected = {"cuInit", "cuModuleLoadData", "cuMemAlloc", "cuMemcpyHtoDAsync", "cuLaunchKernel", "cuMemsetD8Async"}
    tried = set(simulate(fail_each_call, first=BINDINGS).split())
    assert tried > expected | {"cuMemcpyDtoHAsync", "cuStreamSynchronize"}


def step_the_middle(a, steps):
    for _ in range(steps):
        for i in range(1, len(a)):
            for j in range(8):
                a[i, j] += 0.5 * a[0, j]
        for j in range(8):
            a[0, j] = a[1, j] * 0.001


def copy_half(a, b):
    for i in range(len(a)):
        for j in range(a.shape[1] // 2):
            b[i, j] = a[i, j]


def ride_out(subject, name, when, code, first):
    """`first` is where the call that meets the fault runs."""
    os.environ["CUDASIM_FAIL"] = f"{name}:{when}:{code}"
    log = Log()
    with recorded_warnings() as warned:
        places = [subject.call(), subject.call()]
    assert log.events("injected") and not log.events("error")
    assert places == [first, first if when.endswith("+") or code == ILLEGAL_ADDRESS else "cuda"]
    assert [name in str(warning.message) for warning in warned] == [True] * (first != "cuda")


def fail_graphs_and_staging():
    """What only saves time is done without. A copy or a launch that fails is a fault like any other."""
    staging.PINNED_BYTES = 1 << 19  # so that each copy has five pieces
    looping = Subject(step_the_middle, floats(3, 8), 600, config={"one_block": False})
    copying = Subject(copy_half, floats(600, 1000), floats(600, 1000, seed=1))
    cases = [
        (looping, "cuda", ["cuGraphCreate", "cuGraphAddKernelNode", "cuGraphInstantiateWithFlags", "cuGraphDestroy"]),
        (looping, "numba", ["cuGraphLaunch", "cuLaunchKernel", "cuStreamSynchronize"]),
        (copying, "cuda", ["cuEventCreate", "cuMemHostAlloc"]),
        (copying, "numba", ["cuEventRecord", "cuEventSynchronize", "cuMemcpy2DAsync"]),
    ]
    for subject, first, names in cases:
        for name in names:
            later = "1" if name in ("cuGraphCreate", "cuGraphInstantiateWithFlags", "cuGraphDestroy") else "2"
            faults = [(later, INVALID_VALUE, first), ("1+", OUT_OF_MEMORY, first)]
            faults += [("1", ILLEGAL_ADDRESS, "numba")] * (subject is copying or first == "numba")
            for fault in faults:
                assert in_fork(ride_out, subject, name, *fault), (name, fault)
    assert in_fork(ride_out, copying, "cuMemcpy2DAsync", "7", INVALID_VALUE, "numba")  # on the way back


def test_each_driver_call_of_graphs_and_staging_fails_in_turn():
    simulate(fail_graphs_and_staging, first=BINDINGS)


def run_short_of_memory():
    pair = Pair(update_both, "cuda")
    with recorded_warnings() as warned:
        for _ in range(2):
            args = floats(800_000), floats(800_000, seed=1)
            after = clone(args)
            pair.jitted(*args), pair.reference(*after)
            assert_same(args, after)
    assert ["CUDA_ERROR_OUT_OF_MEMORY" in str(warning.message) for warning in warned] == [True]
    assert pair.jitted.stats.calls == {"numba": 2}
    for size in (400_000, 410_000):  # the second fits only if the blocks kept from the first are freed
        pair.offloads(floats(size), floats(size, seed=1))

    assert Subject(update_both, floats(800_000), floats(800_000), strict=True).call() is polyacc.OffloadError

    def oscillate(a):
        for i in range(len(a)):
            a[i] = np.sin(np.exp(np.cos(a[i])))

    stats = Pair(oscillate, "auto").agrees(floats(1_100_000))
    assert stats.calls == {"cpu": 1} and "OUT_OF_MEMORY" in str(stats.fallbacks)


def test_running_short_of_memory():
    simulate(run_short_of_memory, "--memory", "8M")


def go_on_after_failed_free():
    pair, log = Pair(update_both, "cuda"), Log()
    for size in range(1000, 9000, 1000):
        pair.offloads(floats(size), floats(size, seed=1))
    assert [event["call"] for event in log.events("injected")] == ["cuMemFree"]


def test_a_failed_free_harms_no_call():
    simulate(go_on_after_failed_free, "--fail", "cuMemFree:1:INVALID_VALUE", "--memory", "1M")


@pytest.mark.parametrize("operation", ["load", "allocate", "upload", "download", "wait"])
def test_a_fault_at_any_point_of_a_resident_loop(operation, sweeping):
    original = getattr(Emulator, operation)
    with mock.patch.object(Emulator, operation, autospec=True, side_effect=original) as spy:
        sweeping.agrees(*sweep_arguments())
    assert spy.call_count
    for doomed in range(1, spy.call_count + (operation != "wait")):  # the last wait follows the results

        def fail(*args, doomed=doomed):
            if spy.call_count == doomed:
                raise Fault("injected")
            return original(*args)

        with mock.patch.object(Emulator, operation, autospec=True, side_effect=fail) as spy:
            assert sweeping.agrees(*sweep_arguments()).fallbacks["the GPU failed: injected"] == 1


@pytest.fixture(scope="module")
def sweeping():
    return Pair(sweep, "emulate")


def test_a_fault_while_an_exception_is_leaving_loses_nothing():
    def divide(a, b, n):
        scale = 1
        while scale < 1000:
            for i in range(len(a)):
                b[i] = a[i] + scale
            a, b, n = b, a, n - 1
            scale += 10 // n

    with mock.patch.object(Emulator, "download", side_effect=Fault("injected")):
        assert Pair(divide, "emulate").agrees(floats(50), floats(50, seed=1), 3).fallbacks["the GPU failed: injected"]


def gather(a, where):
    out = np.empty(len(where))
    for i in range(len(where)):
        out[i] = a[i] / where[i]
    return out


def leak_nothing():
    def footprint():
        gc.collect()
        return np.array([len(gc.get_objects()), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss])

    a, b, limit = sweep_arguments(300)
    for target in ("cuda", "cpu"):
        resident, single = polyacc.jit(target=target)(sweep), polyacc.jit(target=target)(update_both)
        log, references = Log(), sys.getrefcount(a)
        for calls in (500, 10_000):
            before = footprint()
            for k in range(calls):
                a[:], b[:], size = 1.0, 1.0, 10 + k % 200
                resident(a[:size], b[:size], limit) if k % 10 == 0 else single(a[:size], b[:size])
        objects, kilobytes = footprint() - before
        assert objects < 500 and kilobytes < 4000, (target, objects, kilobytes)
        assert sys.getrefcount(a) == references
        assert resident.stats.calls + single.stats.calls == {target: 10_500}
        assert len(log.events("alloc")) - len(log.events("free")) <= memory.MOST_SPARE_BLOCKS


def test_nothing_leaks_over_ten_thousand_calls():
    simulate(leak_nothing)


def test_a_refused_call_lets_go_of_its_arrays():
    def at_the_end(a):
        for i in range(1, len(a)):
            a[i] += abs(a[i - 1])
        if np.random.random() > 1.0:
            for i in range(len(a)):
                a[i] *= 2.0
        return a

    for function, more in ((gather, [integers(0, 2, 50)]), (at_the_end, [])):
        strict, a = polyacc.jit(target="emulate", strict=True)(function), floats(50)
        with pytest.raises(polyacc.OffloadError):
            strict(a, *more)
        alive = weakref.ref(a)
        del a
        gc.collect()
        assert alive() is None
