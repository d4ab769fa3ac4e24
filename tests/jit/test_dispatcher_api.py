"""What works on numba's dispatcher works on a decorated function, and `explain` takes whatever a call takes."""

import io

import numba
import numpy as np
import pytest
from numba import prange

import polyacc


def double(a):
    for i in prange(len(a)):
        a[i] *= 2


def test_inspect_llvm_gives_host_code_for_a_signature_and_kernels_for_arguments():
    jitted = polyacc.jit(double, target="emulate")
    assert jitted.inspect_llvm() == {}
    jitted(a := np.ones(9))
    (signature,) = jitted.signatures
    host = jitted.inspect_llvm(signature)
    assert jitted.overloads[signature].fndesc.mangled_name in host and "double_kernel_0" not in host
    assert jitted.inspect_llvm() == jitted.inspect_llvm(None) == {signature: jitted.inspect_llvm(signature=signature)}
    assert "double_kernel_0" in jitted.inspect_llvm(a) and "double_kernel_0" in jitted.inspect_llvm(a=a)


def test_the_other_views_of_the_host_code(capsys):
    jitted = polyacc.jit(double, target="cpu", parallel=True)
    jitted(np.ones(9))
    (signature,) = jitted.signatures
    jitted.inspect_types(file := io.StringIO())
    jitted.parallel_diagnostics()
    assert "a[i] *= 2" in file.getvalue() and "Parallel loop listing" in capsys.readouterr().out
    assert "polyacc_region" in jitted.inspect_asm(signature) and jitted.get_annotation_info()
    assert "pipeline_times" in jitted.get_metadata(signature)


def test_stats_has_numbas_counts_of_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("POLYACC_CACHE_DIR", str(tmp_path))
    first, second, uncached = (polyacc.jit(double, target="cpu", cache=cache) for cache in (True, True, False))
    for jitted in (first, second, uncached):
        jitted(np.ones(9))
    once = {first.signatures[0]: 1}
    assert (first.stats.cache_path, first.stats.cache_hits, first.stats.cache_misses) == (str(tmp_path), {}, once)
    assert (second.stats.cache_hits, second.stats.cache_misses) == (once, {})
    assert (uncached.stats.cache_path, uncached.stats.cache_misses) == (None, once)


def test_explain_after_disable_compile():
    jitted = polyacc.jit(double, target="cpu")
    jitted.compile("void(float64[:])")
    jitted.disable_compile()
    assert jitted.explain(np.ones(9)).kernels
    with pytest.raises(TypeError, match="no signature for these arguments"):
        jitted.explain(np.ones(9, np.float32))


WEEK = np.timedelta64(7, "D")


@pytest.mark.parametrize("span", [np.timedelta64(5, "m"), np.timedelta64("NaT", "s"), np.timedelta64(3, "ns")])
def test_explain_takes_time_spans(span):
    def scale(a, span, pair):
        for i in range(len(a)):
            a[i] *= 2.0
        return 3 * span + WEEK, pair

    report = polyacc.jit(scale, target="cpu").explain(np.ones(300), span, (np.datetime64("2020"), span))
    assert report.kernels and report.flops == 300


def test_explain_takes_an_argument_that_has_to_be_a_literal():
    def scale(a, n):
        numba.literally(n)
        for i in range(len(a)):
            a[i] *= n

    assert polyacc.jit(scale, target="cpu").explain(np.ones(9), 3).kernels
