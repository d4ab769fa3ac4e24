"""Connects tuning and the stages, which build on `jit`, to its hooks. Each is imported at its first use."""

from typing import Any

from .jit import hooks


def install() -> None:
    hooks.search, hooks.dump = _search, _dump


def _search(*args: Any, **kwargs: Any) -> Any:
    from .tuning import search

    return search(*args, **kwargs)


def _dump(*args: Any) -> None:
    from .stages.dump import dump

    dump(*args)
