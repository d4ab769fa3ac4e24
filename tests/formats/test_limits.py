"""Files that are too large or too deeply nested, and large ones that have to open. Some are read under a memory cap."""

import json
import shutil
import subprocess
import sys
import textwrap
import tracemalloc
import zipfile
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest

from polyacc.cli import file_commands
from polyacc.files import Malformed
from polyacc.formats import constants, npz, routine_reader
from polyacc.formats.plan import excess_in
from polyacc.formats.scop import parse_scop
from polyacc.formats.syntax import parse
from polyacc.jit.store import tuning_db
from polyacc.jit.store.folder import Folder
from polyacc.scop.rejection import Rejection
from polyacc.worker import Worker
from tests.support.paths import ROOT, SAMPLES
from tests.support.stage_commands import command, edit, refusal

RUN = "run smooth-1.bin --target emulate --outputs new --inputs"
CAPPED = """
import resource, sys
from polyacc.cli import file_commands, main
used = next(int(line.split()[1]) << 10 for line in open("/proc/self/status") if line.startswith("VmSize"))
resource.setrlimit(resource.RLIMIT_AS, (used + (int(sys.argv[1]) << 20),) * 2)
sys.exit(main(sys.argv[2:]))
"""


@pytest.fixture(autouse=True)
def among_the_samples(tmp_path, monkeypatch):
    shutil.copytree(SAMPLES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


def capped(mebibytes, line):
    """The exit status and the message of a command that has this much room beside Python and its modules."""
    done = subprocess.run([sys.executable, "-c", CAPPED, str(mebibytes), *line.split()], capture_output=True, text=True)
    assert len(done.stderr) < 200 and "Traceback" not in done.stderr, done.stderr
    return done.returncode, done.stderr


def scop(*body, head="", parameters="k: int64"):
    loop = f"def region(a: float64[::1], {parameters}):\n for i in range(a.shape[0]):"
    return "\n".join(["polyacc scop 1\nfunction('f')\noptions()", head, loop, *(f"  {line}" for line in body), "end\n"])


def sparse(path, size):
    with open(path, "wb") as file:
        file.truncate(size)
    return path


def peak(call):
    """In MiB, of Python's and NumPy's allocations."""
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1] >> 20
    finally:
        tracemalloc.stop()


def test_a_large_constant_needs_little_more_memory_than_its_text():
    table = np.arange(1_500_000) % 97 / 4
    head = constants.format_constant("T", table)
    Path("large").write_text(scop("x = T[i]", "a[i] = x", head=head, parameters="T: float64[::1]"))
    status, message = capped(10, "opt large --arch sm_80 -o new")
    assert status == 2 and "large: " in message and "memory" in message
    assert capped(120, "opt large --arch sm_80 -o new") == (0, "")
    np.testing.assert_array_equal(parse_scop(Path("new").read_text()).constants["T"], table)


@pytest.mark.parametrize("dtype", ["bool", "uint64", "float32", "complex128"])
@pytest.mark.parametrize("shape", [(), (0, 3), (300, 500)])
def test_constants_are_written_in_full_rows(dtype, shape):
    array = np.asarray(np.random.default_rng(0).integers(0, 9, shape) / 7).astype(dtype).T
    text = constants.format_constant("T", array)
    rows = [line.strip(" '") for line in text.splitlines()[1:-1]]
    assert rows == (textwrap.wrap(" ".join(rows), 110, break_on_hyphens=False) or [""])
    np.testing.assert_array_equal(constants.read_constant(parse(text)[0])[1], array, strict=True)


def test_a_constant_that_could_not_be_read_is_not_written(monkeypatch):
    monkeypatch.setattr(constants, "MOST_WRITTEN_BYTES", 1 << 20)
    with pytest.raises(Malformed, match="`T` is too large for a file"):
        constants.format_constant("T", np.broadcast_to(0.5, 1 << 40))


@pytest.mark.parametrize("room", [100, 200])
def test_inputs_that_do_not_fit(room):
    """They cannot be read, or they can be but cannot be copied."""
    np.savez_compressed("in.npz", a=np.zeros(10 << 20), b=np.zeros(10 << 20), steps=1)
    status, message = capped(room, f"{RUN} in.npz")
    assert status == 2 and "in.npz: " in message and "memory" in message and not Path("new").exists()


def test_inputs_that_are_larger_than_the_machine(monkeypatch):
    np.savez_compressed("in.npz", a=np.zeros(1 << 20))
    monkeypatch.setattr(npz, "host_memory", lambda: 4 << 20)
    assert "its arrays take 8 MiB, and this machine has 4 MiB" in refusal(f"{RUN} in.npz")


def test_inputs_of_the_other_byte_order_are_not_copied():
    np.savez("in.npz", a=np.arange(1 << 20, dtype=">f8"))
    values, mebibytes = peak(lambda: npz.read_values("in.npz"))
    np.testing.assert_array_equal(values["a"], np.arange(float(1 << 20)), strict=True)
    assert mebibytes < 12


TEXTS = {
    "strings": (lambda: scop(head="doubt(" + "''\"\"" * 300_000 + ")"), "524,288 strings"),
    "f-string": (lambda: scop(head="doubt(f'{1}')"), ":4: an f-string"),
    "code between escapes": (lambda: scop(head="doubt('\\'', " + "1," * (1 << 20) + "'\\'')"), "2 MiB of code"),
    "code between triple quotes": (lambda: scop(head="doubt('''\n'''," + "1," * (1 << 20) + "'')"), "2 MiB of code"),
    "brackets": (lambda: scop("k = " + "(" * 200_000 + "k" + ")" * 200_000), "too many nested parentheses"),
    "signs": (lambda: scop("k = " + "-" * 200_000 + "k"), "nested too deeply"),
    "branches": (lambda: scop("if k < 0: pass", *["elif k > 0: pass"] * 10_000), "nested too deeply"),
    "terms": (lambda: scop("if " + " and ".join(["k > 0"] * 3000) + ": pass"), "2,000 terms"),
    "name": (lambda: scop(f"k = {'z' * 100_000}(k)"), "there is no function `zzz"),
    "steps": (lambda: scop("pass", head="steps('" + "a()\\n" * 300_000 + "')"), "larger than 1 MiB"),
}


@pytest.mark.parametrize("name", TEXTS)
def test_a_text_past_a_limit(name):
    make, cause = TEXTS[name]
    Path("text").write_text(make())
    assert cause in refusal("opt text -o new")


def test_quotes_and_hashes_in_strings_and_comments():
    head = "# it's\ndoubt('it\\'s # \"f')\ndoubt('''a 'b'\n# c''')  # f'"
    assert parse_scop(scop("pass", head=head)).variant.dropped == {"it's # \"f", "a 'b'\n# c"}


def test_a_sum_of_too_many_loads(monkeypatch):
    monkeypatch.setattr(routine_reader, "_MOST_DEPENDENCES", 10_000)
    assert parse_scop(scop("s = 0.0", *["v = a[i]", "s = s + v"] * 100, "a[i] = s")).region.effects
    with pytest.raises(Malformed, match="depend on too many loads"):
        parse_scop(scop("s = 0.0", *["v = a[i]", "s = s + v"] * 200, "a[i] = s"))


def test_a_file_that_keeps_the_command_busy(monkeypatch):
    monkeypatch.setattr(file_commands, "_SECONDS", 0.05)
    Path("text").write_text(scop(*["a[i] = 1.0"] * 2000))
    assert "text: it is too large or intricate" in refusal("opt text --arch sm_80 -o new")


@pytest.mark.parametrize(
    ("point", "cause"),
    [
        ("[" + "(" * 200_000 + "i1" + ")" * 200_000 + "]", "nested too deeply"),
        ("[" * 50_000 + "i1" + "]" * 50_000, "nested too deeply"),
        ("[" + "- " * 50_000 + "i1]", "nested too deeply"),
        ("[" + "i1 > 0 ? 1 : " * 9000 + "i1]", "nested too deeply"),
        ("[i1] : " + "not " * 30_000 + "i1 > 0", "nested too deeply"),
        ("[i1] : " + "exists a : " * 10_000 + "i1 > 0", "nested too deeply"),
        ("[" + "0, " * 30_000 + "i1]", "1,000 items"),
        ("[i1 + 9^4000000000]", "a power"),
        ("[i1" + " + 0" * 50_000 + "]", "too long"),
    ],
    ids=lambda value: value[:12],
)
def test_a_map_past_a_limit(point, cause):
    line = edit("smooth-1.plan", "-> [i1]", f"-> {point}", "edited")
    message = refusal("translate edited -o new")
    assert f"edited:{line}: `point` " in message and cause in message


def test_a_map_within_the_limits():
    assert not excess_in("{ S0_1[i] : " + " or ".join(["exists (e0, e1: i = -e0 - e1)"] * 2000) + " }")
    edit("smooth-1.plan", "-> [i1]", "-> [" + "(" * 190 + "i1" + ")" * 190 + "]", "edited")
    assert ".entry" in command("translate edited --emit ptx")


def fill_the_memory(use_isl, begin):
    return [bytearray(1 << 60)]


def test_a_worker_without_memory_is_no_bug():
    worker = Worker()
    assert worker.run(fill_the_memory) == Rejection(0, "the compile worker ran out of memory", transient=True)
    worker.stop()


@pytest.mark.parametrize("source", ["huge", "/dev/zero"])
@pytest.mark.parametrize(
    "line",
    [
        "opt {} -o new",
        "translate {} -o new",
        "opt smooth-1.scop -o new --device {}",
        "opt smooth-1.scop -o new --schedule {}",
        "profile --operation gemm --kernels-file {}",
    ],
)
def test_a_huge_text_is_not_read(line, source):
    sparse("huge", 1 << 33)
    message, mebibytes = peak(lambda: refusal(line.format(source)))
    assert " MiB" in message and mebibytes < 64


def repacked(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile("smooth-1.bin") as old, zipfile.ZipFile("edited", "w", method) as new:
        for name, content in ({name: old.read(name) for name in old.namelist()} | members).items():
            new.writestr(name, content)
    return "run edited --inputs in.npz"


def test_archives_past_a_limit():
    assert "8 MiB for its manifest.json" in refusal(repacked({"manifest.json": "[" + "[]," * (3 << 20) + "1]"}))
    assert "damaged" in refusal(repacked({"manifest.json": "[" * 200_000}))
    assert "the list of its members" in refusal(repacked({f"{k:04000}": "" for k in range(1100)}))
    assert "another method than deflate" in refusal(repacked({}, zipfile.ZIP_BZIP2))


def test_a_member_that_lies_about_its_size_is_not_unpacked():
    with zipfile.ZipFile("edited", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("manifest.json", bytes(64 << 20))
        archive.getinfo("manifest.json").file_size = 100
    message, mebibytes = peak(lambda: refusal("run edited --inputs in.npz"))
    assert "damaged" in message and mebibytes < 16


def test_an_arrays_huge_header_is_not_read():
    with zipfile.ZipFile("in.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.npy", b"\x93NUMPY\2\0" + (64 << 20).to_bytes(4, "little") + b" " * (64 << 20))
    tracemalloc.start()
    with pytest.raises(Malformed, match="`a` is damaged"):
        npz.read_values("in.npz")
    assert tracemalloc.get_traced_memory()[1] < 1 << 20
    tracemalloc.stop()


def test_a_huge_entry_of_the_cache_is_missing(tmp_path):
    (folder := Folder(tmp_path / "cache")).write("key", b"payload")
    assert folder.read("key") == b"payload"
    sparse(next(folder.path.iterdir()), 1 << 33)
    assert peak(lambda: folder.read("key")) == (None, 0)


def test_the_file_of_tuned_choices_stays_readable(monkeypatch):
    with pytest.raises(tuning_db.Unreadable, match="the limit is 16 MiB"):
        tuning_db.read(sparse(Path("huge.json"), 1 << 33))
    winner, file = tuning_db.Winner("", "cpu", {}, [], "default", {}, 1.0, 2.0), Path("f.json")
    file.write_text(json.dumps({"version": 1, "choices": [asdict(replace(winner, body=str(k))) for k in range(100)]}))
    monkeypatch.setattr(tuning_db, "MOST_BYTES", file.stat().st_size)
    tuning_db.write(file, winner)
    bodies = [each.body for each in tuning_db.read(file)]
    assert 10 < len(bodies) < 100 and bodies == ["", *map(str, range(len(bodies) - 1))]
