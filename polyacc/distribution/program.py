"""The model of a whole function, in the variant that holds for the sizes and numbers of one call."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import dask.array as da
import numpy as np

from .. import pipeline
from ..codegen.sequential import _Unassuming
from ..jit.frontend.lowering.whole import WholeRegion
from ..scop import limits, reader
from ..scop.effects import Allocate, Effect, Trap, walk, written
from ..scop.expr import Expr
from ..scop.interface import Assumption, Buffer, Source, Variant
from ..scop.model import Scop
from ..scop.rejection import Unsupported
from .arguments import TypedCall
from .failures import Failures
from .known import Known
from .pointers import with_fences


@dataclass(frozen=True, eq=False)
class Model:
    scop: Scop
    keys: Mapping[str, str]
    """What the model calls each array of the region."""
    effects: tuple[Effect, ...]
    """As they were read, before any assumption."""
    failures: Failures

    @property
    def traps(self) -> list[Trap]:
        return [effect for effect in walk(self.effects) if isinstance(effect, Trap)]


@dataclass(frozen=True, eq=False)
class Program:
    call: TypedCall
    whole: WholeRegion
    model: Model
    known: Known
    arrays: Mapping[str, Any]
    """The Dask and NumPy arrays that come from outside, by their buffers' names."""
    parameters: Mapping[str, str]
    """The names that the caller has for those that are arguments."""

    @property
    def scop(self) -> Scop:
        return self.model.scop

    @cached_property
    def given(self) -> dict[str, Any]:
        """`arrays`, by the model's names."""
        return {self.model.keys[name]: array for name, array in self.arrays.items()}

    @cached_property
    def buffers(self) -> dict[str, Buffer]:
        """The arguments and the arrays that the function allocates, by the model's names."""
        source = self.whole.lowered.source
        return {self.model.keys[buffer.name]: buffer for buffer in (*source.interface.buffers, *source.locals)}

    def extents(self, name: str) -> tuple[Expr, ...]:
        """Of an array that the function allocates outside its loops, and that no statement touches."""
        made = (each for each in self.model.effects if isinstance(each, Allocate) and each.array == name)
        return tuple(map(_Unassuming(), next(made).extents))

    @cached_property
    def moves(self) -> list[dict[str, str]]:
        keys = self.model.keys
        return [{keys[pointer]: keys[array] for pointer, array in move.items()} for move in self.whole.extras.moves]

    @cached_property
    def pointers(self) -> set[str]:
        return {self.model.keys[name] for name in self.whole.extras.pointers}

    @cached_property
    def written(self) -> set[str]:
        """The arrays that the source writes, under their own names or through pointers, whatever the sizes."""
        found = written(self.model.effects)
        while more := {array for move in self.moves for pointer, array in move.items() if pointer in found} - found:
            found |= more
        return found


def program_for(call: TypedCall, whole: WholeRegion) -> Program:
    """Raises `Unsupported`, or what numba would raise before it looked at any element."""
    source = whole.lowered.source
    numbers, named = whole.leaves(call.values)
    arrays = {buffer.name: array for buffer, (_, array) in zip(source.interface.buffers, named, strict=True)}
    parameters = {buffer.name: name for buffer, (name, _) in zip(source.interface.buffers, named, strict=True) if name}
    words = dict(zip(source.interface.inputs, map(_word, numbers), strict=False))
    for buffer in source.interface.buffers:
        words |= zip(buffer.placement, _placement(buffer, arrays), strict=True)
    known, exact = Known(words), call.compiled.options.exact
    variant = Variant(aliases=_aliases(source, arrays, _model(whole, Variant(), exact), known))
    for _ in range(limits.VARIANTS_PER_REGION):
        model = _model(whole, variant, exact)
        if not (broken := _broken(model.scop.assumptions, known)):
            return Program(call, whole, model, known, arrays, parameters)
        if not (dropped := {each.key for each in broken if each.key} - variant.dropped):
            break
        variant = Variant(variant.dropped | dropped, variant.aliases)
    raise _error(broken[0], model, known)


@lru_cache(64)
def _model(whole: WholeRegion, variant: Variant, exact: bool) -> Model:
    readings: list[tuple[Mapping[str, str], tuple[Effect, ...]]] = []

    def read(source: Source, keys: Mapping[str, str]) -> tuple[tuple[Effect, ...], tuple[Expr, ...]]:
        effects, outputs = reader.read(source, keys)
        readings.append((keys, effects))
        return with_fences(effects, whole.extras, source, keys), outputs

    scop = pipeline.model(whole.lowered.source, variant, exact, read, by_hand=True)
    keys, effects = readings[0]
    return Model(scop, keys, effects, Failures(scop.function, whole.raises, whole.divisions, effects))


def _word(number: np.generic) -> int:
    return int.from_bytes(number.tobytes().ljust(8, b"\0"), "little", signed=True)


def _placement(buffer: Buffer, arrays: Mapping[str, Any]) -> tuple[int, ...]:
    """A Dask array is given an address at which it overlaps only itself."""
    array = arrays[buffer.name]
    if not isinstance(array, da.Array):
        return array.ctypes.data, *array.shape, *array.strides
    number = next(k for k, other in enumerate(arrays.values(), 1) if other is array)
    strides = (array.itemsize * int(np.prod(array.shape[k + 1 :])) for k in range(array.ndim))
    return -number << 54, *map(int, array.shape), *strides


def _broken(assumptions: Sequence[Assumption], known: Known) -> list[Assumption]:
    return list(itertools.compress(assumptions, known.integers(each.broken for each in assumptions)))


def _aliases(source: Source, arrays: Mapping[str, Any], model: Model, known: Known) -> tuple[tuple[str, str], ...]:
    """The arrays that are passed twice, where that matters."""
    clashing = {name for each in _broken(model.scop.assumptions, known) for name in each.overlap or ()}
    first: dict[object, str] = {}
    for buffer in (buffer for buffer in source.interface.buffers if buffer.name in clashing):
        first[buffer.name] = first.setdefault(
            (arrays[buffer.name].dtype, *known.integers(buffer.placement)), buffer.name
        )
    for a, b in (sorted(pair) for pair in source.distinct if len(pair) == 2):
        if first.get(a, a) == first.get(b, b):
            raise Unsupported(f"`{a}` and `{b}` are one array, and slices are moved from one to the other", source.line)
    return tuple(sorted((first[name], name) for name in clashing if first[name] != name))


def _error(assumption: Assumption, model: Model, known: Known) -> Exception:
    """A trap that only the inputs decide has become an assumption. One that the indices decide too is a last resort."""
    traps = [each for each in model.traps if each.line == assumption.line and "raises" in assumption.reason]
    unassuming = _Unassuming()
    for trap in sorted(traps, key=lambda trap: any(term.free for term in trap.guard[-1:])):
        if all(known.integers(unassuming(term) for term in trap.guard if not term.free)):
            return model.failures.at(trap).exception()
    return Unsupported(assumption.reason, assumption.line)
