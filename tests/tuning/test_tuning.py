"""The search, the file of its winners, and their use. Times come from a made-up clock or from cudasim's model."""

import json
import os
import threading
from dataclasses import replace
from functools import cache
from pathlib import Path

import numba
import numpy as np
import pytest

import polyacc
from polyacc.abi.chip import Chip
from polyacc.jit.store import tuning_db
from polyacc.measurement.copies import clone
from polyacc.measurement.verification import deviation
from polyacc.tuning import Variant, Workbench, chosen, search, trials
from polyacc.tuning.devices import describe
from polyacc.tuning.space import BuiltKernel, Space
from tests.support.compare import floats
from tests.support.isolation import Log, run_alone, run_without_gpu, simulate
from tests.support.paths import SAMPLES

SAMPLE = SAMPLES / "tuning-version-1.json"


def gemm(a, b, c):
    for i in range(a.shape[0]):
        for j in range(b.shape[1]):
            for k in range(a.shape[1]):
                c[i, j] += a[i, k] * b[k, j]


def scale(a, b, n, unused=0):
    for i in range(n):
        a[i] = 2 * a[i]
    for i in range(len(b)):
        b[i] += a[n - 1] + unused


def matrices(m=37, n=9, k=21):
    return floats(m, k), floats(k, n), floats(m, n)


@cache
def jitted(function, target):
    return polyacc.jit(target=target)(function)


def settings(function, *args):
    return [kernel.config for kernel in function.explain(*args).kernels]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("POLYACC_TUNING_DIR", str(tmp_path))
    return tmp_path


@pytest.fixture
def clock(monkeypatch):
    """Give it a function from a kernel's name and settings to its time, and whether the call is timed as a whole."""

    def install(cost):
        def run(self, per_kernel=True):
            times = {k.name: cost(k.name, dict(k.settings), not per_kernel) for k in self.bench.resolved()}
            return replace(real(self, per_kernel), times=times)

        monkeypatch.setattr(trials.Trials, "_run", run)

    real = trials.Trials._run
    return install


def test_names_spell_out_the_settings():
    tile = {"stages": 3, "cta_k": 16, "cta_n": 64, "cta_m": 128, "op_class": "tensorop", "split_k_slices": 2}
    assert Variant.of("gemm", tile).name == "gemm_tensorop_m128_n64_k16_stages3_splitk2"
    assert Variant.of("<lambda>", {}).name == "lambda_default"
    mixed = {"f_kernel_10": {"threads": 64}, "f_kernel_2": {"time_steps": 4}, "fusion": False, "one_pass": True}
    assert Variant.of("f", mixed).name == "f_no_fusion_one_pass_kernel2_steps4_kernel10_threads64"


def test_variants_keep_fixed_settings_and_run_nothing():
    function = polyacc.jit(target="emulate", config={"cta_m": 64, "op_class": "simt"})(gemm)
    with polyacc.profile() as profile:
        names = [variant.name for variant in Workbench(function, matrices()).variants()]
    assert names[0] == "gemm_simt_m64" and "gemm_simt_m64_n128_k16_stages2" in names
    assert all(name.startswith("gemm_simt_m64") for name in names) and len(set(names)) == len(names)
    assert not profile.rows


def test_tiles_that_the_device_has_no_room_for_are_pruned():
    tile = {"op_class": "simt", "cta_m": 128, "cta_n": 128, "cta_k": 16, "stages": 2}
    kernel = BuiltKernel("f_kernel_0", "", (), tuple(tile.items()), 8)
    small, large = Space(Chip(75, 40, 64 << 10)), Space(Chip())
    assert tile in small.listed(kernel) and tile | {"stages": 3} not in small.listed(kernel)
    assert tile | {"stages": 3} in large.listed(kernel)
    moves = [change for _, change in large.moves(kernel)]
    assert {"cta_m": 64} in moves and {"cta_m": 256} not in moves  # too many sums for the registers


def test_each_kernel_finds_its_own_best(clock):
    best = {"scale_kernel_0": 64, "scale_kernel_1": 512}
    clock(lambda name, has, _: 1 + abs(np.log2(has["threads"] / best[name])))
    function, args = polyacc.jit(target="emulate")(scale), (floats(50), floats(70), 40)
    tuning = function.tune(*args, budget=1e9, unused=3)
    assert tuning.best.variant.name == "scale_kernel0_threads64_kernel1_threads512"
    assert [each["threads"] for each in settings(function, *args, 4)] == [64, 512]
    assert "uses scale_kernel0_threads64" not in str(function.explain(*args[:2], 41, 3))
    assert "duplicate" in {trial.status for trial in tuning.trials}
    assert "not GPU times" in str(tuning) and tuning.gain > 1
    assert function.stats.calls == {}


def two_variants(function, args, **options):
    return search(function, args, variants=[Variant.of("gemm", {"cta_m": m}) for m in (16, 32)], budget=1e9, **options)


def test_a_winner_has_to_repeat_its_time_by_a_margin(clock):
    """16 rows were lucky once, and 32 gain too little."""
    clock(lambda _, has, whole: {16: 1.1 if whole else 0.5, 32: 0.97}.get(has["cta_m"], 1.0))
    tuning = two_variants(jitted(gemm, "emulate"), matrices(), save=False)
    assert tuning.best is tuning.default and tuning.gain == 1 and tuning.file is None
    assert "gemm_default stays" in str(tuning)


def test_a_wrong_candidate_cannot_win(clock, monkeypatch):
    def spoil(self, per_kernel=True):
        run = timed(self, per_kernel)
        run.outcome[1][2][3, 4] += 1e-3 * (self.bench.function.config.everywhere.cta_m == 16)
        return run

    clock(lambda _, has, whole: has["cta_m"])
    timed = trials.Trials._run
    monkeypatch.setattr(trials.Trials, "_run", spoil)
    tuning = two_variants(jitted(gemm, "emulate"), matrices(), save=False)
    assert [trial.status for trial in tuning.trials] == ["passed", "incorrect", "passed"]
    assert tuning.best.variant.name == "gemm_m32" and "incorrect  gemm_m16" in str(tuning)


def test_ctrl_c_during_a_candidates_call_ends_the_search(monkeypatch):
    def interrupted(self, function):
        if self.bench.function.config.everywhere.cta_m:
            raise SystemError("returned a result with an exception set") from KeyboardInterrupt()
        return real(self, function)

    real = trials.Trials._outcome_of
    monkeypatch.setattr(trials.Trials, "_outcome_of", interrupted)
    with pytest.raises(KeyboardInterrupt):
        two_variants(jitted(gemm, "emulate"), matrices(), save=False)


def test_a_function_that_draws_random_numbers_is_tuned_and_draws_the_same_afterwards():
    @polyacc.jit(target="cpu")
    def noisy(a):
        by = np.random.random()
        for i in range(len(a)):
            a[i] += by

    numba.njit(lambda: np.random.seed(1))()
    a = np.zeros(5)
    assert noisy.tune(a, budget=0).default.status == "passed"
    noisy(a)
    assert a[0] == np.random.RandomState(1).random()


def test_a_prange_that_draws_random_numbers_is_tuned():
    @polyacc.jit(target="cpu", parallel=True)
    def noisy(a):
        for i in numba.prange(len(a)):
            a[i] += np.random.normal()

    default = noisy.tune(np.zeros(50), budget=0).default
    assert default.status == "passed" and default.seconds > 0


def test_a_call_that_is_too_small_for_kernels_says_so():
    tuning = jitted(gemm, "auto").tune(*matrices(2, 2, 2))
    assert (str(tuning), tuning.file) == (
        'Nothing was tuned: target="auto" leaves so little work to numba\'s loops.',
        None,
    )


def test_without_a_budget_only_the_default_runs():
    tuning = search(jitted(gemm, "emulate"), matrices(), budget=0, save=False)
    assert tuning.trials == [tuning.default] and tuning.default.seconds > 0
    with pytest.raises(ValueError, match="number of seconds"):
        jitted(gemm, "emulate").tune(*matrices(), budget=-1)


def test_a_function_without_kernels_is_refused():
    with pytest.raises(polyacc.OffloadError, match="no kernel to tune"):
        polyacc.jit(target="cpu")(lambda x: x + 1).tune(1)


def test_arguments_stay_unchanged():
    memory = floats(200)
    before = memory.copy()
    tuning = search(jitted(scale, "cpu"), (memory[:100:2], memory[:99:-1], 50), budget=0)
    assert tuning.default.status == "passed" and np.array_equal(memory, before)


def test_copies_overlap_as_their_originals_do():
    memory, fixed = floats(6, 8), np.broadcast_to(floats(3), (2, 3))
    args = memory[::-1, 1:], (memory.T, 2.5), numba.typed.List([memory[2]]), fixed
    first, (second, number), items, constant = clone(args)
    assert deviation((first, (second, number), items, constant), args) == 0
    assert (first.strides, second.strides, constant.flags.writeable) == (args[0].strides, memory.T.strides, False)
    second[3, 2] = 7
    assert first[3, 2] == items[0][3] == 7 != memory[2, 3]
    with pytest.raises(TypeError, match="cannot copy a object"):
        clone((object(),))


def test_only_finite_floats_may_deviate():
    expected = np.array([4.0, np.nan, np.inf])
    assert deviation(np.array([5.0, np.nan, np.inf]), expected) == 0.25
    for wrong in ([np.nan, np.nan, np.inf], [4, 0, np.inf], [4, np.nan, -np.inf]):
        assert deviation(np.array(wrong), expected) == np.inf
    assert deviation(np.array([10**15 + 1]), np.array([10**15])) == deviation(1, 2) == np.inf


def programs_run(function, *args):
    """The rows of the tiles that two calls use on the CPU. The second call does not come through Python."""
    programs = function._compiled_for(args, {})[0].regions[0].variants._programs.values()
    before = {each: each.timers.each[0].calls for each in programs}
    expected = args[2] + 2 * args[0] @ args[1]
    with polyacc.profile(per_kernel=False):
        function(*args)
        function(*args)
    assert np.allclose(args[2], expected)
    runs = {each: each.timers.each[0].calls - before.get(each, 0) for each in programs}
    return {each.binary.target.config.everywhere.cta_m: count for each, count in runs.items() if count}


def uses_the_saved_choice():
    function = polyacc.jit(target="cpu", cache=True)(gemm)
    assert programs_run(function, *matrices(38)) == {None: 2}
    assert programs_run(function, *matrices()) == {16: 2}
    function._compiled_for(matrices(), {})[0].regions[0].slot.callback = None  # so Python cannot be asked
    assert (programs_run(function, *matrices(38)), programs_run(function, *matrices())) == ({None: 2}, {16: 2})


def test_the_winner_serves_its_shape_here_and_in_new_processes(clock, folder):
    clock(lambda _, has, whole: has["cta_m"])
    function = polyacc.jit(target="cpu")(gemm)
    assert programs_run(function, *matrices()) == {None: 2}
    assert two_variants(function, matrices()).file == folder / "gemm.json"
    assert programs_run(function, *matrices()) == {16: 2}
    assert chosen(function, matrices()).name == "gemm_m16" and chosen(function, matrices(5)).name == "gemm_default"
    assert "uses gemm_m16, the choice that tuning saved" in str(function.explain(*matrices()))
    for _ in ("compiles", "loads from the cache"):
        run_alone(uses_the_saved_choice, POLYACC_TUNING_DIR=str(folder), POLYACC_CACHE_DIR=str(folder / "cache"))


def install_sample(folder):
    """The digest follows numba's code, so it is brought up to date."""
    body = jitted(gemm, "emulate")._compiled_for(matrices(), {})[0].choices.body
    (folder / "gemm.json").write_text(SAMPLE.read_text().replace(tuning_db.read(SAMPLE)[0].body, body))


def rewritten(old="", new=""):
    """`gemm` on other lines of another file."""
    source = Path(__file__).read_text().split("\n\n\n")[1]
    exec("\n\n" + source.replace("\n", "\n  # a comment\n").replace(old, new), namespace := {})
    return namespace["gemm"]


def test_a_file_of_version_1_is_used(folder):
    install_sample(folder)
    (config,) = settings(polyacc.jit(target="emulate")(rewritten()), *matrices())
    assert (config["op_class"], config["cta_m"], config["cta_n"]) == ("simt", 16, 8)


@pytest.mark.parametrize(
    ("change", "options"),
    [(("+=", "-="), {}), ((), {"config": {"stages": 2}}), ((), {"exact": True}), ((), {"target": "cpu"})],
)
def test_a_choice_is_not_inherited(folder, change, options):
    install_sample(folder)
    function = polyacc.jit(**{"target": "emulate", **options})(rewritten(*change))
    assert chosen(function, matrices()).config == options.get("config", {})


def test_a_schedule_of_the_users_does_not_inherit_a_choice(folder):
    install_sample(folder)
    function = polyacc.jit(target="emulate")(gemm)
    assert chosen(function, matrices()).config
    assert not chosen(function.with_schedule(function.schedule(*matrices())), matrices()).config


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        ("]\n}", "", "is damaged"),
        ('"version": 1', '"version": 2', "has version 2"),
        ('"cta_m": 16', '"cta_m": 17', "`cta_m` cannot be 17"),
        (": 37,", ': "37",', '"37" is no int'),
        ('"device"', '"place"', "lacks 'device'"),
    ],
)
def test_what_is_wrong_with_a_file_is_named(folder, old, new, why):
    (file := folder / "gemm.json").write_text(SAMPLE.read_text().replace(old, new))
    with pytest.raises(tuning_db.Unreadable, match=why):
        tuning_db.read(file)


def test_a_newer_file_warns_and_is_left_alone(folder):
    (folder / "scale.json").write_text(text := '{"version": 2}')
    function, a = polyacc.jit(target="cpu")(scale), np.ones(3)
    with pytest.warns(polyacc.TuningWarning, match="scale.json has version 2.*own choices are used"):
        function(a, np.ones(3), 3)
    with pytest.warns(polyacc.TuningWarning, match="only this process"):
        assert function.tune(a, np.ones(3), 3, budget=0).file is None
    assert (a.tolist(), (folder / "scale.json").read_text()) == ([2, 2, 2], text)


def test_writers_keep_each_others_winners_and_a_damaged_file(folder):
    (file := folder / "gemm.json").write_bytes(b"\xff{")
    (sample,) = tuning_db.read(SAMPLE)
    winners = [replace(sample, sizes=[{"n": k % 12}]) for k in range(24)]
    writers = [threading.Thread(target=tuning_db.write, args=(file, winner)) for winner in winners]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert sorted(each["sizes"][0]["n"] for each in json.loads(file.read_text())["choices"]) == list(range(12))
    assert sorted(os.listdir(folder)) == [".lock", "gemm.damaged", "gemm.json"]


def skinny_product():
    device = describe("cuda")
    assert (round(device.bandwidth / 1e10), round(device.flops["f64"] / 1e12)) == (335, 33)  # an H100's data sheet
    assert device.peak("f64") == 2 * device.flops["f64"] and device.peak("f32", "tf32") > device.peak("f32")
    function, args = polyacc.jit(target="cuda")(gemm), matrices(1000, 8, 60)

    def modelled():
        log = Log()
        function(*args)
        assert not log.events("error")
        return sum(event["model_us"] for event in log.events("launch"))

    before, tuning = modelled(), two_variants(function, args)
    assert tuning.gain > 1.05 and before / modelled() == pytest.approx(tuning.gain, rel=0.01)


def test_the_gain_on_a_gpu_is_that_of_later_calls(folder):
    simulate(skinny_product, "--profile", first=f"import os; os.environ['POLYACC_TUNING_DIR'] = {str(folder)!r}")


def descriptions():
    with pytest.raises(polyacc.DeviceError, match="no usable GPU"):
        describe("cuda")
    assert describe("emulate").peak("f64") is None and "not GPU times" in str(describe("emulate"))
    assert describe("cpu").peak("f32") > describe("cpu").peak("f64") > 0 < describe("cpu").bandwidth
    assert "GiB/s" in str(describe("auto"))


def test_devices_without_a_gpu():
    run_without_gpu(descriptions)
