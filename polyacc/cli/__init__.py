"""The command `polyacc`. Each subcommand is a function of its name, whose module is imported when it is asked for."""

from __future__ import annotations

import importlib.metadata
import os
import sys
import traceback
from collections.abc import Sequence

from ..errors import DeviceError
from ..formats.common import StageError
from ..usage import HelpShown, UsageError, look_up
from ..versions import OBJECTION

COMMANDS = {
    "exec": ("execution", "run a numba program with polyacc, unedited, and say what holds it back"),
    "profile": ("profile", "sweep, verify, time and tune a loop function"),
    "explain": ("source_commands", "say what becomes of each loop of a function, and why"),
    "query": ("file_commands", "describe a GPU, to compile for it"),
    "extract": ("source_commands", "write a function's loops as a .scop file"),
    "opt": ("file_commands", "schedule a .scop for a GPU, giving a .plan"),
    "translate": ("file_commands", "compile a .plan to a .bin, to PTX or to LLVM IR"),
    "run": ("file_commands", "run a .bin on the arrays in an .npz file"),
}


def _help() -> str:
    commands = "\n".join(f"  {name:11}{summary}" for name, (_, summary) in COMMANDS.items())
    return (
        "usage: polyacc COMMAND [--help] ...\n       polyacc --version\n\n"
        "Tools for Python loop functions. To run one in parallel, you need only put @polyacc.jit on it.\n\n"
        f"commands:\n{commands}"
    )


def _version() -> str:
    """With those of the packages that a report of a bug should name."""
    return ", ".join(f"{name} {_installed(name)}" for name in ("polyacc", "numba", "llvmlite", "numpy", "islpy"))


def _installed(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status is 1 after a failure, 2 for a wrong request and 130 after Ctrl-C."""
    name, *words = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name == "help":
        name, *words = *words[:1], "--help"
    if name in ("-h", "--help", "--version"):
        print(_version() if name == "--version" else _help())
        return 0
    prefix = "polyacc"
    try:
        name = look_up(name, COMMANDS, "command")
        prefix += f" {name}"
        if OBJECTION:
            print(f"{prefix}: {OBJECTION}", file=sys.stderr)
            return 1
        module = importlib.import_module(f"{__name__}.{COMMANDS[name][0]}")
        return getattr(module, name)(words) or 0
    except HelpShown:
        return 0
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (UsageError, StageError, DeviceError, OSError) as error:
        print(f"{prefix}: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError | StageError) else 1
    except MemoryError as error:
        traceback.clear_frames(error.__traceback__)
        print(f"{prefix}: the job is too large for the memory that this process may have", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"{prefix}: interrupted", file=sys.stderr)
        return 130
