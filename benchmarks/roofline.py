"""The modelled time of each program's kernels on an H100, beside its roofline.

python -m benchmarks.roofline CUDASIM [NAME...]
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile

import polyacc

from .programs import PROBLEMS, PROGRAMS, Problem

_BYTES_PER_US = 3.0e6
_FLOPS_PER_US = {"float32": 67e6, "float64": 33.5e6, "float64 mma": 67e6}
_FLOPS_PER_US |= {"tf32": 495e6, "f16": 989e6, "bf16": 989e6, "int8": 1979e6}


def call(name: str) -> None:
    problem = PROBLEMS[name]
    polyacc.jit(problem.function, target="cuda", strict=True, math=problem.math)(*problem.arguments())


def _modelled_us(simulator: str, name: str) -> float:
    """A sample of the blocks is enough, unless the data decides what they do."""
    mode = "--profile" if PROBLEMS[name].data_dependent else "--estimate"
    command = [sys.executable, "-c", f"from benchmarks.roofline import call; call({name!r})"]
    with tempfile.NamedTemporaryFile() as log:
        subprocess.run([simulator, mode, "--log", log.name, "--", *command], check=True)
        report = json.loads(subprocess.check_output([simulator, "report", log.name, "--json"]))
    if report["errors"] or not report["launches"]:
        sys.exit(f"{name}: {report['errors'] or 'no kernel was launched'}")
    return float(report["kernel_us"])


def roofline_us(problem: Problem) -> float:
    return max(problem.bytes / _BYTES_PER_US, problem.flops / _FLOPS_PER_US[problem.unit])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("simulator", metavar="CUDASIM", help="the command of the simulated driver")
    parser.add_argument("names", metavar="NAME", nargs="*", default=list(PROBLEMS), help=", ".join(PROBLEMS))
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in PROBLEMS]:
        parser.error(f"there is no program {unknown[0]}. The choices are {', '.join(PROBLEMS)}")
    print(f"{'program':20}{'modelled us':>12}{'TFLOP/s':>9}{'TB/s':>7}{'of roofline':>13}")
    shares = {}
    for name in options.names:
        problem, time = PROBLEMS[name], _modelled_us(options.simulator, name)
        shares[name] = roofline_us(problem) / time
        rates = f"{problem.flops / time / 1e6:9.1f}{problem.bytes / time / 1e6:7.2f}"
        print(f"{name:20}{time:12.1f}{rates}{shares[name]:13.0%}", flush=True)
    if counted := [share for name, share in shares.items() if name in PROGRAMS]:
        print(f"geometric mean of {len(counted)} programs: {statistics.geometric_mean(counted):.0%} of the roofline")


if __name__ == "__main__":
    main()
