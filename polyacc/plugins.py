"""Gives lower packages what they need of higher ones. Tuning and the stages are imported at their first use."""

from typing import Any

from .arrays import loops
from .jit import hooks, jit


def install() -> None:
    hooks.search, hooks.dump = _search, _dump
    loops.jit = jit


def _search(*args: Any, **kwargs: Any) -> Any:
    from .tuning import search

    return search(*args, **kwargs)


def _dump(*args: Any) -> None:
    from .stages.dump import dump

    dump(*args)
