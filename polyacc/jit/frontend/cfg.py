"""A function's control flow as chains of source statements, each with one way in and one way out."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from numba.core import ir, ir_utils, types

from .lowering.blocks import (
    FITS,
    STORES,
    SUBSCRIPTS,
    control_flow,
    is_in_try,
    liveness,
    op_of,
    raising_blocks,
    ways_out,
)
from .lowering.lists import is_growable
from .lowering.scalars import Code
from .lowering.variables import user_name
from .workload import Work, Workload


@dataclass(frozen=True)
class Piece:
    """One or more consecutive statements. Apart from raising, they always continue at `exit`."""

    entry: int
    blocks: frozenset[int]
    exit: int

    def __add__(self, following: Piece) -> Piece:
        return Piece(self.entry, self.blocks | following.blocks, following.exit)


def retarget(block: Any, labels: Mapping[int, int]) -> None:
    """Make a block jump to the new `labels` in place of the old."""
    end = block.terminator
    targets = [labels.get(label, label) for label in end.get_targets()]
    if isinstance(end, ir.Jump):
        block.body[-1] = ir.Jump(*targets, end.loc)
    elif isinstance(end, ir.Branch):
        block.body[-1] = ir.Branch(end.cond, *targets, end.loc)


def add_block(blocks: dict[int, Any], *statements: Any) -> int:
    """Returns its label."""
    label = max(blocks) + 1
    blocks[label] = ir.Block(blocks[label - 1].scope, statements[0].loc)
    blocks[label].body = list(statements)
    return label


def statement_start(body: list[Any]) -> int:
    """Where a block begins to make the iterator of the loop that it enters."""
    start = len(body) - 1
    while start and isinstance(body[start - 1], ir.Assign) and not user_name(body[start - 1].target.name):
        start -= 1
    return start


def split_statements(code: Code) -> Code:
    """With a copy of the blocks, cut wherever no intermediate value of an expression is pending."""
    split = merge_blocks({label: block.copy() for label, block in code.blocks.items()})
    typemap, work = code.typemap, Workload(code)
    for label, block in split.items():
        _name_outcome(block, label, typemap, work)
        _name_logged(block, typemap, work)
        _name_arm(block, label, typemap)
        _name_lists(block, typemap)
        _name_sizes(block, typemap, work)
    live, loops = liveness(split), control_flow(split).loops
    for label in list(split):
        block = split[label]
        if is_in_try(block) or any(block.find_exprs("iternext")):
            continue
        pending = set().union(*(live[target] for target in block.terminator.get_targets()))
        # The header of a `while` is left empty, so that its first statement is inside the loop like the others.
        for position in reversed(range(label not in loops, len(block.body))):
            statement = block.body[position]
            used = [variable.name for variable in statement.list_vars()]
            if isinstance(statement, ir.Assign):
                used.remove(statement.target.name)
                pending.discard(statement.target.name)
            pending.update(used)
            if not any(_is_intermediate(name, typemap) for name in pending):
                rest = add_block(split, *block.body[position:])
                block.body[position:] = [ir.Jump(rest, statement.loc)]
    return replace(code, blocks=split)


def _name_outcome(block: Any, label: int, typemap: Any, work: Workload) -> None:
    """Make a statement of a value that is computed from arrays only to be returned or tested.

    return np.sum(a)   ->   result = np.sum(a); return result
    """
    end = block.terminator
    if is_in_try(block) or not isinstance(end, ir.Return | ir.Branch) or any(block.find_exprs(FITS)):
        return
    outcome = end.value if isinstance(end, ir.Return) else end.cond
    is_list = is_growable(typemap[outcome.name])
    if is_list or any(work.of(each) for each in block.body if isinstance(each, ir.Assign)):
        casts = [each for each in block.body[-2:] if op_of(each) == "cast" and each.target.name == outcome.name]
        cast = casts[0] if casts and (is_list or isinstance(typemap[outcome.name], types.Optional)) else None
        value = cast.value.value if cast else outcome
        named = ir.Var(block.scope, f"result.polyacc.{label}.{len(typemap)}", end.loc)
        typemap[named.name], naming = typemap[value.name], ir.Assign(value, named, end.loc)
        if cast:  # no region yields a list, or a value that may be None
            block.body[-2:-1] = [naming, ir.Assign(ir.Expr.cast(named, end.loc), outcome, end.loc)]
        elif isinstance(end, ir.Return):
            block.body[-1:] = [naming, ir.Return(named, end.loc)]
        else:
            block.body[-1:] = [naming, ir.Branch(named, end.truebr, end.falsebr, end.loc)]


def _name_logged(block: Any, typemap: Any, work: Workload) -> None:
    """Make statements of the values that are computed from arrays only to be printed or put into a container.

    log.append(u.sum())   ->   result = u.sum(); log.append(result)
    """
    temporaries = {each.target.name: each for each in block.find_insts(ir.Assign) if _is_temporary(each.target.name)}
    mentions = Counter(variable.name for each in block.body for variable in each.list_vars())

    def operands(statement: Any) -> list[Any]:
        found = (temporaries.get(variable.name) for variable in statement.list_vars())
        return [each for each in dict.fromkeys(found) if each and each is not statement]

    def has_work(statement: Any) -> bool:
        return bool(work.of(statement)) or any(map(has_work, operands(statement)))

    for user in [each for each in block.body if _logs(each, typemap) and not is_in_try(block)]:
        own = [each for each in operands(user) if mentions[each.target.name] == 2]
        for operand in own if any(map(has_work, own)) else ():
            position = block.body.index(operand)
            if isinstance(operand.value, ir.Const) or (op_of(operand) == "getattr" and not operands(operand)):
                late = block.body.pop(position)
            elif isinstance(typemap[operand.target.name], types.Number | types.Boolean | types.Array):
                named = ir.Var(block.scope, f"result.polyacc.{len(typemap)}", operand.loc)
                typemap[named.name] = typemap[operand.target.name]
                block.body[position] = ir.Assign(operand.value, named, operand.loc)
                late = ir.Assign(named, operand.target, operand.loc)
            else:
                continue
            block.body.insert(block.body.index(user), late)


def _logs(statement: Any, typemap: Any) -> bool:
    if op_of(statement) == "call":
        owner = getattr(typemap[statement.value.func.name], "this", None)
    else:
        owner = typemap[statement.target.name] if isinstance(statement, STORES) else None
    return isinstance(statement, ir.Print) or isinstance(
        owner, types.List | types.ListType | types.DictType | types.Set
    )


def _name_arm(block: Any, label: int, typemap: Any) -> None:
    """Make a statement of the array in one arm of a conditional expression, which a region can then yield.

    x = np.zeros(n) if keep else None   ->   if keep: result = np.zeros(n); x = result
    """
    for position, each in enumerate(block.body):
        if isinstance(each, ir.Assign) and isinstance(each.value, ir.Var) and not is_in_try(block):
            kind, merged = typemap[each.value.name], typemap[each.target.name]
            if _is_temporary(each.value.name) and isinstance(kind, types.Array) and isinstance(merged, types.Optional):
                named = ir.Var(block.scope, f"result.polyacc.{label}.{len(typemap)}", each.loc)
                typemap[named.name] = kind
                naming = ir.Assign(each.value, named, each.loc), ir.Assign(named, each.target, each.loc)
                block.body[position : position + 1] = naming
                return


def _name_lists(block: Any, typemap: Any) -> None:
    """Make the list of a comprehension first, in a statement of its own, so that a region can append to it."""
    made = []
    for position, each in enumerate(block.body if not is_in_try(block) else ()):
        is_empty = op_of(each) == "build_list" and not each.value.items
        if is_empty and _is_temporary(each.target.name) and is_growable(type := typemap[each.target.name]):
            named = ir.Var(block.scope, f"list.polyacc.{len(typemap)}", each.loc)
            typemap[named.name] = type
            made.append(ir.Assign(each.value, named, each.loc))
            block.body[position] = ir.Assign(named, each.target, each.loc)
    arguments = (k for k, each in enumerate(block.body) if isinstance(getattr(each, "value", None), ir.Arg))
    first = max(arguments, default=-1) + 1
    block.body[first:first] = made


def _name_sizes(block: Any, typemap: Any, work: Workload) -> None:
    """Make a statement of a size that comes from an array, so that a region can begin with the allocation.

    out = np.empty(start[-1])   ->   size = start[-1]; out = np.empty(size)
    """

    def behind(statement: Any) -> list[Any]:
        """The statement, after those that compute its operands."""
        found, needed = [statement], {variable.name for variable in statement.list_vars()}
        for each in reversed(block.body[: block.body.index(statement)]):
            if isinstance(each, ir.Assign) and _is_temporary(each.target.name) and each.target.name in needed:
                found.insert(0, each)
                needed |= {variable.name for variable in each.list_vars()}
        return found

    def is_size(each: Any) -> bool:
        is_element = op_of(each) in SUBSCRIPTS and isinstance(typemap[each.value.value.name], types.Array)
        return isinstance(typemap[each.target.name], types.Integer) and (is_element or work.of(each) is Work.HEAVY)

    for making in [each for each in block.body if work.of(each) is Work.MAKING and not is_in_try(block)]:
        tree = behind(making)
        first = block.body.index(tree[0])
        if block.body[first : first + len(tree)] != tree:
            continue
        sizes = [each for each in tree[:-1] if is_size(each)]
        moved: list[Any] = []
        for size in (each for each in sizes if not any(each in behind(other)[:-1] for other in sizes)):
            named = ir.Var(block.scope, f"size.polyacc.{len(typemap)}", size.loc)
            typemap[named.name] = typemap[size.target.name]
            *operands, _ = behind(size)
            moved += (*operands, ir.Assign(size.value, named, size.loc))
            tree = [ir.Assign(named, size.target, size.loc) if e is size else e for e in tree if e not in operands]
        block.body[first : block.body.index(making) + 1] = [*moved, *tree]


def pending_temporaries(live: set[str], typemap: Any) -> list[str]:
    """The other parts of the expression around a call. They need names, as no region begins within an expression."""
    return sorted(name for name in live if _is_intermediate(name, typemap))


def _is_intermediate(name: str, typemap: Any) -> bool:
    return _is_temporary(name) and not isinstance(typemap[name], types.IteratorType)


def _is_temporary(name: str) -> bool:
    """What numba keeps for the end of a `with parallel_chunksize(...)` lives across statements like a variable."""
    return not user_name(name) and not name.startswith(("$save_pc", "$spc"))


def merge_blocks(blocks: dict[int, Any], longest: float = math.inf) -> dict[int, Any]:
    """Join the blocks that only follow one another, and number them in the order of their lowering."""
    flow = control_flow(blocks)
    merged = {label: blocks[label] for label in flow.order}
    for label in flow.order:
        while label in merged and isinstance(end := merged[label].terminator, ir.Jump):
            if len(flow.predecessors[end.target]) > 1 or is_in_try(merged[end.target]):
                break
            if len(merged[label].body) > longest:
                break
            merged[label].body[-1:] = merged.pop(end.target).body
    numbers = {label: k for k, label in enumerate(merged)}
    for block in merged.values():
        retarget(block, numbers)
    ir_utils._the_max_label.update(len(numbers))
    return {numbers[label]: block for label, block in merged.items()}


class Structure:
    def __init__(self, blocks: dict[int, Any], typemap: Any) -> None:
        self.blocks = blocks
        self.flow = control_flow(blocks)
        self.live = liveness(blocks)
        self.raising = raising_blocks(blocks)
        self._typemap = typemap

    def statements(self, labels: Iterable[int]) -> Iterator[Any]:
        for label in sorted(labels, key=self.flow.rank.__getitem__):
            yield from self.blocks[label].body

    def loops(self, piece: Piece) -> list[int]:
        return [header for header in self.flow.loops if header in piece.blocks]

    def chains(self, within: frozenset[int], first: int) -> Iterator[list[Piece]]:
        """The longest chains of pieces that start after `first` among the blocks `within`."""
        covered = {first, *self.raising}
        for label in self.flow.order:
            chain: list[Piece] = []
            while label in within and label not in covered and (piece := self._piece(label, within)):
                if chain and not set(self.flow.predecessors[label]) <= chain[-1].blocks | piece.blocks:
                    break
                chain.append(piece)
                covered |= piece.blocks
                label = piece.exit
            if chain:
                yield chain

    def is_between_statements(self, label: int, arriving_from: set[int]) -> bool:
        """No temporary is live there, except the iterators of loops that are already running."""
        temporaries = [name for name in self.live[label] if _is_temporary(name)]
        running = [
            header
            for header, loop in self.flow.loops.items()
            if label in loop and any(self.blocks[header].find_exprs("iternext"))
            if header != label or (not loop.isdisjoint(arriving_from) and header not in arriving_from)
        ]
        return len(temporaries) <= len(running) and not any(_is_intermediate(n, self._typemap) for n in temporaries)

    def _piece(self, entry: int, within: frozenset[int]) -> Piece | None:
        """Take in blocks, each loop as a whole, until all ways meet at the start of a statement."""
        if not self.is_between_statements(entry, set()):
            return None
        inside: set[int] = set()
        taken = entry
        while True:
            inside |= self.flow.loops.get(taken, {taken})
            targets = ways_out(self.blocks, inside, self.raising)
            if any(isinstance(self.blocks[label].terminator, ir.Return) for label in inside) or not targets:
                return None
            if len(targets) == 1 and self.is_between_statements(only := min(targets), inside):
                return Piece(entry, frozenset(inside), only)
            ready = [
                label
                for label in targets & within
                if set(self.flow.predecessors[label]) <= inside | self.flow.loops.get(label, set())
                and self.flow.rank[label] > self.flow.rank[entry]
            ]
            if not ready:
                return None
            taken = min(ready, key=self.flow.rank.__getitem__)
