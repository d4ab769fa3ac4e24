"""`polyacc exec`: check the request, and become a new interpreter that runs the program."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NoReturn

from ..dropin import bootstrap
from ..dropin.selection import checked_modules
from ..dropin.session import REPORTS, Request
from ..errors import DeviceError
from ..jit.options import TARGETS
from ..profiler.sweeps import items
from ..runtime import cuda
from ..runtime.device import Fault
from ..usage import HelpShown, UsageError, look_up
from .flags import Parser
from .stage_flags import destination

_USAGE = "%(prog)s [FLAG ...] SCRIPT [ARG ...]\n       %(prog)s [FLAG ...] -m MODULE [ARG ...]"
_DESCRIPTION = """Run a program with polyacc's decorators in place of numba's, also in the libraries that it imports.
At its end, print a table of its compiled functions: their time, where they ran, and what holds them back."""
_WITH_VALUES = ("--target", "--report", "--only", "--skip")


def _parser() -> Parser:
    parser, adding = Parser("polyacc exec", _DESCRIPTION, _USAGE), {"action": "extend", "default": []}
    parser.add_argument("-h", "--help", action="store_true", help="show this")
    parser.choice("--target", TARGETS, "the default is POLYACC_TARGET, or else auto")
    parser.flag("--report", str, "FILE", "also write the table as .json, or as .html with the annotated source")
    parser.switch("--verify", "run each signature's first offloaded call under plain numba too, and compare")
    parser.flag("--only", _modules, "MODULES", "take only the functions of these modules and packages", **adding)
    parser.flag("--skip", _modules, "MODULES", "leave the functions of these to numba", **adding)
    return parser


def exec(words: Sequence[str]) -> NoReturn:
    ours, command = _split(words)
    flags = (parser := _parser()).read(ours)
    if flags.help:
        parser.print_help()
        raise HelpShown
    _check_program(command)
    request = Request(flags.only, flags.skip, flags.verify, _report(flags.report, command))
    if target := flags.target or os.environ.get("POLYACC_TARGET", "").strip():
        os.environ["POLYACC_TARGET"] = _usable(look_up(target, TARGETS, "POLYACC_TARGET"))
    options = vars(subprocess)["_args_from_interpreter_flags"]()  # as `multiprocessing` passes them on
    options += ["-u"] if getattr(sys.stdout, "write_through", False) else []
    os.execv(sys.executable, [sys.executable, *options, bootstrap.__file__, json.dumps(asdict(request)), *command])


def _split(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Our flags, and the program's command. As for `python`, all that follows the script or the module is its own."""
    position = 0
    while position < len(words) and words[position].startswith("-") and not words[position].startswith("-m"):
        if words[position] == "--":
            return [*words[:position]], [*words[position + 1 :]]
        position += 2 if words[position] in _WITH_VALUES else 1
    first, *rest = words[position:] or [""]
    return [*words[:position]], [*filter(None, ("-m", first[2:]) if first.startswith("-m") else [first]), *rest]


def _modules(text: str) -> tuple[str, ...]:
    try:
        return checked_modules(items(text))
    except ValueError as error:
        raise UsageError(str(error)) from None


def _check_program(command: Sequence[str]) -> None:
    if not command or command == ["-m"]:
        raise UsageError("give a script, or -m and a module; see --help")
    if command[0] != "-m" and not os.path.exists(command[0]):
        is_python = os.path.basename(command[0]).startswith("python")
        raise UsageError(f"there is no file {command[0]}" + (". Give only what follows it" if is_python else ""))
    if command[0] != "-m" and not os.access(command[0], os.R_OK):
        raise UsageError(f"cannot read {command[0]}: permission denied")


def _report(given: str | None, command: Sequence[str]) -> str | None:
    if given is not None and Path(given).suffix.lower() not in REPORTS:
        raise UsageError(f"--report: {given!r} must end in {' or '.join(REPORTS)}")
    path = destination(given, command[0])
    return str(path.absolute()) if path else None


def _usable(target: str) -> str:
    """Raises now, and not when the program first calls a function."""
    try:
        if target == "cuda":
            cuda.find_device()
    except Fault as fault:
        raise DeviceError(f"the target is cuda, but there is no usable GPU: {fault}") from None
    return target
