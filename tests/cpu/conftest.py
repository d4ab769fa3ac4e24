"""Other numbers of threads, and other processors than this one."""

import pytest

from polyacc import pipeline, worker
from polyacc.cpu import mapping
from polyacc.jit.call import executor


@pytest.fixture
def threads(monkeypatch):
    """Sets how many threads the pool uses, beyond what numba would allow."""
    return lambda count: monkeypatch.setattr(executor._POOL, "_wanted", lambda: count)


@pytest.fixture
def build_for(monkeypatch):
    """Sets the processor that kernels are mapped for."""

    def in_this_process(_, scop, target, first_kernel, script):
        return pipeline.build(scop, target, first_kernel, True, lambda stage: None)

    monkeypatch.setattr(worker.Worker, "build", in_this_process)
    return lambda processor: monkeypatch.setattr(pipeline, "CpuMapper", lambda: mapping.CpuMapper(processor))
