"""Nested tuples, as arguments and results may be."""

from collections.abc import Callable, Iterator
from typing import Any


def named_leaves(name: str, value: object) -> Iterator[tuple[str, Any]]:
    """What is not a tuple, as `t[0]`, `t[1][0]` and so on. Frames and files have these as values of their own."""
    if isinstance(value, tuple):
        for k, item in enumerate(value):
            yield from named_leaves(f"{name}[{k}]", item)
    else:
        yield name, value


def map_leaves(change: Callable[[Any], object], value: object) -> Any:
    return tuple(map_leaves(change, item) for item in value) if isinstance(value, tuple) else change(value)
