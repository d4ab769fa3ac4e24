"""A schedule as plain data: its list of steps, and the text that they are saved as."""

from __future__ import annotations

import ast
import json
import os
import re
from dataclasses import dataclass

from .. import files
from ..errors import ScheduleError

VERSION = 1
_HEADER = "polyacc schedule"
_LONGEST_LINE = 2000
_MOST_BYTES = 1 << 20

Argument = str | int | tuple[str | int, ...]


@dataclass(frozen=True)
class ScriptStep:
    """One step, with every loop and block given by its name."""

    name: str
    args: tuple[Argument, ...] = ()
    options: tuple[tuple[str, Argument], ...] = ()

    def __str__(self) -> str:
        listed = [*map(_literal, self.args), *(f"{name}={_literal(value)}" for name, value in self.options)]
        return f"{self.name}({', '.join(listed)})"


Call = ScriptStep
"""Its name in stored pickles."""


def _literal(value: Argument) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_literal, value))}{',' * (len(value) == 1)})"
    return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class Script:
    steps: tuple[ScriptStep, ...] = ()
    region: int | None = None
    """Among the function's regions with loops, if it has several."""

    def text(self) -> str:
        region = [] if self.region is None else [f"region {self.region}"]
        return "\n".join([f"{_HEADER} {VERSION}", *region, *map(str, self.steps), "end", ""])

    def write(self, path: str | os.PathLike[str]) -> None:
        """Whole or not at all."""
        files.write(path, self.text())

    @staticmethod
    def read(path: str | os.PathLike[str]) -> Script:
        try:
            content = files.read_bytes(path, _MOST_BYTES)
        except files.Malformed:
            raise _too_large(os.fspath(path)) from None
        return Script.parse(files.decoded(content), os.fspath(path))

    @staticmethod
    def parse(text: str, where: str = "the text") -> Script:
        if len(text) > _MOST_BYTES:
            raise _too_large(where)
        numbered = enumerate(text.lstrip("\ufeff").splitlines(), 1)
        lines = [(number, line) for number, raw in numbered if (line := raw.partition("#")[0].strip())]
        if not lines or not (header := re.fullmatch(_HEADER + r" +([1-9]\d{0,8})", lines[0][1])):
            raise ScheduleError(f"{where} is not a schedule: it does not begin with `{_HEADER} {VERSION}`")
        if int(header[1]) > VERSION:
            raise ScheduleError(f"{where} is a schedule of version {header[1]}, and this polyacc reads up to {VERSION}")
        if lines[-1][1] != "end":
            raise ScheduleError(f"{where} is truncated: its last line is not `end`")
        region = re.fullmatch(r"region +(\d{1,9})", lines[1][1])
        steps = tuple(_call(line, f"{where}:{number}") for number, line in lines[1 + bool(region) : -1])
        return Script(steps, int(region[1]) if region else None)


def _too_large(where: str) -> ScheduleError:
    return ScheduleError(f"{where} is not a schedule: it is larger than {_MOST_BYTES >> 20} MiB")


def _call(line: str, where: str) -> ScriptStep:
    """The line is only parsed. Nothing in it is evaluated."""
    try:
        match ast.parse(line, mode="eval").body if len(line) <= _LONGEST_LINE else None:
            case ast.Call(func=ast.Name(id=name), args=args, keywords=keywords) if all(k.arg for k in keywords):
                options = tuple((str(keyword.arg), _argument(keyword.value)) for keyword in keywords)
                return ScriptStep(name, tuple(map(_argument, args)), options)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        pass
    raise ScheduleError(f'{where}: `{line[:80]}` is not a step with plain arguments, such as `split("j", 4)`')


def _argument(node: ast.expr) -> Argument:
    return tuple(map(_scalar, node.elts)) if isinstance(node, ast.Tuple | ast.List) else _scalar(node)


def _scalar(node: ast.expr) -> str | int:
    value = ast.literal_eval(node) if isinstance(node, ast.Constant | ast.UnaryOp) else None
    if type(value) not in (str, int):
        raise ValueError(node)
    return value if isinstance(value, str) else int(value or 0)
