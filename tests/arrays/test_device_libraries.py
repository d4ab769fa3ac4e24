"""Real CuPy and PyTorch arrays on a real GPU. `make gpu-check` runs these where the libraries are installed."""

import warnings

import numpy as np
import pytest

import polyacc
from tests.arrays.test_narrow_arrays import use_pytorch
from tests.runtime.test_captures import count_up

pytestmark = pytest.mark.cuda
SIZE = 1 << 22


@polyacc.jit
def axpy(alpha, x, y):
    for i in range(len(y)):
        y[i] += alpha * x[i]


@pytest.fixture(autouse=True)
def no_copies():
    with warnings.catch_warnings():
        warnings.simplefilter("error", polyacc.OffloadWarning)
        yield


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy", reason="CuPy is not installed")


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch cannot use the GPU")
    return torch


def assert_ordered(x, y, **where):
    """Each step reads what the other library has only just queued."""
    before = axpy.stats.calls["cuda"]
    for _ in range(50):
        x += 1
        axpy(1.0, x[::2], y[1::2], **where)
        y[1::2] -= 1
    assert (float(y[1::2].min()), float(y[1::2].max()), float(abs(y[::2]).max())) == (1225, 1225, 0)
    assert axpy.stats.calls["cuda"] == before + 50


@pytest.mark.parametrize("elsewhere", [False, True])
def test_cupy_on_its_own_stream(cupy, elsewhere):
    other = cupy.cuda.Stream(non_blocking=True) if elsewhere else None
    with cupy.cuda.Stream(non_blocking=True):
        assert_ordered(cupy.zeros(SIZE), cupy.zeros(SIZE), stream=other)


@pytest.mark.parametrize("elsewhere", [False, True])
def test_pytorch_on_its_own_stream(torch, elsewhere):
    other = torch.cuda.Stream() if elsewhere else None
    with torch.cuda.stream(torch.cuda.Stream()):
        x, y = (torch.zeros(SIZE, dtype=torch.float64, device="cuda") for _ in range(2))
        assert_ordered(x, y, stream=other, device=x.device)


@polyacc.jit
def following(x):
    return x + 1.0


def assert_results_follow(x):
    y = x
    for _ in range(50):
        y = 2 * following(y / 2)
    assert type(following(y)) is type(x) and (float(y.min()), float(y.max())) == (100, 100)


def test_results_are_cupys(cupy):
    with cupy.cuda.Stream(non_blocking=True):
        assert_results_follow(cupy.zeros(SIZE))


def test_results_are_pytorchs(torch):
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_results_follow(torch.zeros(SIZE, dtype=torch.float64, device="cuda"))


def test_cupy_shares_our_arrays(cupy):
    ours = polyacc.to_device(np.ones(SIZE))
    views = cupy.asarray(ours), cupy.from_dlpack(ours)
    axpy(2.0, np.ones(SIZE), ours)
    assert [float(view.sum()) for view in views] == [3 * SIZE] * 2
    assert {view.data.ptr for view in views} == {ours.__cuda_array_interface__["data"][0]}


def test_pytorch_shares_our_arrays_and_cupys(torch, cupy):
    ours = polyacc.to_device(np.ones(SIZE))
    theirs = torch.from_dlpack(ours)
    axpy(2.0, cupy.ones(SIZE), theirs)
    assert (ours.copy_to_host() == 3).all()


def test_the_last_gpu(cupy):
    with cupy.cuda.Device(cupy.cuda.runtime.getDeviceCount() - 1):
        assert_ordered(cupy.zeros(SIZE), cupy.zeros(SIZE))


diffuse = polyacc.jit(count_up.py_func)
"""Its temporary is scratch memory, and its loop would be replayed from graphs of our own."""


@polyacc.jit
def total(a):
    result = 0.0
    for i in range(len(a)):
        result += a[i]
    return result


@pytest.mark.parametrize("mode", ["global", "thread_local", "relaxed"])
def test_pytorch_captures_calls(torch, mode):
    x, y = (torch.zeros(SIZE, dtype=torch.float64, device="cuda") for _ in range(2))
    for _ in range(4):
        diffuse(x, 100)
    axpy(0.0, x, y)
    assert total(y) == 0
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode=mode):
        x.zero_()
        diffuse(x, 100)
        with pytest.raises(polyacc.DeviceError, match="wait for the result"):
            total(x)
        axpy(1.0, x * 2, y)
    assert float(y.max()) == 0
    for _ in range(3):
        graph.replay()
    assert (float(y.min()), float(y.max())) == (600, 600)


def test_pytorch_captures_a_call_with_one_of_our_arrays(torch):
    x, y = polyacc.to_device(np.ones(SIZE)), torch.zeros(SIZE, dtype=torch.float64, device="cuda")
    axpy(0.0, x, y)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        axpy(2.0, x, y)
    graph.replay()
    graph.replay()
    assert (float(y.min()), float(y.max())) == (4, 4)


@pytest.mark.parametrize("non_blocking", [False, True])
def test_cupy_captures_calls(cupy, non_blocking):
    with cupy.cuda.Stream(non_blocking=non_blocking) as stream:
        x = cupy.zeros(SIZE)
        for _ in range(4):
            diffuse(x, 100)
        x += 1
        stream.begin_capture()
        diffuse(x, 100)
        x += 1
        graph = stream.end_capture()
        graph.launch(stream)
        graph.launch(stream)
        assert (float(x.min()), float(x.max())) == (603, 603)


def test_the_legacy_stream_is_refused_while_cupy_captures_a_blocking_one(cupy):
    x = polyacc.to_device(np.zeros(SIZE))
    diffuse(x, 1)
    stream = cupy.cuda.Stream()
    stream.begin_capture()
    try:
        with pytest.raises(polyacc.DeviceError, match="legacy default stream"):
            diffuse(x, 1)
        diffuse(x, 2, stream=stream)
    finally:
        graph = stream.end_capture()
    graph.launch(stream)
    assert (x.copy_to_host() == 3).all()


def test_an_array_of_jax_is_read_in_a_capture(cupy, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax", reason="JAX is not installed")
    if jax.default_backend() != "gpu":
        pytest.skip("JAX cannot use the GPU")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, y = jax.numpy.ones(SIZE), cupy.zeros(SIZE)
        axpy(1.0, x, y, stream=stream)
        stream.begin_capture()
        axpy(2.0, x, y, stream=stream)
        graph = stream.end_capture()
        graph.launch(stream)
        assert (float(y.min()), float(y.max())) == (3, 3)


def test_pytorch_tensors_of_16_and_8_bit_floats(torch):
    use_pytorch(torch, "cuda")
    halves = torch.arange(9, device="cuda", dtype=torch.bfloat16)
    assert torch.equal(polyacc.jit(lambda x: (x * 2).astype(x.dtype))(halves), halves * 2)
