"""The options of the decorator."""

from __future__ import annotations

import difflib
import os
from dataclasses import dataclass, fields

TARGETS = ("auto", "cuda", "emulate", "cpu")


@dataclass(frozen=True)
class Options:
    target: str
    exact: bool
    strict: bool

    @staticmethod
    def checked(target: object, exact: object, strict: object, unknown: dict[str, object]) -> Options:
        for name in unknown:
            raise TypeError(
                f"polyacc.jit has no option `{name}`{_suggestion(name, [each.name for each in fields(Options)])}"
            )
        source = "target" if target is not None else "POLYACC_TARGET"
        if target is None:
            target = os.environ.get("POLYACC_TARGET", "").strip().lower() or "auto"
        if not isinstance(target, str) or target not in TARGETS:
            raise ValueError(f"{source} cannot be {target!r}{_suggestion(str(target), TARGETS)}")
        for name, value in (("exact", exact), ("strict", strict)):
            if not isinstance(value, bool):
                raise TypeError(f"`{name}` must be True or False, not {value!r}")
        return Options(target, bool(exact), bool(strict))


def _suggestion(given: str, known: list[str] | tuple[str, ...]) -> str:
    near = difflib.get_close_matches(given.lower().replace("gpu", "cuda"), known, 1)
    return f". Did you mean `{near[0]}`?" if near else f". The choices are {', '.join(known)}."
