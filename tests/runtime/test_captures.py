"""Calls inside the user's stream capture. Each scenario runs on the simulated driver, and on a GPU if there is one."""

import threading
from contextlib import contextmanager

import numpy as np
import pytest

import polyacc
from polyacc.runtime import cuda
from polyacc.runtime.table import MOST_STREAMS
from tests.support.isolation import Log, run_alone, simulate
from tests.support.producers import Block, Described, Packed, context, driver, new_stream

SIZE = 5000
GLOBAL, THREAD_LOCAL, RELAXED = range(3)


class Graph:
    @contextmanager
    def capturing(self, stream, mode=GLOBAL):
        """It fails if the capture has been invalidated."""
        from cuda.bindings.driver import CUstreamCaptureMode

        with context():
            driver("cuStreamBeginCapture", stream, CUstreamCaptureMode(mode))
        try:
            yield self
        finally:
            with context():
                graph = driver("cuStreamEndCapture", stream)
                self._executable = driver("cuGraphInstantiate", graph, 0)
                driver("cuGraphDestroy", graph)

    def replay(self, stream):
        with context():
            driver("cuGraphLaunch", self._executable, stream)

    def destroy(self):
        with context():
            driver("cuGraphExecDestroy", self._executable)


def finish():
    with context():
        driver("cuCtxSynchronize")


def values(array):
    finish()
    return set(array.copy_to_host().tolist())


@polyacc.jit(config={"one_block": False})
def count_up(a, steps):
    b = np.empty_like(a)
    for _ in range(steps):
        for i in range(len(a)):
            b[i] = a[len(a) - 1 - i] + 1
        for i in range(len(a)):
            a[i] = b[len(a) - 1 - i]


@polyacc.jit
def add(x, y):
    for i in range(len(y)):
        y[i] += x[i]


@polyacc.jit
def sum_into(a, out):
    total = 0.0
    for i in range(len(a)):
        total += a[i]
    out[0] += total


def capture_time_loops():
    warm, a, out = new_stream(), polyacc.to_device(np.zeros(SIZE)), polyacc.to_device(np.zeros(1))
    for _ in range(4):
        count_up(a, 40, stream=warm)
    sum_into(a, out)
    count, total = 160, 160 * SIZE
    for mode, stream in (
        (GLOBAL, warm),
        (GLOBAL, new_stream()),
        (THREAD_LOCAL, warm),
        (RELAXED, cuda.PER_THREAD_STREAM),
    ):
        finish()
        with Graph().capturing(stream, mode) as graph, polyacc.profile():
            count_up(a, 40, stream=stream)
            sum_into(a, out, stream=stream)
        assert values(a) == {count}
        for _ in range(2):
            graph.replay(stream)
            count += 40
            total += count * SIZE
        assert (values(a), values(out)) == ({count}, {total})
    assert count_up.stats.calls == {"cuda": 8}


def join_the_capture_of_any_argument():
    stream, forked, ones = new_stream(), new_stream(), Block(np.ones(SIZE))
    x, y = polyacc.to_device(np.ones(SIZE)), Block(np.zeros(SIZE))
    add(x, Described(y, stream=stream))
    finish()
    with Graph().capturing(stream) as graph:
        y.fill_later(ones, stream)
        add(x, Described(y, stream=stream))
        add(Packed(ones), Described(y, stream=stream), stream=stream)
        with context():
            driver("cuEventRecord", event := driver("cuEventCreate", 2), stream)
            driver("cuStreamWaitEvent", forked, event, 0)
        add(x, Described(y, stream=stream), stream=forked)
        add(Described(y, stream=stream), x)
        x.__dlpack__(stream=stream)
    graph.replay(stream)
    assert values(x) == {5} and set(y.read(stream)) == {4}


def refuse_what_would_wait():
    def bump_and_sum(a):
        for i in range(len(a)):
            a[i] += 1
        total = np.random.random() * 0
        for i in range(len(a)):
            total += a[i]
        return total

    def divide(a):
        for i in range(len(a)):
            a[i] /= a[i]

    def settle(a):
        largest = np.inf
        while largest > 1e9:
            a *= 1.0
            largest = a.max()

    def recurrence(a):
        for i in range(1, len(a)):
            a[i] += abs(a[i - 1]) * 0

    def shake(a):
        for i in range(len(a)):
            a[i] += np.random.random() // 2

    stream, host = new_stream(), np.zeros(SIZE)
    a = polyacc.to_device(np.ones(SIZE), stream=stream)
    on_host = polyacc.jit(add.py_func, target="cuda", stream=stream)
    cases = {
        "wait for the result of line": (polyacc.jit(bump_and_sum), a),
        "raises an exception": (polyacc.jit(divide), a),
        "when the loop of line \\d+ ends": (polyacc.jit(settle), a),
        "copy arrays from the GPU to the host, because line": (polyacc.jit(recurrence), a),
        "line \\d+ draws random numbers": (polyacc.jit(shake), a),
        'because it has target="cpu"': (polyacc.jit(divide, target="cpu"), a),
        "`x`, which is in host memory": (add, host, a),
        "its arrays are in host memory": (on_host, np.zeros(SIZE), host),
        "copy_to_host waits": (a.copy_to_host,),
        "to_device of 8 bytes allocates": (lambda: polyacc.to_device(np.ones(1), stream=stream),),
    }
    for function, *args in cases.values():
        function(*args)
    cases["not loaded yet"] = polyacc.jit(add.py_func), a, a
    count_up(a, 1)
    with Graph().capturing(stream) as graph:
        for cause, (function, *args) in cases.items():
            with pytest.raises(polyacc.DeviceError, match=f"cannot be captured.*{cause}"):
                function(*args)
        count_up(a, 1)
    assert values(a) == {2}
    graph.replay(stream)
    assert values(a) == {3} and not host.any()


def work_beside_a_capture():
    stream, a, garbage = new_stream(), polyacc.to_device(np.zeros(SIZE)), polyacc.to_device(np.zeros(SIZE))
    for _ in range(MOST_STREAMS):
        count_up(a, 1, stream=new_stream())
    on_host, host = polyacc.jit(add.py_func, target="cuda"), np.ones(4 * SIZE)
    on_host(np.ones(1), np.ones(1))
    finish()
    with Graph().capturing(stream) as graph:
        del garbage
        on_host(np.ones(4 * SIZE), host)
        (other := threading.Thread(target=on_host, args=(np.ones(2 * SIZE), host[: 2 * SIZE]))).start()
        other.join()
        count_up(a, 1, stream=stream)
    graph.replay(stream)
    assert values(a) == {MOST_STREAMS + 1} and host.sum() == 10 * SIZE


def capture_what_a_general_variant_has_warmed():
    @polyacc.jit
    def shift(x, y, by):
        for i in range(len(y)):
            y[i] += x[i + by]

    stream = new_stream()
    x, y = (polyacc.to_device(array, stream=stream) for array in (np.ones(SIZE), np.zeros(SIZE)))
    shift(x, y, -1)
    shift(x, y, 0)
    with Graph().capturing(stream) as graph:
        shift(x, y, 0)
    graph.replay(stream)
    assert values(y) == {3}


SCENARIOS = (
    capture_time_loops,
    join_the_capture_of_any_argument,
    refuse_what_would_wait,
    work_beside_a_capture,
    capture_what_a_general_variant_has_warmed,
)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_on_the_simulated_driver(scenario):
    simulate(scenario)


@pytest.mark.cuda
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_on_a_gpu(scenario):
    run_alone(scenario)


def lend_scratch_memory_to_graphs():
    stream, a = new_stream(), polyacc.to_device(np.zeros(SIZE))
    count_up(a, 1, stream=stream)

    def captured():
        with Graph().capturing(stream) as graph:
            for _ in range(3):
                count_up(a, 1, stream=stream)
        return graph

    log, first, second = Log(), captured(), captured()
    assert len(log.events("alloc")) == 2
    for _ in range(MOST_STREAMS + 2):  # the tables of `stream` are closed
        count_up(a, 1, stream=new_stream())
    cuda.open_device()._at_exit()
    first.replay(stream)
    second.replay(stream)
    assert values(a) == {MOST_STREAMS + 9}
    first.destroy()
    log = Log()
    for _ in range(5):
        captured().destroy()
    assert not log.events("alloc") and not log.events("error")


def test_a_graph_has_scratch_memory_of_its_own_until_it_is_destroyed():
    simulate(lend_scratch_memory_to_graphs)


def meet_a_spoilt_capture():
    from cuda.bindings import driver as bindings

    stream, a = new_stream(), polyacc.to_device(np.zeros(SIZE))
    count_up(a, 1)
    with context():
        driver("cuStreamBeginCapture", stream, bindings.CUstreamCaptureMode(GLOBAL))
        assert bindings.cuStreamSynchronize(stream)[0]
    with pytest.raises(polyacc.DeviceError, match="invalidated"):
        count_up(a, 1, stream=stream)
    bindings.cuStreamEndCapture(stream)
    with pytest.raises(polyacc.DeviceError, match="legacy default stream"):
        count_up(a, 1)
    assert values(a) == {1}


def test_a_capture_that_cannot_be_joined_is_named():
    """The injected errors are the driver's answers for the legacy stream while a blocking one is captured."""
    calls = ("cuStreamIsCapturing:5", "cuStreamGetCaptureInfo:2")
    simulate(meet_a_spoilt_capture, *(word for call in calls for word in ("--fail", f"{call}:STREAM_CAPTURE_IMPLICIT")))
