"""What `polyacc profile` reads, refuses and writes, and the commands of its manual."""

# ruff: noqa: F401, F811 (the fixtures are imported)

import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import polyacc
from polyacc import cli
from polyacc.measurement.stopwatch import Spread
from polyacc.profiler.operations.base import Work
from polyacc.profiler.reports.plot import Plot
from polyacc.profiler.results import Disposition, Result, Roof
from polyacc.profiler.sweeps import Parameter, integers, reals
from tests.support.paths import ROOT
from tests.support.profiling_command import SCALE, SMALL, folder, profile

MANUAL = (ROOT / "docs" / "benchmarking.md").read_text()
QUICK = f"{SCALE} --providers=model.py:right --verification-enabled=false"


@pytest.mark.parametrize(
    ("read", "text", "values"),
    [
        (integers(), "8:32:8", [8, 16, 24, 32]),
        (integers(), "8:31:8", [8, 16, 24]),
        (integers(), "1:3, 64", [1, 2, 3, 64]),
        (reals(), "0,-1,2.5", [0, -1, 2.5]),
        (reals(), "0:0.3:0.1", [0, 0.1, 0.2, 0.3]),
    ],
)
def test_lists_and_inclusive_ranges(read, text, values):
    assert Parameter("x", read, None).values(text) == values


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--k=64:8", "--k: the range 64:8 is empty"),
        ("--k=8:64:0", "the step of the range 8:64:0 must be positive"),
        ("--k=8:", "'8:' is no range"),
        ("--k=8,,9", "has an empty item"),
        ("--k=8, 9", "has an empty item"),
        ("--k=8 9", "'9' belongs to no flag"),
        ("--k=1.5", "'1.5' is not a whole number"),
        ("--m -4", "-4 is too small: the least is 1"),
        ("--alpha=nan", "not a finite number"),
        ("--k=1:1000000000000", "the sweep is too large: 1,000,000,000,000 values"),
        ("--m=1:1000 --n=1:1000", "1,000,000 problems (1,000 of --m x 1,000 of --n)"),
        ("--m=8,10000000 --n=10000000", "--m=10000000 --n=10000000 --k=1024 is too large: its arrays take"),
        ("--operation=lu --n=10000000", "is too large"),
        ("--operation=gem", "unknown operation 'gem': did you mean 'gemm'?"),
        ("--operation=colesky", "did you mean 'cholesky'?"),
        ("--operation=conv2d --h=2 --r=5 --pad_h=0", "the filter is larger than the padded input"),
        ("--operation=spmm --density=2", "between 0 and 1"),
        ("--mode=dryrun", "did you mean 'dry_run'?"),
        ("--target=gpu", "did you mean 'cuda'?"),
        ("--providers=cubals", "unknown provider 'cubals': did you mean 'cublas'?"),
        ("--warmup-iteration=3", "unknown flag --warmup-iteration: did you mean --warmup-iterations?"),
        ("--verification-enabled=flase", "did you mean 'false'?"),
        ("--A=tf32:column", "Use f32 with --math=tf32"),
        ("--A=f64 --accum=f32", "--accum=f32 cannot hold the products"),
        ("--A=f32:colum", "did you mean 'column'?"),
        ("--A=cf32", "--C=f32:row cannot hold a complex product"),
        ("--dist=gausian", "did you mean 'gaussian'?"),
        ("--dist=gaussian,stdev:3", "did you mean 'stddev'?"),
        ("--dist=uniform,min:3,max:0", "min (3) is greater than max (0)"),
        ("--dist=normal", "did you mean 'gaussian'?"),
        ("--providers=cutlass", "did you mean 'polyacc'?"),
        ("--alpha=1e50", "--alpha=1e+50 is too large for float32"),
        ("--beta=1e30 --A=s8 --B=s8 --C=s32", "--beta=1e+30 is too large for int64"),
        ("--epsilon=-1", "the least is 0"),
        ("--cta_m=100", "`cta_m` cannot be 100. The choices are 4, 8"),
        ("--op_class=tensor", "did you mean 'tensorop'?"),
        ("--stages=2 --providers=numpy", "not among the --providers"),
        ("--math=f16 --exact", "cannot go with --exact"),
        ("--mode=trace --enable-kernel-performance-search", "cannot go with a search"),
        ("--tags=release", "not of the form NAME:VALUE"),
        ("--tags=Runtime:1", "there is a column 'Runtime' already"),
        ("--junit-output=missing/results.xml", "there is no folder missing"),
        ("--junit-output=report.csv", "need files of their own"),
        ("--plot=report.txt", "must end in one of .png"),
        ("--kernels-file=missing.txt", "cannot read missing.txt"),
        ("--function=model.py:scale", "go together"),
        ("--function=model.py --inputs=model.py:inputs", "not of the form FILE.py:NAME"),
        ("--function=modle.py:scale --inputs=model.py:inputs", "there is no file modle.py"),
        ("--function=model.py:scael --inputs=model.py:inputs", "did you mean 'scale'?"),
        (f"{SCALE} --facter=2", "did you mean --factor?"),
        (f"{SCALE} --operation=gemm", "either --operation"),
    ],
)
def test_a_wrong_request_is_refused_at_once_with_the_cause(profile, monkeypatch, line, message):
    monkeypatch.setattr("polyacc.cli.profile.Run", None)
    Path("report.csv").write_text("an earlier report")
    done = profile(line)
    assert (done.status, done.out, Path("report.csv").read_text()) == (2, "", "an earlier report")
    assert message in done.err


def test_other_spellings(profile):
    done = profile("--operation=conv2d --mode=Dry-Run --stride::h=2 --pad-w=0")
    assert (done.status, done.column("stride_h"), done.column("pad_w")) == (0, ["2"], ["0"])


def test_a_plot_needs_matplotlib(profile, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    done = profile("--plot=report.png")
    assert done.status == 2
    assert "pip install 'polyacc[plot]'" in done.err


def test_a_missing_gpu_is_reported_once(profile):
    if polyacc.device_name():
        pytest.skip("there is a GPU")
    done = profile(f"{SMALL} --beta=0,1 --target=cuda")
    assert (done.status, done.out, done.err.count("polyacc profile: ")) == (1, "", 1)


def test_commands(capsys):
    assert cli.main(["profil"]) == 2
    assert "did you mean 'profile'?" in capsys.readouterr().err
    code = "import runpy, sys\ntry: runpy.run_module('polyacc', run_name='__main__')\nfinally: print(*sys.modules)"
    out = subprocess.run([sys.executable, "-c", code, "profile", "--help"], cwd=ROOT, capture_output=True, text=True)
    assert "--batch_count" in out.stdout
    assert not {"matplotlib", "polybench", "cupy"} & set(out.stdout.splitlines()[-1].split())


# Files


def test_tags_lead_and_stay_text(profile):
    tags = 'sum:=1+2,said:"a" <b> & c, d,time:12:30,odd:\x01é,shift:-1'
    done = profile(f"{QUICK} --tags={shlex.quote(tags)} --junit-output=results.xml")
    (row,) = done.rows
    assert list(row)[:6] == ["sum", "said", "time", "odd", "shift", "Problem"]
    assert list(row.values())[:5] == ["'=1+2", '"a" <b> & c, d', "12:30", "\x01é", "-1"]
    values = [each.get("value") for each in ElementTree.parse("results.xml").iter("property")]
    assert values == ["=1+2", '"a" <b> & c, d', "12:30", "\\x01é", "-1"]


def test_rows_are_written_as_they_finish_and_ctrl_c_keeps_them(profile):
    done = profile(f"{QUICK} --n=1:5 --providers=model.py:stop_at_three --junit-output=results.xml")
    assert (done.status, done.column("n")) == (130, ["1", "2"])
    assert done.calls == [Path("report.csv").read_text()]
    assert len(list(ElementTree.parse("results.xml").iter("testcase"))) == 2
    assert "2/5" in done.out


def test_ctrl_c_ends_a_sweep_even_if_its_exception_is_dropped(profile):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        done = profile(f"{QUICK} --n=1:5 --providers=model.py:deaf_at_three")
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert (done.status, done.column("n")) == (130, ["1", "2"])


def test_a_terminal_shows_progress(profile, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert re.search(r"\[3/3, about \d+ s left\] timing model.py:right", profile(f"{QUICK} --n=1:3").err)


def test_sorting(profile):
    done = profile(f"{QUICK} --n=1,13,100000,300 --providers=model.py:slow --sort-results-flops-per-sec")
    speeds = [float(each) for each in done.column("GFLOPs")[:-1]]
    assert (speeds, done.rows[-1]["Disposition"]) == (sorted(speeds, reverse=True), "Failed")
    assert re.findall(r"(\d)/4", done.out.partition("Sorted")[2]) == done.column("Problem")


@pytest.mark.parametrize(
    ("work", "share", "bound"), [(Work(10, 50), 0.25, "memory"), (Work(800, 1), 0.4, "arithmetic")]
)
def test_the_share_of_the_roofline(work, share, bound):
    timed = {"work": work, "runtime": Spread.of([2.0]), "roof": Roof("card", 100, 1000)}
    result = Result(1, "f", {}, "polyacc", Disposition.PASSED, **timed)
    assert (result.roofline_share, result.bound) == (pytest.approx(share), bound)


def test_the_plot_has_a_curve_for_each_series_and_a_roofline(profile, monkeypatch):
    pytest.importorskip("matplotlib")
    figures, draw = [], Plot.figure
    monkeypatch.setattr(Plot, "figure", lambda *args: figures.append(draw(*args)) or figures[-1])
    done = profile(f"{QUICK} --n=10:14 --factor=1,2 --plot=report.png")
    curves, roofline = figures[0].axes
    assert [line.get_label() for line in curves.lines] == ["model.py:right factor=1", "model.py:right factor=2"]
    assert list(curves.lines[0].get_xdata()) == [10, 11, 12, 14]
    assert curves.lines[0].get_ydata()[0] == pytest.approx(float(done.rows[0]["GFLOPs"]), rel=1e-4)
    assert "GFLOP/s" in roofline.lines[-1].get_label()
    assert Path("report.png").read_bytes().startswith(b"\x89PNG")

    assert profile(f"{QUICK} --n=13 --plot=empty.svg").status == 1
    assert "No result" in Path("empty.svg").read_text()


# The manual


@pytest.mark.parametrize("command", re.findall(r"^polyacc profile (.*)", MANUAL, re.MULTILINE))
def test_the_commands_of_the_manual(profile, command):
    if "--plot" in command:
        pytest.importorskip("matplotlib")
    Path("model.py").write_text(re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1])
    done = profile(command, plain=True)
    assert (done.status, done.err) == (0, ""), done.out
    if not re.search("--help|--mode|--device-info", command):
        assert re.search(r"^\d+ passed\.$", done.out, re.MULTILINE), done.out
    for name in re.findall(r"--(?:output|plot|junit-output)=(\S+)", command):
        assert Path(name).stat().st_size


def test_the_manual_has_every_flag(profile):
    flags = set(re.findall(r"^  (--[\w-]+)", profile("--help").out, re.MULTILINE))
    assert len(flags) > 40
    assert flags <= set(re.findall(r"--[\w-]+", MANUAL))
