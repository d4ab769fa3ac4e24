"""What the search gains on unusual shapes, as a new process finds it.

python -m benchmarks.tuning cpu [NAME...]
cudasim --profile -- python -m benchmarks.tuning cuda [NAME...]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import polyacc
from polyacc.profiling import duration
from polyacc.tuning import Workbench, chosen

from .programs import gemm, matrix_vector, transpose


def seidel(a: Any, steps: int) -> None:
    for _ in range(steps):
        for i in range(1, a.shape[0] - 1):
            for j in range(1, a.shape[1] - 1):
                a[i, j] = 0.25 * (a[i - 1, j] + a[i + 1, j] + a[i, j - 1] + a[i, j + 1])


class Case(NamedTuple):
    function: Callable[..., object]
    layout: tuple[tuple[int, ...] | int, ...]
    """The shape of each array, and the value of each integer."""

    def arguments(self) -> list[Any]:
        random = np.random.default_rng(0)
        return [each if isinstance(each, int) else random.random(each) for each in self.layout]


def _product(m: int, n: int, k: int) -> tuple[str, Case]:
    return f"gemm-{m}x{n}x{k}", Case(gemm, ((m, n), (m, k), (k, n)))


def _seidel(side: int, steps: int) -> tuple[str, Case]:
    return f"seidel-{side}x{side}x{steps}", Case(seidel, ((side, side), steps))


def _matrix_vector(rows: int, columns: int) -> tuple[str, Case]:
    return f"gemv-{rows}x{columns}", Case(matrix_vector, ((rows,), (rows, columns), (columns,)))


def _transpose(rows: int, columns: int) -> tuple[str, Case]:
    return f"transpose-{rows}x{columns}", Case(transpose, ((columns, rows), (rows, columns)))


CASES = {
    "cuda": dict([_product(2000, 8, 100), _product(4, 4000, 200), _product(12, 12, 20000), _matrix_vector(8, 50000)]),
    "cpu": dict(
        [
            _product(1, 4000, 1000),
            _product(2, 2, 500000),
            _product(3, 200000, 3),
            _transpose(64, 16384),
            _seidel(16, 2000),
            _product(400, 400, 400),
        ]
    ),
}


def _seconds(function: Any, case: Case) -> float:
    arguments = case.arguments()
    with polyacc.profile(per_kernel=False) as profile:
        function(*arguments)
    return profile.kernel_seconds


def _compare(target: str, name: str) -> None:
    """The plain decorator, which finds the saved choice, against the default."""
    case = CASES[target][name]
    tuned = polyacc.jit(case.function, target=target)
    default = Workbench(tuned, case.arguments()).function
    rounds = [[_seconds(each, case) for each in (default, tuned)] for _ in range(3 if target == "cuda" else 12)]
    before, after = np.min(rounds, axis=0)
    variant = chosen(tuned, case.arguments()).name
    print(f"{name:24}{duration(before):>10}{duration(after):>10}{before / after:7.2f}  {variant}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("target", choices=CASES)
    parser.add_argument("names", metavar="NAME", nargs="*")
    parser.add_argument("--budget", type=float, default=12, help="seconds for each search")
    parser.add_argument("--saved", action="store_true", help="search nothing, and time what has been saved")
    options = parser.parse_args()
    cases = CASES[options.target]
    if unknown := [name for name in options.names if name not in cases]:
        parser.error(f"there is no case {unknown[0]}. The choices are {', '.join(cases)}")
    if options.saved:
        print(f"{'case':24}{'default':>10}{'tuned':>10}{'gain':>7}  variant")
        for name in options.names or cases:
            _compare(options.target, name)
        return
    with tempfile.TemporaryDirectory() as os.environ["POLYACC_TUNING_DIR"]:
        for name in options.names or cases:
            started, function = time.monotonic(), polyacc.jit(cases[name].function, target=options.target)
            tried = len(function.tune(*cases[name].arguments(), budget=options.budget).trials)
            print(f"{name}: {tried} candidates in {time.monotonic() - started:.0f} s", flush=True)
        subprocess.run([sys.executable, "-m", __spec__.name, options.target, *options.names, "--saved"], check=True)


if __name__ == "__main__":
    main()
