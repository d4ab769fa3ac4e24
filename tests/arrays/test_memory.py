"""The memory of device arrays: dropping never waits, loops reuse it, and running out of it loses nothing."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import polyacc
from polyacc import to_device
from polyacc.arrays import dlpack
from polyacc.runtime import cuda
from polyacc.runtime.memory import ANYWHERE, MOST_SPARE_BLOCKS, MemoryPool
from tests.arrays.test_results import doubled
from tests.support.compare import offloads
from tests.support.isolation import Log, recorded_warnings, simulate
from tests.support.producers import Block, Described, context, driver, new_stream

MEMORY = 8 << 20
LARGE = MEMORY * 3 // 10 // 8
"""Three arrays of so many elements fit, and four do not."""


def drop_behind_queued_work():
    doubled(to_device(np.ones(9)))
    x, others = to_device(np.ones(1000)), new_stream()
    log, address, y = Log(), x._view.address, doubled(x)
    del x
    elsewhere, here = polyacc.zeros(1000, stream=others), polyacc.zeros(1000)
    assert elsewhere._view.address != here._view.address == address
    assert not log.launches() + log.events("free")
    assert not elsewhere.copy_to_host().any() and (y.copy_to_host() == 2).all()


def drop_under_a_consumer():
    stream, copy = new_stream(), Block(np.zeros(500))
    for export in (lambda a: a.__cuda_array_interface__, lambda a: a[1:].__dlpack__(stream=stream)):
        export(x := to_device(np.ones(500)))
        with context():
            driver("cuMemcpyDtoDAsync", copy.address, x._view.address, x.nbytes, stream)
        del x
        for _ in range(2):
            log = Log()
            for _ in range(10):
                export(to_device(np.zeros(500)))
        assert (copy.read(stream) == 1).all() and not log.events("alloc")


def loop_steadily():
    stream = new_stream()
    foreign = Described(Block(np.ones(999)), stream=stream)
    steps = {
        "large arrays": doubled,
        "a stream for the call": lambda u: doubled(u, stream=stream),
        "the thread's stream": lambda u: doubled(u, stream=cuda.PER_THREAD_STREAM),
        "copies": lambda u: to_device(u.copy().copy_to_host()),
        "another library's argument": lambda u: (doubled(foreign), u)[1],
    }
    for name, step in steps.items():
        u = step(step(to_device(np.ones(LARGE))))
        log = Log()
        for _ in range(3):
            u = step(u)
            polyacc.synchronize()
        assert not log.events("alloc") + log.events("free") + log.events("error"), name
        assert u[-1] == (32 if name in list(steps)[:3] else 1)
        del u


def drop_in_threads():
    def work(k):
        u = polyacc.zeros(300, stream=streams[k % 2])
        u.fill(k)
        for _ in range(10):
            cycle = [u := doubled(u)]
            cycle.append(cycle)
        return u[7] / 1024

    streams, thresholds = (None, new_stream()), gc.get_threshold()
    gc.set_threshold(20)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(16))) == list(range(16))
    gc.set_threshold(*thresholds)


def run_out():
    x, second, third = (to_device(np.ones(LARGE)) for _ in range(3))
    with pytest.raises(polyacc.DeviceError, match=r"polyacc.zeros of [\d,]+ bytes failed.*OUT_OF_MEMORY"):
        polyacc.zeros(LARGE)
    with recorded_warnings() as warned:
        y = doubled(x)
    assert y.__dlpack_device__() == (dlpack.CPU, 0) and (y.copy_to_host() == 2).all() and x[0] == 1
    assert ["memory is full" in str(warned[0].message), "in host memory" in str(warned[-1].message)] == [True] * 2
    del second, third
    assert doubled(x).__dlpack_device__() == (dlpack.CUDA, 0) and doubled(y)[5] == 4


def keep_scratch_for_few_points():
    def walks(seeds):
        out = np.empty(len(seeds))
        for i in range(len(seeds)):
            np.random.seed(seeds[i])
            out[i] = np.random.random()
        return out

    offloads(walks, "cuda", np.arange(150))


def use_memory():
    log = Log()
    for scenario in (
        drop_behind_queued_work,
        drop_under_a_consumer,
        loop_steadily,
        drop_in_threads,
        run_out,
        keep_scratch_for_few_points,
    ):
        scenario()
        gc.collect()
        polyacc.synchronize(free=True)
    assert len(log.events("alloc")) == len(log.events("free")) and not log.events("error")


def test_dropping_reusing_and_running_out():
    simulate(use_memory, "--memory", str(MEMORY))


def test_a_pool_does_not_hoard_sizes_that_never_come_again():
    live, numbers = {}, iter(range(1, 10_000))

    def allocate(size):
        live[address := next(numbers)] = size
        return address

    pool = MemoryPool(allocate, live.pop, capacity := 1 << 30)
    for k in range(1, 600):
        size = k * 1001 if k < 400 else capacity // 32 + k * 1001
        pool.lend(pool.reuse(size, k) or pool.grow(size), k if k % 2 else ANYWHERE)
        assert len(live) <= MOST_SPARE_BLOCKS + 1 and sum(live.values()) <= capacity // 8 + 2 * size * 1.25
