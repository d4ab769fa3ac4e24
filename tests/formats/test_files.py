"""The stages' files: the stored samples, and what is said about wrong ones."""

import json
import random
import re
import shutil
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import polyacc
from polyacc.abi.chip import Chip
from polyacc.codegen import native
from polyacc.files import Malformed
from polyacc.formats import binary
from polyacc.formats.kinds import Number
from polyacc.formats.plan import parse_plan
from polyacc.formats.scop import parse_scop, scop_text
from polyacc.runtime import cuda
from polyacc.stages.values import converted
from tests.support.compare import floats
from tests.support.paths import SAMPLES
from tests.support.stage_commands import command, edit, offloading, reference, refusal

READERS = {
    "device-1.json": "opt smooth-1.scop -o new --device {}",
    "smooth-1.scop": "opt {} -o new",
    "smooth-1.plan": "translate {} -o new",
    "smooth-1.bin": "run {} --inputs in.npz --outputs new --target emulate",
    "in.npz": "run fresh.bin --inputs {} --outputs new --target emulate",
}


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    path = tmp_path_factory.mktemp("fresh") / "fresh.bin"
    command(f"translate {SAMPLES / 'smooth-1.plan'} -o {path}")
    return path


@pytest.fixture(autouse=True)
def among_the_samples(tmp_path, monkeypatch, fresh):
    shutil.copytree(SAMPLES, tmp_path, dirs_exist_ok=True)
    shutil.copy(fresh, tmp_path)
    monkeypatch.chdir(tmp_path)
    np.savez("in.npz", a=floats(40), b=floats(40, seed=1), steps=3)


def assert_smooths(path, target="emulate"):
    """The samples come from a function that did this."""
    a, b = floats(300), floats(300, seed=1)
    x, y = a.copy(), b.copy()
    for _ in range(5):
        y[1:-1] = 0.25 * x[:-2] + 0.5 * x[1:-1] + 0.25 * x[2:]
        x[1:-1] = y[1:-1] * 0.9
    with offloading():
        assert polyacc.load(path, target=target)(a, b, 5) == pytest.approx(x.mean())
    np.testing.assert_allclose([a, b], [x, y], atol=1e-14)


def test_the_stored_binary_runs(device):
    assert_smooths("smooth-1.bin", device)


def test_the_stored_texts_translate():
    assert_smooths("fresh.bin")
    command("opt smooth-1.scop --device device-1.json -o new.plan")
    assert parse_plan(Path("new.plan").read_text()).device.chip == Chip(80, 108, 163 << 10)
    command("translate new.plan -o new.bin")
    assert_smooths("new.bin")


def test_version_2_keeps_fastmath():
    """The samples come from `b[i] = a[i] * math.exp(-rate * i) + b[i]` under `fastmath=True`."""
    command("opt decay-2.scop --device device-1.json -o new.plan")
    for plan in ("decay-2.plan", "new.plan"):
        command(f"translate {plan} -o new.bin")
        a, b = floats(300), floats(300, seed=1)
        wanted = a * np.exp(-0.01 * np.arange(300)) + b
        with offloading():
            polyacc.load("new.bin", target="emulate")(a, b, 0.01)
        np.testing.assert_allclose(b, wanted, atol=1e-15)
        assert "'contract reassoc'" in Path(plan).read_text()
    Path("edited").write_text(Path("decay-2.scop").read_text().replace("afn", "quick"))
    assert "`quick` is none of" in refusal("opt edited -o other")


def slopes(x):
    squares = x * x
    return squares[1:] - squares[:-1]


def blur(a):
    pairs = a[:-1] + a[1:]
    return pairs[:-1] + pairs[1:]


@pytest.mark.parametrize(("source", "version", "kernels"), [(slopes, 1, 2), (slopes, 3, 1), (blur, 4, 2), (blur, 5, 1)])
def test_a_plan_keeps_the_temporaries_that_its_version_did(source, version, kernels):
    """The samples come from functions that wrote these results to a second argument."""
    plan = f"{source.__name__}-{version}.plan"
    assert len(parse_plan(Path(plan).read_text()).schedule) == kernels
    command(f"translate {plan} -o new.bin")
    x = floats(300)
    out = np.zeros_like(wanted := source(x))
    with offloading():
        polyacc.load("new.bin", target="emulate")(x, out)
    np.testing.assert_array_equal(out, wanted)


@pytest.mark.parametrize(("version", "tests_divisor"), [(6, True), (7, False)])
def test_a_plan_keeps_the_tests_of_divisors_that_its_version_did(version, tests_divisor):
    """The samples come from `out[i] = x[i] / (1.0 + x[i] * x[i])`."""
    command(f"translate scale-{version}.plan -o new.bin")
    assert ('"may_trap": true' in zipfile.ZipFile("new.bin").read("manifest.json").decode()) == tests_divisor
    x, out = floats(300), np.zeros(300)
    with offloading():
        polyacc.load("new.bin", target="emulate")(x, out)
    np.testing.assert_array_equal(out, x / (1 + x * x))


def test_version_3_keeps_a_prange():
    """The samples come from `u[order[i]] = abs(u[order[i]]) + 1.0` in a `prange` with `parallel=True`."""
    command("opt relax-3.scop --device device-1.json -o new.plan")
    assert parse_plan(Path("new.plan").read_text()).schedule == parse_plan(Path("relax-4.plan").read_text()).schedule
    command("translate relax-4.plan -o new.bin")
    u = floats(300)
    wanted = abs(u) + 1
    with offloading():
        polyacc.load("new.bin", target="emulate")(np.arange(300)[::-1].copy(), u)
    np.testing.assert_array_equal(u, wanted)


def test_only_the_emulators_code_depends_on_the_processor(monkeypatch):
    text = "define double @f(double %a) { %b = fadd double %a, %a\n ret double %b }"
    portable = native.host_object(text, 1, portable=True)
    assert set(binary.read_binary("fresh.bin").binaries) == {"cuda", "emulate"}
    monkeypatch.setattr(native, "processor", lambda: ("generic", ""))
    assert native.host_object(text, 1) == portable
    assert set(binary.read_binary("fresh.bin").binaries) == {"cuda"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_from_a_windows_editor(encoding):
    line = "opt smooth-1.scop --device device-1.json"
    expected = command(line)
    for name in ("smooth-1.scop", "smooth-1.plan", "device-1.json"):
        text = Path(name).read_text()
        if name.startswith("smooth"):
            text = "# édité\n" + text.replace("\n", "  # by hand\n", 1)
        Path(name).write_text(text + "\x1a", encoding=encoding, newline="\r\n")
    assert command(line) == expected == command("opt smooth-1.plan --device device-1.json")


@pytest.mark.parametrize("name", READERS)
def test_truncated_files(name):
    whole = Path(name).read_bytes()
    for length in (1, 9, len(whole) // 3, len(whole) // 2, len(whole) - 3):
        Path("cut").write_bytes(whole[:length])
        assert re.search(r": cut(:\d+)?: the file is truncated", refusal(READERS[name].format("cut")))
    Path("cut").write_bytes(b"")
    assert "cut: the file is empty" in refusal(READERS[name].format("cut"))


@pytest.mark.parametrize("name", READERS)
def test_files_of_the_wrong_kind(name):
    Path("noise").write_bytes(random.Random(0).randbytes(500))
    for other in {*READERS, "noise"} - {name} - ({"smooth-1.plan"} if name.endswith("scop") else set()):
        assert re.search(rf"{other}(:\d+)?: this is .*not", refusal(READERS[name].format(other)))
    assert "missing" in refusal(READERS[name].format("missing"))


def repacked(change):
    with zipfile.ZipFile("fresh.bin") as old, zipfile.ZipFile("edited", "w") as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))


def test_newer_versions():
    for name, old in (("device-1.json", '"version": 1'), ("smooth-1.scop", "scop 1"), ("smooth-1.plan", "plan 1")):
        edit(name, old, old[:-1] + "99", "edited")
        assert "version 99, from a newer polyacc" in refusal(READERS[name].format("edited"))
    repacked(lambda name, data: json.dumps({**json.loads(data), "version": 99}) if name.endswith("json") else data)
    with pytest.raises(ValueError, match="version 99, from a newer polyacc"):
        polyacc.load("edited")


def test_an_edited_binary():
    repacked(lambda name, data: data.replace(b"float64", b"float32"))
    assert "has been edited" in refusal(READERS["smooth-1.bin"].format("edited"))


def test_a_binary_for_a_later_device_than_llvm_knows(monkeypatch):
    edit("smooth-1.plan", "sm_80", "sm_100", "edited")
    command("translate edited -o new.bin")
    monkeypatch.setattr(cuda, "open_device", lambda: SimpleNamespace(name="H100", chip=Chip()))
    assert "is for sm_100, and the H100 is sm_90" in refusal("run new.bin --inputs in.npz --target cuda")


def test_a_binary_for_another_device(monkeypatch):
    monkeypatch.setattr(cuda, "open_device", lambda: SimpleNamespace(name="Tesla T4", chip=Chip(75, 40, 64 << 10)))
    assert "is for sm_80, and the Tesla T4 is sm_75" in refusal("run fresh.bin --inputs in.npz --target cuda")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        pytest.param("a[i]", f"a[i].x[0x{'f' * 4000}]", "too large", id="huge"),
        ("a[i]", "c[i]", "`c` has no value here"),
        ("a[i]", "a[i, i]", "needs 1 subscript"),
        ("a[i]", "a[0.5]", "`0.5` is no int64"),
        ("a[i]", "a[i] + 1.0", "a statement of its own"),
        ("a[i]", "a[i", "never closed"),
        ("a[i]", "open('new', 'w')", "there is no function `open`"),
        ("a[i]", "sitofp(i, int32)", "no conversion of int64"),
        ("a[i]", "i" + " + i" * 5000, "nested too deeply"),
        ("config={}", "config={'stages': 0}", "`stages` cannot be 0"),
        ("config={}", "config=open('new', 'w')", "not a plain value"),
    ],
    ids=lambda value: value[:20],
)
def test_a_badly_edited_scop(old, new, cause):
    line = edit("smooth-1.scop", old, new, "edited")
    message = refusal("opt edited -o new")
    assert cause in message
    assert f"edited:{line}: " in message or "deeply" in cause


def test_no_change_of_a_word_gets_past_the_reader_unexplained():
    rng, words = random.Random(0), re.findall(r"\w+|\W", Path("smooth-1.plan").read_text())
    accepted = 0
    for _ in range(300):
        changed = list(words)
        changed[rng.randrange(len(words))] = rng.choice([word for word in words if word.strip()])
        try:
            text = scop_text(parse_plan("".join(changed)).function)
        except Malformed:
            continue
        accepted += 1
        assert scop_text(parse_scop(text)) == text
    assert 10 < accepted < 200


def test_a_huge_file():
    Path("huge").write_text("polyacc scop 1\n" + "x = 1\n" * 400_000 + "end\n")
    assert "too large" in refusal("opt huge")


LAUNCH, POINT = "launch='{ S1[i0, i1] -> [i0] }'", "point='{ S1[i0, i1] -> [i1] }'"


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (LAUNCH, LAUNCH.replace("[i0] }", "[i0 + 1] }"), "has to begin with so many shared loops"),
        (LAUNCH, LAUNCH.replace("[i0] }", "[] }"), "a coordinate for each host loop"),
        (POINT, POINT.replace("[i1] }", "[i1] : i1 > 3 }"), "exactly one value"),
        (POINT, POINT.replace("[i1] }", "[i1 * i1] }"), "no map in isl's notation"),
        (POINT, POINT.replace("[i1] }", "[9999999i1] }"), "too large"),
        (POINT, POINT.replace("[i1] }", f"[{'9 * ' * 5000}i1] }}"), "too large"),
        ("place('S1'", "place('S9'", "there is no statement S9"),
        ("place('S1'", "place('S0'", "would run twice"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_badly_edited_plan(old, new, cause):
    edit("smooth-1.plan", old, new, "edited")
    assert re.search(rf"edited:\d+: .*{cause}", refusal("translate edited -o new"))


def test_a_plan_that_breaks_a_dependence():
    edit(
        "smooth-1.plan",
        "        with kernel(outer_loops=1):\n            place('S1'",
        "            place('S1'",
        "edited",
    )
    assert re.search(
        r"edited:\d+: the schedule breaks a dependence on `[ab]`: the \w+ in source line \d+ \(S0 at t=\d+, i=\d+\) "
        r"has to come before the \w+ in source line \d+ \(S1 at t=\d+, i=\d+\), but they would run at the same time",
        refusal("translate edited -o new"),
    )


def test_a_legal_edit_of_a_plan_is_followed():
    edit("smooth-1.plan", POINT, POINT.replace("[i1] }", "[floor(i1 / 3)] }"), "edited")
    command("translate edited -o new.bin")
    assert zipfile.ZipFile("new.bin").read("kernels.ptx") != zipfile.ZipFile("fresh.bin").read("kernels.ptx")
    assert_smooths("new.bin")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"a": None, "A": floats(40)}, "has no parameter `A` and needs `a`"),
        ({"a": floats(40, dtype=np.float32)}, "`a` is an array of float32 with shape (40,), but the binary takes an"),
        ({"a": None, "b": None, "arr_0": 1}, "Give `np.savez` each argument by its name"),
        ({"a": floats(4, 10)}, "float64 with 1 axis"),
        ({"steps": 2.5}, "`steps` is one float64, but the binary takes one int64"),
        ({"steps": np.uint64(2**63)}, "does not fit in int64"),
        ({"b": floats(7)}, "a subscript of `b` is out of bounds"),
        ({"b": np.array([{}])}, "`b` holds Python objects"),
    ],
    ids=lambda value: "" if isinstance(value, dict) else value[:20],
)
def test_wrong_inputs(changes, cause):
    arrays = {**np.load("in.npz"), **changes}
    np.savez("wrong.npz", **{name: value for name, value in arrays.items() if value is not None})
    message = refusal(READERS["in.npz"].format("wrong.npz"))
    assert "wrong.npz: " in message and cause in message


def test_a_number_is_rounded_but_does_not_overflow():
    assert converted("s", 0.1, Number("float32")) == np.float32(0.1)
    assert converted("s", -np.inf, Number("float32")) == -np.inf
    for value, dtype in ((1e300, "float32"), (1e300j, "complex64"), (-1, "uint64"), (128, "int8")):
        with pytest.raises(TypeError, match=f"does not fit in {dtype}"):
            converted("s", value, Number(dtype))


def test_inputs_that_numba_cannot_compile_for():
    np.savez("long.npz", path=np.ones(3, np.longdouble))
    assert "`path` is an array of float128" in refusal(f"extract {reference(assert_smooths)} --inputs long.npz")


def test_outputs_that_cannot_be_written():
    assert "there is no folder" in refusal("opt smooth-1.scop -o nowhere/new")
    assert "would be lost" in refusal("opt smooth-1.scop -o smooth-1.scop")
