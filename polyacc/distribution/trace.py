"""Unroll the time loops into a list of steps, and find the array behind each name at each step."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import islpy as isl
import numpy as np

from ..scop.affine import loop_index
from ..scop.effects import Store
from ..scop.expr import TRUE, Substitution, all_of, const
from ..scop.model import Access
from ..scop.rejection import Unsupported
from .bounds import bounds_of
from .boxes import FAR, Box, Boxes, Span, hull
from .nests import Nest, Tiled, iterations
from .operands import parts_of
from .program import Program
from .splitting import Cycle, Move, Node, Repeat

MOST_STEPS = 200_000
_DTYPES = {"i1": "?", "i8": "i1", "i16": "i2", "i32": "i4", "i64": "i8", "float": "f4", "double": "f8"}


@dataclass(eq=False)
class Tensor:
    """An array with elements of its own: an argument, one that the function allocates, or an expanded scalar."""

    dtype: np.dtype[Any]
    box: Box
    """Its subscripts. Those of an expanded scalar are loop indices, and so need not start at 0."""
    given: Any = None

    def within(self, boxes: Boxes, wraps: Sequence[bool] = ()) -> Boxes:
        limits = [(-FAR, FAR) if wraps and wraps[k] else own for k, own in enumerate(self.box)]
        return boxes & Boxes.of(limits, np.ones(1, bool))


@dataclass(frozen=True, eq=False)
class Step:
    nest: Nest
    times: tuple[Span, ...]
    tensors: tuple[Tensor, ...]
    """For each operand."""
    whole: Tiled

    @property
    def written(self) -> list[Tensor]:
        return [tensor for tensor, operand in zip(self.tensors, self.nest.operands, strict=True) if operand.written]

    def windows(self, tiled: Tiled) -> list[Boxes]:
        return [tensor.within(tiled.touched(k), self.nest.operands[k].wraps) for k, tensor in enumerate(self.tensors)]


@dataclass(frozen=True)
class Discard:
    """A new iteration of a time loop discards a temporary's contents."""

    tensor: Tensor


class Trace:
    def __init__(self, program: Program, nodes: Sequence[Node]) -> None:
        """Raises `Unsupported`."""
        self._program = program
        self.events: list[Step | Discard] = []
        self._nests = {cycle: Nest(program, cycle) for cycle in _cycles(nodes)}
        self._tensors: dict[str, Tensor] = {}
        self._spares: dict[str, list[Tensor]] = {}
        self._run(nodes, ())

    def tensor(self, name: str) -> Tensor:
        """The array that a name stands for, so far."""
        if name not in self._tensors:
            self._tensors[name] = self._new(name)
        return self._tensors[name]

    def _new(self, name: str) -> Tensor:
        program = self._program
        if (given := program.given.get(name)) is not None:
            return Tensor(given.dtype, tuple((0, int(extent)) for extent in given.shape), given)
        parts, array = parts_of(program, name), program.scop.arrays.get(name)
        dtype = np.dtype(_DTYPES[(array or program.buffers[name]).type])
        if array and not array.extents and array.scope:
            return Tensor(dtype, self._expanded(name))
        extents = program.known.integers(array.extents if array else program.extents(name))
        box = tuple((0, max(extent, 0)) for extent in (extents[:-1] if array and parts > 1 else extents))
        return Tensor(np.dtype(f"c{2 * dtype.itemsize}") if parts > 1 else dtype, box)

    def _expanded(self, name: str) -> Box:
        """The iterations in which a scalar is used, at any time."""
        operands = ((nest, k, each) for nest in self._nests.values() for k, each in enumerate(nest.operands))
        boxes = hull(nest.tiled(()).touched(k) for nest, k, each in operands if each.array == name)
        return boxes.rows()[0] or ((0, 0),) * boxes.start.shape[1]

    def _run(self, nodes: Sequence[Node], times: tuple[Span, ...]) -> None:
        for node in nodes:
            if isinstance(node, Repeat):
                self._repeat(node, times)
            elif isinstance(node, Move):
                self._move(node, times)
            elif (whole := (nest := self._nests[node]).tiled(times)).tiles.present[0]:
                self.events.append(Step(nest, times, tuple(self.tensor(each.array) for each in nest.operands), whole))
                self._check_names(nest)

    def _repeat(self, loop: Repeat, times: tuple[Span, ...]) -> None:
        program, arrays = self._program, self._program.scop.arrays
        bounds = (bounds_of(statement, program.scop).map(program.known) for statement in loop.statements)
        members = [iterations(each, dict(enumerate(times)), np.ones(1, bool)) for each in bounds]
        spans = [spans(loop_index(loop.depth)) for spans, present in members if present[0]]
        if not spans:
            return
        first, last = int(np.min([span.least for span in spans])), int(np.max([span.most for span in spans]))
        names = dict.fromkeys(self._names_in(loop.body))
        temporaries = [name for name in names if name not in program.pointers and arrays[name].scope > loop.depth]
        for time in range(first, last + 1):
            if max(len(self.events), last - first) > MOST_STEPS:
                source = loop.statements[0].loops[loop.depth]
                reason = f"the loop over `{source.name}` would take more than {MOST_STEPS:,} steps, as {loop.reason}"
                raise Unsupported(reason, source.line)
            for name in temporaries:
                self._renew(name)
            self._run(loop.body, (*times, Span(time, time)))

    def _names_in(self, nodes: Sequence[Node]) -> Iterator[str]:
        for node in nodes:
            if isinstance(node, Repeat):
                yield from self._names_in(node.body)
            elif isinstance(node, Move):
                yield from self._program.moves[node.number].values()
            else:
                yield from (operand.array for operand in self._nests[node].operands)

    def _renew(self, name: str) -> None:
        """Use an earlier array of this name again, unless a pointer keeps it alive."""
        kept = [self._tensors.get(pointer) for pointer in self._program.pointers]
        spares = self._spares.setdefault(name, [])
        if not (tensor := next((spare for spare in spares if spare not in kept), None)):
            spares.append(tensor := self._new(name))
        self._tensors[name] = tensor
        self.events.append(Discard(tensor))

    def _move(self, move: Move, times: tuple[Span, ...]) -> None:
        program, statement = self._program, move.statement
        store = next(effect for effect in statement.body if isinstance(effect, Store))
        indices = [*(time.least for time in times), 0]
        now = Substitution({loop_index(depth): const(index) for depth, index in enumerate(indices)})
        condition = now(all_of([*bounds_of(statement, program.scop).terms(), *store.guard]))
        if condition.free:
            raise Unsupported("the data decides which array a variable stands for", statement.loops[-1].line)
        if program.known(condition) is TRUE:
            self._tensors |= {pointer: self.tensor(name) for pointer, name in program.moves[move.number].items()}

    def _check_names(self, nest: Nest) -> None:
        """The model takes two names in one loop for two arrays. It is still right for `a[i] = f(a[i])`."""
        if not self._program.pointers:
            return
        statements, arrays = nest.cycle.beside, self._program.scop.arrays
        accesses = [access for each in statements for access in each.accesses if access.array in self._tensors]
        for write, other in itertools.product((access for access in accesses if access.writes), accesses):
            if write.array != other.array and self._tensors[write.array] is self._tensors[other.array]:
                alone = len(statements) == 1 and sum(access.writes for access in accesses) == 1
                places = (each.effect.subscripts[arrays[each.array].scope :] for each in (write, other))
                if not (alone and len(set(places)) == 1 and _once_each(write, nest.cycle.depth)):
                    names = f"`{arrays[write.array].name}` and `{arrays[other.array].name}`"
                    raise Unsupported(f"{names} are one array here, and one of them is written", write.effect.line)


def _once_each(write: Access, depth: int) -> bool:
    """Whether no two iterations of a step write the same element."""
    return bool(write.relation.move_dims(isl.dim_type.param, 0, isl.dim_type.in_, 0, depth).is_injective())


def _cycles(nodes: Sequence[Node]) -> Iterator[Cycle]:
    for node in nodes:
        if isinstance(node, Repeat):
            yield from _cycles(node.body)
        elif isinstance(node, Cycle):
            yield node
