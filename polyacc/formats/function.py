"""What a `.scop` holds: a region as it was written, and how to call it. The model is derived from that."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

from numpy.typing import NDArray

from ..schedules.script import Script
from ..scop.effects import Effect, Simple, Trap, map_simple, written
from ..scop.expr import Expr
from ..scop.interface import Buffer, Interface, Scalar, Source, Variant
from .kinds import Array, Kind, Number, leaves

Returned: TypeAlias = "str | tuple[Returned, ...] | None"
"""The names of the values that a call returns."""

_REPEAT = re.compile(r"__(\d+)(?=\[|$)")


def model_name(name: str) -> str:
    """A file tells the user's two `x` apart as `x` and `x__2`, and the model as `x` and `x (2)`."""
    return _REPEAT.sub(r" (\1)", name)


def user_name(name: str) -> str:
    return _REPEAT.sub("", name)


def interface_of(parameters: Mapping[str, Kind], results: Mapping[str, Kind]) -> Interface:
    given, made = (
        [(model_name(path), leaf) for name, kind in values.items() for path, leaf in leaves(name, kind)]
        for values in (parameters, results)
    )
    return Interface(
        tuple(Scalar(name, leaf.type) for name, leaf in given if isinstance(leaf, Number)),
        tuple(leaf.buffer(name) for name, leaf in given if isinstance(leaf, Array)),
        tuple(Scalar(name, leaf.type) for name, leaf in made if isinstance(leaf, Number)),
    )


@dataclass(frozen=True, eq=False)
class Routine:
    """Code with numba's meaning, before any assumption is made. Its effects name arrays as its buffers do."""

    parameters: Mapping[str, Kind]
    results: Mapping[str, Kind]
    source: Source
    """Its interface has the leaves of the parameters and of the results, in order. Its LLVM IR is not needed."""
    effects: tuple[Effect, ...]
    outputs: tuple[Expr, ...]

    @property
    def buffers(self) -> dict[str, Buffer]:
        return {buffer.name: buffer for buffer in (*self.source.interface.buffers, *self.source.locals)}

    @cached_property
    def written(self) -> set[str]:
        return written(self.effects)

    def read(self, source: Source, arrays: Mapping[str, str]) -> tuple[tuple[Effect, ...], tuple[Expr, ...]]:
        """Takes the place of `scop.reader.read`."""

        def renamed(effect: Simple) -> list[Effect]:
            return [effect if isinstance(effect, Trap) else replace(effect, array=arrays[effect.array])]

        return map_simple(self.effects, renamed), self.outputs


@dataclass(frozen=True)
class Parameter:
    kind: Kind
    default: tuple[Any] | None = None
    """The value, in a tuple, if there is one."""
    fixed: bool = False
    """Whether the code was made for the default, and serves no other value."""


@dataclass(frozen=True)
class Options:
    """Those of the decorator that have an effect on the code."""

    exact: bool = False
    math: str | None = None
    config: Mapping[str, Any] = field(default_factory=dict)
    source_file: str | None = None
    """For line info."""
    script: Script | None = None
    """The user's schedule."""


@dataclass(frozen=True, eq=False)
class Wrapper:
    """How the region serves as the whole function. Values pass by name."""

    parameters: Mapping[str, Parameter]
    finish: Routine | None
    """The scalar code after the region."""
    returned: Returned


@dataclass(frozen=True, eq=False)
class Function:
    name: str
    first_kernel: int
    options: Options
    variant: Variant
    constants: Mapping[str, NDArray[Any]]
    region: Routine
    call: Wrapper | None
    """Without it, the caller gives the region's inputs and gets its outputs."""

    @property
    def routines(self) -> dict[str, Routine]:
        return {"region": self.region} | ({"finish": self.call.finish} if self.call and self.call.finish else {})

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        if self.call:
            return self.call.parameters
        return {name: Parameter(kind) for name, kind in self.region.parameters.items() if name not in self.constants}
