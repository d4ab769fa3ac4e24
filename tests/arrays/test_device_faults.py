"""A driver that fails while the arguments are on the GPU."""

import os
from unittest import mock

import numpy as np
import pytest

import polyacc
from polyacc import to_device
from polyacc.abi.target import TargetPolicy
from polyacc.jit.call.state import FunctionState
from polyacc.jit.report.dry_run import dry_run
from polyacc.runtime import cuda
from tests.arrays.test_device_arrays import divide_by_written as divide
from tests.support.isolation import in_fork, recorded_warnings, simulate


def fail(call, when, code):
    os.environ["CUDASIM_FAIL"] = f"{call}:{when}:{code}"
    a, b = to_device(np.full(100, 8.0)), to_device(np.full(100, 2.0))
    if code == 2:
        with recorded_warnings() as warned:
            divide(a, b)
        assert a.copy_to_host()[0] == 4.0 and "memory is full" in str(warned[0].message)
        return
    with pytest.raises(polyacc.DeviceError, match=rf"{call} failed.*device arguments \(`a`, `b`\) are undefined"):
        for _ in range(2):  # the second call does not come through Python
            divide(a, b)
    if code == 700:
        with pytest.raises(polyacc.DeviceError, match="undefined"):
            a.copy_to_host()
    else:
        divide(a := to_device(np.full(100, 8.0)), b)
        assert a.copy_to_host()[0] == 4.0


def fail_each():
    with mock.patch.object(cuda, "usable_device", return_value=None), mock.patch.object(FunctionState, "has_device"):
        compiled, arrays = divide._compiled_for((np.ones(1), np.ones(1)), {})
        assert next(dry_run(compiled, arrays, TargetPolicy.CUDA)).program.binary.kernels  # once, for all the children
    for call in ("cuLaunchKernel", "cuMemcpyDtoDAsync", "cuMemcpyDtoHAsync", "cuMemsetD8Async"):
        assert in_fork(fail, call, 1, 1) and in_fork(fail, call, 2, 1), call
    assert in_fork(fail, "cuStreamSynchronize", 4, 700)
    assert in_fork(fail, "cuMemAlloc", "3+", 2) and in_fork(fail, "cuModuleLoadData", 1, 2)


def test_a_fault_raises_and_a_full_memory_does_not():
    simulate(fail_each)
