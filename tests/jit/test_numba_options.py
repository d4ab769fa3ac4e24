"""A function that was written for `numba.njit` keeps its options and its behaviour."""

import importlib.util
import pickle
import sys
import threading
import warnings
from unittest import mock

import numba
import numpy as np
import pytest
from numba import prange
from numba.core import typed_passes

import polyacc
from polyacc.jit.redecorating import with_options
from polyacc.profiler.operations.user import UserFunction, load
from tests.support.compare import Pair, described, floats, integers


def migrated(function, target, exact=False, **options):
    pair = Pair(function, target, exact=exact, **options)
    pair.reference = numba.njit(function, **options)
    return pair


def host_code(jitted):
    return next(iter(jitted.overloads.values())).library.get_llvm_str()


def has_parfors(jitted):
    return "numba_parallel_for" in host_code(jitted)


def dot(a, b):
    s = 0.0
    for i in range(len(a)):
        s += a[i] * b[i]
    return s


def gather(out, a, at):
    for i in range(len(out)):
        out[i] = a[at[i]]


def divide(x, y, m, n, out):
    for i in range(len(x)):
        out[i, 0], out[i, 1], out[i, 2] = x[i] / y[i], x[i] // y[i], x[i] % y[i]
        out[i, 3], out[i, 4], out[i, 5] = m[i] / n[i], m[i] // n[i], m[i] % n[i]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"fastmath": {"fats"}}, ValueError, "`fastmath` does not take 'fats'. The choices are afn"),
        ({"fastmath": "yes"}, TypeError, "a set of flags"),
        ({"fastmath": True, "exact": True}, ValueError, "cannot go with exact=True"),
        ({"error_model": "c"}, ValueError, "The choices are python, numpy."),
        ({"nogil": "no"}, TypeError, "`nogil` must be True or False"),
        ({"parallel": {"loops": True}}, ValueError, "`parallel` does not take 'loops'"),
        ({"inline": True}, ValueError, "The choices are never, always."),
        ({"locals": {"s": float}}, TypeError, "must give numba types by name"),
        ({"forceobj": True}, ValueError, "Keep numba.jit here."),
        ({"pipeline_class": object}, ValueError, "a compiler pipeline of its own"),
        ({"fast_math": True}, TypeError, "Did you mean `fastmath`?"),
    ],
)
def test_a_wrong_option_is_named(options, error, message):
    with pytest.raises(error) as raised:
        polyacc.jit(**options)
    assert message in str(raised.value)


def test_nopython_false_warns_at_the_decorator():
    with pytest.warns(numba.NumbaDeprecationWarning, match="never falls back to object mode") as warned:
        polyacc.jit(nopython=False)
    assert warned[0].filename == __file__


def test_the_lesser_options_go_together():
    options = {"debug": True, "forceinline": True, "inline": "never", "looplift": False}
    pair = migrated(dot, "cpu", **options).offloads(floats(100), floats(100, seed=1))
    assert "DICompileUnit" in host_code(pair.jitted)
    bare = polyacc.jit(signature_or_function=dot, nopython=True, no_cpython_wrapper=True, forceobj=False)
    assert bare(np.ones(3), np.ones(3)) == 3


def test_locals_give_their_types_to_kernels():
    def narrow(a):
        for i in range(len(a)):
            x = a[i]
            a[i] = x

    pair = migrated(narrow, "cpu", exact=True, locals={"x": numba.float32}).offloads(floats(9))
    pair.jitted(a := np.array([0.1]))
    assert a[0] == float(np.float32(0.1))


def test_locals_convert_the_value_of_any_expression():
    def narrow(a, out):
        for i in prange(len(a)):
            rows, columns = len(a), a.shape[1]
            size = a.size
            first = a.flat[0]
            total = np.sum(a[i])
            width = a.shape[1]
            out[i] = total + first + rows + columns + size + width

    sizes = dict.fromkeys(("rows", "columns", "size", "width"), numba.int32)
    jitted = polyacc.jit(narrow, target="cpu", locals={**sizes, "first": numba.float32, "total": numba.float32})
    jitted(np.tile([0.5, 1e9, 0.25, -1e9], (9, 1)), out := np.zeros(9))
    assert set(out) == {0.75 + 0.5 + 9 + 4 + 36 + 4} and jitted.stats.calls == {"cpu": 1}


def test_a_loop_with_a_call_of_a_function_that_is_not_defined_yet():
    source = """
@jit("f8(f8[:], i8)", target="cpu")
def nested(a, depth):
    for i in range(len(a)):
        a[i] += 1
    for i in range(depth):
        a[i] += nested(a[1:], depth - 1)
    return a[0]
"""
    exec(source, ours := {"jit": polyacc.jit})
    exec(source, plain := {"jit": lambda *_, **__: lambda function: function})
    assert ours["nested"](np.ones(9), 2) == plain["nested"](np.ones(9), 2)
    assert ours["nested"].stats.calls["cpu"] and "recursive call" in " ".join(ours["nested"].stats.fallbacks)


@pytest.mark.parametrize(("flags", "spelling"), [(True, "fmul fast"), ({"contract", "nsz"}, "fmul nsz contract")])
def test_fastmath_is_for_numbas_loops_and_kernels_keep_nan(flags, spelling):
    pair = migrated(dot, "emulate", fastmath=flags).offloads(floats(1000), floats(1000, seed=1))
    assert spelling in host_code(pair.jitted)
    assert np.isnan(pair.jitted(np.array([np.inf, 1.0]), np.array([0.0, 1.0])))


def test_an_exact_function_does_not_inherit_fastmath():
    exact, ordinary = polyacc.jit(dot, target="cpu", exact=True), polyacc.jit(dot, target="cpu")
    assert numba.njit(lambda a: exact(a, a) + ordinary(a, a), fastmath=True)(np.ones(4)) == 8
    assert ("fmul fast" in host_code(exact), "fmul fast" in host_code(ordinary)) == (False, True)


def test_boundscheck_raises_after_the_same_elements(target):
    pair, at = migrated(gather, target, boundscheck=True), integers(-50, 50, 300)
    pair.offloads(np.zeros(300), floats(50), at)
    pair.falls_back(np.zeros(300), floats(50), at[:200].copy(), because="raises")
    for wrong in (50, -51):
        at[170] = wrong
        pair.falls_back(np.zeros(300), floats(50), at, because="bounds")
    with pytest.raises(IndexError):
        pair.jitted(np.zeros(300), floats(50), at)


def test_boundscheck_covers_an_array_of_subscripts():
    def pick(out, a, at):
        out[:] = a[at]

    pair, at = migrated(pick, "cpu", boundscheck=True), integers(-50, 50, 30)
    pair.offloads(np.zeros(30), floats(50), at)
    pair.falls_back(np.zeros(30), floats(50), np.append(at[1:], 50), because="bounds")


def test_boundscheck_from_the_environment(monkeypatch):
    def rows(out, a, at):
        for i in range(len(out)):
            out[i] = a[i, :4][at[i]]

    monkeypatch.setattr(numba.config, "BOUNDSCHECK", 1)
    pair = Pair(rows, "cpu").offloads(np.zeros(9), floats(9, 8), np.arange(9) % 4)
    pair.falls_back(np.zeros(9), floats(9, 8), np.arange(9) % 5, because="bounds")


def test_numpys_error_model_leaves_nothing_to_trap(target):
    x, y = np.meshgrid(*[[0.0, -0.0, 1.5, -7.0, np.inf, np.nan]] * 2)
    m, n = np.meshgrid(*[[0, 1, -1, 7, -9, np.iinfo(np.int64).min]] * 2)
    args = x.ravel(), y.ravel(), m.ravel(), n.ravel(), np.zeros((36, 6))
    pair = migrated(divide, target, exact=True, error_model="numpy").offloads(*args)
    _, (region,) = pair.jitted._dry_run(args, {})
    assert not region.program.binary.may_trap


def test_a_helper_inherits_the_error_model_unless_it_has_its_own():
    heir, own = numba.njit(lambda x: 1 / x), polyacc.jit(lambda x: 1 / x, error_model="python")

    def invert(a, b):
        for i in range(len(a)):
            a[i], b[i] = heir(a[i]), own(b[i])

    pair = migrated(invert, "cpu", error_model="numpy").offloads(np.arange(9.0), np.ones(9))
    pair.falls_back(np.ones(9), np.arange(9.0)[::-1].copy(), because="raise")


INLINED = """
def norm(row):
    s = 0.0
    for k in range(len(row)):
        s += row[k] ** 2
    return s if s < 1 else 1.0

def spent(row):
    _values = row * 2
    row[:] = 0
    return _values + _values
"""


def test_loops_that_numba_inlines_are_offloaded_at_the_line_of_the_call():
    exec(INLINED, cell := {})
    norm, spent = numba.njit(cell["norm"], inline="always"), polyacc.jit(cell["spent"], inline="always")

    def norms(a, out):
        def first(i):
            return a[i, 0]

        for i in range(len(a)):
            out[i] = first(i) + norm(a[i])
        out[:] = spent(out)

    pair = Pair(norms, "cpu").offloads(floats(9, 3), floats(9))
    report = pair.jitted.explain(floats(9, 3), floats(9))
    assert all(kernel.line > norms.__code__.co_firstlineno for kernel in report.kernels)
    assert "the loop over `k`" in str(report).partition("norm(a[i])")[2]


def test_nogil_lets_python_run_during_a_call(target):
    @numba.njit
    def peek(flags):
        return np.random.random() * 0 + flags[1]

    @polyacc.jit(target=target, nogil=True)
    def wait(a, flags):
        for i in range(len(a)):
            a[i] += 1.0
        flags[0] = 1
        for _ in range(10**9):
            if peek(flags):
                return True
        return False

    def answer():
        while not flags[0]:
            pass
        flags[1] = 1

    a, flags = np.zeros(300_000), np.zeros(2)
    wait.timings(a, flags)
    (thread := threading.Thread(target=answer, daemon=True)).start()
    assert wait(a, flags) and set(a.tolist()) == {1.0} and wait.stats.calls == {target: 1}
    thread.join()


def statistics(a, inverse):
    total, product, largest = 0.0, 1.0, -np.inf
    for i in prange(len(a)):
        inverse[i] = 1 / a[i, 0]
        total += a[i, 0]
        product *= 1 + a[i, 1] / 100
        largest = max(largest, a[i, 2])
    return total, product, largest


def test_prange_and_its_reductions_are_offloaded(device):
    pair = migrated(statistics, device, parallel=True)
    for size in (0, 1, 700):
        pair.offloads(floats(size, 3), np.zeros(size))
    pair.falls_back(np.zeros((9, 3)), np.zeros(9), because="raise")  # a parfor gives infinity


def test_loops_that_stay_numbas_keep_its_threads():
    def mixed(a, b, rows):
        for _ in range(3):
            for i in prange(len(a)):
                b[i] += a[i]
            a, b = b, a
        for i in prange(len(a)):
            seen = [a[i]]
            seen.append(b[i])
            for j in range(rows.shape[1]):
                rows[i, j] = j * a[i]
            b[i] = seen[-1] + len(seen)
        return a * 2 + b

    pair, args = migrated(mixed, "emulate", parallel=True), (floats(99), floats(99, seed=1), np.zeros((99, 4)))
    assert pair.agrees(*args).calls == {"emulate": 1}
    assert len(pair.jitted.explain(*args).kernels) == 2
    assert "is left to numba's threads" in described(pair, *args)
    (ours,), (theirs,) = (each.get_metadata().values() for each in (pair.jitted, pair.reference))
    assert len(ours["parfor_diagnostics"].initial_parfors) == len(theirs["parfor_diagnostics"].initial_parfors) == 3


def test_pndindex_is_offloaded():
    def increment(a):
        for position in numba.pndindex(a.shape):
            a[position] += 1

    Pair(increment, "cpu").offloads(floats(5, 7))


@pytest.mark.parametrize("parallel", [False, True])
def test_loops_around_and_in_with_blocks_are_offloaded(parallel):
    def shifted(a):
        with numba.parallel_chunksize(3):
            for i in prange(len(a)):
                a[i] += 1
        with numba.objmode(middle="float64"):
            middle = float(sorted(a)[len(a) // 2])
        for i in prange(len(a)):
            a[i] -= middle

    pair = migrated(shifted, "emulate", parallel=parallel)
    assert pair.agrees(floats(50)).calls == {"emulate": 1} and len(pair.jitted.explain(floats(50)).kernels) == 2


def parallel_sum(a):
    s = 0.0
    for i in prange(len(a)):
        s += a[i]
    return s


def test_exact_keeps_the_order_of_a_prange_sum():
    jitted, a = polyacc.jit(parallel_sum, target="cpu", exact=True, parallel=True), floats(10_001)
    assert jitted(a) == numba.njit(parallel_sum)(a) and not has_parfors(jitted)


def test_a_failure_of_numbas_parfors_is_told_and_costs_no_kernel():
    jitted = polyacc.jit(parallel_sum, target="cpu", parallel=True)
    with mock.patch.object(typed_passes.ParforFusionPass, "run_pass", side_effect=KeyError("lost")):
        with pytest.warns(numba.NumbaWarning, match="run on one thread, as parallel=True failed with KeyError"):
            assert jitted(np.ones(10)) == 10
    assert jitted.stats.calls == {"cpu": 1}


def test_parallel_without_a_prange_does_not_warn_of_loops_that_are_offloaded():
    with warnings.catch_warnings():
        warnings.simplefilter("error", numba.NumbaPerformanceWarning)
        assert polyacc.jit(dot, target="cpu", parallel=True)(np.ones(5), np.ones(5)) == 5


@pytest.mark.parametrize("decorator", [numba.njit, polyacc.jit])
def test_a_parallel_helper_is_part_of_a_kernel(decorator):
    helper = decorator(parallel_sum, parallel=True)

    def row_sums(a, out):
        for i in range(len(a)):
            out[i] = helper(a[i])

    Pair(row_sums, "emulate").offloads(floats(20, 30), np.zeros(20))


def test_the_stages_get_the_loops_of_a_parallel_function_as_they_were_written(tmp_path, monkeypatch):
    monkeypatch.setenv("POLYACC_DUMP", str(tmp_path))
    assert polyacc.jit(parallel_sum, target="emulate", parallel=True)(np.ones(5)) == 5
    (binary,) = tmp_path.rglob("*.bin")
    assert polyacc.load(binary, target="emulate")(np.ones(7)) == 7


def test_options_survive_pickling_and_a_schedule():
    def invert(a):
        for i in prange(len(a)):
            a[i] = 1 / a[i]

    options = {"error_model": "numpy", "fastmath": {"nsz"}, "parallel": {"fusion": False}, "inline": lambda *_: False}
    jitted = polyacc.jit(invert, target="cpu", locals={"i": numba.int64}, **options)
    pickled = pickle.dumps(jitted)
    del type(jitted)._memo[jitted._uuid]
    loaded, a = pickle.loads(pickled), np.zeros(4)
    scheduled = loaded.with_schedule(loaded.schedule(a))
    scheduled(a)
    assert loaded is not jitted and np.isinf(a).all()
    assert {**scheduled.targetoptions, "inline": None} == {**jitted.targetoptions, "inline": None}
    assert scheduled.locals == jitted.locals and not scheduled.targetoptions["parallel"].fusion


def test_the_commands_keep_the_options_of_a_decorated_function(tmp_path):
    (file := tmp_path / "inverses.py").write_text(
        "import numba\n"
        "invert = numba.njit(lambda a: 1 / a[0], error_model='numpy', parallel=True)\n"
        "def make(): return [[0.0]]\n"
    )
    operation = UserFunction(f"{file}:invert", f"{file}:make")
    assert numba.njit(operation.function({}), **operation.numba_options(exact=True))(np.zeros(1)) == np.inf
    assert with_options(load(f"{file}:invert")).targetoptions["error_model"] == "numpy"


@pytest.mark.parametrize(("first", "later"), [("python", "numpy"), ("numpy", "python")])
def test_a_helper_from_numbas_cache_keeps_the_error_model_that_it_was_stored_with(tmp_path, first, later):
    (source := tmp_path / "stored.py").write_text("import numba\ninverse = numba.njit(cache=True)(lambda x: 1 / x)")

    def invert_by(inverse):
        def invert(a):
            for i in range(len(a)):
                a[i] = inverse(a[i])

        return invert

    def imported():
        spec = importlib.util.spec_from_file_location("stored", source)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module

    with mock.patch.dict(sys.modules, stored=(module := imported())):
        numba.njit(error_model=first)(invert_by(module.inverse))(np.ones(1))
        pair = migrated(invert_by(loaded := imported().inverse), "cpu", error_model=later)
        pair.offloads(np.ones(3)).agrees(np.zeros(3))
    assert loaded.stats.cache_hits
