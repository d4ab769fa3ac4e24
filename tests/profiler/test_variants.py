"""The flags of `polyacc profile` that select, fix and search kernel variants."""

# ruff: noqa: F401, F811 (the fixtures are imported)

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import polyacc
from polyacc import tuning
from polyacc.profiler.selection import Selection
from tests.support.profiling_command import SCALE, folder, profile

EMULATED = f"{SCALE} --n=5000 --target=emulate"
GEMM = "--m=70 --n=70 --k=70 --target=emulate --verification-providers=numpy"


def listed(done):
    return done.out.partition("Kernel variants")[2].partition("\n")[2].split()


def test_enumerate_lists_operations_and_variants(profile):
    with polyacc.profile() as seen:
        done = profile("--mode=enumerate --target=emulate", plain=True)
    assert (done.status, seen.rows) == (0, [])
    assert {"gemm", "conv2d", "conv3d", "spmm", "polybench-gemm", "jacobi-2d"} <= set(done.out.split())
    assert listed(done)[0] == "gemm_default"
    some = listed(profile("--mode=enumerate --target=emulate --kernels=m64*stages3 --ignore-kernels=k32", plain=True))
    assert some == [name for name in listed(done) if re.search("m64.*k16_stages3", name)] != []


def test_each_selected_variant_is_run(profile, monkeypatch):
    used, use = [], tuning.Workbench.use
    monkeypatch.setattr(tuning.Workbench, "use", lambda bench, config: used.append(config) or use(bench, config))
    done = profile(f"{EMULATED} --kernels='*DEFAULT,threads?4,threads128' --ignore-kernels=*128")
    assert done.column("Kernel") == ["scale_default", "scale_threads64"]
    assert done.column("Disposition") == ["Passed"] * 2
    assert used[-1] == {"threads": 64}


def test_a_whole_name_matches_only_itself():
    names = ["f_splitk1", "f_splitk16", "f_default"]
    assert Selection(["f_splitk1"]).among(names) == names[:1]
    assert Selection(["splitk1"]).among(names) == Selection([], ["default"]).among(names) == names[:2]


def test_a_kernels_file_from_windows_adds_to_the_patterns(profile):
    Path("kernels.txt").write_bytes(b"\xef\xbb\xbfthreads64\r\n\r\n# threads512\r\n  scale_threads128  # the best\r\n")
    done = profile(f"{EMULATED} --kernels-file kernels.txt --kernels=default")
    assert done.column("Kernel") == ["scale_default", "scale_threads64", "scale_threads128"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            "--kernels=default,scale_thread64",
            "'scale_thread64' matches no kernel variant. Did you mean 'scale_threads64'",
        ),
        ("--ignore-kernels=tensorop", "'tensorop' matches no kernel variant"),
        ("--ignore-kernels=*", "leaves no kernel variant"),
        ("--kernels-file=empty.txt", "empty.txt names no kernel"),
    ],
)
def test_a_selection_of_nothing_is_refused(profile, flags, message):
    Path("empty.txt").write_text("# none\n")
    done = profile(f"{EMULATED} {flags}")
    assert (done.status, Path("report.csv").exists()) == (2, False)
    assert message in done.err


def test_tuning_flags_fix_the_settings(profile):
    done = profile(f"{GEMM} --cta_m=32 --cta_n=64 --cta_k=8 --stages=3 --split-k-slices=2 --op_class=simt,tensorop")
    assert done.column("Disposition") == ["Passed"] * 2
    assert done.column("Kernel")[0] == "gemm_simt_m32_n64_k8_stages3_splitk2"
    assert "--" not in done.column("Notes")[0], "the kernel has every setting"
    assert "--op_class=tensorop does not fit, and simt was used" in done.column("Notes")[1]


@pytest.fixture
def staged_search(monkeypatch):
    """A search that takes no time, and finds one variant of each kind. Returns the options that it was given."""
    given = {}

    def search(function, args, **options):
        given.update(options)
        outcomes = {256: (4e-3, "passed"), 64: (2e-3, "passed"), 128: (None, "incorrect"), 32: (None, "duplicate")}
        trials = [tuning.Trial(tuning.Variant.of("scale", {"threads": n}), *each) for n, each in outcomes.items()]
        return tuning.Tuning(trials[0], trials[1], trials, "emulate", Path("scale.json"))

    monkeypatch.setattr(tuning, "search", search)
    return given


def test_a_search_reports_every_variant_or_only_the_best(profile, staged_search):
    done = profile(f"{EMULATED} --enable-kernel-performance-search")
    assert done.column("Kernel") == ["scale_threads256", "scale_threads128", "scale_threads64"]
    assert (done.status, done.column("Disposition")) == (1, ["Passed", "Incorrect", "Passed"])
    assert "2.00 times as fast as the default" in done.out
    assert (staged_search["budget"], staged_search["variants"]) == (30, None)

    done = profile(f"{EMULATED} --enable-best-kernel-for-fixed-shape --search-budget=2 --kernels=64 --epsilon=0")
    assert done.column("Kernel") == ["scale_threads128", "scale_threads64"], "a wrong variant is never hidden"
    assert (staged_search["budget"], staged_search["tolerance"]) == (2, 0)
    assert [each.name for each in staged_search["variants"]] == ["scale_threads64"]


def test_a_new_process_runs_the_winner(profile):
    line = f"{SCALE} --n=7001 --target=emulate"
    (row,) = profile(f"{line} --enable-best-kernel-for-fixed-shape --kernels=threads64").rows
    assert row["Disposition"] == "Passed"
    file = Path(re.search(r"saved in (\S+json)", row["Notes"])[1])
    assert row["Kernel"] in file.read_text()
    command = [sys.executable, "-m", "polyacc", "profile", *line.split(), "--verification-enabled=false"]
    environment = os.environ | {"PYTHONPATH": str(Path(polyacc.__file__).parents[1])}
    assert f"Kernel: {row['Kernel']}\n" in subprocess.check_output(command, env=environment, text=True)
