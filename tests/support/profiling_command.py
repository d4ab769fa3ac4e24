"""Run `polyacc profile` in this process, in a folder of its own."""

import csv
import shlex
import sys
from argparse import Namespace
from pathlib import Path
from typing import NamedTuple

import numba
import pytest

import polyacc
from polyacc import cli

MODEL = """
import signal
import time
import numpy as np

calls = []

def scale(a, out, factor):
    for i in range(len(a)):
        out[i] = factor * a[i]

def inputs(n=8, factor=2.0):
    if n == 13:
        raise ValueError("unlucky")
    return np.random.rand(n) + 1, np.zeros(n), factor

def right(a, out, factor):
    calls.append((a.copy(), out.copy()))
    out[:] = factor * a

def slow(a, out, factor):
    time.sleep(0.002)
    right(a, out, factor)

def wrong(a, out, factor):
    right(a, out, factor)
    out[-1] *= 1.001

def wrong_later(a, out, factor):
    (wrong if calls else right)(a, out, factor)

def stop_at_three(a, out, factor):
    if len(a) == 3:
        calls.append(open("report.csv").read())
        raise KeyboardInterrupt
    out[:] = factor * a

def deaf_at_three(a, out, factor):
    try:
        if len(a) == 3:
            signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
        pass

def record(*arguments):
    calls.append([np.copy(each) if isinstance(each, np.ndarray) else each for each in arguments])
"""
SCALE = "--function model.py:scale --inputs model.py:inputs"
SMALL = "--m=5 --n=6 --k=7"


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def rows(self):
        with open("report.csv", newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))

    def column(self, name):
        return [row[name] for row in self.rows]

    @property
    def calls(self):
        """What the providers of model.py have noted."""
        return sys.modules["model"].calls


def remembering(decorator, known={}):  # noqa: B006
    """Equal functions are compiled once for all commands."""

    def decorate(*function, **options):
        if not function:
            return decorator(*function, **options)
        captured = tuple(cell.cell_contents for cell in function[0].__closure__ or ())
        key = decorator, function[0].__code__, captured, repr(options)
        if key not in known:
            known[key] = decorator(*function, **options)
        return known[key]

    return decorate


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("POLYACC_TARGET", "cpu")
    monkeypatch.setenv("POLYACC_TUNING_DIR", str(tmp_path / "tuning"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(polyacc, "jit", remembering(polyacc.jit))
    monkeypatch.setattr(
        "polyacc.profiler.providers.numba", Namespace(njit=remembering(numba.njit), typeof=numba.typeof)
    )
    Path("model.py").write_text(MODEL)
    sys.modules.pop("model", None)  # The tests of the stages load a module of that name too.
    yield tmp_path
    sys.modules.pop("model", None)


@pytest.fixture
def profile(folder, capsys):
    """Unless it is `plain`, the command times one call and writes report.csv."""

    def profile(line, plain=False):
        if "model" in sys.modules:
            sys.modules["model"].calls.clear()
        usual = "" if plain else "--warmup-iterations=0 --profiling-iterations=1 --output=report.csv"
        return Outcome(cli.main(["profile", *shlex.split(f"{usual} {line}")]), *capsys.readouterr())

    return profile
