"""The generated code is what it was. After a change that is meant to alter it: pytest --update-golden"""

import hashlib
import platform
from importlib.metadata import version

import pytest

import polyacc
import polybench
from polyacc import pipeline
from polyacc.abi.target import Target, TargetKind
from polyacc.codegen import native
from polyacc.cpu import processor
from tests.support.paths import GOLDEN

TOOLS = f"numba {version('numba').rpartition('.')[0]}, islpy {version('islpy')}, {platform.machine()}\n"


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@pytest.fixture
def fixed_processor(monkeypatch):
    """Eight cores with AVX2, whatever this machine has. No machine code is made for it."""
    monkeypatch.setattr(processor.llvm, "get_host_cpu_features", lambda: processor.llvm.FeatureMap(avx=True))
    monkeypatch.setattr(processor.os, "cpu_count", lambda: 8)
    processor.host.cache_clear()
    yield
    processor.host.cache_clear()


@pytest.mark.parametrize("name", polybench.KERNELS)
def test_the_digests_of_polybench(name, golden, monkeypatch, request):
    golden(GOLDEN / "tools.txt", TOOLS, otherwise=pytest.skip)
    benchmark = polybench.KERNELS[name]
    function = polyacc.jit(target="emulate")(benchmark.function)
    compiled, _ = function._compiled_for(benchmark.arguments("MINI"), {})
    request.getfixturevalue("fixed_processor")
    monkeypatch.setattr(native, "host_object", lambda text, *args, **kwargs: text.encode())
    monkeypatch.setattr(pipeline, "emit_ptx", lambda *args: "")
    lines = []
    for number, region in enumerate(compiled.regions):
        for kind in (TargetKind.CUDA, TargetKind.CPU):
            binary = pipeline.build(region.variants.scop, Target(kind, False), 0, True, lambda stage: None)
            parts = {"plan": binary.listing, "kernels": binary.llvm, "host": binary.code.decode()}
            lines += [f"region {number} {kind} {part} {digest(text)}\n" for part, text in parts.items()]
    assert lines
    golden(GOLDEN / "digests" / f"{name}.txt", "".join(lines))
