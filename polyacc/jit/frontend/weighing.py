"""Count the operations in each line of numba's IR, and note the loops around it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from numba.core import ir, types

from ..call.effort import Effort, HelperCall, SourceLoop
from ..call.specialization import Specialization
from .finder import Candidate, Finder
from .lowering.blocks import STORES, SUBSCRIPTS, is_own, loop_line, op_of
from .lowering.variables import loop_variables
from .workload import Work, Workload

_OPERATIONS = {"call": 5, "arrayexpr": 3} | dict.fromkeys(
    ("binop", "inplace_binop", "unary", "iternext", *SUBSCRIPTS), 1
)
"""By the kind of expression. Only the order of magnitude matters."""


def efforts(finder: Finder, regions: Sequence[Candidate]) -> Iterator[Effort]:
    structure, typemap, work = finder.structure, finder.code.typemap, Workload(finder.code)
    region_of = {label: k for k, found in enumerate(regions) if found.has_loops for label in found.piece.blocks}
    loop_of, scalar = _innermost_loops(finder), Counter[tuple[int, SourceLoop, int | None]]()
    for label in (each for each in structure.flow.order if each not in structure.raising):
        loop, region = loop_of.get(label), region_of.get(label)
        for statement in filter(is_own, structure.blocks[label].body):
            line = statement.loc.line or 0
            operations = _OPERATIONS.get(op_of(statement) or "", int(isinstance(statement, STORES | ir.Print)))
            if work.of(statement) is Work.HEAVY:
                helper = _helper_call(statement, finder) if region is None else None
                arrays = tuple(each.name for each in _whole_operands(statement, typemap))
                yield Effort(line, loop, region, operations or 1, arrays, work.multiplies_matrices(statement), helper)
            elif loop:
                scalar[line, loop, region] += operations
    yield from (Effort(*key, operations) for key, operations in scalar.items())


def _whole_operands(statement: Any, typemap: Any) -> list[Any]:
    """A store goes through only a part of its target, and a subscript through a part of its array."""
    if isinstance(statement, STORES):
        return [statement.value]
    if op_of(statement) == "getitem":
        return [statement.value.index]
    return [each for each in statement.list_vars() if isinstance(typemap[each.name], types.Array | types.BaseTuple)]


def _helper_call(statement: Any, finder: Finder) -> HelperCall | None:
    callee = finder.code.typemap[statement.value.func.name] if op_of(statement) == "call" else None
    if callee is None or callee.__class__ is not types.Dispatcher:
        return None
    result = callee.dispatcher.overloads.get(tuple(finder.code.calltypes[statement.value].args))
    compiled = result and Specialization.of(result)
    return HelperCall(compiled.symbol, tuple(each.name for each in statement.value.args)) if compiled else None


def _innermost_loops(finder: Finder) -> dict[int, SourceLoop]:
    """By the labels of the blocks."""
    structure, flow = finder.structure, finder.structure.flow
    header_of = {label: header for header, labels in flow.loops.items() for label in labels}
    depends, used = defaultdict[str, set[int]](set), defaultdict[int, set[int]](set)
    items: dict[int, str] = {}
    for label in [each for each in flow.order if each in header_of] * 2:  # the second round follows the back edges
        for statement in structure.blocks[label].body:
            headers = set[int]().union(*(depends[each.name] for each in statement.list_vars()))
            if op_of(statement) == "pair_first" and label == header_of[label]:
                items[label], headers = statement.target.name, headers | {label}
            elif (
                op_of(statement) == "inplace_binop" and _is_integer(statement, finder) and header_of[label] not in items
            ):
                headers |= {header_of[label]}  # the counter of a `while`
            if isinstance(statement, ir.Assign):
                depends[statement.target.name] |= headers
            used[header_of[label]] |= headers if _is_work(statement, finder) else set()
    loops: dict[int, SourceLoop] = {}
    for header, labels in flow.loops.items():
        nest = [*(each for each in loops if header in flow.loops[each]), header]
        fetch = next(structure.blocks[header].find_exprs("iternext"), None)
        statements = list(structure.statements(each for each in labels if header_of[each] == header))
        walks = frozenset(depth for depth, each in enumerate(nest) if each in used[header])
        loops[header] = SourceLoop(
            loop_line(structure.blocks, flow, header),
            next(iter(loop_variables(statements)), ""),
            fetch.value.name if fetch else None,
            items.get(header),
            tuple(loops[each] for each in nest[:-1]),
            walks or (loops[nest[-2]].walks if len(nest) > 1 else walks),  # a loop on scalars serves the one around it
        )
    return {label: loops[header] for label, header in header_of.items()}


def _is_integer(assignment: Any, finder: Finder) -> bool:
    return isinstance(finder.code.typemap[assignment.target.name], types.Integer | types.Boolean)


def _is_work(statement: Any, finder: Finder) -> bool:
    """Counting and testing are only how a loop goes on."""
    if isinstance(statement, STORES) or op_of(statement) in SUBSCRIPTS:
        return True
    return op_of(statement) in _OPERATIONS and op_of(statement) != "iternext" and not _is_integer(statement, finder)
