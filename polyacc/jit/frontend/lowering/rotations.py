"""Loops in which some array variables only change places, as in `old, new = new, old`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from numba.core import ir, types

from ....scop.flow import Flow
from .blocks import assignments, control_flow, dominates, liveness, raising_blocks
from .iteration import Counted
from .markers import Int, Markers
from .scalars import Code

TURNS = "turns"
"""The label of the counter that `jit/frontend/swaps.py` gives such a loop."""
LONGEST_PERIOD = 3
"""A wave equation has three buffers."""


@dataclass(frozen=True)
class Rotation:
    sources: Mapping[str, str]
    """For each variable, the one whose array it has after an iteration."""
    period: int
    latch: int
    counter: str | None
    """The variable that counts the iterations, once the code after the loop gets the names from that."""
    exits: Mapping[tuple[int, int], Mapping[str, str | None]]
    """For each way out, the variables that have got another array by then, with its name as the iteration began."""

    @contextmanager
    def unrolled(self, markers: Markers, over: Counted, name: str) -> Iterator[tuple[list[Int], Any]]:
        """A loop over whole periods. Gives the iterations in one, and the block that skips the rest of them."""
        builder, counter = markers.builder, markers.counter(markers.int(0))
        header, body, latch, done = (builder.append_basic_block() for _ in range(4))
        periods = (over.stop - over.start + (self.period - 1)) // self.period
        builder.branch(header)
        builder.position_at_end(header)
        position, running = markers.advance(counter, periods, name)
        builder.cbranch(running, body, done)
        builder.position_at_end(body)
        yield [position * self.period + turn for turn in range(self.period)], latch
        builder.branch(latch)
        builder.position_at_end(latch)
        builder.branch(header)
        builder.position_at_end(done)


def rotation_of(code: Code, flow: Flow[int], header: int) -> Rotation | None:
    """For a loop that swaps in each iteration."""
    loop, blocks = flow.loops[header], code.blocks
    changed = {
        each.target.name for label in loop for each in blocks[label].find_insts(ir.Assign) if _copies(code, each)
    }
    latch, *others = (label for label in flow.predecessors[header] if label in loop)
    if not changed or others:
        return None
    staying, exits = loop | raising_blocks(blocks), dict[tuple[int, int], Mapping[str, str | None]]()
    names = sorted(changed & liveness(blocks)[header])
    has: dict[str, str | None] = {name: name for name in names}
    inner = set().union(*(each for each in flow.loops.values() if each < loop))
    for label in (each for each in flow.order if each in loop):
        for each in blocks[label].find_insts(ir.Assign):
            if each.target.name in changed:
                is_sure = _copies(code, each) and label not in inner and dominates(flow, label, latch)
                if each.target.name in names and not is_sure:
                    return None
                has[each.target.name] = has.get(each.value.name) if is_sure else None
        exits |= {(label, target): dict(has) for target in flow.successors[label] if target not in staying}
    sources = {name: source for name in names if (source := has[name]) and source != name}
    if not sources or sorted(sources.values()) != sorted(sources) or len({code.typemap[n] for n in sources}) > 1:
        return None
    period = next((k for k in range(2, LONGEST_PERIOD + 1) if _comes_back(sources, k)), 0)
    targets = (each.target.name for each in assignments({label: blocks[label] for label in loop - inner}))
    return Rotation(sources, period, latch, next(filter(_is_counter, targets), None), exits) if period else None


def counted_rotations(code: Code) -> dict[int, Rotation]:
    """By the headers of their loops."""
    if not any(map(_is_counter, code.typemap)):
        return {}
    flow = control_flow(code.blocks)
    found = {header: rotation_of(code, flow, header) for header in flow.loops}
    return {header: rotation for header, rotation in found.items() if rotation and rotation.counter}


def _is_counter(variable: str) -> bool:
    return variable.startswith(f"{TURNS}.polyacc")


def _copies(code: Code, assignment: ir.Assign) -> bool:
    return isinstance(assignment.value, ir.Var) and code.typemap[assignment.target.name].__class__ is types.Array


def _comes_back(sources: Mapping[str, str], turns: int) -> bool:
    has = dict(sources)
    for _ in range(turns - 1):
        has = {name: sources[source] for name, source in has.items()}
    return all(name == source for name, source in has.items())
