"""From the LLVM IR of a region to its polyhedral model."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from . import limits
from .affine import Affine, is_extent, too_large
from .assumptions import Assumer, Context
from .control import Control
from .convergence import flag_convergence
from .effects import Effect, Load, Store, prune, walk, written
from .exits import split_exits
from .expr import Expr, const, product, total
from .interface import Assumption, Buffer, Source, Variant
from .memory import as_aligned, layout_assumptions
from .model import Array, Scop, Statement, arrays_of
from .normal.blocks import OrderMatters, interchanges, merge_blocks
from .ragged.rows import RowFinder
from .ragged.temporaries import RaggedTemporaries
from .rejection import Unsupported
from .scalars import Cells
from .statements import StatementBuilder

Reader = Callable[[Source, Mapping[str, str]], tuple[tuple[Effect, ...], tuple[Expr, ...]]]
"""Gives the effects of a region and its outputs, as `reader.read` does from LLVM IR."""


class Extraction:
    """The first and the last steps from effects to a SCoP, and what they share. `pipeline.extract` has the order.

    Each raises `Unsupported` if the region cannot be modelled.
    """

    def __init__(self, source: Source, variant: Variant, read: Reader) -> None:
        self._source, self._variant, self._read = source, variant, read
        affine = Affine(variant.dropped)
        buffers = [as_aligned(buffer, variant.dropped) for buffer in source.interface.buffers]
        self._assumer = Assumer(affine, variant.dropped)
        self._names = names = {b.name: affine.identifier(b.name, b.name) for b in (*buffers, *source.locals)}
        self._arrays = {names[b.name]: Array(b.name, b.type, b.shape + _parts(b), buffer=b) for b in buffers}
        self._arrays |= {names[b.name]: Array(b.name, b.type, _parts(b)) for b in source.locals}
        self._aliases = {second: first for first, second in variant.aliases}
        self.outputs: tuple[Expr, ...] = ()
        self.cells = Cells(self._arrays)
        self.rows = RowFinder(self.cells)
        self.temporaries = RaggedTemporaries(self.cells, total(product(buffer.shape) for buffer in buffers))

    def read_effects(self) -> Sequence[Effect]:
        names = {name: self._names[self._aliases.get(name, name)] for name in self._names}
        effects, self.outputs = self._read(self._source, names)
        effects = prune(effects, {name for output in self.outputs for name in output.free})
        _check_size(effects)
        return effects

    def flag_convergence(self, effects: Sequence[Effect]) -> Sequence[Effect]:
        effects, self.outputs = flag_convergence(effects, self.outputs, self.cells)
        return effects

    def split_exits(self, effects: Sequence[Effect]) -> Sequence[Effect]:
        effects, self.outputs = split_exits(effects, self.outputs)
        return effects

    def merge_blocks(self, effects: Sequence[Effect]) -> Sequence[Effect]:
        return merge_blocks(effects, self._assumer.require)

    def settle_control(self, effects: Sequence[Effect]) -> Sequence[Effect]:
        control = Control(self._assumer, self._arrays)
        settled = list(control.settle(effects, Context()))
        if interchanges(settled) < interchanges(effects):
            raise OrderMatters  # the loop is opaque, so its dependences will not show
        self.outputs = tuple(map(control.resolver(Context(), self._source.line), self.outputs))
        return settled

    def store_outputs(self, effects: Sequence[Effect]) -> Sequence[Effect]:
        """Give a cell to each output that depends on data: the one that it was last loaded from, if possible."""
        loaded = {e.result: e.array for e in effects if isinstance(e, Load) and not e.guard}
        last_line = max((effect.line for effect in walk(effects)), default=self._source.line)
        stored = list(effects)
        for number, value in enumerate(self.outputs):
            if not value.free:
                continue
            cell = loaded.get(value, "")
            if cell not in self.cells.made or self._arrays[cell].output is not None:
                cell = self.cells.new(value.type, 0)
                stored.append(self.cells.store(cell, value, (), last_line))
            self._arrays[cell] = replace(self._arrays[cell], output=number)
        return stored

    def build_statements(self, effects: Sequence[Effect]) -> Scop:
        source, builder = self._source, StatementBuilder(self._assumer, self._arrays, written(effects))
        builder.add_body(effects, Context())
        statements = tuple(builder.statements)
        _check_count(statements)
        touched = arrays_of(statements)
        arrays = {name: array for name, array in self._arrays.items() if name in touched}
        if self._aliases:
            arrays = _with_aliases(arrays, self._aliases, self._read(source, {name: name for name in self._names})[0])
        parameters = dict(self._assumer.affine.parameters)
        assumptions = self._assumptions(arrays, parameters, written(effects))
        outputs = tuple(None if output.free else output for output in self.outputs)
        dropped = self._variant.dropped
        return Scop(source.function, source.interface, parameters, arrays, statements, assumptions, outputs, dropped)

    def _assumptions(
        self, arrays: Mapping[str, Array], parameters: Mapping[str, Expr], changing: Collection[str]
    ) -> tuple[Assumption, ...]:
        buffers, line = {buffer.name: buffer for buffer in self._source.interface.buffers}, self._source.line
        for value in parameters.values():
            if not is_extent(value):
                large = (value > limits.PARAMETER_MAGNITUDE) | (value < -limits.PARAMETER_MAGNITUDE)
                self._assumer.require(large, too_large(value), line, too_large(value))
        layout = layout_assumptions(
            [array.buffer for array in arrays.values() if array.buffer],
            {name for name in buffers if self._names[name] in changing},
            [(buffers[first], buffers[second]) for first, second in self._variant.aliases],
            line,
        )
        return (*self._assumer.assumptions(), *layout)


def _with_aliases(arrays: Mapping[str, Array], same: Mapping[str, str], apart: Sequence[Effect]) -> dict[str, Array]:
    """A schedule goes by the names in the source, which the effects `apart` still have."""
    stores = sorted({(effect.line, effect.array) for effect in walk(apart) if isinstance(effect, Store)})

    def named(array: Array) -> Array:
        aliases = tuple(name for name, first in same.items() if array.buffer and first == array.name)
        return replace(array, aliases=aliases, written_as=tuple(each for each in stores if each[1] in aliases))

    return {key: named(array) for key, array in arrays.items()}


def _parts(buffer: Buffer) -> tuple[Expr, ...]:
    return (const(buffer.parts),) if buffer.parts > 1 else ()


def _check_size(effects: Sequence[Effect]) -> None:
    for nest in effects:
        if sum(isinstance(effect, Store) for effect in walk([nest])) > limits.STORES_PER_NEST:
            raise Unsupported(f"the nest has more than {limits.STORES_PER_NEST} assignments to arrays", nest.line)


def _check_count(statements: Sequence[Statement]) -> None:
    sizes = Counter(statement.position[0] for statement in statements)
    for statement in statements:
        if sizes[statement.position[0]] > limits.STATEMENTS_PER_NEST:
            reason = f"the nest has more than {limits.STATEMENTS_PER_NEST} separate statements"
            raise Unsupported(reason, statement.loops[0].line)
