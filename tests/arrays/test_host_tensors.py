"""Other libraries' arrays in host memory, and `to_device` on a machine with no GPU."""

import gc
import pickle
import weakref

import numba
import numpy as np
import pytest

import polyacc
from tests.support.compare import assert_same, floats
from tests.support.isolation import run_alone, run_without_gpu


@polyacc.jit(target="cpu")
def scale(a, factor=2.0):
    for i in range(a.shape[0]):
        for j in range(a.shape[1]):
            a[i, j] *= factor
    return a


class Tensor:
    def __init__(self, array, place=(1, 0)):
        self.array, self._place = array, place

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._place


class OldTensor(Tensor):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


@pytest.mark.parametrize("kind", [Tensor, OldTensor])
def test_a_tensor_is_changed_in_place_and_then_let_go(kind):
    base, before = floats(6, 8), scale.stats.calls["cpu"]
    expected = base.copy()
    expected[::-2, 1::3] *= 3.0
    tensor = kind(base[::-2, 1::3])
    assert scale(factor=3.0, a=tensor) is tensor
    assert_same(base, expected)
    assert scale.stats.calls["cpu"] == before + 1
    assert scale.explain(tensor, 3.0).kernels
    gone = weakref.ref(tensor.array)
    del tensor
    gc.collect()
    assert gone() is None


def test_an_immutable_tensor_is_never_written():
    immutable = type("Array", (OldTensor,), {"__module__": "jaxlib._jax"})(np.ones((2, 2)))
    with pytest.raises(numba.TypingError, match="readonly"):
        scale(immutable)
    assert (immutable.array == 1).all()


def test_a_tensor_that_cannot_be_used_is_named():
    with pytest.raises(TypeError, match=r"scale\(\): `a` is neither on the host nor on an NVIDIA GPU"):
        scale(Tensor(np.ones((2, 2)), (10, 0)))
    with pytest.raises(TypeError, match=r"`a` cannot be shared: .*DLPack"):
        scale(Tensor(np.ones((2, 2), "M8[s]")))


def test_pytorch_tensors():
    torch = pytest.importorskip("torch")
    tensor = torch.ones(6, 8, dtype=torch.float64)
    scale(tensor[::2, 1::3], 3.0)
    assert tensor.sum() == 48 + 2 * 9
    with pytest.raises(TypeError, match=r"`a` cannot be shared: .*detach"):
        scale(tensor.requires_grad_())
    with pytest.raises(TypeError, match="`a` is an array of kind 11, of bits 8"):
        scale(torch.ones(2, 2, dtype=torch.float8_e4m3fnuz))


def test_type_errors_of_the_function_and_its_own_keywords_are_left_alone():
    @polyacc.jit
    def count(a, stream):
        a[0] += stream
        raise TypeError("its own")

    for wrap in (np.asarray, Tensor):
        with pytest.raises(TypeError, match="its own"):
            count(wrap(a := np.zeros(1)), stream=5)
        assert a[0] == 5
    with pytest.raises(TypeError, match="not enough arguments"):
        count(Tensor(a))


@pytest.mark.parametrize(
    ("where", "error", "message"),
    [
        ({"device": "cpu"}, TypeError, 'use target="cpu"'),
        ({"device": -1}, ValueError, "numbered from 0"),
        ({"device": True}, TypeError, "number of a GPU"),
        ({"stream": "fast"}, TypeError, "must be a CUDA stream"),
        ({"stream": 7}, ValueError, "no handle"),
    ],
)
def test_a_wrong_place_is_refused(where, error, message):
    for attempt in (polyacc.jit, lambda **w: scale(np.ones((2, 2)), **w), lambda **w: polyacc.to_device([1], **w)):
        with pytest.raises(error, match=message):
            attempt(**where)


def test_a_stream_stays_behind_when_a_function_is_pickled():
    assert pickle.loads(pickle.dumps(polyacc.jit(stream=1 << 20)(scale.py_func)._options)).stream is None


def use_to_device():
    host = floats(4, 5)
    x = polyacc.to_device(host, device=0, stream=0)
    assert polyacc.jit(scale.py_func if hasattr(scale, "py_func") else scale)(x, 3.0) is x
    assert_same(x.copy_to_host(), 3 * host)
    assert (x.shape, x.dtype) == (host.shape, host.dtype) and not hasattr(x, "__cuda_array_interface__")
    assert_same(np.from_dlpack(x), 3 * host)
    with pytest.raises(TypeError, match="array of numbers"):
        polyacc.to_device(["a"])


def test_to_device_needs_no_gpu_and_no_compiler():
    run_without_gpu(use_to_device)
    run_alone(use_to_device, NUMBA_DISABLE_JIT="1")
