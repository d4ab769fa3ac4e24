"""PolyBench's kernels on every target, and the command that runs them."""

import copy
import functools
import inspect
import json
import subprocess
import sys
from types import SimpleNamespace

import numba
import numpy as np
import pytest

import polyacc
from polybench import KERNELS, cli
from polybench.verify import NEVER_EXACT, TRIVIAL_INPUTS, revealing_arguments, tolerance
from tests.support.paths import ROOT

REFERENCE = ROOT.parent / "shared" / "polybench" / "reference"

needs_reference = pytest.mark.skipif(not REFERENCE.is_dir(), reason="no recorded results of PolyBench/C")
each_kernel = pytest.mark.parametrize("name", KERNELS)


def find_mismatch(benchmark, actual, expected, *, exact):
    """Describe the first array that two calls left different, or return None if they agree."""
    names = inspect.signature(benchmark.function).parameters
    ours, theirs = (dict(zip(names, arguments, strict=True)) for arguments in (actual, expected))
    return tolerance(benchmark, exact=exact).mismatch(ours, theirs)


@functools.cache
def under_numba(name):
    return numba.njit(KERNELS[name].function)


def results_of(function, arguments):
    results = copy.deepcopy(arguments)
    function(*results)
    return results


# The kernels


@pytest.mark.parametrize("target", ["emulate", "cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@each_kernel
def test_generated_code_matches_numba(name, target):
    benchmark = KERNELS[name]
    function = polyacc.jit(benchmark.function, target=target)
    inputs = revealing_arguments(benchmark, "MINI")

    actual, expected = results_of(function, inputs), results_of(under_numba(name), inputs)

    assert function.stats.calls == {target: 1}, function.stats.fallbacks
    assert find_mismatch(benchmark, actual, expected, exact=False) is None


def recorded(name, prefix):
    """The C program's values before ("in") or after ("out") its kernel, by our parameters' names."""
    parameters = inspect.signature(KERNELS[name].function).parameters
    with np.load(REFERENCE / f"{name}.npz") as file:
        return {each: file[f"{prefix}_{each}"][()] for each in parameters if f"{prefix}_{each}" in file}


def assert_reproduces_the_c_program(name, function, *, bit_for_bit):
    arguments, outputs = recorded(name, "in"), recorded(name, "out")
    function(*arguments.values())
    assert outputs
    for parameter, expected in outputs.items():
        tolerance = 0 if bit_for_bit else 1e-5 * abs(expected).max()
        np.testing.assert_allclose(arguments[parameter], expected, rtol=0, atol=tolerance, err_msg=parameter)


@needs_reference
@each_kernel
def test_numba_reproduces_the_c_program(name):
    assert_reproduces_the_c_program(name, under_numba(name), bit_for_bit=True)


@needs_reference
@each_kernel
def test_exact_mode_reproduces_the_c_program(name, device):
    function = polyacc.jit(KERNELS[name].function, target=device, exact=True)
    assert_reproduces_the_c_program(name, function, bit_for_bit=name not in NEVER_EXACT)
    assert function.stats.calls == {device: 1}, function.stats.fallbacks


# Their inputs


def test_the_suite_is_complete():
    assert len(KERNELS) == 30
    assert KERNELS["2mm"].function.__name__ == "two_mm"
    assert KERNELS["jacobi-2d"].function.__name__ == "jacobi_2d"


@needs_reference
@pytest.mark.parametrize("name", [name for name in KERNELS if name != "gramschmidt"])
def test_inputs_are_those_of_the_c_program(name):
    pairs = zip(KERNELS[name].arguments("MINI"), recorded(name, "in").items(), strict=True)
    for actual, (parameter, expected) in pairs:
        np.testing.assert_array_equal(actual, expected, err_msg=parameter, strict=not isinstance(actual, int))


@pytest.mark.parametrize("size", ["MINI", "SMALL", "MEDIUM"])
def test_gramschmidt_has_a_well_conditioned_input(size):
    A, _, _ = KERNELS["gramschmidt"].arguments(size)
    assert A.shape[0] > A.shape[1]
    assert np.linalg.cond(A) < 50


@pytest.mark.parametrize("name", sorted(TRIVIAL_INPUTS))
def test_noise_makes_trivial_inputs_revealing(name):
    inputs = revealing_arguments(KERNELS[name], "MINI")
    results = results_of(under_numba(name), inputs)
    if name == "correlation":
        assert results[2].min() < 0.9
    else:
        assert not np.allclose(results[1], inputs[1], rtol=0.01)


def test_an_unknown_size_is_refused():
    with pytest.raises(ValueError, match="unknown size 'huge': choose from MINI, SMALL"):
        KERNELS["gemm"].arguments("huge")


# Verification


@pytest.mark.parametrize(
    ("name", "factor", "exact", "passes"),
    [
        ("jacobi-1d", 1, True, True),
        ("jacobi-1d", 1 + 1e-15, True, False),
        ("jacobi-1d", 1 + 1e-15, False, True),
        ("jacobi-1d", 1 + 1e-7, False, False),
        ("jacobi-1d", np.nan, False, False),
        ("deriche", 1 + 1e-6, True, True),
        ("deriche", 1 + 1e-3, True, False),
    ],
)
def test_tolerances(name, factor, exact, passes):
    expected, actual = KERNELS[name].arguments("MINI"), KERNELS[name].arguments("MINI")
    actual[1].flat[-1] *= factor
    assert (find_mismatch(KERNELS[name], actual, expected, exact=exact) is None) == passes


def test_a_mismatch_names_the_element():
    benchmark = KERNELS["floyd-warshall"]
    expected, actual = benchmark.arguments("MINI"), benchmark.arguments("MINI")
    actual[0][0, 7] += 1
    message = find_mismatch(benchmark, actual, expected, exact=False)
    assert message == "path[0, 7] is 1000, expected 999 (1 of 3600 elements differ)"


# The command


class FakeJit:
    """Stands in for `polyacc.jit`, to stage failures and save compilations. It interprets the function."""

    def __init__(self):
        self.options = None
        self.called = []
        self.replacements = {}
        self.fallbacks = {}

    def __call__(self, function, **options):
        def call(*arguments):
            self.called.append(function.__name__)
            self.replacements.get(function.__name__, function)(*arguments)

        self.options = options
        place = "numba" if self.fallbacks else options["target"].replace("auto", "cpu")
        kernels = [SimpleNamespace(name=f"{function.__name__}_kernel_{n}", line=10 + n) for n in range(2)]
        call.stats = SimpleNamespace(calls={place: 1}, fallbacks=self.fallbacks)
        call.explain = lambda *arguments: SimpleNamespace(kernels=kernels)
        return call


@pytest.fixture
def jit(monkeypatch):
    fake = FakeJit()
    monkeypatch.setattr(polyacc, "jit", fake)
    monkeypatch.delenv("POLYACC_TARGET", raising=False)
    return fake


@pytest.fixture
def run(capsys):
    def run(*arguments):
        try:
            status = cli.main(["--size", "mini", *map(str, arguments)])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def raising(error):
    def function(*arguments):
        raise error

    return function


def test_a_survey_gives_each_ratio(run, tmp_path):
    status, out, _ = run("jacobi-1d", "--mode", "survey", "--output", tmp_path / "survey.json")
    (kernel,) = json.loads((tmp_path / "survey.json").read_text())["benchmarks"]
    assert status == 0, out
    ours, theirs = (kernel["processes"][name] for name in ("cpu", "numba"))
    assert kernel["ratios"]['speed-up, target="cpu", MINI'] == theirs["MINI"]["seconds"] / ours["MINI"]["seconds"]
    assert kernel["ratios"]['first call, target="cpu"'] == ours["first_seconds"] / theirs["first_seconds"]
    assert all(meaning in out for meaning in kernel["ratios"]) and len(kernel["ratios"]) == 7


def test_a_survey_chooses_its_own_targets(run):
    status, _, err = run("--mode", "survey", "--target", "cpu")
    assert status == 2 and "neither --target nor --exact" in err


@pytest.mark.parametrize("target", ["emulate", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_command_end_to_end(target):
    command = [sys.executable, "-m", "polybench", "gemm", "--size", "MINI", "--target", target, "--exact"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "gemm_kernel_0" in done.stdout
    assert "numba's own loops" not in done.stdout
    assert ("not GPU times" in done.stdout) == (target == "emulate")
    assert done.stdout.endswith("1 of 1 correct.\n")


def test_names_in_any_letter_case_and_order(jit, run):
    status, out, _ = run("TriSolv", "--target", "CPU", "Jacobi-1D", "trisolv", "--exact")
    assert status == 0
    assert jit.options == {"target": "cpu", "exact": True}
    assert "1/2  trisolv" in out
    assert "2/2  jacobi-1d" in out
    assert "trisolv_kernel_0..1" in out
    assert "Ran 2 on the CPU.\nGeometric mean" in out


def test_the_summary_names_the_gpu(jit, run, monkeypatch):
    monkeypatch.setattr(polyacc, "device_name", lambda: "Some Card")
    _, out, _ = run("trisolv", "--target", "cuda")
    assert "Ran 1 on the GPU (Some Card)." in out


def test_a_fallback_is_shown_with_its_cause(jit, run):
    jit.fallbacks["overlapping arguments"] = 1
    status, out, _ = run("trisolv")
    assert status == 0
    assert "ran numba's own loops: overlapping arguments" in out
    assert "Ran 1 as numba's own loops." in out


def test_the_default_target_comes_from_the_environment(jit, run, monkeypatch):
    run("trisolv", "--mode", "trace")
    assert jit.options["target"] == "auto"

    monkeypatch.setenv("POLYACC_TARGET", "emulate")
    run("trisolv", "--mode", "trace")
    assert jit.options["target"] == "emulate"

    monkeypatch.setenv("POLYACC_TARGET", "emulator")
    status, _, err = run("trisolv")
    assert status == 2
    assert "POLYACC_TARGET: unknown target 'emulator': did you mean 'emulate'?" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["colesky"], "unknown kernel 'colesky': did you mean 'cholesky'?"),
        (["jacobi2d"], "did you mean 'jacobi-2d'?"),
        (["fft"], "unknown kernel 'fft': choose from correlation, covariance"),
        (["--size", "larg"], "unknown size 'larg': did you mean 'LARGE'?"),
        (["--target", "metal"], "unknown target 'metal': choose from auto, cuda, emulate, cpu"),
        (["--output", "figures.txt"], "'figures.txt' must end in .json"),
        (["--output", "figures.json", "--mode", "trace"], "nothing for --output to save"),
    ],
)
def test_wrong_options_are_refused_at_once(jit, run, arguments, message):
    status, _, err = run(*arguments)
    assert status == 2
    assert message in err
    assert jit.called == []


def test_failures_do_not_stop_the_run(jit, run, tmp_path):
    jit.replacements = {"seidel_2d": lambda *arguments: None, "atax": raising(RuntimeError("staged"))}
    status, out, _ = run("seidel-2d", "atax", "trisolv", "--output", tmp_path / "figures.json")
    assert status == 1
    assert "MISMATCH" in out
    assert "RuntimeError: staged" in out
    assert out.endswith("1 of 3 correct. Failed: seidel-2d, atax.\n")

    saved = json.loads((tmp_path / "figures.json").read_text())
    assert (saved["format_version"], saved["size"], saved["target"]) == (1, "MINI", "auto")
    assert [each["status"] for each in saved["benchmarks"]] == ["mismatch", "error", "ok"]
    good = saved["benchmarks"][2]
    assert good["kernels"] == {"trisolv_kernel_0": 10, "trisolv_kernel_1": 11}
    assert saved["mean_speedup"] == pytest.approx(good["numba_seconds"] / good["polyacc_seconds"])


def test_an_interrupted_run_keeps_its_figures(jit, run, tmp_path):
    jit.replacements["atax"] = raising(KeyboardInterrupt())
    status, _, _ = run("trisolv", "atax", "--output", tmp_path / "figures.json")
    assert status == 130
    saved = json.loads((tmp_path / "figures.json").read_text())
    assert [each["name"] for each in saved["benchmarks"]] == ["trisolv"]


def test_an_unwritable_output_is_refused_at_once(jit, run, tmp_path):
    status, _, err = run("--output", tmp_path / "missing" / "figures.json")
    assert status == 1
    assert "figures.json" in err
    assert jit.called == []


@pytest.mark.parametrize("mode", ["verify", "trace"])
def test_a_missing_gpu_ends_the_run(jit, run, mode):
    jit.replacements["atax"] = raising(polyacc.DeviceError("no CUDA driver"))
    status, _, err = run("atax", "trisolv", "--target", "cuda", "--mode", mode)
    assert status == 1
    assert err.strip() == "polybench: no CUDA driver"
    assert jit.called == ["atax"]


def test_trace_calls_each_kernel_once(jit, run):
    assert run("atax", "trisolv", "--mode", "trace") == (0, "", "")
    assert jit.called == ["atax", "trisolv"]


def test_trace_goes_on_after_an_error(jit, run):
    jit.replacements["atax"] = raising(RuntimeError("staged"))
    assert run("atax", "trisolv", "--mode", "trace") == (1, "", "atax: RuntimeError: staged\n")
    assert jit.called == ["atax", "trisolv"]
