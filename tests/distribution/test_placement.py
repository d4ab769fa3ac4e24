"""Where a task runs under `target="auto"`."""

import math

import numpy as np
import pytest

import polyacc
from polyacc.distribution import running
from tests.support.compare import floats

da = pytest.importorskip("dask.array")


def double(a, steps):
    for i in range(len(a)):
        a[i] *= 2


def churn(a, steps):
    for i in range(len(a)):
        for k in range(steps):
            a[i] += math.sin(math.exp(-k))


@pytest.mark.cuda
@pytest.mark.parametrize(("function", "place"), [(double, "cpu"), (churn, "cuda")])
def test_a_task_takes_the_gpu_only_if_that_repays_its_copies(function, place, monkeypatch):
    monkeypatch.setattr(running, "thread_count", lambda: 1)
    a, before = floats(4000), running.LAUNCHED.copy()
    result = polyacc.distribute(polyacc.jit(function), da.from_array(a.copy(), 2000), 200)["a"].compute()
    assert (running.LAUNCHED - before).keys() == {place}
    function(first := a[:3].copy(), 200)
    np.testing.assert_allclose(result[:3], first)
