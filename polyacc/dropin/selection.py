"""Which functions polyacc takes over, by their modules."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_MAIN = ("__main__", "__mp_main__")


@dataclass(frozen=True)
class Selection:
    """A package stands for all its modules. Without `only`, every module is taken that is not in `skip`."""

    only: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    _matched: set[str] = field(default_factory=set, compare=False)

    def takes(self, function: Any) -> bool:
        modules = [f"{name}." for name in _modules_of(function)]
        matches = {each for each in (*self.only, *self.skip) if any(name.startswith(f"{each}.") for name in modules)}
        self._matched.update(matches)
        return matches.isdisjoint(self.skip) and (not self.only or bool(matches))

    @property
    def unmatched(self) -> list[str]:
        """The names that no decorated function has had so far, as one with a typing error never will."""
        return [name for name in (*self.only, *self.skip) if name not in self._matched]


def checked_modules(given: str | Iterable[str]) -> tuple[str, ...]:
    names = (given,) if isinstance(given, str) else tuple(given)
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"modules are given by name, and {name!r} is none")
        if name.endswith(".py") or not all(part.replace("-", "_").isidentifier() for part in name.split(".")):
            raise ValueError(f"{name!r} is not the name of a module, as `solver` and `package.solver` are")
    return names


def module_of(function: Any) -> str:
    """The main module has the name that it could be imported by."""
    return _modules_of(function)[0]


def _modules_of(function: Any) -> list[str]:
    if function.__module__ not in _MAIN:
        return [str(function.__module__)]
    main = sys.modules.get(function.__module__)
    spec, file = getattr(main, "__spec__", None), getattr(main, "__file__", "__main__")
    return [spec.name if spec else Path(file).stem, "__main__"]
