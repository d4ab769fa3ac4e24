"""Arguments that are on the GPU: used in place, in order with their streams, and with numba's answer."""

import gc
import pickle
import warnings
import weakref
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numba
import numpy as np
import pytest

import polyacc
from polyacc import to_device
from polyacc.runtime import cuda
from polyacc.runtime.table import MOST_STREAMS
from tests.support.compare import Pair, assert_same, floats
from tests.support.isolation import Log, simulate
from tests.support.producers import Block, Described, OnDevice, Packed, new_stream

on_gpu = pytest.mark.cuda


def in_place(function, kind=Described, stays=lambda array: False, **options):
    """A `Pair` whose polyacc side gets its arrays on the GPU."""
    pair = Pair(function, "cuda", **options)
    pair.jitted = OnDevice(pair.jitted, kind, stays)
    return pair


@polyacc.jit
def axpy(alpha, x, y):
    for i in range(len(y)):
        y[i] += alpha * x[i]


@polyacc.jit
def divide(a, b):
    for i in range(len(a)):
        a[i] /= b[i]


@polyacc.jit
def divide_by_written(a, b):
    """Its divisors cannot be checked beforehand, so it needs a copy."""
    for i in range(len(a)):
        a[i] = a[i] * a[i] / (a[i] * b[i])


def blend(a, b):
    for i in range(a.shape[0]):
        for j in range(a.shape[1]):
            a[i, j] = 2 * a[i, j] + b[i, j]


def running_sum(a, b):
    """Only the first loop is parallel."""
    for i in range(len(a)):
        a[i] = a[i] * b[i]
    for i in range(1, len(a)):
        a[i] += a[i - 1] * a[i - 1]
    for i in range(len(a)):
        a[i] -= b[i]


@on_gpu
@pytest.mark.parametrize("kind", [Described, Packed])
def test_strided_views_are_used_in_place(kind):
    pair, base, other = in_place(blend, kind), floats(12, 18), floats(12, 18, seed=1)
    pair.offloads(base[1::2, ::-3], other[::-2, 2::3])
    pair.offloads(base[2:5, 1:7], np.broadcast_to(other[0, :6], (3, 6)))
    pair.offloads(base[1:4, 1:2], other[:3, 3:4])
    pair.agrees(base[:0, ::2], other[:0, ::2])


@on_gpu
def test_a_fallback_writes_back_only_the_elements_of_a_view():
    pair, base = in_place(blend), floats(12, 18)
    pair.falls_back(base[1:, ::2], base[:-1, ::2], because="overlap")
    pair.falls_back(base[::-3, 1::4][:, :4], base[2::3, ::5], because="overlap")
    pair.offloads(base[:, ::2], base[:, ::2])


@on_gpu
def test_a_product_of_misaligned_views():
    def product(c, a, b):
        for i in range(c.shape[0]):
            for j in range(c.shape[1]):
                for k in range(a.shape[1]):
                    c[i, j] += a[i, k] * b[k, j]

    in_place(product).offloads(*(floats(96 * 96 + 1, seed=k)[1:].reshape(96, 96) for k in range(3)))


@on_gpu
def test_host_code_between_kernels_warns_of_its_copies():
    jitted, a, b = polyacc.jit(running_sum), floats(50) / 8, floats(50, seed=1)
    x, y = to_device(a), to_device(b)
    with pytest.warns(polyacc.OffloadWarning, match=r"copied `a` \(400 bytes\) .* and `a` \(392 bytes\) back.*earlier"):
        jitted(x, y)
    numba.njit(running_sum)(a, b)
    assert_same(x.copy_to_host(), a, 4)
    assert jitted.stats.calls == {"cuda": 1}
    report = " ".join(str(jitted.explain(x, y)).replace("|", " ").split())
    assert "in place" in report and "what is on the GPU of `a` is copied there" in report


@on_gpu
def test_a_trap_leaves_what_numba_leaves_wherever_the_arrays_are():
    def steps(a, b, out):
        n = 0
        while n * n < 9:
            for i in range(len(a)):
                out[i] = a[i] / (b[i] - n)
                a[i] *= 2.0
            n += 1

    pair, a, b, out = in_place(steps), floats(70), floats(70, seed=1) + 10, floats(70, seed=2)
    for on_host in (None, a[0], b[0], out[0]):
        pair.jitted._stays = lambda array, first=on_host: array[0] == first
        assert pair.agrees(a, b, out).calls == {"cuda": 1}
        for step in (0.0, 2.0):
            pair.falls_back(a, np.where(np.arange(70) == 40, step, b), out, because="raise an exception")


@on_gpu
def test_a_solver_with_a_work_array_and_a_log_keeps_its_argument_on_the_gpu():
    def relax(u, limit):
        v, changes = np.zeros_like(u), [1.0]
        while changes[-1] > limit:
            change = 0.0
            for i in range(1, len(u) - 1):
                v[i] = 0.5 * (u[i - 1] + u[i + 1])
                change = max(change, abs(v[i] - u[i]))
            for i in range(1, len(u) - 1):
                u[i] = 0.5 * (u[i] + v[i])
            changes.append(change)
        return changes, v

    jitted, u = polyacc.jit(exact=True)(relax), floats(40)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        result = jitted(x := to_device(u), 0.05)
    assert_same((result[0], result[1].copy_to_host()), numba.njit(relax)(u, 0.05))
    assert_same(x.copy_to_host(), u)
    assert jitted.stats.calls == {"cuda": 1}


@on_gpu
def test_host_code_finds_its_arrays_through_views_tuples_and_lists():
    def indirect(pair, c, choice):
        first, second = pair
        for i in range(len(c)):
            first[i] += 1.0
            second[i] += 2.0
            c[i] += 3.0
        view = (first if choice else second).reshape(2, -1)[1]
        view[0] = view.copy()[1]
        held = [c]
        for i in range(len(c)):
            c[i] *= second[i]
        held[0][0] = held[0][1]

    pair, named = in_place(indirect), namedtuple("Named", "p q")
    for choice in (True, False):
        assert pair.agrees(named(floats(8), floats(8, seed=1)), floats(8, seed=2), choice).calls == {"cuda": 1}


@on_gpu
def test_small_regions_in_a_host_loop_stop_moving_the_array():
    def rows(a):
        for i in range(1, a.shape[0]):
            a[i - 1, 0] = np.delete(a[i - 1], 0)[0]
            for j in range(a.shape[1]):
                a[i, j] += a[i - 1, j]

    in_place(rows).falls_back(floats(40, 40), because="less work than copying")


@on_gpu
def test_results_that_are_arguments_stay_on_the_gpu():
    @polyacc.jit
    def parts(a):
        fresh = np.empty_like(a)
        for i in range(len(a)):
            a[i] += 1.0
            fresh[i] = a[i]
        return a, a[::-2], fresh

    same, part, fresh = parts(x := to_device(np.arange(6.0)))
    assert same is x and type(part) is type(fresh) is polyacc.DeviceArray
    del x, same
    gc.collect()
    assert (part.copy_to_host().tolist(), fresh.copy_to_host().tolist()) == ([6, 4, 2], [1, 2, 3, 4, 5, 6])


@on_gpu
@pytest.mark.parametrize("kind", [Described, Packed])
def test_a_read_only_array_is_read_and_never_written(kind):
    (frozen := floats(30)).flags.writeable = False
    x, y = kind(Block(frozen)), to_device(np.zeros(30))
    axpy(1.0, x, y)
    assert_same(y.copy_to_host(), frozen)
    with pytest.raises(numba.TypingError, match="readonly"):
        axpy(1.0, y, x)
    assert_same(x.block.read(), frozen)


@on_gpu
@pytest.mark.parametrize("kind", [Described, Packed])
def test_a_call_comes_after_its_producer_and_before_that_streams_later_work(kind):
    assert_in_order(kind)


def assert_in_order(kind, **where):
    stream, values, x, y = new_stream(), Block(np.ones(1 << 12)), Block(np.zeros(1 << 12)), Block(np.zeros(1 << 12))
    axpy(0.0, kind(values), kind(y))
    ours = to_device(np.ones(1 << 12))
    x.fill_later(values, stream)
    axpy(2.0, ours, kind(x, stream=stream), **where)
    assert (x.read(stream) == 3.0).all()
    y.fill_later(values, stream)
    axpy(2.0, ours, kind(y, stream=stream), **where)
    assert (y.read() == 3.0).all()


@on_gpu
def test_the_stream_and_the_device_can_be_chosen():
    stream, ones = new_stream(), np.ones(9)
    assert_in_order(Described, stream=stream, device=0)
    chosen = polyacc.jit(target="cuda", stream=stream, device="cuda:0")(axpy.py_func)
    chosen(2.0, ones, y := to_device(ones, stream=stream))
    chosen(2.0, ones, host := ones.copy())
    chosen(2.0, ones, host, stream=0)
    assert (y.copy_to_host()[0], host[0], chosen.stats.calls) == (3.0, 5.0, {"cuda": 3})
    assert y.__cuda_array_interface__["stream"] == stream
    with pytest.raises(ValueError, match="device=99 was asked for, but its arguments are on GPU 0"):
        axpy(1.0, y, y, device=99)
    for attempt in (lambda: to_device(ones, device=99), lambda: axpy(1.0, ones, host, device=99)):
        with pytest.raises(polyacc.DeviceError, match="there is no GPU 99"):
            attempt()


@on_gpu
def test_more_streams_than_are_kept_and_several_threads():
    def work(stream):
        a = to_device(np.full(50, 64.0), stream=stream)
        for chosen in (None, cuda.PER_THREAD_STREAM, None):
            divide(a, two, stream=chosen)
        return a.copy_to_host()[-1]

    two = to_device(np.full(50, 2.0))
    with ThreadPoolExecutor(4) as pool:
        streams = [None] * 8 + [new_stream() for _ in range(MOST_STREAMS + 4)]
        assert set(pool.map(work, streams)) == {8.0}


@on_gpu
@pytest.mark.parametrize("order", "CF")
def test_to_device_speaks_both_protocols(order):
    class OnlyPacked:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    host = np.asarray(floats(3, 4), order=order)
    x = to_device(host)
    assert (x.shape, x.dtype, len(x), x.__dlpack_device__()) == ((3, 4), host.dtype, 3, (2, 0))
    assert x.__cuda_array_interface__["strides"] == host.__array_interface__["strides"]
    for copy in (x, to_device(OnlyPacked(x)), pickle.loads(pickle.dumps(x))):
        assert_same(copy.copy_to_host(), host)
    assert to_device(np.ones((0, 2))).copy_to_host().shape == (0, 2)


@on_gpu
def test_options_hold_for_device_arrays():
    x, y = to_device(np.ones(9)), to_device(np.ones(9))
    declared = polyacc.jit("void(f8, f8[:], f8[:])", nogil=True, parallel=True, strict=True)(axpy.py_func)
    declared(2, x, y=y)
    with pytest.raises(TypeError, match="no signature"):
        declared(2, x, to_device(np.ones(9, np.int32)))
    with pytest.raises(polyacc.OffloadError):
        declared(2, Described(block := Block(np.ones(9)), block.host[1:]), Described(block, block.host[:-1]))
    on_cpu = polyacc.jit(target="cpu")(axpy.py_func)
    with pytest.warns(polyacc.OffloadWarning, match=r'and `y` \(72 bytes\) back, as it has target="cpu"'):
        on_cpu(1.0, x, y)
    with polyacc.profile() as profile:
        axpy(1.0, x, y)
    assert (y.copy_to_host()[0], block.read()[0]) == (5.0, 1.0)
    assert (declared.stats.calls["cuda"], on_cpu.stats.calls) == (1, {"cpu": 1})
    assert [(row.name, row.calls) for row in profile.rows] == [("axpy_kernel_0", 1)]


@on_gpu
@pytest.mark.filterwarnings("ignore::polyacc.OffloadWarning")
def test_host_code_writes_back_only_what_it_changed():
    @polyacc.jit
    def bump(a, step, first):
        with numba.objmode():
            meanwhile()
        for k in range(first, len(a), step):
            a[k] = a[k - 1] + 1
            if a[k] < 0:
                break

    @polyacc.jit
    def between(a):
        a[0] = np.random.randint(7, 8)
        with numba.objmode():
            meanwhile()
        a[-1] = np.random.randint(7, 8)

    x, ones = to_device(np.zeros(2000)), to_device(np.ones(2000))
    meanwhile = lambda: axpy(1.0, ones, x)  # noqa: E731
    between(x)
    assert x.copy_to_host()[[0, 1, -2, -1]].tolist() == [8, 1, 1, 7]
    expected = x.copy_to_host() + 1
    expected[5::3] = expected[4:-1:3] + 1
    bump(x, 3, 5)  # more runs than are copied one by one
    assert_same(x.copy_to_host(), expected)


@on_gpu
def test_questions_about_arguments_and_loops_over_numbers_copy_nothing():
    @polyacc.jit
    def weigh(named, steps, weights=None):
        if weights is not None and named.a is not weights and np.shape(weights) == named.a.shape:
            for step in steps:
                if step > 9:
                    print(step)
                a = named.a
                for i in range(len(a)):
                    a[i] += step * weights[i]

    x = to_device(np.zeros(5))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        weigh(namedtuple("Named", "a")(x), np.arange(4.0), to_device(np.ones(5)))
    assert x.copy_to_host()[0] == 6


@on_gpu
@pytest.mark.filterwarnings("ignore::polyacc.OffloadWarning")
def test_results_that_refer_to_an_argument_have_its_last_values_and_its_protection():
    @polyacc.jit
    def filed(a):
        result = {0: a}
        for i in range(len(a)):
            a[i] += 1.0
        return result

    assert filed(to_device(np.zeros(3)))[0].tolist() == [1, 1, 1]
    (frozen := np.zeros(4)).flags.writeable = False
    part = polyacc.jit(lambda a: np.ascontiguousarray(a)[1:])(Described(Block(frozen), stream=new_stream()))
    interface = part.__cuda_array_interface__
    assert (interface["data"][1], interface["stream"]) == (True, cuda.LEGACY_STREAM)


@on_gpu
def test_a_producer_lives_until_the_work_on_it_is_done():
    stream, y, x = new_stream(), to_device(np.zeros(9)), Packed(Block(np.ones(9)))
    gone = weakref.ref(x)
    axpy(1.0, x, y, stream=stream)
    del x
    assert gone() and y.copy_to_host()[0] == 1
    axpy(1.0, Packed(Block(np.ones(9))), y, stream=stream)
    assert not gone()


@polyacc.jit
def halve(a, times):
    if times:
        for i in range(len(a)):
            a[i] *= 0.5
        halve(a, times - 1)


@on_gpu
@pytest.mark.filterwarnings("ignore::polyacc.OffloadWarning")
def test_a_recursive_function():
    halve(x := to_device(np.full(5, 8.0)), 3)
    assert (x.copy_to_host()[0], halve.stats.calls["cuda"]) == (1, 1)


@on_gpu
def test_recompiling_reaches_the_code_for_device_arrays():
    @polyacc.jit
    def shift(a):
        for i in range(len(a)):
            a[i] += step

    step, x = 1.0, to_device(np.zeros(3))
    shift(x)
    step = 10.0
    shift.recompile()
    shift(x)
    assert x.copy_to_host()[0] == 11.0


@on_gpu
def test_arrays_that_cannot_be_used_are_named():
    x, host = to_device(np.ones(4)), np.ones(4)
    for change, complaint in [
        ({"mask": x}, "has a mask"),
        ({"data": (host.ctypes.data, False)}, "does not point at memory of a GPU"),
        ({"strides": (8, 8)}, "makes no sense"),
        ({"typestr": ">f2"}, "is an array of >f2"),
    ]:
        odd = mock.Mock(spec=[], __cuda_array_interface__=x.__cuda_array_interface__ | change)
        with pytest.raises(TypeError, match=f"axpy\\(\\): `y` .*{complaint}"):
            axpy(1.0, x, odd)
    with pytest.raises(TypeError, match="Pass a tuple"):
        axpy(1.0, x, [x])
    with pytest.raises(TypeError, match="the default of `a` is a DeviceArray"):
        polyacc.jit(lambda a=x: a[0])()
    with pytest.raises(TypeError, match="is a generator"):
        polyacc.jit(lambda a: (yield a[0]))(x)


def chain_calls():
    @polyacc.jit
    def total(a):
        s = 0.0
        for i in range(len(a)):
            s += a[i]
        return s

    size = 1000
    x, y = to_device(np.ones(size)), to_device(np.zeros(size))
    axpy(0.0, x, y), total(y), divide(y, x)
    for kind in (
        lambda array: array,
        lambda array: mock.Mock(spec=[], __cuda_array_interface__=array.__cuda_array_interface__),
    ):
        log, arrays = Log(), (kind(x), kind(y))
        for _ in range(10):
            axpy(1.0, *arrays)
        assert not log.launches()  # they are logged when something waits for them
        result = total(y)
        assert (len(log.launches()) > 10, result % (10 * size)) == (True, 0)
        assert not log.events("alloc") and not log.copies("h2d") and not log.copies("d2d")
        assert log.copies("d2h") == [16]  # the trap flag and the sum
    log = Log()
    divide_by_written(y, x)
    assert (log.launches(), log.copies("d2d")) == (["divide_by_written_kernel_0"], [8 * size])
    log = Log()
    polyacc.jit(error_model="numpy")(divide.py_func)(y, x)
    assert not log.launches() and y.copy_to_host()[0] == 20 and not log.copies("d2d")
    assert not log.events("error")


def remove_each_wait():
    order = cuda.Cuda.order
    assert_in_order(Described)
    for keeps in (
        lambda earlier, later: later != cuda.LEGACY_STREAM,
        lambda earlier, later: later == cuda.LEGACY_STREAM,
    ):
        with mock.patch.object(
            cuda.Cuda, "order", lambda device, *both, keeps=keeps: keeps(*both) and order(device, *both)
        ):
            with pytest.raises(AssertionError):
                assert_in_order(Described)


def chain_and_order():
    chain_calls()
    remove_each_wait()


def test_a_chain_copies_nothing_and_each_wait_is_needed():
    simulate(chain_and_order, "--races")
