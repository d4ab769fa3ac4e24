"""What the cost model reads of the data: how many elements lie between the two ends of an array of offsets.

A slice of a sparse matrix's rows comes with all of its elements, so the sizes alone would overrate its work.
Reading is always safe. A stand-in for an array on a GPU holds zeros, and a span that is not positive counts as unknown.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterable, Mapping

from ...codegen.host import FrameValues
from ...scop.expr import ZERO, Expr, Substitution, const, input_, make, postorder
from ...scop.interface import Buffer, Interface
from ...scop.model import Scop

_OFFSETS = ("i16", "i32", "i64")


def span_of(buffer: Buffer) -> Expr:
    return input_(f"polyacc.span of {buffer.name}")


def spans_in(scop: Scop) -> dict[str, Expr]:
    """For each array that could hold offsets, an input that stands for its span."""
    if any(each.rows for each in scop.interface.buffers):  # the frame has those buffers only once the place is chosen
        return {}
    given = ((name, array.buffer) for name, array in scop.arrays.items() if name not in scop.written)
    lines = ((name, each) for name, each in given if each and each.rank == 1 and not each.is_new)
    return {name: span_of(each) for name, each in lines if each.type in _OFFSETS}


def _tables(interface: Interface, roots: Iterable[Expr]) -> dict[Expr, Buffer]:
    nodes = set(postorder(roots))
    return {span_of(each): each for each in interface.buffers if span_of(each) in nodes}


def unread(interface: Interface) -> Substitution:
    """For what has to do without the data."""
    return Substitution({span_of(each): ZERO for each in interface.buffers})


def load_spans(values: FrameValues, interface: Interface, root: Expr) -> None:
    """Write the code that gives those in `root` their values."""
    function = values.function
    for span, table in _tables(interface, [root]).items():
        slot, last = function.at_entry("alloca i64"), table.address + (table.shape[0] - 1) * table.strides[0]
        function.do(f"store i64 0, ptr {slot}")
        with function.when(values.value(table.shape[0] > 0)), values.scope():
            ends = (function.let(f"inttoptr {values.typed(each)} to ptr") for each in (last, table.address))
            stop, start = (function.let(f"load {table.type}, ptr {each}, align 1") for each in ends)
            length = function.let(f"sub {table.type} {stop}, {start}")
            wide = length if table.type == "i64" else function.let(f"sext {table.type} {length} to i64")
            function.do(f"store i64 {wide}, ptr {slot}")
        values.bind(span, function.let(f"load i64, ptr {slot}"))


def read_spans(interface: Interface, roots: Iterable[Expr], known: Mapping[Expr, Expr]) -> dict[Expr, Expr]:
    """The same for a call that is not made. `known` has the addresses of those arrays that exist."""
    spans = {}
    for span, table in _tables(interface, roots).items():
        spans[span] = ZERO
        if table.address in known and known[table.shape[0]].value:
            address, extent, stride = (known[each].value for each in table.placement)
            ends = (ctypes.string_at(address + k * stride, table.itemsize) for k in (extent - 1, 0))
            stop, start = (int.from_bytes(each, sys.byteorder) for each in ends)
            spans[span] = make("sext", "i64", const(stop - start, table.type))
    return spans
