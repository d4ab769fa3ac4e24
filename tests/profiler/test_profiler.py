"""The effect of each flag of `polyacc profile` that concerns what is run, verified and timed."""

# ruff: noqa: F401, F811 (the fixtures are imported)

import sys
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import ml_dtypes
import numpy as np
import pytest

import polyacc
from polyacc.measurement.verification import Tolerance
from polyacc.measurement.workspace import Workspace
from polyacc.profiler import operations
from polyacc.profiler.distributions import Inputs
from polyacc.profiler.tensors import ArraySpec
from polybench import KERNELS
from tests.support.profiling_command import SCALE, SMALL, folder, profile

RECORD = "--providers=model.py:record --verification-enabled=false"
BOTH = "--verification-providers=numba,numpy"

# Operations


def test_gemm_is_verified_counted_and_timed(profile, target):
    done = profile(f"--operation GEMM --m 33 --n=20 --k=17 --alpha=2 --beta -1.5 --target={target} {BOTH}")
    (row,) = done.rows
    flops, size = 2 * 33 * 20 * 17 + 3 * 33 * 20, 4 * (33 * 17 + 17 * 20 + 2 * 33 * 20)
    assert (done.status, row["Disposition"], row["Target"], row["beta"]) == (0, "Passed", target, "-1.5")
    assert (int(row["Flops"]), int(row["Bytes"])) == (flops, size)
    seconds = float(row["Runtime"]) / 1e3
    assert float(row["GFLOPs"]) == pytest.approx(flops / seconds / 1e9, rel=1e-4)
    assert float(row["GB/s"]) == pytest.approx(size / seconds / 2**30, rel=1e-4)
    assert float(row["Compile"]) > 0
    assert bool(row["Copies"]) == ("Copies:" in done.out) == (target != "cpu")
    assert ("not GPU times" in done.out) == ("not GPU times" in row["Notes"]) == (target == "emulate")
    assert bool(row["Roofline"]) == ("bound by" in done.out) == (target != "emulate")


@pytest.mark.parametrize(
    ("line", "terms", "outputs"),
    [
        (f"{SMALL} --batch_count=3 --A=f32:column --B=f64:row --C=f64:n", 3 * 5 * 6 * 7, 3 * 5 * 6),
        ("--operation=conv2d --n=2 --h=9 --w=7 --c=3 --k=4 --s=2 --pad_h=2 --pad_w=0 --stride_h=2 --dilation_w=2"
         " --Activation=f32:nchw", 2 * 6 * 5 * 4 * 18, 2 * 6 * 5 * 4),
        ("--operation=conv3d --d=5 --h=4 --w=3 --c=2 --k=3 --stride_d=2", 3 * 4 * 3 * 3 * 54, 3 * 4 * 3 * 3),
        ("--operation=spmm --m=9 --n=5 --k=40 --density=0.1", 9 * 4 * 5, 9 * 5),
    ],
    ids=["batches", "conv2d", "conv3d", "spmm"],
)  # fmt: skip
def test_operations_agree_with_numpy(profile, line, terms, outputs):
    (row,) = profile(f"{line} --beta=0.5 --target=emulate --verification-providers=numpy").rows
    assert (row["Disposition"], row["Target"]) == ("Passed", "emulate"), row["Notes"]
    assert "numba's own" not in row["Notes"]
    assert int(row["Flops"]) == 2 * terms + 3 * outputs


def test_types_and_layouts_reach_the_arrays(profile):
    (alpha, A, B, _, C), *_ = profile(f"{SMALL} --A=s8:column --B=f32:t --C=f64 --alpha=3 {RECORD}").calls
    assert (A.dtype, A.shape, A.flags.f_contiguous) == (np.int8, (5, 7), True)
    assert (B.dtype, B.shape, B.flags.c_contiguous) == (np.float32, (7, 6), True)
    assert (C.dtype, alpha.dtype, alpha) == (np.float64, np.float64, 3)


def test_integers_and_complex_numbers_are_counted(profile):
    assert profile(f"{SMALL} --A=s8 --B=u8 --C=s32 --mode=dry_run").column("Flops") == [str(2 * 210 + 3 * 30)]
    line = f"--operation=spmm {SMALL} --density=1 --A=cf32 --C=cf32 --mode=dry_run"
    assert profile(line).column("Flops") == [str(8 * 210 + 14 * 30)]


def test_a_polybench_kernel_takes_sizes_extents_and_scalars(profile):
    calls = profile(f"--operation=GESUMMV --size=mini,SMALL --alpha=3 {RECORD}").calls
    assert [(call[0], call[2].shape) for call in calls] == [(3, (30, 30)), (3, (90, 90))]
    done = profile("--operation=Jacobi-1D --size=mini --n=50")
    assert [done.rows[0][name] for name in ("tsteps", "n", "Disposition")] == ["20", "50", "Passed"]
    assert done.column("Flops") == [str(20 * 2 * 48 * 3)]


@pytest.mark.parametrize("name", KERNELS)
def test_the_shapes_of_a_polybench_kernel_are_known_beforehand(name):
    operation = operations.find("polybench-gemm" if name == "gemm" else name)
    problem = operation.completed({each.name: each.default for each in operation.parameters} | {"size": "MINI"})
    made = operation.arguments(problem, Inputs())
    expected = tuple(ArraySpec(each.shape, each.dtype) if isinstance(each, np.ndarray) else each for each in made)
    assert operation.outlines(problem) == expected


def test_a_makers_parameters_become_flags(profile):
    done = profile(f"{SCALE} --n=4:6 --factor=0.5,3")
    assert [(row["n"], row["factor"]) for row in done.rows] == [(n, f) for n in "456" for f in ("0.5", "3")]
    assert done.column("Flops") == list("445566")
    assert set(done.column("Disposition")) == {"Passed"}
    assert "6/6" in done.out
    assert "--factor" in profile(f"{SCALE} --help").out


def test_a_decorated_function_that_returns_a_value(profile):
    Path("other.py").write_text(
        "import numpy as np, polyacc\n"
        "@polyacc.jit\n"
        "def total(a, start=0.0):\n"
        "    for i in range(len(a)):\n"
        "        start += a[i]\n"
        "    return start\n"
        "def make(row_count, kind='f8', flip=False, seed=None):\n"
        "    return {'a': np.full(row_count, -seed if flip else seed, kind)}\n"
        "def zero(a, start):\n"
        "    return 0.0\n"
    )
    line = "--function other.py:total --inputs other.py:make --providers=polyacc,other.py:zero --seed=2"
    done = profile(f"{line} --row-count=5 --flip=true")
    assert done.column("Disposition") == ["Passed", "Incorrect"]
    assert "result is 0.0, expected -10.0" in done.out
    assert "`row_count` has no default: give --row_count" in profile(line).err


ODD = """
import sys
import numba
import numpy as np

def by_keyword(a, *, out, by=3.0):
    out[0] = by * a[0]

def starred(*arrays):
    arrays[1][0] = arrays[0][0]

def pair():
    return np.ones(1), np.zeros(1)

def named():
    return {"out": np.zeros(1), "a": np.ones(1)}

def leave():
    sys.exit(3)

def draw(generator, lists):
    lists[0][0] += generator.random() + np.random.random()

def containers():
    return np.random.default_rng(0), numba.typed.List([np.zeros(1)])

def idle(generator, lists):
    pass
"""


@pytest.mark.parametrize(
    ("function", "maker", "providers", "dispositions"),
    [
        ("by_keyword", "pair", "polyacc,odd.py:by_keyword", ["Passed", "Passed"]),
        ("by_keyword", "named", "polyacc", ["Passed"]),
        ("by_keyword", "leave", "polyacc", ["Failed"]),
        ("starred", "pair", "polyacc", ["Passed"]),
        ("draw", "containers", "polyacc,odd.py:idle", ["Passed", "Incorrect"]),
    ],
)
def test_other_kinds_of_parameters_and_arguments(profile, function, maker, providers, dispositions):
    Path("odd.py").write_text(ODD)
    done = profile(f"--function=odd.py:{function} --inputs=odd.py:{maker} --providers={providers}")
    assert done.column("Disposition") == dispositions, done.out


def test_each_call_finds_a_dict_and_a_list_as_they_were():
    workspace = Workspace(lambda counts, found: None, (counts := {"a": 1}, found := [1.0]))
    counts.update(a=2, b=3)
    found.append(2.0)
    assert workspace.results(None) == {"counts['a']": [2], "counts['b']": [3], "found": [1, 2]}
    workspace.reset()
    assert (counts, found) == ({"a": 1}, [1])


def test_one_failing_problem_does_not_stop_the_others(profile):
    done = profile(f"{SCALE} --n=12:14,1000000000000000 --junit-output=results.xml")
    assert (done.status, done.column("Disposition")) == (1, ["Passed", "Failed", "Passed", "Failed"])
    assert "ValueError: unlucky" in done.out
    assert "Unable to allocate" in done.rows[3]["Notes"]
    assert ElementTree.parse("results.xml").find("testsuite").get("errors") == "2"


def test_math_and_exact_reach_the_decorator(profile, monkeypatch):
    seen, jit = [], polyacc.jit
    monkeypatch.setattr(polyacc, "jit", lambda *args, **options: seen.append(options) or jit(*args, **options))
    assert profile(f"{SMALL} --exact --epsilon=0").column("Disposition") == ["Passed"]
    rounded = "--m=128 --n=128 --k=64 --math=bf16 --target=emulate --verification-providers=numpy"
    assert profile(rounded).column("Disposition") == ["Passed"]
    assert profile(f"{rounded} --epsilon=1e-5").column("Disposition") == ["Incorrect"]
    assert [(each["exact"], each["math"]) for each in seen[:2]] == [(True, None), (False, "bf16")]


def test_narrow_floats_mix_count_their_bytes_and_agree_with_float32(profile):
    done = profile("--m=9 --n=10 --k=11 --A=f16:column --B=bf16,e4m3 --C=e5m2 --accum=f32 --providers=polyacc,numba")
    assert (done.column("Disposition"), done.column("Target")[::2]) == (["Passed"] * 4, ["cpu"] * 2)
    assert done.column("Bytes")[::2] == [str(2 * 99 + size * 110 + 2 * 90) for size in (2, 1)]
    done = profile("--operation=conv2d --h=5 --w=5 --c=8 --k=8 --Activation=bf16 --Filter=e5m2 --Output=f16")
    assert (done.column("Disposition"), done.column("Target")) == (["Passed"], ["cpu"])


def test_narrow_results_may_differ_by_one_rounding_and_no_more():
    expected = np.array([1, 448, 2], ml_dtypes.float8_e4m3fn)
    near, far = (np.array(values, expected.dtype) for values in ([1.125, np.nan, 2], [1.25, 448, 2]))
    assert Tolerance(1e-4).mismatch({"C": near}, {"C": expected}) is None
    assert "C[0] is 1.25, expected 1" in Tolerance(1e-4).mismatch({"C": far}, {"C": expected})
    assert Tolerance(0).mismatch({"C": near}, {"C": expected})


# Modes


def test_a_dry_run_counts_any_size_and_runs_nothing(profile, monkeypatch):
    monkeypatch.setattr(ArraySpec, "empty", None)
    with polyacc.profile() as seen:
        done = profile("--mode=dry_run --m=1000000 --n=1000000 --k=8,1000000 --providers=polyacc,model.py:record")
    assert (done.status, set(done.column("Disposition")), done.calls, seen.rows) == (0, {"Not run"}, [], [])
    assert done.column("Flops")[::2] == [str(19 * 10**12), str(2 * 10**18 + 3 * 10**12)]
    assert "too large to run" in done.out
    assert profile("--mode=dry_run --m=100000000 --n=100000000 --k=8").column("Flops") == [str(19 * 10**16)]
    assert profile(f"{SCALE} --n=13 --mode=dry_run").column("Disposition") == ["Not run"]


def test_trace_makes_one_call(profile, device):
    with polyacc.profile() as seen:
        done = profile(f"{SCALE} --mode=trace --target={device} --verification-providers=model.py:right", plain=True)
    assert (done.status, done.calls) == (0, [])
    assert [(row.name, row.calls) for row in seen.rows if row.kind == "kernel"] == [("scale_kernel_0", 1)]


def test_device_info(profile, target):
    from polyacc.tuning.devices import describe

    done = profile(f"--device-info --target={target}")
    assert (done.status, Path("report.csv").exists()) == (0, False)
    assert describe(target).name in done.out


# Inputs


def test_distributions(profile):
    def drawn(flags):
        return profile(f"--m=100 --n=2 --k=100 --A=f32:column {flags} {RECORD}").calls[0][1]

    uniform, gaussian = drawn("--dist=uniform,min:1,max:3"), drawn("--dist gaussian,mean:5,stddev:3")
    assert (uniform.min(), uniform.max()) == pytest.approx((1, 3), abs=0.01)
    assert (gaussian.mean(), gaussian.std()) == pytest.approx((5, 3), abs=0.1)
    assert np.array_equal(drawn("--dist=sequential,start:4,delta:2").ravel(), 4 + 2 * np.arange(10_000))
    assert np.array_equal(drawn("--dist=identity"), np.eye(100))
    assert set(drawn("--dist=uniform,min:0,max:1,scale:1").flat) == {0, 0.5, 1}


@pytest.mark.parametrize(("line", "position"), [(SMALL, 1), (SCALE, 0)])
def test_the_seed_decides_the_inputs(profile, line, position):
    first, again, other = (profile(f"{line} --seed={seed} {RECORD}").calls[0][position] for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_a_distribution_replaces_a_makers_values(profile):
    assert list(profile(f"{SCALE} --n=3 --dist=sequential {RECORD}").calls[0][0]) == [0, 1, 2]


# Timing


@pytest.mark.parametrize(
    ("flags", "calls", "timed"),
    [
        ("--warmup-iterations=4 --profiling-iterations=3", 7, 3),
        ("--warmup-iterations=0 --profiling-iterations=2 --min-iterations=9 --profiling-duration=1000", 2, 2),
        ("--warmup-iterations=1 --profiling-duration=0 --min-iterations=6", 7, 6),
    ],
)
def test_iterations(profile, flags, calls, timed):
    line = f"{SCALE} --providers=model.py:right --verification-enabled false --output=report.csv"
    done = profile(f"{line} {flags}", plain=True)
    assert (len(done.calls), done.column("Iterations")) == (calls, [str(timed)])
    assert not any(out.any() for _, out in done.calls), "each call starts from the same inputs"


def test_the_duration_decides_the_iterations_and_the_spread_is_given(profile, monkeypatch):
    moments = iter([0, 0, 1, 1, 1, 3, 3, 3, 9, 9])
    clock = SimpleNamespace(perf_counter=lambda: next(moments) / 1e3)
    monkeypatch.setattr("polyacc.measurement.stopwatch.time", clock)
    done = profile(f"{SCALE} {RECORD} --profiling-iterations=0 --min-iterations=1 --profiling-duration=5")
    assert [done.rows[0][name] for name in ("Iterations", "Runtime", "RuntimeMin", "RuntimeMax")] == list("3216")
    assert "2.000 ms +- 62%  (median of 3 calls, from 1.000 to 6.000)" in done.out


@pytest.mark.parametrize(("flag", "graphs"), [("--use-cuda-graphs", True), ("--use-cuda-graphs=false", False)])
def test_graphs_can_be_switched_off(profile, monkeypatch, flag, graphs):
    seen, real = [], polyacc.profile
    monkeypatch.setattr(polyacc, "profile", lambda **options: seen.append(options["graphs"]) or real(**options))
    assert profile(f"{SCALE} {flag} --verification-enabled=false").status == 0
    assert seen == [graphs]


# Verification


def test_a_wrong_provider_is_incorrect_saves_its_workspace_and_fails_in_junit(profile):
    done = profile(f"{SCALE} --providers=polyacc,model.py:wrong --save-workspace=incorrect --junit-output=results.xml")
    assert (done.status, done.column("Disposition")) == (1, ["Passed", "Incorrect"])
    assert "Against numba, out[7] is" in done.out

    (path,) = Path().glob("*.npz")
    assert path.name in done.out
    with np.load(path) as saved:
        assert (saved["format_version"], saved["input_factor"], saved["input_out"].any()) == (1, 2, False)
        assert np.array_equal(saved["expected_out"], 2 * saved["input_a"])
        assert list(saved["actual_out"] / saved["expected_out"]) == pytest.approx([1] * 7 + [1.001])

    suite = ElementTree.parse("results.xml").find("testsuite")
    good, bad = suite.iter("testcase")
    assert (suite.get("tests"), suite.get("failures"), good.find("failure")) == ("2", "1", None)
    assert "out[7]" in bad.find("failure").get("message")


@pytest.mark.parametrize(
    ("flags", "disposition", "saved"),
    [
        ("", "Incorrect", 0),
        ("--epsilon=0.01", "Passed", 0),
        ("--epsilon=0.01 --save-workspace=always", "Passed", 1),
        ("--epsilon=0 --nonzero-floor=5", "Passed", 0),
        ("--nonzero-floor=1", "Incorrect", 0),
        ("--verification-enabled=false --save-workspace=incorrect", "Not verified", 0),
        ("--verification-enabled=false --save-workspace=always", "Not verified", 1),
        ("--verification-providers=numpy", "Not verified", 0),
        ("--verification-providers=model.py:wrong", "Passed", 0),
        ("--verification-providers=model.py:wrong,model.py:right", "Incorrect", 0),
        ("--providers=model.py:wrong_later --verification-providers=numba", "Incorrect", 0),
    ],
)
def test_flags_of_verification(profile, flags, disposition, saved):
    done = profile(f"{SCALE} --providers=model.py:wrong --verification-providers=model.py:right {flags}")
    assert (done.column("Disposition"), done.status) == ([disposition], disposition == "Incorrect")
    assert len(list(Path().glob("*.npz"))) == saved


@pytest.mark.parametrize(
    ("actual", "expected", "tolerance", "agrees"),
    [
        ([np.nan, np.inf, 1 + 1e-12], [np.nan, np.inf, 1], Tolerance(1e-9), True),
        ([np.inf, 2], [np.inf, 1], Tolerance(1e-9), False),
        ([np.nan], [1.0], Tolerance(1e9), False),
        ([1.0], [np.inf], Tolerance(1e-9, floor=0), False),
        ([-0.0], [0.0], Tolerance(0), False),
        ([1e-12, 1], [0.0, 1], Tolerance(1e-9), True),
        ([1e-12, 1], [0.0, 1], Tolerance(1e-9, floor=1e-15), False),
        ([10**15 + 1], [10**15], Tolerance(0.1), False),
        ([1.0, 1.0], [1.0], Tolerance(0.1), False),
    ],
)
def test_what_counts_as_the_same(actual, expected, tolerance, agrees):
    assert (tolerance.mismatch({"a": np.array(actual)}, {"a": np.array(expected)}) is None) == agrees


# Providers


def fake_cupy(matmul):
    """Arrays are NumPy's. A copy takes 1 ms, and a product 5."""
    clock = SimpleNamespace(now=0)

    def taking(milliseconds, function):
        def timed(*args, **options):
            clock.now += milliseconds
            return function(*args, **options)

        return timed

    class Event:
        def record(self):
            self.time = clock.now

        def synchronize(self):
            pass

    runtime = SimpleNamespace(getDeviceCount=lambda: 1)
    cuda = SimpleNamespace(Event=Event, get_elapsed_time=lambda start, end: end.time - start.time, runtime=runtime)
    return SimpleNamespace(asarray=taking(1, np.copy), asnumpy=taking(1, np.copy), matmul=taking(5, matmul), cuda=cuda)


def test_a_missing_provider_is_reported_as_such(profile, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    done = profile(f"{SMALL} --providers=polyacc,Numba,numpy,cuBLAS")
    assert (done.status, done.column("Provider")) == (0, ["polyacc", "numba", "numpy", "cublas"])
    assert done.column("Disposition") == ["Passed", "Passed", "Passed", "Not available"]
    assert "CuPy is not installed" in done.out


def test_cublas_is_timed_by_its_events(profile, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", fake_cupy(np.matmul))
    rows = profile(f"{SMALL} --beta=0,2 --providers=cublas --verification-providers=numpy").rows
    assert [(row["Disposition"], row["Runtime"], row["Copies"]) for row in rows] == [("Passed", "5", "4")] * 2
    assert profile(f"{SCALE} --providers=cublas,numpy").column("Disposition") == ["Not supported"] * 2

    monkeypatch.setitem(sys.modules, "cupy", fake_cupy(lambda A, B, out: np.matmul(-A, B, out=out)))
    done = profile(f"{SMALL} --providers=numpy --verification-providers=cublas")
    assert (done.status, done.column("Disposition")) == (1, ["Incorrect"])
