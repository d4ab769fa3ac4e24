"""The ways to use `polyacc.jit`, and what it says about the wrong ones."""

import sys
from unittest import mock

import numba
import numpy as np
import pytest

import polyacc
from polyacc.jit.call.variants import WORKER
from tests.support.compare import Pair, floats, offloads
from tests.support.isolation import Log, run_alone, run_without_gpu, simulate


def scale(a, by=2.0):
    """Multiply in place."""
    for i in range(len(a)):
        a[i] *= by


@pytest.mark.parametrize("decorate", [polyacc.jit, polyacc.jit()], ids=["bare", "called"])
def test_it_works_bare_and_called(decorate, monkeypatch):
    monkeypatch.delenv("POLYACC_TARGET", raising=False)
    jitted, a = decorate(scale), np.ones(10)
    assert jitted.signatures == []
    jitted(a, 3.0)
    assert a.tolist() == [3.0] * 10 and jitted.stats.calls == {"numba": 1}
    assert jitted.signatures == [(numba.float64[::1], numba.float64)]
    assert (jitted.py_func, jitted.__name__, jitted.__doc__) == (scale, "scale", "Multiply in place.")


def test_the_environment_gives_the_default_target(monkeypatch):
    monkeypatch.setenv("POLYACC_TARGET", "emulate")
    for jitted, where in ((polyacc.jit(scale), "emulate"), (polyacc.jit(scale, target="cpu"), "cpu")):
        jitted(np.ones(10))
        assert jitted.stats.calls == {where: 1}
    monkeypatch.setenv("POLYACC_TARGET", "tpu")
    with pytest.raises(ValueError, match="POLYACC_TARGET cannot be 'tpu'"):
        polyacc.jit(scale)


@pytest.mark.parametrize(
    "signatures",
    ["void(f8[:], f8)", (numba.float64[:], numba.float64), ["void(f4[:], f4)", numba.void(numba.f8[:], numba.f8)]],
)
def test_declared_signatures_are_compiled_at_once_and_no_others(signatures):
    jitted, a = polyacc.jit(signatures, target="emulate")(scale), np.ones(10)
    assert (numba.float64[:], numba.float64) in jitted.signatures
    jitted(a, 3)
    assert a.tolist() == [3.0] * 10 and jitted.stats.calls == {"emulate": 1}
    for use in (jitted, jitted.explain):
        with pytest.raises(TypeError, match=r"^scale\(\) has no signature.*`a` is array\(int8, 1d, C\), not array"):
            use(np.ones(10, np.int8), 3.0)


def test_defaults_and_keywords(target):
    pair = Pair(scale, target).offloads(floats(10)).offloads(by=0.5, a=floats(10))
    assert pair.jitted.explain(floats(10)).kernels and pair.jitted.explain(by=0.5, a=floats(10)).kernels
    assert len(pair.jitted.signatures) == 2


def test_closures_keep_their_own_values():
    def adder(amount, table):
        def add(a):
            for i in range(len(a)):
                a[i] += amount * table[i]

        return add

    for k in (1, 2):
        offloads(adder(k, floats(10, seed=k)), "emulate", floats(10))


def test_star_arguments():
    def combine(out, *inputs):
        for i in range(len(out)):
            out[i] = inputs[0][i] - inputs[1][i]

    args = [floats(10, seed=seed) for seed in range(3)]
    jitted = offloads(combine, "emulate", *args).jitted
    assert jitted.explain(*args).kernels and len(jitted.signatures) == 1


def test_functions_without_a_source_file():
    namespace = {}
    exec("def fill(a):\n    for i in range(len(a)):\n        a[i] = i", namespace)
    offloads(namespace["fill"], "emulate", floats(10))


def test_a_result_that_may_be_none():
    def doubled(a, wanted):
        for i in range(len(a)):
            a[i] *= 2.0
        return a if wanted else None

    assert Pair(doubled, "emulate").offloads(floats(10), True).offloads(floats(10), False)


def test_numba_functions_can_call_it():
    inner = polyacc.jit(scale, target="emulate")
    a = np.ones(10)
    numba.njit(lambda a: inner(a, 4.0))(a)
    assert a.tolist() == [4.0] * 10 and inner.stats.calls == {"emulate": 1}


def test_a_generator_is_left_to_numba():
    @polyacc.jit(target="emulate")
    def squares(a):
        for i in range(len(a)):
            yield a[i] ** 2

    assert list(squares(np.arange(3))) == [0, 1, 4]
    assert [each.reason for each in squares.explain(np.arange(3)).rejections] == ["the function is a generator"]


def test_a_new_size_compiles_nothing(target):
    def multiply(c, a, b):
        for i in range(c.shape[0]):
            for j in range(c.shape[1]):
                for k in range(a.shape[1]):
                    c[i, j] += a[i, k] * b[k, j]

    pair = Pair(multiply, target)
    with mock.patch.object(WORKER, "build", wraps=WORKER.build) as build:
        for n, m, k in ((8, 8, 8), (70, 33, 5), (2, 1, 40), (1, 1, 1)):
            pair.offloads(floats(n, m), floats(n, k, seed=1), floats(k, m, seed=2))
    assert (build.call_count, len(pair.jitted.signatures)) == (1, 1)


@pytest.mark.parametrize(
    "args, options, error, message",
    [
        ((), {"target": "gpu"}, ValueError, "target cannot be 'gpu'. Did you mean `cuda`?"),
        ((), {"target": 3}, ValueError, "target cannot be 3. The choices are auto, cuda, emulate, cpu."),
        ((), {"exakt": True}, TypeError, "polyacc.jit has no option `exakt`. Did you mean `exact`?"),
        ((), {"paralel": True}, TypeError, "polyacc.jit has no option `paralel`. Did you mean `parallel`?"),
        ((), {"exact": "yes"}, TypeError, "`exact` must be True or False, not 'yes'"),
        ((), {"strict": 1}, TypeError, "`strict` must be True or False, not 1"),
        (("cuda",), {}, TypeError, 'Did you mean target="cuda"?'),
        (("void(f9)",), {}, TypeError, "'void(f9)' is neither"),
        ((len,), {}, TypeError, "takes a plain Python function"),
        ((numba.njit(scale),), {}, TypeError, "Pass its `py_func`."),
    ],
)
def test_a_wrong_option_is_named(args, options, error, message):
    with pytest.raises(error) as raised:
        polyacc.jit(*args, **options)
    assert message in str(raised.value) and len(str(raised.value)) < 200


@pytest.mark.parametrize(
    "args, kwargs, message",
    [
        ((np.ones(3), {}), {}, "scale(): `by` is of type dict"),
        ((np.ones(3, object),), {}, "scale(): `a` is an array of object"),
        ((np.ma.ones(3),), {}, "scale(): `a` is of type MaskedArray"),
        ((), {"by": 1.0}, "'a'"),
    ],
)
def test_a_wrong_argument_is_named(args, kwargs, message):
    jitted = polyacc.jit(scale, target="cpu")
    for use in (jitted, jitted.explain):
        with pytest.raises(TypeError) as raised:
            use(*args, **kwargs)
        assert message in str(raised.value) and len(str(raised.value)) < 200


def do_without_a_gpu():
    assert polyacc.device_name() is None
    jitted, a = polyacc.jit(scale, target="cuda"), np.ones(10)
    for _ in range(2):
        with pytest.raises(polyacc.DeviceError, match=r'no usable GPU: .*cuda-bindings.*"cpu".*"emulate".*"auto"'):
            jitted(a)
    assert "domain" in jitted.inspect_scop(a)
    assert "launch scale_kernel_0" in jitted.inspect_schedule(a)
    assert "nvptx64" in jitted.inspect_llvm(a)
    assert ".entry scale_kernel_0" in jitted.inspect_ptx(a)
    assert a.tolist() == [1.0] * 10 and not jitted.stats.calls

    automatic = Pair(scale, "auto")
    assert automatic.agrees(floats(5_000_000)).calls == {"cpu": 1}
    assert ".entry scale_kernel_0" in automatic.jitted.inspect_ptx(a)


def test_without_a_gpu_cuda_is_an_error_and_all_else_works():
    run_without_gpu(do_without_a_gpu)


def leave_cuda_alone():
    offloads(scale, "cpu", floats(10))
    polyacc.jit(scale), polyacc.jit(scale, target="cuda")
    print([name for name in sys.modules if name.startswith(("cuda.", "numba.cuda"))])


def test_importing_and_decorating_do_not_touch_cuda():
    assert run_alone(leave_cuda_alone) == "[]\n"


def oscillate(a):
    for i in range(len(a)):
        a[i] = np.sin(a[i]) * np.exp(a[i])


def choose_by_size():
    places = {"numba": "in numba's loops", "cpu": "on the CPU", "cuda": "on the GPU"}
    pair = Pair(oscillate, "auto")
    for size, where in ((10, "numba"), (200_000, "cuda"), (7500, "cpu"), (10, "numba")):
        log, a = Log(), floats(size)
        assert pair.agrees(a).calls == {where: 1}
        assert log.launches() == ["oscillate_kernel_0"] * (where == "cuda")
        assert f"this call runs {places[where]}" in str(pair.jitted.explain(a))
    assert "H100" in polyacc.device_name()


def test_auto_uses_a_gpu_only_for_large_work():
    simulate(choose_by_size)
