"""docs/porting.md runs, its messages are those that polyacc gives, and its rewrites work."""

import inspect
import os
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest

import polyacc
from polyacc.jit.report.obstacles import survey
from scripts.check_docs import ROOT, blocks
from tests.project import rewrites
from tests.support.compare import assert_same, floats

PAGE = (ROOT / "docs" / "porting.md").read_text("utf-8")
ROWS = [row[2:-2].split(" | ") for row in PAGE.partition("| --- | --- | --- |\n")[2].splitlines() if row[:1] == "|"]
PROGRAMS = [name for name in vars(rewrites) if f"{name}_rewritten" in vars(rewrites)]
OTHER_RESULTS = ("chain", "series")
STILL_SEQUENTIAL = ("budget", "unknown")
"""Their rewrites set apart what cannot be offloaded."""


def remarks(table):
    """What stands under its rows, without the figures."""
    indented = " ".join(line for line in table.splitlines() if line.startswith(" "))
    return " ".join(indented.partition("Speed-up")[0].split())


def test_the_guide_runs_and_prints_what_it_shows(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("POLYACC_TARGET", "cpu")
    environment, namespace, results = os.environ | {"PYTHONPATH": str(ROOT)}, {"__name__": "guide"}, []
    for block in blocks(PAGE):
        if block.file:
            (tmp_path / block.file).write_text(block.code)
        elif block.language == "sh":
            command = [sys.executable, "-m", *shlex.split(block.code)]
            done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)
            results.append(float(done.stdout))
        elif block.language == "text":
            assert remarks(block.code) == remarks(done.stderr) != ""
        else:
            exec(block.code, namespace)
    assert [*results, namespace["u"].mean()] == [pytest.approx(results[0], rel=1e-12)] * 3
    assert (namespace["advance"].stats.calls, namespace["device_step"].stats.calls) == ({"cpu": 4}, {"cpu": 200})


@pytest.mark.parametrize(("name", "row"), list(zip(PROGRAMS, ROWS, strict=True)), ids=PROGRAMS)
def test_each_message_is_given_and_its_rewrite_works(name, row):
    before, after, (message, *cells) = getattr(rewrites, name), getattr(rewrites, f"{name}_rewritten"), row
    for function, cell in zip((before, after), cells, strict=True):
        quoted = (each for each in re.findall(r"`([^`]+)`", cell) if each not in ("parallel=True", "locals="))
        assert [each for each in quoted if each not in inspect.getsource(function)] == []

    refused, old, new, k = polyacc.jit(before, target="cpu"), floats(40), floats(40), np.arange(40)
    expected = refused(old, k)
    assert message in str(survey(refused).obstacles[0])

    rewritten = polyacc.jit(after, target="cpu", parallel="parallel=True" in cells[1])
    result = rewritten(new, k)
    assert rewritten.stats.calls == {"cpu": 1}
    assert len(survey(rewritten).obstacles) == (name in STILL_SEQUENTIAL)
    if name in OTHER_RESULTS:
        expected = after(old := floats(40), k)
    assert_same((result, new), (expected, old), tolerance=200)
