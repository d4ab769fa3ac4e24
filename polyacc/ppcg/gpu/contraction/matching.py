"""Find the parts of a kernel whose operands are worth a place in shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from ....scop.effects import Load, Store, accesses
from ....scop.expr import maximal
from ....scop.names import HostIndex, PointIndex
from ....scop.reductions import Reduction, without
from ...analysis.loop_bounds import Range
from ...analysis.nesting import Instance, Nest, Part, instances, nests_in
from ...analysis.operands import Operand, OperandFinder, steady_loads
from ...analysis.strides import FAR, stride
from ...mapping.launch import Launch
from ...plan.tensor_cores import Instruction
from ...scheduling.declining import Declined, attempt, check, named
from ...scheduling.products import LONG_PRODUCTS, shares_both_ways
from .masks import is_mask
from .products import Product, ProductFinder

_SHORT = 8
_MOST_PRODUCTS = 8


@dataclass(frozen=True, eq=False)
class Staged:
    part: Part
    operands: tuple[Operand, ...]
    accumulated: tuple[Reduction, ...] = ()
    """The reductions of a loop that does nothing else and needs nothing of the kernel, so that it may run first."""
    products: tuple[Product, ...] = ()
    """The terms of those reductions, if tensor cores add them up."""


def contractions(launch: Launch, x: Range, y: Range) -> list[Staged]:
    """The loops with operands that a row of points shares, and others that a column does."""
    found = []
    for nest in launch.body.parts:
        if not isinstance(nest, Nest) or not all(isinstance(inner, Instance) for inner in nest.parts):
            continue
        operands = [operand for member in instances([nest]) for operand in _operands(launch, nest, member, x, y)]
        loaded = [operand for operand in operands if operand.loads]
        both_ways = all(any(axis.index.value in operand.indices for operand in loaded) for axis in (x, y))
        if both_ways and all(each.count is None or each.count >= _SHORT for each in (launch.span(nest), x, y)):
            found.append(Staged(nest, tuple(operands), _accumulated(launch, nest)))
    return found


def report_untiled(launch: Launch) -> None:
    """Say what keeps a product from tiles, in a kernel that has got none."""
    for member in launch.members if launch.space.settings.tiles and len(launch.axes) > 1 else ():
        statement = member.statement
        nest = next((n for n in nests_in(launch.body.parts) if member in n.parts), None)
        if nest and nest.depth == statement.depth - 1 and shares_both_ways(statement):
            is_long = partial(_is_long, launch, nest)
            with attempt(statement.loops[-1], "a product in tiles", is_long, ("sequential", "reduction")):
                _check_product(launch, nest, member)


def _is_long(launch: Launch, nest: Nest) -> bool:
    count = launch.span(nest).count
    return (count is None or count >= _SHORT) and LONG_PRODUCTS not in launch.space.scop.dropped


def _check_product(launch: Launch, nest: Nest, product: Instance) -> None:
    scop, early = launch.space.scop, OperandFinder(launch.body.kernel, product).early
    for update in (reduction.updates[0] for reduction in launch.body.reductions.values()):
        raise Declined(
            f"line {update.line} accumulates into {named(scop, [update.array])} across its points. "
            "Store the product in an array, and reduce that in a nest of its own"
        )
    for name in (name for name, extents in launch.space.private.items() if extents):
        raise Declined(f"each point needs a copy of {named(scop, [name])}. Store the product in an array first")
    check(
        nest in launch.body.parts and all(isinstance(part, Instance) for part in nest.parts),
        "it shares each point with a loop around it or inside it. Store the product in an array first",
    )
    cells = {effect for reduction in product.reductions.values() for effect in reduction.replaces}
    for load in (each for each in product.body if isinstance(each, Load) and each not in cells):
        name = named(scop, [load.array])
        check(not load.in_bounds, f"the subscripts of {name} in line {load.line} come from data. Gather it first")
        check(load.result.value in early, f"the same nest changes {name}. Read from a copy")


def _operands(launch: Launch, nest: Nest, instance: Instance, x: Range, y: Range) -> list[Operand]:
    """Integers are staged as narrow as they come, as widening them is free."""
    finder, axes = OperandFinder(launch.body.kernel, instance), (x.index.value, y.index.value)
    values = []
    for operand in finder.largest(axes):
        value = operand.value
        while value.op in ("sext", "zext"):
            value = value.args[0]
        values += [value] if nest.name in operand.indices else []
    stored = (effect.value for effect in instance.body if isinstance(effect, Store))
    values += (mask for mask in maximal(stored, is_mask) if nest.name in mask.free and not mask.free >= set(axes))
    return list(filter(None, map(finder.operand, dict.fromkeys(values))))


def _accumulated(launch: Launch, nest: Nest) -> tuple[Reduction, ...]:
    reductions: list[Reduction] = []
    for instance in instances([nest]):
        steady, own = steady_loads(launch.body.kernel, instance), list(instance.reductions.values())
        if (
            nest.kind != "reduction"
            or not nest.reductions >= set(instance.reductions)
            or any(reduction.narrows or reduction.op == "fmul" for reduction in own)
            or any(access.in_bounds for access in accesses(instance.body))
            or not all(isinstance(effect, Load) and effect.result in steady for effect in without(instance.body, own))
        ):
            return ()
        reductions += own
    return tuple(reductions)


def on_tensor_cores(
    launch: Launch, loops: Sequence[Staged], x: Range, y: Range, instruction: Instruction
) -> list[Staged] | None:
    """The loops with their products' factors for operands, if `instruction` can do them all."""
    found = []
    for loop in loops:
        instance, *others = instances([loop.part])
        if others or not loop.accumulated or not isinstance(loop.part, Nest):
            return None
        finder = ProductFinder(launch.body.kernel, instance, (x.index.value, y.index.value, loop.part.name))
        if not (products := finder.products(instruction)) or len(products) > _MOST_PRODUCTS:
            return None
        operands = {side.value: side for product in products for side in (product.left, product.right)}
        found.append(replace(loop, operands=tuple(operands.values()), products=tuple(products)))
    return found


def transpositions(launch: Launch, x: Range, y: Range) -> list[Staged]:
    """The statements with loads that are contiguous along y, while the threads lie along x."""
    members = [part for part in launch.body.parts if isinstance(part, Instance)]
    if len(members) < len(launch.body.parts) or any(axis.count is not None and axis.count < _SHORT for axis in (x, y)):
        return []
    return [Staged(member, found) for member in members if (found := _transposed(launch, member, x, y))]


def _transposed(launch: Launch, instance: Instance, x: Range, y: Range) -> tuple[Operand, ...]:
    early, arrays = OperandFinder(launch.body.kernel, instance).early, launch.space.scop.arrays
    return tuple(
        Operand(instance, effect.result, (effect,), early[effect.result.value])
        for effect in instance.body
        if isinstance(effect, Load) and effect.result.value in early and not effect.guard
        if all(subscript.varies_only_with(HostIndex, PointIndex) for subscript in effect.subscripts)
        if stride(effect, x.index.value, arrays) == FAR and stride(effect, y.index.value, arrays) == 1
    )
