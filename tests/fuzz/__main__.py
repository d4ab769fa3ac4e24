import argparse
import os
from functools import partial
from pathlib import Path

import polyacc
from polyacc.jit.options import TARGETS

from .campaign import FAILURES, campaign, summary
from .irregular import KINDS


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description="Compare polyacc with numba.")
    parser.add_argument("--programs", type=int, default=200, help="how many to check (default: 200)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--lines", type=int, default=3, help="after how many a program starts nothing new (default: 3)")
    parser.add_argument("--first", type=int, default=0, help="the number of the first program")
    parser.add_argument("--targets", nargs="+", choices=TARGETS, help="default: all that are usable, but auto")
    only = partial(parser.add_mutually_exclusive_group().add_argument, dest="only", action="store_const")
    only("--everyday", const="everyday", help="only tuples of arrays, None, look-ups, other decorators and the like")
    only("--families", const="families", help="only the kinds that have a mapping of their own")
    only("--spellings", const="spellings", help="only those jobs in other spellings, and their near misses")
    only("--functions", const="functions", help="only chains of views and NumPy's functions")
    only("--chains", const="chains", help="only functions that return arrays, called on their own results")
    only("--types", const="types", help="only records, a jitclass, times and lists of arrays")
    only("--narrow", const="narrow", help="only programs with arrays of 16-bit and 8-bit floats")
    only("--host-code", const="host code", help="only loops with host code between their regions")
    only("--draws", const="draws", help="only loops that draw random numbers")
    only("--irregular", const="irregular", help="only loops that depend on their data")
    for kind in KINDS:
        only(f"--{kind.__name__}", const=kind.__name__, help="only this kind of those")
    parser.add_argument("--save", type=Path, default=Path("build/fuzz"), help="where failing programs go")
    parser.add_argument("--timeout", type=float, default=120, help="seconds after which a program counts as hung")
    parser.add_argument("--reduce", action="store_true", help="delete the lines that a failure does not need")
    options = parser.parse_args()
    targets = options.targets or ["emulate", "cpu", *(["cuda"] if polyacc.device_name() else [])]
    os.environ.setdefault("NUMBA_OPT", "0")
    numbers = range(options.first, options.first + options.programs)
    counts = campaign(
        numbers, options.seed, options.lines, targets, options.save, options.timeout, options.reduce, options.only
    )
    print(summary(counts))
    return any(counts[kind] for kind in FAILURES)


raise SystemExit(main())
