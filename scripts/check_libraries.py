"""Run typical calls of libraries under plain numba, and with polyacc's decorator in its place. Compare and time them.

Each library runs in two new processes, with empty caches. A row gives the seconds of the first call, which compiles,
and of the best later one. Below it are the functions that ran as generated code. The exit status is 1 if a result
differs, a call fails, or polyacc gives a `BugWarning`.
"""

import argparse
import inspect
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numba
import numpy as np
from library_calls import LIBRARIES

import polyacc

REPEATS = 3
PRECISION = {4: 1e-4, 8: 1e-9}
"""By the bytes of a float. The libraries use `fastmath` and long sums, so the last bits are not defined."""


@dataclass
class Outcome:
    """Of one call in one process."""

    arrays: list[Any] = field(default_factory=list)
    first: float = np.nan
    best: float = np.nan
    offloaded: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


def swap_decorators() -> list[Any]:
    """Make `numba.jit` and `numba.njit` polyacc's. Returns the list that the decorated functions are added to."""
    functions = []

    def in_place_of(original: Callable[..., Any]) -> Callable[..., Any]:
        def jit(signature_or_function: Any = None, **options: Any) -> Any:
            is_bare = inspect.isfunction(signature_or_function)
            signatures = None if is_bare else signature_or_function

            def decorate(function: Any) -> Any:
                is_numbas = str(function.__module__).partition(".")[0] == "numba"
                if is_numbas or options.get("forceobj") or not inspect.isfunction(function):
                    return original(signatures, **options)(function)
                functions.append(polyacc.jit(signatures, **options)(function))
                return functions[-1]

            return decorate(signature_or_function) if is_bare else decorate

        return jit

    numba.jit, numba.njit = in_place_of(numba.jit), in_place_of(numba.njit)
    return functions


def _offloaded_calls(functions: list[Any]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for function in functions:
        for place, count in function.stats.calls.items():
            if place != "numba":
                counts[f"{function.__module__}.{function.__qualname__} ({place})"] += count
    return counts


def _timed(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def run(library: str, swap: bool) -> dict[str, Outcome]:
    """In this process. A `BugWarning` while the library is imported counts against its first call."""
    functions, outcomes = swap_decorators() if swap else [], {}
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for name, call in LIBRARIES[library]().items():
            outcome, before = outcomes.setdefault(name, Outcome()), _offloaded_calls(functions)
            try:
                outcome.first, _ = _timed(call)
                outcome.best, result = min((_timed(call) for _ in range(REPEATS)), key=lambda pair: pair[0])
                outcome.arrays = [np.asarray(each) for each in (result if isinstance(result, tuple) else [result])]
            except Exception:
                outcome.faults.append(traceback.format_exc())
            outcome.offloaded = sorted(_offloaded_calls(functions) - before)
            outcome.faults += [f"BugWarning: {w.message}" for w in warned if w.category is polyacc.BugWarning]
            warned.clear()
    return outcomes


def run_apart(library: str, decorator: str) -> dict[str, Outcome] | None:
    """None if the process fails. It has then said why."""
    with tempfile.TemporaryDirectory() as folder:
        caches = {"NUMBA_CACHE_DIR": f"{folder}/numba", "POLYACC_CACHE_DIR": f"{folder}/polyacc"}
        file = Path(folder, "outcomes")
        command = [sys.executable, __file__, library, "--under", decorator, str(file)]
        if subprocess.run(command, env=os.environ | caches).returncode:
            return None
        outcomes: dict[str, Outcome] = pickle.loads(file.read_bytes())
        return outcomes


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
    references, outcomes = run_apart(library, "numba"), run_apart(library, "polyacc")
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
        for line in (*ours.offloaded, *(line for fault in faults for line in fault.splitlines())):
            print(f"    {line}", flush=True)
        speedups += [] if faults else [speedup]
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("libraries", metavar="LIBRARY", nargs="*", help=f"the default is all: {', '.join(LIBRARIES)}")
    parser.add_argument("--under", nargs=2, help=argparse.SUPPRESS)  # what `run_apart` starts
    options = parser.parse_args()
    if unknown := [name for name in options.libraries if name not in LIBRARIES]:
        parser.error(f"there are no calls of {unknown[0]}. The choices are {', '.join(LIBRARIES)}.")
    if options.under:
        decorator, file = options.under
        Path(file).write_bytes(pickle.dumps(run(*options.libraries, swap=decorator == "polyacc")))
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
