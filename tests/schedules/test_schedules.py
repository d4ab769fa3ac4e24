"""Schedules that the user writes: each step, the errors, the targets and the saved form."""

import pickle
import re

import numpy as np
import pytest

import polyacc
from polyacc import ScheduleError
from polyacc.scop import limits
from tests.support.compare import Pair, described, floats, integers
from tests.support.isolation import Log, run_without_gpu, simulate
from tests.support.paths import SAMPLES

SAMPLE = SAMPLES / "version-1.schedule"


def matmul(A, B, C):
    for i in range(C.shape[0]):
        for j in range(C.shape[1]):
            C[i, j] = 0.0
            for k in range(A.shape[1]):
                C[i, j] += A[i, k] * B[k, j]


def wave(A):
    for i in range(1, A.shape[0]):
        for j in range(A.shape[1] - 1):
            A[i, j] = A[i - 1, j + 1] * 3 + A[i, j]


def two_sweeps(x, y, z):
    for i in range(x.size):
        y[i] = x[i] * 2
    for i in range(x.size - 1):
        z[i] = y[i] + y[i + 1]


def dot(x, y):
    total = 0.0
    for i in range(x.size):
        total += x[i] * y[i]
    return total


def factors(n=3, m=3, k=3):
    return floats(n, k), floats(k, m, seed=1), floats(n, m, seed=2)


def by_hand(function, target, steps, *args, **options):
    """A `Pair` whose function runs by the schedule that `steps` makes."""
    pair = Pair(function, target, **options)
    pair.jitted = pair.jitted.with_schedule(steps(pair.jitted.schedule(*args)))
    return pair


def refusal(step, *args, **options):
    with pytest.raises(ScheduleError) as caught:
        step(*args, **options)
    return str(caught.value)


def line_of(function, offset):
    return function.__code__.co_firstlineno + offset


@pytest.fixture(scope="module")
def product():
    return polyacc.jit(matmul, target="emulate").schedule(*factors())


def example(s):
    s = s.split("j", 4, into=("jo", "ji"))
    s = s.decompose_reduction("C", at="ji")
    s = s.unroll(s.get_block("C_init").loops[-1])
    s = s.reorder(*reversed(s.get_block("C").loops[-2:]))
    return s.bind("i", "blockIdx.x").bind("jo", "threadIdx.x")


def test_the_example_runs_at_every_size(device):
    pair = by_hand(matmul, device, example, *factors(), exact=True)
    for sizes in [(0, 3, 2), (1, 1, 1), (3, 5, 0), (7, 13, 5), (2, 4 * 1024 + 7, 2)]:
        pair.offloads(*factors(*sizes))
    assert "the loop over `jo` runs in parallel in matmul_kernel_0" in described(pair, *factors())
    zeroing = r"st\.global\.[bf]64\s+\[%\w+\+?(\d*)\], (?:0|0d0+);"
    assert set(re.findall(zeroing, pair.jitted.inspect_ptx(*factors()))) >= {"", "8", "16"}


def test_it_prints_as_python_and_steps_leave_it_as_it_is(product):
    assert str(example(product)).splitlines() == [
        "for i in range(C.shape[0]):  # blockIdx.x",
        "    for jo in range((C.shape[1] + 3) // 4):  # threadIdx.x",
        "        for ji_init in range(min(4, C.shape[1] - 4 * jo)):  # unrolled",
        "            C[i, 4 * jo + ji_init] = 0.0  # block C_init",
        "        for k in range(A.shape[1]):",
        "            for ji in range(min(4, C.shape[1] - 4 * jo)):",
        "                C[i, 4 * jo + ji] += A[i, k] * B[k, 4 * jo + ji]  # block C",
    ]
    assert (product.steps, [loop.name for loop in product.get_block("C").loops]) == ((), ["i", "j", "k"])
    changed = product.fuse("i", "j").split("k", 2).reorder("ko", "i_j").skew("ki", by="ko")
    A, B, C = factors(4, 5, 7)
    exec(str(changed), {"A": A, "B": B, "C": C})
    np.testing.assert_allclose(C, A @ B)


def test_an_initialisation_moves_with_its_reduction_and_runs_when_that_is_empty(target):
    pair = by_hand(
        matmul, target, lambda s: s.reorder("k", "i", "j").parallel("i").vectorize("j"), *factors(), exact=True
    )
    pair.offloads(*factors(5, 37, 3)).offloads(*factors(5, 37, 0))


def test_loops_outgrow_the_grid_and_the_block(device):
    def scale(A):
        for i in range(A.shape[0]):
            for j in range(A.shape[1]):
                for k in range(A.shape[2]):
                    A[i, j, k] = A[i, j, k] * 2 + i - j + k

    def steps(s):
        return s.bind("i", "blockIdx.y").bind("j", "threadIdx.z").bind("k", "threadIdx.x")

    pair = by_hand(scale, device, steps, floats(1, 1, 1))
    pair.offloads(floats(65539, 1, 1)).offloads(floats(2, 70, 3)).offloads(floats(1, 3, 1100))


def test_threads_that_take_turns_share_their_caches(device):
    def rows(A, x, y):
        for i in range(A.shape[0]):
            for k in range(A.shape[1]):
                y[i] = A[i, k] * x[k]

    def steps(s):
        s = s.split("i", 1100).split("k", 3).bind("ii", "threadIdx.x").bind("io", "blockIdx.x")
        return s.cache_read("x", at="ko", memory="shared").cache_write("y", at="ko", memory="shared")

    pair = by_hand(rows, device, steps, floats(1, 1), floats(1), floats(1), exact=True)
    pair.offloads(floats(1300, 7), floats(7), floats(1300))
    assert "bar.sync" in (ptx := pair.jitted.inspect_ptx(floats(1, 1), floats(1), floats(1))) and "ld.shared" in ptx


def test_loops_over_threads_are_kept_apart_by_barriers(device):
    def smooth(A, B, steps):
        for r in range(A.shape[0]):
            for t in range(steps):
                for i in range(1, A.shape[1] - 1):
                    B[r, i] = A[r, i - 1] + A[r, i + 1]
                A[r, 0] = B[r, 2]
                for j in range(1, A.shape[1] - 1):
                    A[r, j] = B[r, j - 1] - B[r, j + 1]

    def steps(s):
        assert "in different blocks" in refusal(s.bind("r", "blockIdx.x").bind, "i", "blockIdx.y")
        return s.bind("r", "blockIdx.x").bind("i", "threadIdx.x").bind("j", "threadIdx.x")

    arguments = floats(3, 90), floats(3, 90, seed=1), 4
    by_hand(smooth, device, steps, *arguments, exact=True).offloads(*arguments)


def test_skewing_makes_a_wavefront_legal(target):
    def steps(s):
        line = line_of(wave, 3)
        assert refusal(s.reorder, "j", "i") == (
            f'reorder("j", "i"): line {line} writes `A[1, 1]` in iteration (i=1, j=1), '
            f"and then line {line} reads it in iteration (i=2, j=0). These two would swap."
        )
        assert "would swap" in refusal(s.tile, ("i", "j"), (4, 4))
        assert "in different threads" in refusal(s.parallel, "i")
        return s.skew("j", by="i", factor=2).tile(("i", "j"), (4, 8)).reorder("ji", "ii").parallel("ii")

    pair = by_hand(wave, target, steps, integers(0, 9, 3, 3))
    pair.offloads(integers(0, 9, 11, 14)).offloads(integers(0, 9, 1, 1))


def test_loops_with_one_name_are_told_apart_and_fuse_only_if_they_may():
    s = polyacc.jit(two_sweeps, target="cpu").schedule(floats(3), floats(3), floats(3))
    first, second = line_of(two_sweeps, 1), line_of(two_sweeps, 3)
    assert f"`i.0` (line {first}, around `y`) or `i.1` (line {second}, around `z`)" in refusal(s.parallel, "i")
    assert (
        f"line {first + 1} writes `y[1]` in iteration (i=1), and then line {second + 1} reads it in iteration (i=0)"
    ) in refusal(s.fuse, "i.0", s.get_block("z").loops[0])


def test_fission_and_fusion_respect_what_passes_between_statements(target):
    def chain(x, y, z):
        for i in range(1, x.size):
            x[i] = x[i - 1] + z[i - 1]
            z[i] = x[i] * 2
            y[i] = z[i] + 1
        for j in range(y.size):
            y[j] *= 3

    def steps(s):
        assert "would swap" in refusal(s.fission, "i", after="x")
        assert "in different lanes" in refusal(s.vectorize, "i")
        assert "would swap" in refusal(s.split("i", 4).cache_read, "x", at="io")
        s = s.fission("i", after="z").fuse("i_1", "j", into="both")
        assert [(block.name, block.loops[0].name) for block in s.blocks] == [
            ("x", "i"),
            ("z", "i"),
            ("y", "both"),
            ("y_1", "both"),
        ]
        return s.auto()

    arguments = integers(0, 9, 40), integers(0, 9, 47), integers(0, 9, 40, seed=1)
    by_hand(chain, target, steps, *arguments).offloads(*arguments)


def test_decomposing_is_refused_if_the_initialisation_needs_earlier_results():
    def running(A, y):
        for i in range(1, y.size):
            y[i] = y[i - 1]
            for k in range(A.shape[1]):
                y[i] += A[i, k]

    s = polyacc.jit(running, target="cpu").schedule(floats(2, 2), floats(2))
    assert "would swap" in refusal(s.decompose_reduction, "y", at="i")
    assert [block.name for block in s.decompose_reduction("y", at="k").blocks] == ["y_init", "y"]


def test_a_reduction_is_factored_unless_it_has_to_be_exact(target):
    def steps(s):
        s = s.split("i", 64).rfactor("io").parallel("io").vectorize("ii")
        assert [block.name for block in s.blocks] == ["total_rf", "total"]
        return s.parallel("io_1")

    pair = by_hand(dot, target, steps, floats(1), floats(1), tolerance=2000)
    for size in (0, 1, 1000):
        pair.offloads(floats(size), floats(size, seed=1))
    assert re.search(r"<\d+ x double>", pair.jitted.inspect_llvm(floats(1), floats(1)))


def test_exact_keeps_the_order_of_a_sum():
    function = polyacc.jit(dot, target="emulate", exact=True)
    s = function.schedule(floats(1), floats(1)).split("i", 4)
    for step, *args in [(s.reorder, "ii", "io"), (s.parallel, "io"), (s.vectorize, "ii"), (s.rfactor, "ii")]:
        assert re.search(r"`total` in iteration \(i=\d\).*`exact=True` keeps the order", refusal(step, *args))
    relaxed = polyacc.jit(dot, target="emulate").schedule(floats(1), floats(1)).parallel("i")
    assert "`exact=True`" in refusal(function.with_schedule, relaxed)


def test_a_fused_nest_is_factored_and_a_histogram_takes_atomics(device):
    def count(A, bins):
        total = 0
        for i in range(A.shape[0]):
            for j in range(i, A.shape[1]):
                total += A[i, j]
                bins[A[i, j]] += 1
        return total

    def steps(s):
        s = s.fuse("i", "j", into="n").split("n", 32)
        assert "cannot be predicted" in refusal(s.rfactor, "ni", block="bins")
        return s.rfactor("ni", block="total").bind("ni", "threadIdx.x").bind("no", "blockIdx.x")

    pair = by_hand(count, device, steps, integers(0, 5, 2, 2), integers(0, 5, 5))
    pair.offloads(integers(0, 5, 13, 21), integers(0, 5, 5)).offloads(integers(0, 5, 3, 0), integers(0, 5, 5))


def test_vectors_load_from_any_address(device):
    def steps(s):
        return s.split("i.0", 4).parallel("io").vectorize("ii").vectorize("i")

    x, y, z = (floats(40, seed=k, dtype=np.float32) for k in range(3))
    pair = by_hand(two_sweeps, device, steps, x, y, z, exact=True).offloads(x[1:], y, z).offloads(x[:3], y, z)
    assert re.search(r"ld\.global(\.nc)?\.(v4\.[bf]32|v2\.b64)", pair.jitted.inspect_ptx(x, y, z))


def test_auto_leaves_untouched_nests_to_the_compiler_and_keeps_the_rest(target):
    def normalised(A, B, C, x):
        total = 0.0
        for n in range(x.size):
            total += x[n]
        for i in range(C.shape[0]):
            for j in range(C.shape[1]):
                C[i, j] = total
                for k in range(A.shape[1]):
                    C[i, j] += A[i, k] * B[k, j]

    arguments = *factors(9, 10, 11), floats(50)
    pair = by_hand(normalised, target, lambda s: s.split("n", 8).auto(), *arguments).offloads(*arguments)
    report = described(pair, *arguments)
    assert report.count("as scheduled") == 1 and "the loop over `no` runs in parallel" in report
    assert "the loop over `i` runs in parallel" in report


def test_a_trap_ends_in_numbas_loops_and_a_variant_is_checked_again(target):
    def shift(x, y, d):
        for i in range(x.size - 1):
            y[i] = x[i + 1] // d[i]

    x, y, d = integers(1, 9, 20), integers(1, 9, 20, seed=1), integers(1, 9, 20, seed=2)
    pair = by_hand(shift, target, lambda s: s.parallel("i"), x, y, d).offloads(x, y, d).offloads(x, y, y)
    pair.falls_back(x, x, d, because='the schedule does not hold for these arguments: parallel("i"): line')
    pair.falls_back(x, y, d * (np.arange(20) != 7), because="raise an exception")


def test_a_negative_subscript_is_checked_again():
    def rotate(x, y, by):
        for i in range(x.size):
            y[i] = x[i - by]

    pair = by_hand(
        rotate, "emulate", lambda s: s.split("i", 4).parallel("io").cache_read("x", at="io"), floats(9), floats(9), 0
    )
    pair.offloads(floats(9), floats(9, seed=1), 0).falls_back(floats(9), floats(9, seed=1), 2, because="cache_read")


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda s: s.get_block("C_init"), 'still part of `C`, and moves with it. `decompose_reduction("C", at="k")`'),
        (lambda s: s.get_block("D"), "there is no block `D`. The blocks are `C`"),
        (lambda s: s.split("z", 2), "there is no loop `z`. The loops are `i`, `j`, `k`"),
        (lambda s: s.split("j", 2).unroll(s.get_block("C").loops[1]), "an earlier step replaced it"),
        (lambda s: s.split("j", 0), "from 1 to"),
        (lambda s: s.split("j", 2.0), "2.0 is none of these"),
        (lambda s: s.split("j", "k"), "`factor` has to be an integer"),
        (lambda s: s.split("j", 2, into=("i", "x")), "there is a loop `i` already"),
        (lambda s: s.split("j", 2, into="ab"), "`into` has to be a tuple of names"),
        (lambda s: s.unroll("k"), "Split it, and unroll the inner loop"),
        (lambda s: s.split("k", 5000).unroll("ki"), "the limit is 2048"),
        (lambda s: s.vectorize("j"), "Make it the innermost"),
        (lambda s: s.bind("i", "thread.x"), "The axes are `blockIdx.x`"),
        (lambda s: s.bind("i", "blockIdx.x").bind("j", "blockIdx.x"), "cannot both be bound"),
        (lambda s: s.parallel("i").split("i", 2), "Give loops their shape first"),
        (lambda s: s.decompose_reduction("C", at="j").reorder("j", "i"), "`fission` can separate them"),
        (lambda s: s.split("k", 2).decompose_reduction("C", at="ki"), "Decompose at `ko` or further out"),
        (lambda s: s.cache_read("A", at="i"), "grows with the arguments"),
        (lambda s: s.cache_write("A", at="k"), "does not write `A`"),
        (lambda s: s.cache_write("C", at="k").parallel("k"), "Use `rfactor` first"),
        (lambda s: s.split("k", 60000).cache_read("A", at="ko", memory="shared"), "480,000 bytes"),
        (lambda s: s.bind("j", "threadIdx.x").cache_read("A", at="i", memory="shared"), "`i` runs on the host"),
        (lambda s: s.rfactor("j"), "does not accumulate over `j`"),
        (lambda s: s.auto().parallel("i"), "no step can follow it"),
    ],
)
def test_errors_say_what_to_do(product, step, message):
    assert message in refusal(step, product)


def test_a_step_gives_up_when_isl_takes_too_long(product, monkeypatch):
    monkeypatch.setattr(limits, "STEP_OPERATIONS", 50)
    assert "too intricate" in refusal(product.tile, ("i", "j"), (3, 5))


def test_a_function_with_several_regions_or_none():
    def apart(x):
        for i in range(x.size):
            x[i] += 1
        x[0] = np.delete(x, 0)[0]
        for j in range(x.size):
            x[j] *= j

    assert "region=0 (line" in refusal(polyacc.jit(apart).schedule, floats(3))
    pair = Pair(apart, "emulate")
    pair.jitted = pair.jitted.with_schedule(pair.jitted.schedule(floats(3), region=1).bind("j", "threadIdx.x"))
    assert pair.agrees(floats(30)).calls == {"emulate": 1}
    assert described(pair, floats(30)).count("as scheduled") == 1
    assert "has nothing to schedule" in refusal(polyacc.jit(lambda x: x + 1).schedule, 1)


def test_a_bound_loop_does_not_suit_the_cpu(product):
    assert "Use `parallel`" in refusal(polyacc.jit(matmul, target="cpu").with_schedule, example(product))


def calls_under_auto():
    """Where a bound schedule runs, and then a parallel one."""
    for steps in (example, lambda s: s.parallel("i")):
        print(*by_hand(matmul, "auto", steps, *factors()).agrees(*factors(5, 9, 4)).calls)


def calls_with_gpu():
    log = Log()
    calls_under_auto()
    assert log.launches() == ["matmul_kernel_0"] and not log.events("error")


def test_auto_runs_a_schedule_at_any_size_where_it_is_meant_to():
    assert run_without_gpu(calls_under_auto).split() == ["cpu", "cpu"]
    assert simulate(calls_with_gpu, "--races").split() == ["cuda", "cpu"]


def test_a_schedule_is_saved_and_checked_again_on_a_changed_function(product, tmp_path):
    def changed(A, B, C):
        for i in range(C.shape[0]):
            for j in range(C.shape[1]):
                C[i, j] = C[0, j]
                for k in range(A.shape[1]):
                    C[i, j] += A[i, k] * B[k, j]

    s, path = example(product), tmp_path / "matmul.schedule"
    s.save(path)
    assert path.read_text().splitlines() == ["polyacc schedule 1", *s.steps, "end"]
    for encoding in ("utf-8-sig", "utf-16"):
        (windows := tmp_path / encoding).write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
        assert str(product.replay(windows)) == str(s)
    assert str(pickle.loads(pickle.dumps(s))) == str(s)
    other = polyacc.jit(changed, target="emulate")
    assert 'bind("i", "blockIdx.x"): line' in refusal(other.with_schedule, s)
    arguments = factors()
    assert "could swap" in refusal(other.with_schedule(path), *arguments)
    np.testing.assert_array_equal(arguments[2], factors()[2])


def test_blocks_and_arrays_keep_their_names_when_two_arguments_are_one():
    def scale(x, y):
        for i in range(x.size):
            y[i] = x[i] * 2 + 1

    function, x = polyacc.jit(scale, target="emulate", strict=True), floats(21)
    s = function.schedule(x, x).split("i", 4).cache_write("y", at="io").parallel("io")
    assert s.get_block(s.get_block("y")).name == "y"
    function.with_schedule(s)(x, x)
    np.testing.assert_allclose(x, floats(21) * 2 + 1)

    def shift(x, y, z):
        for i in range(x.size):
            y[i] = x[i] + 1
            z[i] = z[i] * 2

    function, x, z = polyacc.jit(shift, target="emulate", strict=True), floats(21), floats(21)
    function.with_schedule(function.schedule(x, x, z).fission("i", after="y").parallel("i"))(x, x, z)
    np.testing.assert_allclose([x, z], [floats(21) + 1, floats(21) * 2])


def test_saving_writes_through_a_link_and_names_a_missing_folder(product, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "file")
    product.save(tmp_path / "link")
    assert (tmp_path / "file").read_text().startswith("polyacc schedule")
    with pytest.raises(FileNotFoundError, match="nowhere/s'"):
        product.save(tmp_path / "nowhere" / "s")


def test_schedules_are_part_of_the_cache_key_and_of_a_pickle(product, tmp_path, monkeypatch):
    monkeypatch.setenv("POLYACC_CACHE_DIR", str(tmp_path))
    function = polyacc.jit(matmul, target="emulate", cache=True)
    for loop, hits in [("i", 0), ("j", 0), ("i", 1)]:
        scheduled = function.with_schedule(product.parallel(loop))
        assert f"`{loop}` runs in parallel" in str(scheduled.explain(*factors()))
        assert sum(scheduled._cache_hits.values()) == hits
    pickled = pickle.dumps(scheduled)
    del scheduled._memo[scheduled._uuid]  # as in another process
    rebuilt = pickle.loads(pickled)
    assert rebuilt is not scheduled and "as scheduled" in str(rebuilt.explain(*factors()))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "does not begin with `polyacc schedule 1`"),
        (b"\x80\x04\x95", "is not a schedule"),
        (b"polyacc schedule 2\nend\n", "of version 2"),
        (b'polyacc schedule 1\nsplit("j", 4)\n', "is truncated"),
        (b'polyacc schedule 1\nsplit("j", __import__("os").getpid())\nend\n', ":2: `split("),
        (b'polyacc schedule 1\nsplit("j")\nend\n', "missing a required argument: 'factor'"),
        (b'polyacc schedule 1\nsave("x")\nend\n', "there is no such step"),
    ],
)
def test_a_bad_file_gets_a_short_error(product, tmp_path, content, message):
    (path := tmp_path / "bad.schedule").write_bytes(content)
    assert message in refusal(product.replay, path)


def test_the_stored_sample_of_version_1_still_opens():
    def everything(A, B, C, x):
        for t in range(A.shape[0]):
            x[t] += 1
            for u in range(A.shape[1]):
                A[t, u] *= x[t]
        for i in range(C.shape[0]):
            for j in range(C.shape[1]):
                C[i, j] = 0.0
                for k in range(A.shape[1]):
                    C[i, j] += A[i, k] * B[k, j]
        total = 0.0
        for r in range(x.size):
            total += x[r]
        return total

    pair = Pair(everything, "emulate")
    pair.jitted = pair.jitted.with_schedule(SAMPLE)
    pair.offloads(*factors(11, 13, 10), floats(21))
