"""The command line of `python -m polybench`."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from polyacc.usage import one_of

from . import KERNELS
from .benchmark import SIZES

TARGETS = ("auto", "cuda", "emulate", "cpu")
SURVEYS = ("survey", "speed")
MODES = ("verify", "trace", *SURVEYS)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """The options, with defaults filled in and names in their standard spelling. Exits if one is wrong."""
    parser = _parser()
    options = parser.parse_intermixed_args(argv)
    options.kernels = list(dict.fromkeys(options.kernels or KERNELS))
    options.size = options.size or ("LARGE" if options.mode in SURVEYS else "MEDIUM")
    if options.mode in SURVEYS and (options.target or options.exact):
        parser.error(f"--mode {options.mode} chooses its own targets, so it takes neither --target nor --exact")
    if options.target is None:
        try:
            options.target = one_of(TARGETS, "target")(os.environ.get("POLYACC_TARGET") or "auto")
        except argparse.ArgumentTypeError as error:
            parser.error(f"POLYACC_TARGET: {error}")
    if options.output and options.mode == "trace":
        parser.error("--mode trace measures nothing, so there is nothing for --output to save")
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m polybench",
        description="Run PolyBench under polyacc, check each kernel against numba and compare their times.",
        epilog=f"kernels: {', '.join(KERNELS)}",
        allow_abbrev=False,
    )
    parser.add_argument(
        "kernels",
        nargs="*",
        type=one_of(KERNELS, "kernel"),
        metavar="KERNEL",
        help="which to run (default: all)",
    )
    parser.add_argument(
        "--size",
        type=one_of(SIZES, "size"),
        help=f"{', '.join(SIZES)} (default: MEDIUM, or LARGE for a survey)",
    )
    parser.add_argument(
        "--target",
        type=one_of(TARGETS, "target"),
        help=f"{', '.join(TARGETS)} (default: POLYACC_TARGET, or else auto)",
    )
    parser.add_argument(
        "--exact",
        action="store_true",
        help="do not reorder or fuse floating-point operations, and expect numba's bits",
    )
    parser.add_argument(
        "--mode",
        type=one_of(MODES, "mode"),
        default="verify",
        help="verify (the default) checks and times; trace calls each kernel once and does nothing else; "
        "survey compares speed, first calls and memory on the CPU with numba's; speed compares only speed",
    )
    parser.add_argument("--output", type=_json_path, metavar="FILE.json", help="also save the figures")
    return parser


def _json_path(text: str) -> Path:
    if not text.lower().endswith(".json"):
        raise argparse.ArgumentTypeError(f"the figures are saved as JSON, so {text!r} must end in .json")
    return Path(text)
