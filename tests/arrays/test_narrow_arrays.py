"""Arrays of 16-bit and 8-bit floats that other libraries own, or that are on the GPU."""

import pickle
from unittest import mock

import numpy as np
import pytest

import polyacc
from polyacc.arrays.device_array import on_host
from tests.arrays.test_host_tensors import Tensor
from tests.support.isolation import run_alone
from tests.support.narrow import TYPES, assert_equal, cast, narrow
from tests.support.producers import Block, Packed


@polyacc.jit(target="cpu")
def scale(a, factor):
    for i in range(len(a)):
        a[i] *= factor
    return a


def scaled(a, factor=0.3):
    return cast(cast(a, np.float64) * factor, a.dtype)


@pytest.mark.parametrize("dtype", TYPES)
def test_dlpack_names_each_format(dtype):
    a = narrow(dtype, 12)
    wanted = a.copy()
    wanted[::3] = scaled(a[::3])
    scale(Tensor(on_host(a[::3])), 0.3)
    assert_equal(a, wanted)
    assert_equal(pickle.loads(pickle.dumps(polyacc.to_device(Tensor(on_host(a))))), wanted)


def use_pytorch(torch, device):
    """Its own casts are the reference, so this needs no `ml_dtypes`."""
    function = polyacc.jit(scale.py_func, target=device)
    for dtype in (torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2):
        tensor = torch.linspace(-9, 9, 600, device=device).to(dtype)
        wanted = tensor.float()
        wanted[1::2] *= 3
        part = tensor[1::2]
        assert function(part, np.float32(3)) is part
        assert torch.equal(tensor.float(), wanted.to(dtype).float())
        back = torch.from_dlpack(on_host(polyacc.to_device(tensor).copy_to_host()))
        assert back.dtype == dtype and torch.equal(back.float(), tensor.float().cpu())
    assert function.stats.calls == {device: 4}


def test_pytorch_tensors_change_in_place():
    use_pytorch(pytest.importorskip("torch"), "cpu")


def without_ml_dtypes():
    bits = np.array([0x3F80, 0x4000, 0x3FC1], np.uint16)
    ours = polyacc.empty(3, "bfloat16")
    ours[...] = bits.view(ours.dtype)
    scale(Tensor(ours), 3.0)
    assert ours.copy_to_host().view(np.uint16).tolist() == [0x4040, 0x40C0, 0x4091] and "of bfloat16" in repr(ours)
    assert polyacc.jit(lambda a: a.copy())(ours).dtype == ours.dtype
    with pytest.raises((TypeError, ValueError)):
        ours.copy_to_host().astype(np.float32)


def test_bfloat16_needs_no_ml_dtypes():
    hide = "import sys, tests.support.narrow; sys.modules['ml_dtypes'] = None"
    run_alone(without_ml_dtypes, first=hide, POLYACC_TARGET="cpu")


@pytest.mark.cuda
@pytest.mark.filterwarnings("error::polyacc.OffloadWarning")
def test_arrays_on_the_gpu_stay_there():
    function = polyacc.jit(scale.py_func, target="cuda")
    for dtype in TYPES[1::2]:
        x = polyacc.to_device(a := narrow(dtype, 300))
        assert function(x, 0.3) is x and x.dtype == dtype
        assert_equal(x, a := scaled(a))
        function(mock.Mock(spec=[], __cuda_array_interface__=x.__cuda_array_interface__, dtype=x.dtype), 0.3)
        assert_equal(x, scaled(a))
        function(Packed(block := Block(a)), 0.3)
        assert_equal(block.read(), a := scaled(a))
    x[::2], x[1] = 0.3, 2.6
    a[::2], a[1] = 0.3, 2.6
    assert x[1] == a[1]
    assert_equal(x.astype(np.float16), cast(a, np.float16))
    assert_equal(polyacc.jit(lambda x: (x * x).astype(x.dtype))(x), cast(cast(a, np.float32) ** 2, a.dtype))
    assert (function.stats.calls, function.stats.fallbacks) == ({"cuda": 6}, {})
