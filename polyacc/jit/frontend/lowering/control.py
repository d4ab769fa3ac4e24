"""Lower the control flow of typed numba IR: its blocks, branches and loops, some of which are unrolled."""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from numba.core import ir, types

from ....scop.flow import Flow
from . import blocks
from .blocks import STORES, dominates, is_in_try, liveness, loop_line, op_of, raising_blocks
from .iteration import Counted, Iterable
from .markers import Int, Markers
from .pranges import threaded_loops
from .rotations import Rotation, counted_rotations
from .samples import Samples
from .scalars import Code, is_plain
from .subscripts import Subscripting
from .unrolling import MOST_COPIES, Picks
from .values import Typed
from .variables import ConstantArray, loop_variables

RESULT = "$result"


@dataclass(frozen=True)
class LoopIterator:
    over: Iterable
    counter: Any
    """Of the outermost loop."""


@dataclass(frozen=True)
class _Walk:
    """The blocks that are being lowered."""

    flow: Flow[int]
    leaving: Sequence[int]
    end: Any
    is_outermost: bool
    """Whether no loop of a caller is around them."""


class BlockLowering(Subscripting):
    """A subclass lowers the statements."""

    def __init__(self, markers: Markers, code: Code, constant_array: ConstantArray, depth: int = 0) -> None:
        super().__init__(markers, code, constant_array)
        self.code = code
        self._depth = depth

    def _lower_statement(self, statement: Any) -> None:
        raise NotImplementedError

    @property
    def is_helper(self) -> bool:
        return self._depth > 0

    @cached_property
    def _live(self) -> dict[int, set[str]]:
        return liveness(self.code.blocks)

    @cached_property
    def _picks(self) -> Picks:
        return Picks(self.code)

    @cached_property
    def _rotations(self) -> dict[int, Rotation]:
        return counted_rotations(self.code)

    @cached_property
    def _threaded(self) -> set[int]:
        return threaded_loops(self.code)

    def lower_blocks(self, entry: int, labels: Set[int]) -> None:
        """Lower the blocks `labels`. Afterwards the builder stands where they jump out or return."""
        raising = raising_blocks(self.code.blocks)
        inside = labels - raising
        raising -= blocks.ways_out(self.code.blocks, labels, raising)
        if guarded := [self.code.blocks[label] for label in sorted(inside) if is_in_try(self.code.blocks[label])]:
            self._locate(guarded[0].terminator)
            raise self.markers.unsupported("`try` has to run on the host. Test for the error with an `if` instead")
        end, trap = self.builder.append_basic_block(), self.builder.append_basic_block()
        targets = dict.fromkeys(self.code.blocks, end) | dict.fromkeys(raising, trap)
        targets |= {label: self.builder.append_basic_block() for label in sorted(inside)}
        self.builder.branch(targets[entry])
        self.builder.position_at_end(trap)
        self.markers.trap()
        successors = {label: self.code.blocks[label].terminator.get_targets() for label in inside}
        flow = Flow(entry, {label: [t for t in found if t in inside] for label, found in successors.items()})
        outermost, leaving = not self.markers.in_loop, blocks.leaving_blocks(successors, inside, raising)
        self._lower_each(flow.order, _Walk(flow, leaving, end, outermost), targets)
        self.markers.in_loop = not outermost
        for label in inside - set(flow.order):
            self.builder.position_at_end(targets[label])
            self.builder.unreachable()
        self.builder.position_at_end(end)

    def _lower_each(self, labels: Sequence[int], walk: _Walk, targets: dict[int, Any]) -> None:
        flow, unrolled = walk.flow, set[int]()
        for label in (label for label in labels if label not in unrolled):
            self.builder.position_at_end(targets[label])
            if copies := self._copies(label):
                unrolled |= flow.loops.get(label, set())
                self._unroll(label, copies, walk, targets)
            elif label in self._rotations and not any(self.code.blocks[label].find_exprs("iternext")):
                unrolled |= flow.loops[label]
                with self.rotating(self._rotations[label].sources):
                    self._lower_copies(label, range(self._rotations[label].period), walk, targets)
                self.builder.branch(targets[label])
            elif label in self._rotations and isinstance(self._iterator(label).over, Counted):
                unrolled |= flow.loops[label]
                self._rotate(label, self._rotations[label], walk, targets)
            else:
                self._lower_block(label, walk, targets)

    def _copies(self, label: int) -> int | None:
        """If the block is the header of a loop that is to be unrolled, how often that is expected to run at most."""
        fetch = next(self.code.blocks[label].find_exprs("iternext"), None)
        iterator = fetch and self._bound.get(fetch.value.name)
        if not fetch or not iterator or not isinstance(over := iterator.over, Counted):
            return None
        copies = over.copies or self._picks.iterators.get(fetch.value.name)
        if copies is not None and 1 <= (count := Samples(self.markers).of(over.stop - over.start)) <= MOST_COPIES:
            return int(count)
        return copies if copies and copies <= MOST_COPIES else None

    def _iterator(self, header: int) -> Any:
        return self.loadvar(next(self.code.blocks[header].find_exprs("iternext")).value.name)

    def _unroll(self, header: int, copies: int, walk: _Walk, targets: dict[int, Any]) -> None:
        over = self._iterator(header).over
        self._lower_copies(header, range(copies), walk, targets)
        self.markers.trap_if(over.start + copies < over.stop)
        self._leave(header, targets)

    def _rotate(self, header: int, rotation: Rotation, walk: _Walk, targets: dict[int, Any]) -> None:
        block, over = self.code.blocks[header], self._iterator(header).over
        self._locate(block.terminator, always=True)
        name, *_ = loop_variables([*block.body, *self.code.blocks[block.terminator.truebr].body]) or ["_"]
        with self.rotating(rotation.sources), rotation.unrolled(self.markers, over, name) as (copies, latch):
            self._lower_copies(header, copies, walk, targets | {block.terminator.falsebr: latch})
        self.storevar((over.stop > over.start).choose(over.stop - over.start, 0).value, str(rotation.counter))
        self._leave(header, targets)

    def _leave(self, header: int, targets: dict[int, Any]) -> None:
        """After the last copy. With a `break`, the header gives later code its variables, and so it runs once more."""
        block = self.code.blocks[header]
        done = block.terminator.falsebr
        for statement in block.find_insts(ir.Assign):
            if statement.target.name in self._live[done]:
                self._lower_statement(statement)
        self.builder.branch(targets[done])

    def _lower_copies(self, header: int, copies: Sequence[int | Int], walk: _Walk, targets: dict[int, Any]) -> None:
        """Each copy tests whether the loop has ended, and binds the arrays of the body anew."""
        loop = walk.flow.loops.get(header, {header})
        body = [label for label in walk.flow.order if label in loop and label != header]
        exits = {target for label in loop for target in self.code.blocks[label].terminator.get_targets()} - loop
        for copy in copies:
            following = self.builder.append_basic_block()
            own = targets | {label: self.builder.append_basic_block() for label in body}
            with self.scope(set().union(*(self._live[label] for label in (header, *exits)))):
                self._lower_block(header, walk, own, copy)
                self._lower_each(body, walk, own | {header: following})
            self.builder.position_at_end(following)
        for label in body:
            self.builder.function.blocks.remove(targets[label])

    def _lower_block(self, label: int, walk: _Walk, targets: dict[int, Any], copy: int | Int | None = None) -> None:
        """`copy` is the iteration of an unrolled loop whose header this is."""
        block, self.label, flow = self.code.blocks[label], label, walk.flow
        repeats = any(label in loop for loop in flow.loops.values())
        self.markers.in_loop = not walk.is_outermost or repeats
        if walk.is_outermost and label in flow.loops:
            self.may_converge = blocks.can_end_early(self.code.blocks, flow, label)
        self.runs_once = not repeats and all(dominates(flow, label, last) for last in walk.leaving if last in flow.rank)
        *statements, terminator = (
            s for s in block.body if not isinstance(s, ir.Del) and type(s).__name__ != "PopBlock"
        )
        own = (statement for statement in statements if not blocks.is_copy(statement))
        if label in flow.loops and not self.is_helper and not any(block.find_exprs("iternext")):
            self.markers.mark_line(loop_line(self.code.blocks, flow, label))  # the first mark is the loop's
        self._locate(next(own, terminator), always=True)
        if any(block.find_exprs("iternext")):
            targets[label] = self._lower_loop_header(statements, terminator, targets, copy)
            return
        for k, statement in enumerate(statements):
            if isinstance(statement, STORES | ir.SetAttr):  # as the first of `u[:], v[:] = u + v, u - v`
                self.evaluate_now(variable.name for later in statements[k + 1 :] for variable in later.list_vars())
            self._lower_statement(statement)
        if self.moves and [flow.predecessors.get(target) for target in terminator.get_targets()] != [[label]]:
            live = set().union(*(self._live[target] for target in terminator.get_targets()))
            self.complete_moves(live, flow)
        if isinstance(terminator, ir.Jump):
            self.builder.branch(targets[terminator.target])
        elif isinstance(terminator, ir.Branch):
            value, type_ = self.typed(terminator.cond)
            if not is_plain(type_):
                raise self.unsupported_value(terminator.cond.name, type_)
            condition = self.convert(value, type_, types.boolean)
            self.builder.cbranch(condition, targets[terminator.truebr], targets[terminator.falsebr])
        elif isinstance(terminator, ir.Return):
            self.storevar(self.cast(self.typed(terminator.value), self.typeof(RESULT)), RESULT)
            self.builder.branch(walk.end)
        else:
            raise self.markers.unsupported("this kind of statement is not offloaded")

    def _lower_loop_header(
        self, statements: list[Any], branch: Any, targets: dict[int, Any], copy: int | Int | None
    ) -> Any:
        """Returns the block where the next iteration starts.

        The item is fetched only once the test has passed, because fetching may read memory.
        """
        fetching: list[Any] = []
        for statement in statements:
            op = op_of(statement)
            if op == "iternext":
                iterator = self.loadvar(statement.value.value.name)
            elif op == "pair_first" or any(v.name == s.target.name for s in fetching for v in statement.list_vars()):
                fetching.append(statement)
            elif op != "pair_second":
                self._lower_statement(statement)
        names = [""] if self.code.is_routine else loop_variables([*fetching, *self.code.blocks[branch.truebr].body])
        done = targets[branch.falsebr]
        item, header = self._advance(iterator, names, done) if copy is None else self._step(iterator, copy, done)
        for statement in fetching[:1]:
            self.storevar(self.cast(item, self.typeof(statement.target.name)), statement.target.name)
        for statement in fetching[1:]:
            self._lower_statement(statement)
        self.builder.branch(targets[branch.truebr])
        return header

    def _advance(self, iterator: LoopIterator, names: list[str], done: Any) -> tuple[Typed, Any]:
        """Open the loops of an iterator. Returns its item, and the header of the innermost."""
        builder, markers, over = self.builder, self.markers, iterator.over
        stops = [over.stop] if isinstance(over, Counted) else over.shape
        counter, position, is_promised = iterator.counter, [], self.label in self._threaded
        for k, stop in enumerate(stops):
            if k:
                counter = markers.counter(markers.int(0))
                builder.branch(inner := builder.append_basic_block())
                builder.position_at_end(inner)
            header, body = builder.block, builder.append_basic_block()
            offset, running = markers.advance(
                counter, stop, names[min(k, len(names) - 1)] if names else "_", is_promised
            )
            builder.cbranch(running, body, done)
            builder.position_at_end(body)
            position.append(offset)
            done = header
        return over.item(position[0]) if isinstance(over, Counted) else over.item(position), header

    def _step(self, iterator: LoopIterator, copy: int | Int, done: Any) -> tuple[Typed, Any]:
        """The same for one iteration of an unrolled loop."""
        over, header, body = iterator.over, self.builder.block, self.builder.append_basic_block()
        assert isinstance(over, Counted)
        self.builder.cbranch((over.start + copy < over.stop).value, body, done)
        self.builder.position_at_end(body)
        return over.item(over.start + copy), header

    def _locate(self, statement: Any, always: bool = False) -> None:
        """Lines are those of the decorated function: all of a helper counts as the line of its call."""
        self.loc = statement.loc
        if self._depth == 0 and (always or statement.loc.line != self.markers.line):
            self.markers.mark_line(statement.loc.line)
