"""`polyacc.distribute` on the schedulers that need no cluster."""

import subprocess
import sys
from collections import Counter

import numba
import numpy as np
import pytest

import polyacc
from polybench.kernels import datamining, solvers, stencils
from tests.support.compare import assert_same, floats, integers

da = pytest.importorskip("dask.array")

from polyacc.distribution import running, stored  # noqa: E402
from tests.support import distributed_programs as programs  # noqa: E402
from tests.support.distributing import agrees, chunked, computed, reference  # noqa: E402

SIZES = [(13, 11), (20, 17), (9, 14), (30, 8), (2, 3), (1, 1)]
QUICK = "mirrored upwind_with_swap periodic sliced product normalised first_greatest histogram running_down reassigned"
QUICK += " copied_back pairs flattened strided history"
on_cpu = polyacc.jit(target="cpu")
upwind = on_cpu(programs.upwind_with_swap)


def lazy(array, chunks=4):
    return da.from_array(array, chunks=chunks)


def kinds_of_tasks(array):
    return Counter(key[0].split("-")[0] for key in array.dask if isinstance(key, tuple))


def largest_window(results, name):
    graph = dict(list(results.values())[-1].dask)
    jobs = [task.func.args[0] for key, task in graph.items() if key[0].startswith(f"{name}-")]
    return max(np.prod(window.shape) for job in jobs for window in job.windows)


@pytest.mark.parametrize("name", QUICK.split())
def test_random_chunks_give_numbas_answer(name, monkeypatch):
    function, arguments = programs.PROGRAMS[name]
    function, launched = upwind if name == "upwind_with_swap" else on_cpu(function), Counter()
    for seed, sizes in enumerate(SIZES):
        monkeypatch.setattr(stored, "LARGE_BLOCK", 1 if seed % 3 else 1 << 16)
        args = arguments(*sizes)
        launched += agrees(function, args, chunked(args, seed))
    assert launched["cpu"] > len(SIZES)


def test_polybench_with_triangles_and_a_transposed_write():
    args = datamining.covariance_inputs(11, 13)
    for seed in range(3):
        assert agrees(datamining.covariance, args, chunked(args, seed), tolerance=1e4)["cpu"]


def test_a_worker_compiles_once_for_all_sizes_chunks_and_steps():
    compiled = []
    for size, chunks, steps in [(40, 7, 3), (90, 20, 12), (17, 1, 1), (3, 2, 2), (0, 1, 2), (25, 25, 0)]:
        u, v = floats(size), floats(size, seed=1)
        agrees(upwind, (u, v, steps), (lazy(u, chunks), lazy(v, chunks + 1), steps))
        compiled.append(running.COMPILED.total())
    assert len(set(compiled)) == 1


def test_halos_are_exchanged_every_few_steps():
    def exchanges(chunks):
        u = da.zeros(20 * chunks, chunks=chunks)
        return kinds_of_tasks(polyacc.distribute(upwind, u, u.copy(), 120)["u"])["upwind_with_swap"] / 20

    assert exchanges(1000) == 1 < exchanges(60) <= 8 < exchanges(6)


def test_only_the_edge_of_a_large_chunk_travels():
    u = da.zeros(1 << 20, chunks=1 << 18)
    assert kinds_of_tasks(polyacc.distribute(upwind, u, u.copy(), 2)["u"])["upwind_with_swap_halo"]


@pytest.mark.parametrize("name", ["mirrored", "periodic", "product", "normalised", "running_down"])
def test_no_task_needs_much_more_than_a_chunk(name):
    function, arguments = programs.PROGRAMS[name]
    args = [lazy(arg, 10) if isinstance(arg, np.ndarray) else arg for arg in arguments(80, 80)]
    assert largest_window(polyacc.distribute(function, *args), name) <= 4 * 100


def overlapping(a, sums, squares):
    for i in range(a.shape[0]):
        for j in range(a.shape[1]):
            sums[i + j] += a[i, j]
            squares[i // 2, j // 2] += a[i, j] * a[i, j]


def worst_row(a):
    worst = 0.0
    for i in range(a.shape[0]):
        total = 0.0
        for j in range(a.shape[1]):
            total += a[i, j]
        worst = max(worst, total)
    return worst


@pytest.mark.parametrize(
    ("function", "shapes"), [(overlapping, [(24, 21), (44,), (12, 11)]), (worst_row, [(24, 21)])], ids=["sums", "rows"]
)
def test_a_reduction_holds_only_what_its_tile_reaches(function, shapes, monkeypatch):
    args, function = [floats(*shape, seed=k) for k, shape in enumerate(shapes)], on_cpu(function)
    lazy_args = [lazy(arg, 3) for arg in args]
    for large in (1, 1 << 16):
        monkeypatch.setattr(stored, "LARGE_BLOCK", large)
        assert agrees(function, args, lazy_args)["cpu"]
    assert largest_window(polyacc.distribute(function, *lazy_args), function.__name__) == 9


def test_building_computes_nothing_and_tasks_change_no_input():
    def frozen(block):
        seen.append(block.size)
        block = block.copy()
        block.flags.writeable = False
        return block

    seen, u, v = [], floats(40), floats(40, seed=1)
    results = polyacc.distribute(upwind, lazy(u).map_blocks(frozen, meta=u), v, steps=3)
    assert list(results) == ["u", "v", "return"] and not seen
    reference(programs.upwind_with_swap)(expected := u.copy(), v.copy(), 3)
    v[:] = 0
    for scheduler in ("threads", "synchronous"):
        assert_same(results["u"].compute(scheduler=scheduler), expected, 200)


def test_names_follow_from_code_constants_and_arguments():
    def scaled(factor):
        def scale(a, offset):
            for i in range(len(a)):
                a[i] = a[i] * factor + offset

        return on_cpu(scale)

    def name(function, offset=1.0, seed=0, chunks=4):
        return polyacc.distribute(function, lazy(floats(9, seed=seed), chunks), offset)["a"].name

    double = scaled(2.0)
    assert name(double) == name(scaled(2.0))
    assert len({name(double), name(scaled(3.0)), name(double, 2.0), name(double, seed=1), name(double, chunks=3)}) == 5


def test_one_array_twice_is_one_array_as_in_numba():
    def shift(a, b):
        for i in range(len(a) - 1):
            b[i] = a[i + 1]
        for i in range(len(a)):
            a[i] += b[i]

    array, function = floats(20), on_cpu(shift)
    agrees(function, (array, array), [lazy(array)] * 2)
    agrees(function, (array, array.copy()), (lazy(array), lazy(array)))
    with pytest.raises(polyacc.DistributionError, match="`a` and `b` overlap in memory"):
        polyacc.distribute(function, array[1:], array[:-1])


def test_exact_sums_go_from_chunk_to_chunk():
    a = floats(20, 15) * 10.0 ** integers(-8, 8, 20, 15)
    agrees(polyacc.jit(programs.normalised, exact=True), (a,), (lazy(a),), tolerance=0)


def test_a_product_stays_in_range_although_a_chunks_own_does_not():
    def product(a):
        p = 1.0
        for i in range(len(a)):
            p *= a[i]
        return p

    a = np.repeat([0.5, 2.0, 2.0, 0.5], 1000)
    agrees(product, [a], [da.from_array(a, chunks=((1000, 2000, 1000),))], tolerance=0)


def test_ties_and_nans_of_a_selection_are_numbas():
    def extremes(a):
        last, where = np.inf, -1
        for j in range(a.shape[1]):
            for i in range(a.shape[0]):
                if a[i, j] <= last:
                    last, where = a[i, j], i * 100 + j
        return last, where, a.max()

    function, rng = on_cpu(extremes), np.random.default_rng(0)
    for seed in range(8):
        a = rng.choice([0.0, -0.0, np.nan if seed % 2 else 0.0], (9, 7), p=[0.48, 0.48, 0.04])
        agrees(function, (a,), chunked((a,), seed), tolerance=0)


def test_a_returned_scratch_array_has_its_last_values():
    def reverse_rows(a):
        row = np.empty(a.shape[1])
        for i in range(a.shape[0]):
            for j in range(a.shape[1]):
                row[j] = a[i, j]
            for j in range(a.shape[1]):
                a[i, j] = row[a.shape[1] - 1 - j]
        return row

    a = floats(9, 7)
    assert agrees(on_cpu(reverse_rows), (a,), (lazy(a),))["cpu"]


def test_a_loop_may_end_at_the_greater_of_two_bounds():
    def band(a, width):
        for i in range(a.shape[0]):
            for j in range(min(i, 2), max(i, width)):
                a[i, j] += 1

    a, function = floats(9, 9), on_cpu(band)
    for width in (-1, 4, 9):
        assert agrees(function, (a, width), (lazy(a), width))["cpu"]


def test_a_stencil_may_have_a_shrinking_range():
    def roll_back(values):
        for level in range(len(values) - 1, 0, -1):
            for i in range(level):
                values[i] = 0.4 * values[i] + 0.6 * values[i + 1]

    values = floats(14)
    assert agrees(on_cpu(roll_back), (values,), (lazy(values),))["cpu"]


def test_a_lazy_number_is_an_argument_like_any_other():
    a, b, out = floats(6, 5), floats(5, 6, seed=1), floats(6, 5, seed=2)
    agrees(programs.mirrored, (a, b, out, a.max()), (lazy(a), b, out, lazy(a).max()))


def test_computing_raises_what_numba_raises():
    @on_cpu
    def checked(a, b, scale):
        for i in range(len(a)):
            if a[i] > 100:
                raise OverflowError("too large")
        for i in range(len(a)):
            b[i] = 7 // a[i] + 1 / (a[i] + 1) + 1 / scale

    b = lazy(np.zeros(12))
    for bad, scale in [(0, 1.0), (-1, 1.0), (101, 1.0), (1, 0.0)]:
        a = np.array([1] * 9 + [bad, 1, 1])
        with pytest.raises(ArithmeticError) as expected:
            reference(checked.py_func)(a, np.zeros(12), scale)
        with pytest.raises(ArithmeticError) as raised:
            computed(polyacc.distribute(checked, lazy(a), b, scale))
        assert_same(raised.value, expected.value)
    with pytest.raises(IndexError):
        computed(polyacc.distribute(programs.gathered, lazy(floats(5)), lazy(np.array([1, 5, 2])), floats(3)))


def test_the_options_of_a_numba_function_hold():
    @numba.njit(error_model="numpy")
    def invert(a):
        for i in range(len(a)):
            a[i] = 1 / a[i]

    assert_same(computed(polyacc.distribute(invert, lazy(np.array([0.0, 2.0]), 1)))["a"], np.array([np.inf, 0.5]))


@pytest.mark.parametrize("decorator", [numba.njit, polyacc.jit])
def test_a_declared_signature_converts_the_numbers(decorator):
    @decorator("void(float64[:], float64)")
    def add_square(a, x):
        a += x * x

    for x in (1 << 32, lazy(np.array([1, 1 << 32])).max()):
        assert_same(computed(polyacc.distribute(add_square, lazy(np.zeros(5)), x))["a"], np.full(5, 2.0**64))


def test_only_a_decorated_function_keeps_its_globals():
    def shift(a):
        a += factor * weights

    def result(function):
        return computed(polyacc.distribute(function, lazy(np.zeros(2))))["a"].tolist()

    factor, weights, decorated = 2.0, np.ones(2), on_cpu(shift)
    assert result(shift) == result(decorated) == [2, 2]
    factor, weights[0] = 3.0, 5
    assert (result(shift), result(decorated)) == ([15, 3], [2, 2])


def test_an_array_of_another_library_is_copied_like_numpys():
    args = floats(6, 5), floats(5, 6, seed=1), floats(6, 5, seed=2)
    assert agrees(programs.mirrored, args, (lazy(args[0]), *map(polyacc.to_device, args[1:])))


def running_total(a):
    for i in range(1, len(a)):
        a[i] += a[i - 1]


def scatter(out, index):
    for i in range(len(index)):
        out[index[i]] = i


def converge(a):
    while a.sum() > 1:
        a /= 2


@pytest.mark.parametrize(
    ("function", "args", "message"),
    [
        (running_total, [floats(9)], r"py:\d+: .* over `i` cannot be split: line \d+ reads elements of `a` that an"),
        (stencils.seidel_2d, [2, floats(9, 9)], "reads elements of `A` that an earlier iteration wrote"),
        (solvers.trisolv, [floats(9, 9), floats(9), floats(9)], "over `i` cannot be split: .* `x`"),
        (scatter, [floats(9), np.arange(9)], "writes `out` at a position that comes from the data"),
        (converge, [floats(9)], "how often this loop runs is not known"),
        (programs.mirrored, [floats(5, 6), floats(5, 6), floats(5, 6)], "a subscript of `b` is out of bounds"),
    ],
)
def test_what_cannot_be_split_is_refused_with_the_cause(function, args, message):
    with pytest.raises(polyacc.DistributionError, match=message):
        polyacc.distribute(function, *(lazy(arg) if isinstance(arg, np.ndarray) else arg for arg in args))


def test_bad_arguments_are_named():
    a = lazy(floats(9))
    with pytest.raises(ValueError, match=r"chunks of `a` have unknown sizes.*compute_chunk_sizes"):
        polyacc.distribute(running_total, a[a > 0])
    with pytest.raises(ValueError, match="chunks of `a` are of type MaskedArray"):
        polyacc.distribute(running_total, da.ma.masked_less(a, 0))
    with pytest.raises(TypeError, match="missing a required argument: 'a'"):
        polyacc.distribute(running_total)
    with pytest.raises(TypeError, match="takes a Python function"):
        polyacc.distribute(np.sum, a)


def test_dask_is_optional():
    script = "import sys, polyacc; assert 'dask' not in sys.modules; sys.modules['dask'] = None"
    script += "; polyacc.distribute(len)"
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "ImportError: polyacc.distribute needs Dask. Install the extra polyacc[dask], or run: pip install" in error


def test_tasks_launch_kernels_on_a_device(device):
    for name in ("history", "histogram"):
        function, arguments = programs.PROGRAMS[name]
        args = arguments(40, 12)
        lazy_args = [lazy(arg, (-1, 16)[-arg.ndim :]) for arg in args]
        launched = agrees(polyacc.jit(function, target=device), args, lazy_args)
        assert launched[device] and not launched["cpu"]
