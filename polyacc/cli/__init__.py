"""The command `polyacc`. Each subcommand is a module with a `main`, which is imported only when it is asked for."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Sequence

from ..errors import DeviceError
from ..formats.files import StageError
from ..profiler.refusal import Refusal, look_up

COMMANDS = {
    "profile": "sweep, verify, time and tune a loop function",
    "explain": "say what becomes of each loop of a function, and why",
    "query": "describe a device",
    "extract": "function -> .scop",
    "opt": ".scop -> .plan",
    "translate": ".plan -> .bin, PTX or LLVM IR",
    "run": "run a .bin on the arrays in an .npz file",
}


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status is 1 after a failure, 2 for a wrong request and 130 after Ctrl-C."""
    name, *words = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help"):
        commands = (f"  {each:10}{summary}" for each, summary in COMMANDS.items())
        print("usage: polyacc COMMAND [--help] ...", "", "commands:", *commands, sep="\n")
        return 0
    prefix = "polyacc"
    try:
        name = look_up(name, COMMANDS, "command")
        prefix += f" {name}"
        status: int = importlib.import_module(f"{__name__}.{name}").main(words)
        return status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (Refusal, StageError, DeviceError, OSError) as error:
        print(f"{prefix}: {error}", file=sys.stderr)
        return 2 if isinstance(error, Refusal | StageError) else 1
    except KeyboardInterrupt:
        print(f"{prefix}: interrupted", file=sys.stderr)
        return 130
