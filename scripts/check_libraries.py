"""Run typical calls of libraries under plain numba and under `polyacc exec --verify`. Compare and time them.

Each library runs in two new processes, with empty caches. A row gives the seconds of the first call, which compiles,
without the time of `--verify`, and of the best later one, which is not verified. Below a library's rows are its
functions that offloaded.
The exit status is 1 if a result or a verified call differs, a call fails, or polyacc gives a `BugWarning`.
"""

import argparse
import json
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from library_calls import LIBRARIES

REPEATS = 3
PRECISION = {4: 1e-4, 8: 1e-9}
"""By the bytes of a float. The libraries use `fastmath` and long sums, so the last bits are not defined."""


@dataclass
class Outcome:
    """Of one call in one process."""

    arrays: list[Any] = field(default_factory=list)
    first: float = np.nan
    best: float = np.nan
    faults: list[str] = field(default_factory=list)


def _clock() -> float:
    """It stands still while `--verify` makes a call again."""
    verifier = getattr(sys.modules.get("polyacc.jit.hooks"), "verify", None)
    return time.perf_counter() - (verifier.seconds if verifier else 0)


def _timed(call: Callable[[], Any]) -> tuple[float, Any]:
    start = _clock()
    result = call()
    return _clock() - start, result


def _unverified() -> AbstractContextManager[object]:
    """`--verify` goes on copying the arguments of calls that offload nothing, which would also empty the caches."""
    hooks = sys.modules.get("polyacc.jit.hooks")
    return mock.patch.object(hooks, "verify", None) if hooks else nullcontext()


def run(library: str) -> dict[str, Outcome]:
    """In this process. A `BugWarning` while the library is imported counts against its first call."""
    outcomes = {}
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for name, call in LIBRARIES[library]().items():
            outcome = outcomes[name] = Outcome()
            try:
                outcome.first, _ = _timed(call)
                with _unverified():
                    outcome.best, result = min((_timed(call) for _ in range(REPEATS)), key=lambda pair: pair[0])
                outcome.arrays = [np.asarray(each) for each in (result if isinstance(result, tuple) else [result])]
            except Exception:
                outcome.faults.append(traceback.format_exc())
            outcome.faults += [f"BugWarning: {w.message}" for w in warned if w.category.__name__ == "BugWarning"]
            warned.clear()
    return outcomes


def run_apart(library: str, report: Path | None) -> dict[str, Outcome] | None:
    """Under `polyacc exec` if there is a path for its `report`. None if the process fails, and has said why."""
    with tempfile.TemporaryDirectory() as folder:
        caches = {"NUMBA_CACHE_DIR": f"{folder}/numba", "POLYACC_CACHE_DIR": f"{folder}/polyacc"}
        file = Path(folder, "outcomes")
        polyacc = ["-m", "polyacc", "exec", "--verify", "--report", str(report)] if report else []
        command = [sys.executable, *polyacc, __file__, library, "--outcomes", str(file)]
        done = subprocess.run(command, env=os.environ | caches, stderr=subprocess.PIPE, text=True, errors="replace")
        if done.returncode:
            print(done.stderr, file=sys.stderr, flush=True)
        if done.returncode not in (0, 1) or not file.exists() or (report and not report.exists()):
            return None
        outcomes: dict[str, Outcome] = pickle.loads(file.read_bytes())
        return outcomes


def print_verified(report: dict[str, Any]) -> bool:
    """Whether nothing that `--verify` has checked differs."""
    verdicts = [(function, each) for function in report["functions"] for each in function["verification"]]
    for function, each in verdicts:
        speedup = f", speed-up {each['numba_seconds'] / each['seconds']:.2f}" if each["seconds"] else ""
        places, detail = ", ".join(function["places"]), f": {each['detail']}" if each["detail"] else ""
        print(f"    {function['module']}.{function['name']} ({places}){speedup}, {each['status']}{detail}", flush=True)
    return all(each["status"] != "differs" for _, each in verdicts)


def differences(ours: Outcome, theirs: Outcome) -> Iterator[str]:
    """An element that comes of cancellation is allowed the error of a typical one."""
    for actual, expected in zip(ours.arrays, theirs.arrays, strict=True):
        rtol = atol = 0.0
        if expected.dtype.kind in "fc":
            rtol, finite = PRECISION[expected.real.itemsize], np.abs(expected[np.isfinite(expected)])
            atol = rtol * float(finite.mean()) if finite.size else 0.0
        try:
            np.testing.assert_allclose(actual, expected, rtol, atol, strict=True)
        except AssertionError as difference:
            yield str(difference).strip()


def _row(*cells: str) -> None:
    print("{:<42}{:>12}{:>9}{:>12}{:>9}{:>10}  {}".format(*cells).rstrip(), flush=True)


def check(library: str, speedups: list[float]) -> bool:
    """Whether all its calls agree. Those that do are added to `speedups`."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "report.json")
        references, outcomes = run_apart(library, None), run_apart(library, path)
        report = json.loads(path.read_text()) if outcomes is not None else {}
    if references is None or outcomes is None:
        print(f"{library}: FAILED under {'numba' if references is None else 'polyacc'}", flush=True)
        return False
    passed = True
    for name, ours in outcomes.items():
        theirs = references[name]
        faults = [*(f"under numba: {fault}" for fault in theirs.faults), *ours.faults] or [*differences(ours, theirs)]
        speedup, passed = theirs.best / ours.best, passed and not faults
        times = f"{theirs.first:.1f}", f"{ours.first:.1f}", f"{theirs.best:.4f}", f"{ours.best:.4f}"
        _row(f"{library}: {name}", *times, f"{speedup:.2f}", "FAILED" if faults else "agrees")
        for line in (line for fault in faults for line in fault.splitlines()):
            print(f"    {line}", flush=True)
        speedups += [] if faults else [speedup]
    return print_verified(report) and passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("libraries", metavar="LIBRARY", nargs="*", help=f"the default is all: {', '.join(LIBRARIES)}")
    parser.add_argument("--outcomes", type=Path, help=argparse.SUPPRESS)  # what `run_apart` starts
    options = parser.parse_args()
    if unknown := [name for name in options.libraries if name not in LIBRARIES]:
        parser.error(f"there are no calls of {unknown[0]}. The choices are {', '.join(LIBRARIES)}.")
    if options.outcomes:
        options.outcomes.write_bytes(pickle.dumps(run(*options.libraries)))
        return 0
    _row("", "first call", "", "later calls", "", "", "")
    _row("seconds", "numba", "polyacc", "numba", "polyacc", "speed-up", "")
    speedups: list[float] = []
    failed = [library for library in options.libraries or LIBRARIES if not check(library, speedups)]
    if speedups:
        mean, least = statistics.geometric_mean(speedups), min(speedups)
        print(f"\n{len(speedups)} calls agree. Their speed-up is {mean:.2f} (geometric mean), at least {least:.2f}.")
    if failed:
        print(f"FAILED: {', '.join(failed)}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
