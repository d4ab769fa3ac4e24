"""`polyacc.distribute` on a real cluster of two worker processes, with uneven chunks."""

import logging
import os
import signal

import numpy as np
import pytest

from polybench.kernels import blas, stencils
from tests.support.compare import floats

distributed = pytest.importorskip("distributed")

import dask  # noqa: E402
import dask.array as da  # noqa: E402

from tests.support.distributing import agrees  # noqa: E402


def total(a):
    result = 0.0
    for i in range(len(a)):
        result += a[i]
    return result


CASES = {
    "jacobi-2d": (stencils.jacobi_2d, lambda: (8, floats(60, 60), floats(60, 60, seed=1))),
    "heat-3d": (stencils.heat_3d, lambda: (4, floats(20, 20, 20), floats(20, 20, 20, seed=1))),
    "gemm": (blas.gemm, lambda: (1.5, 1.2, floats(40, 50), floats(40, 60, seed=1), floats(60, 50, seed=2))),
    "sum": (total, lambda: (floats(1000),)),
}


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.CRITICAL}
    with (
        # Otherwise the cluster retires a worker for good if it is down again some seconds after it was first lost.
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1 hour"}),
        distributed.LocalCluster(n_workers=2, threads_per_worker=2, processes=True, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


def uneven(args):
    def chunks(extent):
        return (extent // 2, 1, extent // 5, extent - extent // 2 - 1 - extent // 5)

    return [da.from_array(a, chunks=tuple(map(chunks, a.shape))) if isinstance(a, np.ndarray) else a for a in args]


def counts():
    from polyacc.distribution import running

    return running.COMPILED.total(), running.LAUNCHED.total() - running.LAUNCHED["sequential"]


@pytest.mark.parametrize("name", CASES)
def test_workers_give_numbas_answer_and_compile_once(client, name):
    function, arguments = CASES[name]
    before = client.run(counts)
    for _ in range(2):
        here = agrees(function, arguments(), uneven(arguments()), compute=lambda lazy: computed_by(client, lazy))
        assert not here
    grown = [np.subtract(after, before[worker]) for worker, after in client.run(counts).items()]
    assert sum(launched for _, launched in grown) >= 4
    assert all(compiled <= 3 for compiled, _ in grown)


def computed_by(client, lazy):
    return dict(zip(lazy, client.gather(client.compute(list(lazy.values()))), strict=True))


class Killer(distributed.WorkerPlugin):
    """Ends a worker just after it has finished a kernel's task, once for each function."""

    def __init__(self, folder):
        self.folder = folder

    def transition(self, key, start, finish, **details):
        names = set(key[0].split("-")) if (start, finish) == ("executing", "memory") else set()
        for name in names & {"jacobi_2d", "heat_3d", "gemm", "total"}:
            try:
                os.mkdir(os.path.join(self.folder, name))
            except FileExistsError:
                return
            os.kill(os.getpid(), signal.SIGKILL)


def test_a_worker_is_killed_in_the_middle_of_each(client, tmp_path):
    pids = set(client.run(os.getpid).values())
    client.register_plugin(Killer(str(tmp_path)), name="killer")
    for function, arguments in CASES.values():
        args = [arg + 1 for arg in arguments()]  # new keys, so that nothing is remembered
        agrees(function, args, uneven(args), compute=lambda lazy: computed_by(client, lazy))
    assert sorted(os.listdir(tmp_path)) == ["gemm", "heat_3d", "jacobi_2d", "total"]
    client.wait_for_workers(2, timeout=120)
    assert set(client.run(os.getpid).values()) != pids
