"""The model of a whole function, in the variant that holds for the sizes and numbers of one call."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import dask.array as da
import numpy as np

from .. import pipeline
from ..codegen.sequential import tested_for_zero
from ..jit.frontend.lowering.whole import WholeRegion
from ..runtime.views import packed_strides
from ..scop import reader
from ..scop.effects import Allocate, Effect, Trap, operands, walk, written
from ..scop.expr import Expr, postorder
from ..scop.interface import Assumption, Buffer, Source, Variant, find_variant
from ..scop.model import Scop
from ..scop.reader import Unassuming
from ..scop.rejection import Unsupported
from .arguments import TypedCall
from .errors import DistributionError
from .kernels import Raised
from .known import Known
from .pointers import with_fences

_MESSAGES = {
    "fdiv": "division by zero",
    **dict.fromkeys(("floordiv", "sdiv", "udiv"), "integer division by zero"),
    **dict.fromkeys(("floormod", "srem", "urem"), "integer modulo by zero"),
}


@dataclass(frozen=True, eq=False)
class Model:
    whole: WholeRegion
    scop: Scop
    keys: Mapping[str, str]
    """What the model calls each array of the region."""
    effects: tuple[Effect, ...]
    """As they were read, before any assumption."""

    @property
    def traps(self) -> list[Trap]:
        return [effect for effect in walk(self.effects) if isinstance(effect, Trap)]

    @cached_property
    def _divisions(self) -> dict[Expr, str]:
        """The operation that each divisor is used in."""
        return {node.args[1]: node.op for node in postorder(operands(self.effects)) if node.op in _MESSAGES}

    def raised_at(self, trap: Trap) -> Raised:
        """What numba raises there. A trap has only a line and a condition, so this is inferred from the source."""
        divisor, message = tested_for_zero(trap), self.whole.divisions.get(trap.line)
        if trap.line in self.whole.raises and not (divisor and message):
            return Raised(*self.whole.raises[trap.line])
        if divisor in self._divisions and (self._divisions[divisor] != "fdiv" or not message):
            return Raised(ZeroDivisionError, (_MESSAGES[self._divisions[divisor]],))
        if divisor and message:
            return Raised(ZeroDivisionError, (message,))
        if trap.guard and _is_range_test(trap.guard[-1]):
            return Raised(IndexError, ("index is out of bounds",))
        message = f"`{self.scop.function}` fails in line {trap.line}: shapes do not match, or a value is out of range"
        return Raised(DistributionError, (message,))


def _is_range_test(test: Expr) -> bool:
    """Whether it is `i < 0 or i >= extent`, as under `boundscheck`."""
    return test.op == "or" and {side.op for side in test.args} == {"slt", "sge"}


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
        return tuple(map(Unassuming(), next(made).extents))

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
    placements = {name: _placement(array, arrays.values()) for name, array in arrays.items()}
    for buffer in source.interface.buffers:
        words |= zip(buffer.placement, placements[buffer.name], strict=True)
    known, exact = Known(words), call.compiled.options.exact

    def broken_in(variant: Variant) -> list[Assumption]:
        assumptions = _model(whole, variant, exact).scop.assumptions
        return list(itertools.compress(assumptions, known.integers(each.broken for each in assumptions)))

    def are_one(first: str, second: str) -> bool:
        return placements.get(first, first) == placements.get(second) and arrays[first].dtype == arrays[second].dtype

    variant, broken = find_variant(broken_in, lambda old, broken: old.without(broken).joining(broken, source, are_one))
    model = _model(whole, variant, exact)
    if not broken:
        return Program(call, whole, model, known, arrays, parameters)
    for a, b in (sorted(pair) for pair in source.distinct if len(pair) == 2):
        if are_one(a, b) and any(each.overlap for each in broken):
            raise Unsupported(f"`{a}` and `{b}` are one array, and slices are moved from one to the other", source.line)
    raise _error(broken[0], model, known)


@lru_cache(64)
def _model(whole: WholeRegion, variant: Variant, exact: bool) -> Model:
    readings: list[tuple[Mapping[str, str], tuple[Effect, ...]]] = []

    def read(source: Source, keys: Mapping[str, str]) -> tuple[tuple[Effect, ...], tuple[Expr, ...]]:
        effects, outputs = reader.read(source, keys)
        readings.append((keys, effects))
        return with_fences(effects, whole.extras, source, keys), outputs

    scop = pipeline.model(whole.lowered.source, variant, exact, read, by_hand=True)
    return Model(whole, scop, *readings[0])


def _word(number: np.generic) -> int:
    return int.from_bytes(number.tobytes().ljust(8, b"\0"), "little", signed=True)


def _placement(array: Any, arrays: Iterable[Any]) -> tuple[int, ...]:
    """A Dask array is given an address at which it overlaps only itself."""
    if not isinstance(array, da.Array):
        return array.ctypes.data, *array.shape, *array.strides
    number, shape = next(k for k, other in enumerate(arrays, 1) if other is array), tuple(map(int, array.shape))
    return -number << 54, *shape, *packed_strides(shape, array.itemsize)


def _error(assumption: Assumption, model: Model, known: Known) -> Exception:
    """A trap that only the inputs decide has become an assumption. One that the indices decide too is a last resort."""
    traps = [each for each in model.traps if each.line == assumption.line and "raises" in assumption.reason]
    unassuming = Unassuming()
    for trap in sorted(traps, key=lambda trap: any(term.free for term in trap.guard[-1:])):
        if all(known.integers(unassuming(term) for term in trap.guard if not term.free)):
            return model.raised_at(trap).exception()
    return Unsupported(assumption.reason, assumption.line)
