"""The commands' help, a dry run of the user's function, and the yardsticks that measurements are held against."""

from dataclasses import fields, replace

import numpy as np
import pytest

import polyacc
from polyacc import cli
from polyacc.abi.settings import Settings
from polyacc.measurement.stopwatch import Spread
from polyacc.measurement.verification import Tolerance, deviation
from polyacc.profiler.operations.base import Work
from polyacc.profiler.results import Disposition, Result, Roof
from polyacc.tuning import host_peaks
from tests.support.profiling_command import SCALE, folder, profile  # noqa: F401


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_help_is_also_a_command(name, capsys):
    assert cli.main(["help", name]) == 0
    assert capsys.readouterr().out.startswith(f"usage: polyacc {name} ")


def test_the_version_names_numbas_too(capsys):
    assert cli.main(["--version"]) == 0
    assert f"numpy {np.__version__}" in (printed := capsys.readouterr().out) and ", numba 0." in printed


def test_the_help_has_every_setting(capsys):
    cli.main(["opt", "--help"])
    printed = capsys.readouterr().out
    assert [each.name for each in fields(Settings) if f"--{each.name} " not in printed] == []


def test_only_a_limit_from_a_data_sheet_can_be_beaten():
    roof, timed = Roof("chip", 100, 1000), {"work": Work(10, 300), "runtime": Spread.of([2.0])}
    shares = [
        Result(1, "f", {}, "polyacc", Disposition.PASSED, roof=each, **timed).roofline_share
        for each in (roof, replace(roof, is_measured=True))
    ]
    assert shares == [1.5, 1.0]


def test_the_cpus_bandwidth_is_measured_on_no_more_than_the_problem_takes(monkeypatch):
    monkeypatch.setattr(host_peaks, "_bandwidth", lambda threads, part: threads * part)
    sizes = [host_peaks.bandwidth(2, footprint) >> 10 for footprint in (0, 3 << 20, 1 << 40, None)]
    assert sizes == [32, 2048, 256 << 10, 256 << 10]


def test_records_are_compared_field_by_field():
    expected = np.array([([4, np.nan], 1), ([4, 4], 2)], [("place", "f8", 2), ("kind", "i4")])
    actual = expected.copy()
    actual["place"][1, 0] = 5
    assert deviation(actual, expected) == 0.25
    assert Tolerance(0.3).mismatch({"a": actual}, {"a": expected}) is None
    actual["kind"][0] = 2
    assert deviation(actual, expected) == np.inf
    assert Tolerance(0.3).mismatch({"a": actual}, {"a": expected}).startswith("a[0] is")


def test_tuning_verifies_with_the_functions_own_error_model(tmp_path, monkeypatch):
    monkeypatch.setenv("POLYACC_TUNING_DIR", str(tmp_path))

    @polyacc.jit(target="cpu", error_model="numpy")
    def invert(a):
        for i in range(len(a)):
            a[i] = 1 / a[i]

    assert invert.tune(np.arange(9.0), budget=0).best.status == "passed"


@pytest.mark.parametrize("inputs", ["model.py:inputs", "in.npz"])
def test_profile_and_explain_take_a_maker_or_a_file(inputs, profile, capsys):  # noqa: F811
    np.savez("in.npz", a=np.ones(8), out=np.zeros(8), factor=2.0)
    assert profile(f"--function model.py:scale --inputs {inputs}").status == 0
    assert cli.main(["explain", "model.py:scale", "--inputs", inputs, "--target", "emulate"]) == 0
    assert "scale_kernel_0" in capsys.readouterr().out


@pytest.mark.parametrize("command", ["explain", "profile --function"])
def test_both_refuse_inputs_that_do_not_fit(command, folder, capsys):  # noqa: F811
    np.savez("in.npz", a=np.ones(8))
    for inputs, message in (("in.npz", "needs `out`, `factor`"), ("model.py", "as in model.py:MAKER")):
        assert cli.main([*command.split(), "model.py:scale", "--inputs", inputs]) == 2
        assert message in capsys.readouterr().err
