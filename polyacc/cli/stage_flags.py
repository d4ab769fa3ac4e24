"""What the commands for the stages share."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from .. import files
from ..abi.settings import Settings
from ..formats.function import Options
from ..formats.scop import checked_options
from ..jit.options import MATHS
from ..schedules.script import Script
from ..usage import HelpShown, UsageError, look_up
from .flags import Parser, writable

INPUTS = "an .npz file with the arguments, under the names of the parameters"
INPUTS_OR_MAKER = f"{INPUTS}, or FILE.py:MAKER, a function that returns them"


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

    def options(self, words: Sequence[str], *required: str) -> argparse.Namespace:
        options = self.read(words)
        if options.help:
            self.print_help()
            raise HelpShown
        if self._operand and not options.operand:
            raise UsageError(f"{self._operand} is missing; see --help")
        for name in required:
            if not getattr(options, name):
                raise UsageError(f"--{name} is missing; see --help")
        return options


def destination(given: str | None, *sources: str | None) -> Path | None:
    """Checked before the work begins. None stands for standard output."""
    if given in (None, "-"):
        return None
    path = writable(str(given))
    if path.is_file() and any(source and os.path.exists(source) and path.samefile(source) for source in sources):
        raise UsageError(f"{given} is an input of this command, and would be lost")
    return path


def emit(path: Path | None, text: str) -> None:
    if path:
        files.write(path, text)
    elif binary := getattr(sys.stdout, "buffer", None):  # the formats are UTF-8 in any locale
        sys.stdout.flush()
        binary.write(text.encode())
        binary.flush()
    else:
        sys.stdout.write(text)


def add_tuning(parser: Parser) -> None:
    """Each flag overrules what the function's decorator says."""
    parser.add_argument("--exact", action="store_true", help="keep the order of floating-point operations")
    parser.choice("--math", MATHS, "let tensor cores multiply float32 at this precision")
    parser.flag("--config", _config, "JSON", 'as the decorator has it: {"f_kernel_0": {"stages": 2}}', default={})
    parser.flag("--schedule", str, "FILE", "a saved schedule, to follow instead of the compiler's")
    settings = {each.name: each.metadata for each in fields(Settings)}
    switches = [name for name, about in settings.items() if isinstance(about["values"][0], bool)]
    parser.section("settings, which the compiler otherwise chooses")
    for name in (name for name in settings if name not in switches):
        parser.flag(f"--{name}", partial(_setting, settings[name]["values"]), "VALUE", settings[name]["help"])
    parser.section("transformations, which --NAME=false turns off")
    for name in switches:
        parser.switch(f"--{name}", settings[name]["help"], default=None)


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
