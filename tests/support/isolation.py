"""Run a part of a test in a process of its own, with no CUDA driver or with the simulated one.

A scenario is a module-level function of a test file. It makes its own assertions.
"""

import json
import os
import subprocess
import sys
import tempfile
import traceback
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.paths import ROOT

CUDASIM = ROOT.parent / "shared" / "cudasim" / "cudasim"


def run_alone(scenario, *, prefix=(), first="", **variables):
    """Returns what the scenario printed. `first` runs before its file is imported, as `module`."""
    script = f"{first}\nimport tests.support.haste, {scenario.__module__} as module; module.{scenario.__name__}()"
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("CUDASIM_", "POLYACC_"))}
    inherited["NUMBA_NUM_THREADS"] = "2"  # what "auto" chooses depends on it
    environment = {**inherited, "PYTHONPATH": str(ROOT), **variables}
    command = [*prefix, sys.executable, "-c", script]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert (result.returncode, "Traceback" in result.stderr) == (0, False), result.stdout + result.stderr
    return result.stdout


def run_without_gpu(scenario):
    return run_alone(scenario, first="import sys; sys.modules['cuda.bindings'] = None")


def simulate(scenario, *options, first=""):
    if not CUDASIM.exists():
        pytest.skip(f"{CUDASIM} is absent")
    with tempfile.TemporaryDirectory() as folder:
        return run_alone(scenario, prefix=[CUDASIM, "--log", f"{folder}/log", *options, "--"], first=first)


class Log:
    """What the simulated driver has done since this was made."""

    def __init__(self):
        self._path = Path(os.environ["CUDASIM_LOG"])
        self._path.touch()
        self._start = self._path.stat().st_size

    def events(self, kind):
        with self._path.open("rb") as file:
            file.seek(self._start)
            return [event for event in map(json.loads, file) if event["event"] == kind]

    def launches(self):
        return [event["name"] for event in self.events("launch")]

    def copies(self, direction):
        return [event["bytes"] for event in self.events("copy") if event["kind"] == direction]


def in_fork(function, *args):
    """Whether the function returned in a forked child."""
    sys.stdout.flush()
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    try:
        function(*args)
        sys.stdout.flush()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


@contextmanager
def recorded_warnings():
    with warnings.catch_warnings(record=True) as recorded:
        warnings.simplefilter("always")
        yield recorded
