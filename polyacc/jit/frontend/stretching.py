"""Strip-mine a loop that draws from a stream, so that its random numbers take a bounded amount of memory.

    for i in range(a, b): body   ->   while True:
                                          end = stretch(a, b); r = range(a, end); a = end
                                          for i in r: body
                                          if a >= b: break

The region is one stretch. It knows how much an iteration draws, and chooses `end` by that.
"""

from __future__ import annotations

import operator
from typing import Any

import numba
from numba.core import ir, types

from .cfg import Piece, Structure, add_block, retarget
from .lowering.blocks import op_of
from .lowering.draws import stretch
from .lowering.pranges import threaded_loops
from .lowering.scalars import Code
from .typed_ir import Statements


def in_stretches(code: Code, structure: Structure, piece: Piece) -> Piece | None:
    """Changes the blocks, if the piece is a loop over a range with a step of 1. Returns the piece of one stretch."""
    loops, flow = structure.loops(piece), structure.flow
    if not loops or loops[0] in threaded_loops(code):
        return None
    header, loop = loops[0], flow.loops[loops[0]]
    before = sorted(
        flow.reaching([header], stop=piece.entry) & piece.blocks - loop | {piece.entry}, key=flow.rank.__getitem__
    )
    leaving = [label for label in loop if set(flow.successors[label]) - loop - structure.raising]
    chain = _iteration([each for label in before for each in code.blocks[label].body], code, header)
    is_straight = all(len(flow.successors[label]) == 1 for label in before)
    if not chain or not is_straight or leaving != [header] or not all(each in loop for each in loops):
        return None
    *taken, call = chain
    setup, start, end = (Statements(code, call.loc) for _ in range(3))
    ends = call.value.args if len(call.value.args) == 2 else [setup.constant(0), *call.value.args]
    first, stop = (
        setup.assign(setup.variable(types.int64, name), each)
        for name, each in zip(("start", "stop"), ends, strict=True)
    )
    part = start.call(range, first, last := start.call(stretch, first, stop))
    start.assign(first, last)
    start.assign(call.target, part)
    for block in (code.blocks[label] for label in before):
        replaced = (setup.body if each is call else [each] for each in block.body if not any(each is t for t in taken))
        block.body = [each for group in replaced for each in group]
    entry = add_block(code.blocks, *start.body, *reversed(taken), ir.Jump(header, call.loc))
    again, done = add_block(code.blocks, ir.Jump(entry, call.loc)), code.blocks[header].terminator.falsebr
    goes_on = end.call(operator.lt, first, stop)
    latch = add_block(code.blocks, *end.body, ir.Branch(goes_on, again, done, call.loc))
    retarget(code.blocks[before[-1]], {header: again})
    retarget(code.blocks[header], {done: latch})
    return Piece(entry, frozenset({entry, *loop}), latch)


def _iteration(statements: list[Any], code: Code, header: int) -> list[Any]:
    """Those that make the iterator of the loop, from the last back to the call of `range`. Empty if there is none."""
    fetch, chain = next(code.blocks[header].find_exprs("iternext"), None), []
    name = fetch.value.name if fetch else None
    for each in reversed(statements):
        if isinstance(each, ir.Assign) and each.target.name == name:
            chain.append(each)
            if not isinstance(each.value, ir.Var) and op_of(each) != "getiter":
                break
            name = (each.value if isinstance(each.value, ir.Var) else each.value.value).name
    if not chain or op_of(call := chain[-1]) != "call" or not all(each.target.is_temp for each in chain):
        return []
    is_range = getattr(code.typemap[call.value.func.name], "typing_key", None) in (range, numba.prange)
    is_plain = code.typemap[call.target.name] == types.range_state64_type and len(call.value.args) in (1, 2)
    return chain if is_range and is_plain and not call.value.vararg else []
