"""From the LLVM IR of a region to its polyhedral model."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from . import limits
from .affine import Affine, is_extent, too_large
from .assumptions import Assumer, Context
from .control import Control
from .effects import Effect, Load, Store, prune, walk, written
from .expr import Expr, const
from .interface import Buffer, Source, Variant
from .memory import layout_assumptions
from .model import Array, Scop, Statement
from .rejection import Unsupported
from .scalars import Cells, demote_carried, forward_loads, spill
from .statements import StatementBuilder

Reader = Callable[[Source, Mapping[str, str]], tuple[tuple[Effect, ...], tuple[Expr, ...]]]
"""Gives the effects of a region and its outputs, as `reader.read` does from LLVM IR."""


def extract(source: Source, variant: Variant, read: Reader) -> Scop:
    """Raises `Unsupported` if the region cannot be modelled."""
    affine = Affine(variant.dropped)
    assumer = Assumer(affine, variant.dropped)
    interface = source.interface
    names = {b.name: affine.identifier(b.name, b.name) for b in (*interface.buffers, *source.locals)}
    arrays = {names[b.name]: Array(b.name, b.type, b.shape + _parts(b), buffer=b) for b in interface.buffers}
    arrays |= {names[b.name]: Array(b.name, b.type, _parts(b)) for b in source.locals}
    same = {second: first for first, second in variant.aliases}

    effects: Sequence[Effect]
    effects, outputs = read(source, {name: names[same.get(name, name)] for name in names})
    effects = prune(effects, {name for output in outputs for name in output.free})
    _check_size(effects)
    control, cells = Control(assumer, arrays), Cells(arrays)
    effects = demote_carried(list(control.settle(effects, Context())), cells)
    outputs = tuple(map(control.resolver(Context(), source.line), outputs))
    effects = prune(forward_loads(_store_outputs(effects, outputs, cells, source.line)), set())
    effects = prune(spill(effects, cells), set())
    builder = StatementBuilder(assumer, arrays, written(effects))
    builder.add_body(effects, Context())
    _check_count(builder.statements)

    touched = {access.array for statement in builder.statements for access in statement.accesses}
    arrays = {name: array for name, array in arrays.items() if name in touched}
    if same:
        arrays = _with_aliases(arrays, same, read(source, {name: name for name in names})[0])
    buffers = {buffer.name: buffer for buffer in interface.buffers}
    layout = layout_assumptions(
        [array.buffer for array in arrays.values() if array.buffer],
        {name for name in buffers if names[name] in written(effects)},
        [(buffers[first], buffers[second]) for first, second in variant.aliases],
        source.line,
    )
    parameters = dict(affine.parameters)
    for value in parameters.values():
        if not is_extent(value):
            large = (value > limits.PARAMETER_MAGNITUDE) | (value < -limits.PARAMETER_MAGNITUDE)
            assumer.require(large, too_large(value), source.line, too_large(value))
    assumptions = (*assumer.assumptions(), *layout)
    fixed = tuple(None if output.free else output for output in outputs)
    return Scop(
        source.function, interface, parameters, arrays, tuple(builder.statements), assumptions, fixed, variant.dropped
    )


def _with_aliases(arrays: Mapping[str, Array], same: Mapping[str, str], apart: Sequence[Effect]) -> dict[str, Array]:
    """A schedule goes by the names in the source, which the effects `apart` still have."""
    stores = sorted({(effect.line, effect.array) for effect in walk(apart) if isinstance(effect, Store)})

    def named(array: Array) -> Array:
        aliases = tuple(name for name, first in same.items() if array.buffer and first == array.name)
        return replace(array, aliases=aliases, written_as=tuple(each for each in stores if each[1] in aliases))

    return {key: named(array) for key, array in arrays.items()}


def _parts(buffer: Buffer) -> tuple[Expr, ...]:
    return (const(buffer.parts),) if buffer.parts > 1 else ()


def _store_outputs(effects: Sequence[Effect], outputs: Sequence[Expr], cells: Cells, line: int) -> list[Effect]:
    """Give a cell to each output that depends on data: the one that it was last loaded from, if possible."""
    loaded = {e.result: e.array for e in effects if isinstance(e, Load) and not e.guard}
    last_line = max((effect.line for effect in walk(effects)), default=line)
    stored = list(effects)
    for number, value in enumerate(outputs):
        if not value.free:
            continue
        cell = loaded.get(value, "")
        if cell not in cells.made or cells.arrays[cell].output is not None:
            cell = cells.new(value.type, 0)
            stored.append(cells.store(cell, value, (), last_line))
        cells.arrays[cell] = replace(cells.arrays[cell], output=number)
    return stored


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
