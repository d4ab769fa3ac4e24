"""`cache=True`: what is loaded works, and what is stale or damaged is compiled again.

Decorating a function anew stands for a new process, except where a test starts one.
"""

import collections
import ctypes
import enum
import os
import pickle
import sys
import types
from contextlib import contextmanager
from unittest import mock

import islpy
import llvmlite
import llvmlite.binding as llvm
import numba
import numpy as np
import pytest
from numba.extending import overload, overload_method, register_jitable

import polyacc
from polyacc import worker
from polyacc.abi.chip import Chip
from polyacc.jit.cache.fingerprint import Uncacheable
from polyacc.jit.call import variants
from polyacc.jit.call.variants import WORKER
from polyacc.jit.frontend import numba_pipeline
from polyacc.jit.store import key
from polyacc.runtime import cuda
from tests.support.compare import Pair, floats
from tests.support.isolation import run_alone

pytestmark = pytest.mark.filterwarnings("error::numba.NumbaWarning")

ARRAY = numba.float64[::1]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("POLYACC_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@contextmanager
def compiling_nothing():
    refuse = mock.Mock(side_effect=AssertionError("something was compiled"))
    with (
        mock.patch.object(numba_pipeline.Pipeline, "__init__", refuse),
        mock.patch.object(variants, "model", refuse),
        mock.patch.object(WORKER, "build", refuse),
    ):
        yield
    assert not refuse.called


def cached(function, *signatures, target="cpu", **options):
    return polyacc.jit(*signatures, target=target, cache=True, **options)(function)


def module(source, **variables):
    """It has no file, like the cell of a notebook."""
    made = types.ModuleType("made")
    vars(made).update(np=np, numba=numba, polyacc=polyacc, **variables)
    exec(source, vars(made))
    return made


def key_of(function, *kinds, **options):
    return cached(function, **options)._cache._key(kinds or (ARRAY,), None)[0]


def add(a, b, by=2.0):
    for i in range(len(a)):
        a[i] += by * b[i]


def sweeps(a, steps):
    b = np.zeros_like(a)
    for _ in range(steps):
        for i in range(1, len(a)):
            b[i] = 0.5 * (a[i - 1] + a[i])
        a, b = b, a
    for i in range(1, len(a)):
        a[i] += abs(a[i - 1])
    return a


def test_a_loaded_function_runs_and_reports_without_compiling(target):
    cold, warm = (Pair(sweeps, target, cache=True) for _ in range(2))
    stats = cold.agrees(floats(50), 3)
    views = "explain", "inspect_schedule", "inspect_llvm"
    shown = [str(getattr(cold.jitted, view)(floats(50), 3)) for view in views]
    with compiling_nothing():
        assert warm.agrees(floats(50), 3) == stats and stats.calls == {target: 1} and stats.fallbacks
        assert [str(getattr(warm.jitted, view)(floats(50), 3)) for view in views] == shown
    assert warm.jitted.inspect_scop(floats(50), 3) == cold.jitted.inspect_scop(floats(50), 3)
    assert warm.jitted.stats == cold.jitted.stats == stats


@pytest.mark.parametrize("size", [9, 3_000_000])
def test_a_loaded_function_chooses_as_it_did(size):
    cold, warm = (cached(add, target="auto") for _ in range(2))
    cold(np.zeros(size), np.ones(size))
    with compiling_nothing():
        warm(a := np.zeros(size), np.ones(size))
    assert warm.stats == cold.stats and (a == 2).all()


def test_variants_and_targets_are_added_to_a_loaded_function():
    a = floats(9)
    Pair(add, "emulate", cache=True).offloads(a, floats(9, seed=1))
    with mock.patch.object(numba_pipeline.Pipeline, "__init__", side_effect=AssertionError):
        ptx = Pair(add, "emulate", cache=True).offloads(a, a).jitted.inspect_ptx(a, a)
    with compiling_nothing():
        assert Pair(add, "emulate", cache=True).offloads(a, a).jitted.inspect_ptx(a, a) == ptx
    assert ".entry add_kernel_0" in ptx


def test_numbas_parallel_loops_are_loaded_too():
    def doubled(a):
        for i in numba.prange(len(a)):
            a[i] = 1 / a[i]
        return a * 2

    options = {"parallel": {"fusion": False}, "fastmath": {"nsz", "contract"}}
    cached(doubled, **options)(np.ones(3))
    with compiling_nothing():
        loaded = cached(doubled, **options)
        assert loaded(np.full(3, 4.0)).tolist() == [0.5] * 3
        assert loaded(np.arange(3.0)).tolist() == [np.inf, 2, 1]
    assert loaded.stats.calls == {"cpu": 1, "numba": 1}


def test_declared_signatures_strict_and_callers_of_a_loaded_function():
    signature, a = "void(f8[:], f8[:], f8)", np.ones(9)
    cached(add, signature, strict=True)(np.ones(9), np.ones(9), 1)
    with compiling_nothing():
        loaded = cached(add, signature, strict=True)
        numba.njit(lambda a, b: loaded(a, b, 1.0))(a, np.ones(9))
    with pytest.raises(polyacc.OffloadError):
        loaded(a[1:], a[:-1], 1.0)
    assert a.tolist() == [2.0] * 9 and loaded.stats.calls["cpu"] == 1
    assert pickle.loads(pickle.dumps(loaded))._options.cache


NESTED = """
K = 2.0

@polyacc.jit(target="cpu", cache=HELPER_IS_CACHED)
def scale(a):
    for i in range(len(a)):
        a[i] *= K

@polyacc.jit(target="cpu")
def printing(a):
    scale(a); print("once")

def outer(a):
    printing(a)

def rows(a):
    for i in range(len(a)):
        scale(a[i])
"""


def test_a_polyacc_helper_is_stored_with_its_caller(capsys):
    cached(module(NESTED, HELPER_IS_CACHED=False).outer)(np.ones(9))
    made, a = module(NESTED, HELPER_IS_CACHED=False), np.ones(9)
    cached(made.outer)(a)  # builds the helper's kernel at most
    with compiling_nothing():
        cached(made.outer)(a)
    assert a.tolist() == [4.0] * 9 and made.printing.stats.calls == {"cpu": 2} and not made.printing.signatures
    assert capsys.readouterr().out == "once\n" * 3


def test_a_loaded_helper_becomes_part_of_a_kernel_with_the_globals_that_it_had():
    module(NESTED, HELPER_IS_CACHED=True).scale(np.ones(9))
    made, a = module(NESTED, HELPER_IS_CACHED=True), np.ones((3, 9))
    with compiling_nothing():
        made.scale(np.ones(9))
    made.K = 5.0
    rows = cached(made.rows)
    with pytest.warns(numba.NumbaWarning, match="`scale` was compiled when `K` had another value"):
        rows(a)
    assert set(a.flat) == {2.0} and rows.stats == type(rows.stats)({"cpu": 1}, {})


def test_numbas_own_cache_does_not_take_a_caller_without_its_regions():
    jitted = cached(add)
    with pytest.warns(numba.NumbaWarning, match="Cannot cache"):
        numba.njit(cache=True)(lambda a: jitted(a, a, 1.0))(np.ones(3))


PROGRAM = """
import numba, numpy as np, polyacc, helpers

class Negative(Exception):
    pass

def make(k):
    helper = numba.njit(lambda x: helpers.twice(x) + k)

    @polyacc.jit(target="cpu", cache=True)
    def f(a):
        if len(a) == 0:
            raise Negative
        for i in range(len(a)):
            a[i] = helper(a[i])
        return a * helper(0.0)
    return f
"""


def run_program():
    exec(PROGRAM, main := vars(sys.modules["__main__"]))
    made = [main["make"](float(k)) for k in os.environ["CONSTANTS"].split()]
    results = [f(np.ones(1))[0] for f in made]
    with pytest.raises(main["Negative"]):
        made[0](np.ones(0))
    first, last = made[0], made[-1]
    results += numba.njit(lambda: [first(np.ones(1))[0], last(np.ones(1))[0]])() if len(made) > 1 else []
    print(*results, "built" if WORKER._process else "loaded")


def test_across_processes_with_a_helper_in_another_file(tmp_path, folder):
    def run(constants):
        first = f"import sys; sys.dont_write_bytecode = True; sys.path.append({str(tmp_path)!r})"
        return run_alone(run_program, first=first, POLYACC_CACHE_DIR=str(folder), CONSTANTS=constants).strip()

    helpers = tmp_path / "helpers.py"
    helpers.write_text("import numba\n@numba.njit\ndef twice(x): return 2 * x")
    assert [run("1"), run("2")] == ["3.0 built", "8.0 built"]
    assert run("1 2") == "3.0 8.0 3.0 8.0 loaded"  # numba has given both entries the same symbols
    helpers.write_text(helpers.read_text().replace("2 * x", "3 * x"))
    assert run("1") == "4.0 built"


def test_each_gpu_has_its_own_binaries_and_cost_model():
    keys, arguments = set(), (floats(9), floats(9, seed=1))
    for chip in (None, Chip(80), Chip(80, multiprocessors=7)):
        with mock.patch.object(cuda, "usable_device", return_value=chip and mock.Mock(chip=chip)):
            keys.add(key_of(add, target="auto"))
            assert ("sm_80" if chip else "sm_90") in cached(add, target="cuda").inspect_ptx(*arguments)
    assert len(keys) == 3


HELPED = """
def f(a, by=DEFAULT):
    for i in range(len(a)):
        a[i] = helper(a[i]) * CONSTANT + TABLE[i] + settings.inner.level + (lambda: NESTED)() + 1.5
"""


def helped(source=HELPED, *, helper="2 * x", level=1, unused=0, jit=numba.njit, **changes):
    other = module(f"def helper(x): return deep(x)\ndef deep(x): return {helper}")
    other.deep = numba.njit(other.deep)
    settings = module("", inner=module("", level=level, unused=unused))
    values = {"DEFAULT": 1, "CONSTANT": 0.0, "TABLE": np.zeros(2000), "NESTED": 1, "UNUSED": unused} | changes
    return module(source, helper=jit(other.helper), settings=settings, **values).f


def with_one_element(value):
    table = np.zeros(2000)
    table[1000] = value
    return table


def closure(value):
    return lambda a: a * value


def overloaded(factor):
    def stub(x):
        raise NotImplementedError

    overload(stub)(lambda x: lambda x: factor * x)
    return stub


def filling(value):
    @numba.guvectorize(["void(f8[:], f8[:])"], "(n)->(n)")
    def fill(a, out):
        out[:] = value

    return fill


def stencil_whose_global_is_rebound(value):
    made = module("def kernel(a): return K * a[0]", K=value)
    stencil, made.K = numba.stencil(made.kernel), 5
    return closure(stencil)


CHANGES = {
    "code": lambda k: helped(HELPED.replace("* CONSTANT", f"{'*+'[k]} CONSTANT")),
    "literal": lambda k: helped(HELPED.replace("1.5", f"{k}.5")),
    "line": lambda k: helped("\n" * k + HELPED),
    "default": lambda k: helped(DEFAULT=k),
    "constant": lambda k: helped(CONSTANT=k),
    "sign of zero": lambda k: helped(CONSTANT=(0.0, -0.0)[k]),
    "type of a constant": lambda k: helped(CONSTANT=(1, True)[k]),
    "numpy scalar": lambda k: helped(CONSTANT=(np.int32, np.uint32)[k](1)),
    "tuple": lambda k: helped(CONSTANT=(1, (2, k))),
    "named tuple": lambda k: helped(CONSTANT=collections.namedtuple("P", ("x y", "y x")[k])(1, 2)),
    "enum": lambda k: helped(CONSTANT=enum.IntEnum("Colour", {"RED": k})),
    "dtype": lambda k: helped(CONSTANT=(numba.int32, numba.int64)[k]),
    "library function": lambda k: helped(CONSTANT=(np.sin, np.cos)[k]),
    "global of a nested function": lambda k: helped(NESTED=k),
    "element of an array": lambda k: helped(TABLE=with_one_element(k)),
    "shape of an array": lambda k: helped(TABLE=np.zeros((2, 3 + k, 4 - k))),
    "module attribute": lambda k: helped(level=k),
    "module in a variable": lambda k: helped("def f(a):\n m = settings\n return m.inner.level", level=k),
    "closure": closure,
    "helper in a closure": lambda k: closure(numba.njit(closure(k))),
    "njit helper": lambda k: helped(helper=f"{k} * x"),
    "polyacc helper": lambda k: helped(helper=f"{k} * x", jit=polyacc.jit),
    "jitable helper": lambda k: helped(helper=f"{k} * x", jit=register_jitable),
    "overload": lambda k: closure(overloaded(k)),
    "options of a helper": lambda k: helped(jit=numba.njit(fastmath=bool(k))),
    "options of a polyacc helper": lambda k: helped(jit=polyacc.jit(exact=bool(k))),
    "options of a jitable helper": lambda k: helped(jit=register_jitable(fastmath=bool(k))),
    "signature of a helper": lambda k: closure(numba.njit(("f4(f4)", "f8(f8)")[k])(closure(1))),
    "vectorize": lambda k: closure(numba.vectorize(["f8(f8)"])(closure(k))),
    "guvectorize": lambda k: closure(filling(k)),
    "stencil": lambda k: closure(numba.stencil(lambda a: a[0] * k)),
    "options of a stencil": lambda k: closure(numba.stencil(lambda a: a[1], cval=k)),
    "global that a stencil has kept": stencil_whose_global_is_rebound,
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_key_follows_what_the_function_uses(change):
    assert key_of(CHANGES[change](0)) == key_of(CHANGES[change](0)) != key_of(CHANGES[change](1))


def test_the_key_ignores_what_it_does_not_use():
    assert key_of(helped(unused=object())) == key_of(helped(unused=1))


def test_the_key_has_what_a_program_assigns_to_a_library(monkeypatch):
    def key_with(level):
        monkeypatch.setattr(np, "level", level, raising=False)
        return key_of(module("def f(a):\n m = np\n return m.level * m.sin(a)").f)

    assert key_with(1) == key_with(1) != key_with(2)


@pytest.mark.parametrize("source", ["os.getenv('K')", "open('k').read()", "np.load('k')"])
def test_code_that_reads_the_environment_or_a_file_is_not_cached(source):
    with pytest.raises(Uncacheable, match="may give something else in another process"):
        key_of(closure(module(f"def typing(x): return {source}", os=os).typing))


def test_the_key_has_the_users_methods():
    def use(a):
        return a.polyacc_test_method()

    before, other = key_of(use), key_of(closure(1))
    overload_method(numba.types.Array, "polyacc_test_method")(lambda a: lambda a: 1)
    assert key_of(use) != before and key_of(closure(1)) == other


def test_the_key_has_the_types_and_the_options():
    point = [numba.typeof(collections.namedtuple("P", fields)(1, 2)) for fields in ("x y", "y x")]
    omitted = [numba.types.Omitted(with_one_element(k)) for k in range(2)]
    options = [{"target": "emulate"}, {"exact": True}, {"strict": True}, {"math": "tf32"}, {"config": {"stages": 2}}]
    options += [{name: True} for name in ("fastmath", "boundscheck", "nogil", "parallel", "debug", "forceinline")]
    options += [{"fastmath": {"nsz"}}, {"error_model": "numpy"}, {"parallel": {"fusion": False}}, {"inline": "always"}]
    options += [{"locals": {"i": kind}} for kind in (numba.int32, numba.int16)]
    keys = [key_of(add, kind) for kind in (ARRAY, numba.float64[:], numba.float32[::1], *point, *omitted)]
    keys += [key_of(add, **each) for each in (*options, {"config": {"add_kernel_0": {"stages": 2}}})]
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize(
    "owner, name, value",
    [
        *((package, "__version__", "0") for package in (numba, llvmlite, islpy, np)),
        (sys, "version", "0"),
        (key, "source_digest", lambda pattern: "edited"),
        (llvm, "get_host_cpu_name", lambda: "another"),
        (numba.config, "BOUNDSCHECK", 1),
        (numba.config, "OPT", 0),
    ],
    ids=lambda each: getattr(each, "__name__", each),
)
def test_the_key_has_the_versions_and_the_machine(owner, name, value):
    before = key_of(add)
    with mock.patch.object(owner, name, value):
        assert key_of(add) != before


def test_an_edit_is_compiled_and_the_old_entry_stays():
    def result(level):
        return cached(module("def f(): return settings.level", settings=module("", level=level)).f)()

    assert [result(1), result(2)] == [1, 2]
    with compiling_nothing():
        assert [result(1), result(2)] == [1, 2]


def test_a_function_that_belongs_to_no_module():
    def result():
        exec("def f(a): return a[::-1]", namespace := {"other": sys})
        return cached(namespace["f"])(np.arange(3)).tolist()

    expected = result()
    with compiling_nothing():
        assert result() == expected == [2, 1, 0]


def test_a_table_too_large_to_be_in_the_code_is_not_cached(folder):
    table = np.ones(200_000)
    with pytest.warns(numba.NumbaWarning, match="is not cached, because its code holds an address"):
        assert cached(lambda i: table[i])(5) == 1.0


def test_a_ctypes_function_is_not_cached():
    absolute = ctypes.CDLL(None).abs
    absolute.argtypes, absolute.restype = [ctypes.c_int], ctypes.c_int
    with pytest.warns(numba.NumbaWarning, match="`absolute`, which `<lambda>` uses, has a `_FuncPtr`"):
        assert cached(lambda x: absolute(x))(-3) == 3


def test_other_things_that_cannot_be_keyed():
    @numba.experimental.jitclass([])
    class Box:
        def __init__(self):
            pass

    helper = numba.njit((made := module("K = 1\ndef g(): return K")).g)
    helper()
    ufunc = numba.vectorize(["i8(i8)"])(module("def g(x): return x * settings.K", settings=made).g)
    made.K = 2
    with pytest.raises(Uncacheable, match="its globals had other values"):
        key_of(closure(ufunc))
    for value, why in ((Box, "`Box`"), (numba.objmode, "unnoticed"), (helper, "compiled when `K` had another value")):
        with pytest.raises(Uncacheable, match=why):
            key_of(closure(value))


def test_a_time_out_or_a_dead_worker_is_not_stored():
    arguments = floats(9), floats(9, seed=1)
    WORKER.stop()
    with mock.patch.object(worker, "_BOOTSTRAP", "import sys; sys.stdin.buffer.read(1); sys.exit(3)"):
        Pair(add, "emulate", cache=True).falls_back(*arguments, because="died")
    with mock.patch.object(WORKER, "_send", return_value=-worker._TIMERS["schedule"][1]):
        Pair(add, "emulate", cache=True).falls_back(*arguments, because="took more than")
    Pair(add, "emulate", cache=True).offloads(*arguments)
