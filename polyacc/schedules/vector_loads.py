"""Some iterations of a vectorised loop on a GPU, whose only vectors are those of its loads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..ppcg.analysis.linear import Linear
from ..ppcg.plan.async_copy import VECTOR_BYTES, Aligned, Copy
from ..ppcg.plan.nodes import If, Let, Loop, Step, load, unrolled, walk_steps
from ..scop.effects import Load, Store
from ..scop.expr import BYTES, TRUE, ZERO, Expr, Substitution, all_of, const, index, postorder
from ..scop.model import Array
from .tree import For, blocks
from .writer import Writer


def in_vectors(writer: Writer, loop: For, first: Expr, lanes: int, body: Sequence[Step]) -> list[Step]:
    """for i in range(4): f(x[i])   ->   if x is aligned: v = x[0:4]; f(v[0]); ... f(v[3]); else: the loop"""
    name, lane, arrays = index(loop.variable), writer.space.index(), writer.checked.tree.scop.arrays
    steps: list[Step] = [Let(name, first + lane), *body]
    if lanes % 2 or not (sources := _consecutive(loop, body, arrays)):
        return [unrolled(lane, lanes, steps)]
    # Were the other way unrolled too, LLVM would merge the two. But a cache stays in registers only if it is.
    is_cached = any(isinstance(step, Load | Store) and step.array not in arrays for step in walk_steps(body))
    singly = Loop(lane, ZERO, const(lanes), tuple(steps), hint="unroll" if is_cached else "rolled")
    tests: list[Aligned] = []
    copies: list[Step] = []
    for source in sources:
        count = min(VECTOR_BYTES // BYTES[source.result.type], lanes & -lanes)
        at = [tuple(map(Substitution({name: first + k}), source.subscripts)) for k in range(lanes)]
        kept = writer.space.stack(source.result.type, lanes)
        tests.append(Aligned(writer.space.var("i1"), source.array, count, (at[0],), at[1]))
        copies += (Copy(kept, ZERO, const(k), source.array, at[k], count, TRUE, False) for k in range(0, lanes, count))
        steps[steps.index(source)] = load(kept, lane, source.result)
    return [*tests, If(all_of(test.result for test in tests), (*copies, unrolled(lane, lanes, steps)), (singly,))]


def _consecutive(loop: For, body: Sequence[Step], arrays: Mapping[str, Array]) -> list[Load]:
    """For each argument that the loop only reads, a load that always runs and goes from one element to the next."""
    written = {access.array for block in blocks(loop) for access in block.code.accesses if access.writes}
    defined = {step.name for step in body if isinstance(step, Let)}
    found: dict[str, Load] = {}
    for step in (step for step in body if isinstance(step, Load) and not step.guard + step.in_bounds):
        array = arrays.get(step.array)
        if not array or not array.buffer or step.array in written or array.type == "i1":
            continue
        is_known = all(node.op != "var" and node not in defined for node in postorder(step.subscripts))
        slopes = [Linear.of(subscript).slope(index(loop.variable)) for subscript in step.subscripts]
        if is_known and slopes == [int(k == array.contiguous_axis) for k in range(len(slopes))]:
            found.setdefault(step.array, step)
    return list(found.values())
