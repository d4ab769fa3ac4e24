"""What the commands for the stages share."""

from __future__ import annotations

import argparse
import json
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from .. import files
from ..abi.settings import Settings
from ..files import Malformed
from ..formats.common import blaming
from ..formats.device import Device
from ..formats.function import Options
from ..formats.scop import checked_options
from ..jit.options import MATHS
from ..profiler.offloaded import SETTINGS
from ..schedules.script import Script
from ..usage import UsageError, look_up
from .flags import Parser, writable

INPUTS = "an .npz file with the arguments, under the names of the parameters"
_SECONDS = 60.0
"""Of processor time, as for generating code."""
_NUMBERS = {each.name: each.help for each in SETTINGS} | {
    "threads": "the threads of a block that has no tile",
    "time_steps": "the steps of a stencil in one time tile",
}
_SWITCHES = {
    "tiles": "compute products and the like in tiles",
    "transposition": "pass strided accesses through shared memory",
    "teams": "let several threads share an inner loop",
    "shared_histograms": "give each block or task a copy of a histogram",
    "plane_streaming": "keep a stencil's neighbouring planes in registers",
    "narrow_indices": "compute indices in 32 bits where they fit",
    "graphs": "replay recurring launches as CUDA graphs",
    "fusion": "merge neighbouring kernels",
    "one_pass": "do several sweeps over a matrix in one; true does so at any size",
    "index_set_splitting": "cut a statement into pieces that are each parallel",
    "blocking": "run the steps of a factorisation 32 at a time",
    "one_block": "run many steps of short loops in a single block",
    "time_tiles": "run several time steps on each tile of a stencil",
    "wavefronts": "run diagonals of tiles where no loop is parallel",
    "pinned_staging": "make large copies through pinned memory",
    "partial_copies": "copy only the part of an array that is touched",
}


class StageParser(Parser):
    """For a command with at most one operand."""

    def __init__(self, command: str, operand: str, description: str) -> None:
        super().__init__(f"polyacc {command}", description, f"%(prog)s {operand}{operand and ' '}[FLAG ...]")
        self._operand = operand
        self.add_argument("-h", "--help", action="store_true", help="show this")
        if operand:
            self.add_argument("operand", nargs="?", help=argparse.SUPPRESS)

    def output(self, what: str) -> None:
        self.add_argument("-o", "--output", metavar="FILE", help=f"where to write {what}")

    def options(self, words: Sequence[str]) -> argparse.Namespace | None:
        """None once the help has been shown."""
        options = self.read(words)
        if options.help:
            self.print_help()
            return None
        if self._operand and not options.operand:
            raise UsageError(f"{self._operand} is missing; see --help")
        return options


def destination(given: str | None, *sources: str | None) -> Path | None:
    """Checked before the work begins. None stands for standard output."""
    if given in (None, "-"):
        return None
    path = writable(str(given))
    if path.is_file() and any(source and os.path.exists(source) and path.samefile(source) for source in sources):
        raise UsageError(f"{given} is an input of this command, and would be lost")
    return path


@contextmanager
def working_on(path: str) -> Iterator[None]:
    """Blame the file for its faults, and give up on one that keeps this process busy too long.

    Reading a region and modelling it happen outside the compile worker, and so outside its limits.
    """

    def give_up(*_: object) -> None:
        raise Malformed(f"it is too large or intricate: reading it took more than the limit of {_SECONDS:g} s")

    with blaming(path), ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGVTALRM, signal.signal(signal.SIGVTALRM, give_up))
            # It repeats, as an exception in a finaliser is lost.
            stack.callback(signal.setitimer, signal.ITIMER_VIRTUAL, 0)
            signal.setitimer(signal.ITIMER_VIRTUAL, _SECONDS, 1)
        yield


def emit(path: Path | None, text: str) -> None:
    if path:
        files.write(path, text)
    elif binary := getattr(sys.stdout, "buffer", None):  # the formats are UTF-8 in any locale
        sys.stdout.flush()
        binary.write(text.encode())
        binary.flush()
    else:
        sys.stdout.write(text)


def typical_device(architecture: str) -> Device:
    try:
        return Device.typical(architecture)
    except Malformed as fault:
        raise UsageError(fault.cause) from None


def add_tuning(parser: Parser) -> None:
    """Each flag overrules what the function's decorator says."""
    parser.add_argument("--exact", action="store_true", help="keep the order of floating-point operations")
    parser.choice("--math", MATHS, "let tensor cores multiply float32 at this precision")
    parser.flag("--config", _config, "JSON", 'as the decorator has it: {"f_kernel_0": {"stages": 2}}', default={})
    parser.flag("--schedule", str, "FILE", "a saved schedule, to follow instead of the compiler's")
    values = {each.name: each.metadata["values"] for each in fields(Settings)}
    switches = [name for name, allowed in values.items() if isinstance(allowed[0], bool)]
    parser.section("settings, which the compiler otherwise chooses")
    for name in (name for name in values if name not in switches):
        parser.flag(f"--{name}", partial(_setting, values[name]), "VALUE", _NUMBERS.get(name, "a setting"))
    parser.section("transformations, which --NAME=false turns off")
    for name in switches:
        parser.switch(f"--{name}", _SWITCHES.get(name, "a transformation"), default=None)


def _setting(allowed: Sequence[Any], text: str) -> int | str:
    if isinstance(allowed[0], str):
        return look_up(text, allowed, "value")
    try:
        return int(text)
    except ValueError:
        raise UsageError(f"{text!r} is not one whole number") from None


def _config(text: str) -> dict[str, Any]:
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"this is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise UsageError('this is not of the form {"name": value}')
    return config


def tuned(own: Options, flags: argparse.Namespace, function: str) -> Options:
    """A flag holds for every kernel, also for those that `own` has other settings for."""
    given = {each.name: value for each in fields(Settings) if (value := getattr(flags, each.name)) is not None}
    config = {
        name: {key: item for key, item in value.items() if key not in given} if isinstance(value, dict) else value
        for name, value in own.config.items()
    }
    options = replace(
        own, exact=own.exact or flags.exact, math=flags.math or own.math, config=config | given | flags.config
    )
    try:
        return checked_options(
            replace(options, script=Script.read(flags.schedule)) if flags.schedule else options, function
        )
    except (TypeError, ValueError) as error:
        raise UsageError(str(error)) from None
