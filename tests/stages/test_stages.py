"""The stages as commands: they give the decorator's PTX and numba's results."""

import copy
import inspect
import math
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numba
import numpy as np
import pytest

import polyacc
from polyacc.jit.call.variants import WORKER
from polybench import KERNELS
from polybench.verify import revealing_arguments
from tests.support.compare import assert_same, clone, floats, integers
from tests.support.paths import ROOT
from tests.support.stage_commands import build, command, edit, offloading, reference, refusal, save_arguments

SOME_KERNELS = ("trmm", "floyd-warshall", "jacobi-1d")
WEIGHTS = np.array([[0.5, -0.25], [2.0, 1e-300]])


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def agrees(loaded, function, *args, **kwargs):
    ours, theirs = clone(args), clone(args)
    expected = function(*theirs, **kwargs)
    assert_same((loaded(*ours, **kwargs), ours), (expected, theirs))


def test_the_manual_runs_as_written():
    text = (ROOT / "docs" / "internals" / "stages.md").read_text()
    model, inputs, use = re.findall(r"```python\n(.*?)```", text, re.DOTALL)[:3]
    Path("model.py").write_text(model)
    exec(inputs, {})
    for line in re.search(r"```sh\n(.*?)```", text, re.DOTALL)[1].splitlines():
        line = line.partition("#")[0].removeprefix("polyacc ")
        if not polyacc.device_name():
            line += {"query": " --arch sm_80", "run": " --target emulate"}.get(line.split()[0], "")
        printed = command(line)
    assert "the loop over `i` runs in parallel" in printed

    Path("model.py").unlink()
    with offloading():
        exec(use, names := {"np": np, "polyacc": polyacc})
    np.testing.assert_allclose(names["C"], names["A"] @ names["B"])
    with np.load("out.npz") as out:
        np.testing.assert_allclose(out["C"], out["A"] @ out["B"])
    assert Path("matmul.scop").read_text().partition("\n#")[0] in text


@pytest.mark.parametrize("name", KERNELS if os.environ.get("POLYACC_TEST_ALL_STAGES") else SOME_KERNELS)
def test_polybench_matches_the_decorator(name):
    function, arguments = KERNELS[name].function, revealing_arguments(KERNELS[name], "MINI")
    target = "cuda" if polyacc.device_name() else "emulate"
    decorated = polyacc.jit(function, target=target)
    build(function, *arguments)
    command(f"run f.bin --inputs in.npz --outputs out.npz --target {target}")

    decorated(*(expected := copy.deepcopy(arguments)))
    assert decorated.stats.calls == {target: 1}
    assert zipfile.ZipFile("f.bin").read("kernels.ptx").decode() == decorated.inspect_ptx(*arguments)
    with np.load("out.npz") as out:
        for parameter, value in zip(inspect.signature(function).parameters, expected, strict=True):
            assert_same(out[parameter], np.asarray(value), 100 * (target == "cuda"))  # atomics come in any order


def statistics(größe, mask, z, pair, scale=2.0, steps=3, unused=None):
    n = len(größe)
    total, count = 0.0, np.uint8(0)
    for i in range(n):
        row = np.empty(2)
        for j in range(2):
            row[j] = WEIGHTS[j, 1] * größe[i] + pair[1]
        k = pair[0][i]
        while k > steps:
            k //= 2
        if mask[i]:
            total += scale * row[0] + k
            count += np.uint8(1)
        z[i] = z[i] * 1j + math.sqrt(abs(row[1]))
    return total / n, (count, z)


@pytest.fixture(scope="module")
def statistics_binary(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("statistics"))
        build(statistics, *statistics_arguments(5), flags="--exact")
    return folder / "f.bin"


def statistics_arguments(n):
    return floats(n, dtype=np.float32), floats(n) > 0, floats(n) + 2j, (integers(0, 99, n, dtype=np.int32), 0.5)


def test_a_binary_is_called_like_the_function(statistics_binary, device, monkeypatch):
    loaded, expected = polyacc.load(statistics_binary, target=device), numba.njit(statistics)
    with offloading():
        for n in (1, 300):
            agrees(loaded, expected, *statistics_arguments(n))
        with pytest.raises(ZeroDivisionError, match="division by zero in source line"):
            loaded(*statistics_arguments(0))
    with pytest.raises(TypeError, match="made for steps=3"):
        loaded(*statistics_arguments(4), steps=4)

    monkeypatch.setattr(loaded, "_offload", lambda frame: "a test says so")
    with pytest.warns(polyacc.OffloadWarning):
        agrees(loaded, expected, *statistics_arguments(300))


def test_run_writes_arguments_and_results_by_name(statistics_binary):
    save_arguments(statistics, *(arguments := statistics_arguments(40)))
    command(f"run {statistics_binary} --inputs in.npz --outputs out.npz --target emulate")
    mean, (count, z) = statistics(*arguments)
    with np.load("out.npz") as out:
        assert set(out) == {"größe", "mask", "z", "pair[0]", "pair[1]", "return[0]", "return[1][0]", "return[1][1]"}
        assert (out["return[0]"], out["return[1][0]"]) == (pytest.approx(mean), count)
        np.testing.assert_allclose(out["z"], z, rtol=1e-6)


def gather(a, b, where, d, shift=0.5):
    for i in range(b.shape[0]):
        for j in range(b.shape[1]):
            b[i, j] = a[i + d, j] // where[j] + shift


def test_calls_that_the_kernels_do_not_serve(device):
    a, b, where = floats(6, 5), floats(4, 5), integers(1, 9, 5)
    build(gather, a, b, where, 1)
    loaded, expected = polyacc.load("f.bin", target=device), numba.njit(gather)
    with offloading():
        agrees(loaded, expected, a, b, where, 2, shift=7.0)
        agrees(loaded, expected, np.asfortranarray(a), floats(8, 5)[::2], where, 0)
    with pytest.warns(polyacc.OffloadWarning, match="a subscript of `a` is negative"):
        agrees(loaded, expected, a, b, where, -2)
    with pytest.warns(polyacc.OffloadWarning, match="`a` and `b` overlap"):
        agrees(loaded, expected, a[:-1], a[1:], where, 0)

    where[3] = 0
    ours, theirs = b.copy(), b.copy()
    for function, target in ((loaded, ours), (expected, theirs)):
        with pytest.raises(ZeroDivisionError):
            function(a, target, where, 0)
    assert_same(ours, theirs)
    with pytest.raises(IndexError, match=r"a subscript of `a` is out of bounds. In shape, `a` is \(6, 5\)"):
        loaded(a, ours, where + 1, 3)
    assert_same(ours, theirs)
    with pytest.raises(TypeError, match="`b` is read-only"):
        loaded(a, np.broadcast_to(0.0, (4, 5)), where, 0)


def test_the_inputs_choose_the_variant():
    arguments = floats(6, 5), floats(4, 5), integers(1, 9, 5), -2
    build(gather, *arguments)
    assert "doubt(" in Path("f.scop").read_text()
    assert command("translate f.plan --emit ptx") == polyacc.jit(gather).inspect_ptx(*arguments)
    with offloading():
        agrees(polyacc.load("f.bin", target="emulate"), numba.njit(gather), *arguments)


def far_out(a, first, last):
    for i in range(first, last):
        a[i - first] = i


def test_indices_beyond_32_bits_stay_on_the_device(device):
    build(far_out, np.zeros(3), 0, 3)
    loaded = polyacc.load("f.bin", target=device)
    with offloading():
        agrees(loaded, far_out, np.zeros(300), 2**35, 2**35 + 300)
    assert "_wide" in vars(loaded)


def reverse(a, b):
    a[:] = b[::-1]


def test_slices_that_overlap_are_refused():
    command(f"extract {reference(reverse)} --signature 'void(f8[::1], f8[::1])' -o f.scop")
    command("opt f.scop -o f.plan")
    assert "give --exact to `polyacc extract`" in refusal("opt f.scop --exact")
    command("translate f.plan -o f.bin")
    with pytest.raises(TypeError, match="`a` and `b` overlap"):
        polyacc.load("f.bin", target="emulate")(a := floats(9), a)


def two_regions(a, n):
    for i in range(n):
        a[i] += 1.0
    print("between")
    total = 0
    for i in range(n):
        total += a[i] > 1.0
    return total


def test_a_function_that_is_not_one_region():
    a = floats(50)
    save_arguments(two_regions, a, 40)
    listing = refusal(f"extract {reference(two_regions)} --inputs in.npz -o f.scop")
    assert "--region N" in listing
    assert re.search(r"region 0, at line \d+: takes a: float64\[::1\], n: int64\n.*region 1.*gives total", listing)

    build(two_regions, a, 40, flags="--region 1")
    assert command("translate f.plan --emit ptx") in polyacc.jit(two_regions).inspect_ptx(a, 40)
    with offloading():
        assert polyacc.load("f.bin", target="emulate")(a=a, n=40) == {"total": 0}
    np.savez("in.npz", a=a + 1, n=40, for_another_region=7)
    command("run f.bin --inputs in.npz --outputs out.npz --target emulate")
    assert np.load("out.npz")["total"] == (a[:40] + 1 > 1).sum()
    assert np.load("out.npz")["for_another_region"] == 7


@polyacc.jit(config={"cta_m": 32}, math="tf32")
def product(A, B, C):
    for i in range(C.shape[0]):
        for j in range(C.shape[1]):
            for k in range(A.shape[1]):
                C[i, j] += A[i, k] * B[k, j]


def test_options_and_tuning_flags_reach_the_code():
    arguments = [floats(9, 9, seed=k, dtype=np.float32) for k in range(3)]
    save_arguments(product.py_func, *arguments)
    command(f"extract {reference(product.py_func)} --inputs in.npz -o f.scop")
    command("opt f.scop --stages=2 --narrow-indices=false -o f.plan")
    config = {"cta_m": 32, "stages": 2, "narrow_indices": False}
    decorated = polyacc.jit(product.py_func, target="cuda", config=config, math="tf32")
    assert command("translate f.plan --emit llvm") == decorated.inspect_llvm(*arguments)
    assert "The choices are 1 to 8" in refusal("opt f.scop --stages 9")


def test_a_saved_schedule():
    arguments = [floats(9, 9, seed=k, dtype=np.float32) for k in range(3)]
    schedule = product.schedule(*arguments).split("j", 4).bind("i", "blockIdx.x").bind("jo", "threadIdx.x")
    schedule.save("steps")
    command(f"extract {reference(product.py_func)} --signature 'f4[:, ::1], f4[:, ::1], f4[:, ::1]' -o f.scop")
    command("opt f.scop --schedule steps -o f.plan")
    command("translate f.plan -o f.bin")
    assert zipfile.ZipFile("f.bin").read("kernels.ptx").decode() == product.with_schedule(schedule).inspect_ptx(
        *arguments
    )
    A, B, C = arguments
    expected = C + A @ B
    with offloading():
        polyacc.load("f.bin", target="emulate")(A, B, C)
    np.testing.assert_allclose(C, expected, atol=1e-5)

    edit("f.plan", 'bind("jo"', 'bind("q"', "edited")
    assert "the schedule does not hold" in refusal("translate edited -o new")


def test_a_binary_needs_no_compiler(statistics_binary, monkeypatch):
    monkeypatch.setattr(WORKER, "run", None)
    with offloading():
        assert polyacc.load(statistics_binary, target="emulate")(*statistics_arguments(3))


def test_a_dump_replays_without_the_source():
    Path("secret.py").write_text(
        "import numpy as np, polyacc\n"
        "@polyacc.jit('float64(float64[::1], int64)')\n"
        "def f(a, k):\n"
        "    s = 0.0\n"
        "    for i in range(len(a)):\n"
        "        a[i] *= k\n"
        "        s += a[i]\n"
        "    return s\n"
        "print(f(np.arange(10.0), 3), f(np.arange(20.0), 1))\n"
    )
    environment = {**os.environ, "POLYACC_DUMP": "dump/here", "PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "secret.py"], env=environment, capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("135.0 190.0\n", "")
    os.remove("secret.py")
    os.chdir("dump/here")
    assert sorted(os.listdir()) == ["device.json", "f.bin", "f.npz", "f.plan", "f.scop"]

    assert command("opt f.scop --device device.json") == Path("f.plan").read_text()
    command("translate f.plan -o again.bin")
    assert Path("again.bin").read_bytes() == Path("f.bin").read_bytes()
    assert "return = 135.0" in command("run f.bin --inputs f.npz --target emulate")


def allocating(a):
    for i in range(len(a)):
        a[i] += 1.0
    a[0] = np.delete(a, 0)[0]
    out = np.empty(len(a))
    for i in range(len(a)):
        out[i] = 2.0 * a[i]
    return out


def test_a_dump_has_the_inputs_of_each_region(monkeypatch):
    monkeypatch.setenv("POLYACC_DUMP", ".")
    decorated, a = polyacc.jit(allocating, target="emulate"), floats(20)
    agrees(decorated, allocating, a)
    assert decorated.stats.calls == {"emulate": 1}
    command("run allocating.region1.bin --inputs allocating.region1.npz --outputs out.npz --target emulate")
    assert_same(np.load("out.npz")["out"], 2 * (np.r_[a[1], a[1:]] + 1))


def test_a_region_that_draws_is_refused_and_the_others_are_dumped(monkeypatch):
    @polyacc.jit(target="cpu")
    def noisy(a, b):
        for i in range(len(a)):
            a[i] = np.random.random()
        for i in range(len(b)):
            b[i] += 1.0

    monkeypatch.setenv("POLYACC_DUMP", ".")
    with pytest.warns(RuntimeWarning, match="`noisy` draws random numbers, and a file holds no generator"):
        noisy(np.zeros(3), b := np.zeros(3))
    assert list(b) == [1, 1, 1] and noisy.stats.calls == {"cpu": 1}
    assert [each.name for each in Path().glob("*.bin")] == ["noisy.region1.bin"]


def test_a_dump_that_fails_leaves_the_call_alone(monkeypatch):
    Path("file").touch()
    decorated = polyacc.jit(reverse, target="cpu")
    monkeypatch.setenv("POLYACC_DUMP", "file/folder")
    with pytest.warns(RuntimeWarning, match="POLYACC_DUMP is incomplete"):
        decorated(a := np.zeros(3), np.arange(3.0))
    assert list(a) == [2, 1, 0]


def test_an_edited_scop_means_what_it_says():
    Path("f.scop").write_text(
        "polyacc scop 1\nfunction('f')\noptions()\n"
        "def region(a: int64[::1], x: float32) -> dict(odd=int64):\n"
        "    odd = 0\n"
        "    for i in range(1, a.shape[0]):\n"
        "        v = a[-i]\n"
        "        if 0 <= v % 2 < 1:\n"
        "            v = v // 2\n"
        "        else:\n"
        "            v, odd = 3 * v + fptosi(x * 2, int64), odd + 1\n"
        "        a[-i] = v\n"
        "    return dict(odd=odd)\n"
        "end\n"
    )
    edit("f.scop", "3 * v", "5 * v", "f.scop")
    command("opt f.scop -o f.plan")
    command("translate f.plan -o f.bin")
    with offloading():
        assert polyacc.load("f.bin", target="emulate")(a := np.arange(7), 0.5) == {"odd": 3}
    assert list(a) == [0, 6, 1, 16, 2, 26, 3]
