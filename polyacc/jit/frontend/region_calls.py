"""Host code for the call of a region.

    if not (is_tiny(sizes) and the call has no patience):
        if sizes(frame) and (place := where(frame)) and allocate(frame) and run(frame, place): (True, *results)

If a list had too little room, the second line is done again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from llvmlite import binding
from llvmlite import ir as llvm
from numba.core import cgutils

from ...abi.table import READ, WRITE
from ...scop.expr import FALSE, TRUE, Expr
from ..call import glue
from ..call.costs import MAY_BE_LONG, THREADS
from ..call.members import Part
from ..call.regions import Region
from .asks import spans
from .entries import POINTER, call_glue, if_raised, load_field, symbol
from .frames import Frame, chooser, sizer
from .lowering.lists import is_growable
from .lowering.markers import I64
from .room import column_types, extend


class RegionCall:
    def __init__(self, host: Any, region: Region, arguments: Sequence[Any]) -> None:
        """`host` is the lowering of the function."""
        self._host, self._context, self._builder, self._entries = host, host.context, host.builder, host.entries
        self._region, self._outline, self._slot = region, region.outline, symbol(host.module, region.symbol)
        self._asks, self._lines = host.compiled.outline.asks, I64(region.line << 32 | region.line)
        self._has_patience = self._asks or not host.compiled.options.policy.is_automatic
        self._inputs = [(host.loadvar(each.name), host.typeof(each.name)) for each in arguments]
        for k in sorted({each.argument for each in self._outline.members if Part.VALUE in each.path}):
            host.ask_for(arguments[k].name, READ, self._lines)
        parameters = {k for k, each in enumerate(arguments) if each.name in host.fndesc.args}
        self._frame = Frame(host.context, host.builder, self._outline, self._inputs, parameters)

    def lower(self, type: Any) -> Any:
        """Gives a tuple of this type."""
        builder = self._builder
        result = cgutils.alloca_once_value(builder, self._context.get_value_type(type)(None))
        with self._if_considered():
            self._entries.prepare()
            self._frame.fill()
            status = self._run(type, result)
            self._frame.release()
            with if_raised(builder, status):
                self._context.call_conv.return_exc(builder)
        return builder.load(result)

    @contextmanager
    def _if_considered(self) -> Iterator[None]:
        """A tiny run in a call that is not alert takes one branch, which also leads past the asks that follow."""
        builder, entries, is_large = self._builder, self._entries, self._evaluate(~self._outline.smallness.is_tiny)
        with cgutils.if_unlikely(
            builder, builder.or_(is_large, entries.is_alert()) if self._has_patience else is_large
        ):
            is_patient = entries.is_positive(glue.Call.patience) if self._has_patience else cgutils.false_bit
            with builder.if_then(builder.or_(is_large, is_patient)):
                yield

    def _run(self, type: Any, result: Any) -> Any:
        """Gives what `polyacc_region` does, and stores the `result` if that is positive."""
        builder, frame, outline, call = self._builder, self._frame, self._outline, self._entries.call
        outcome = cgutils.alloca_once_value(builder, I64(0))
        lists = [(value, kind) for value, kind in self._inputs if is_growable(kind)]
        builder.branch(start := builder.append_basic_block("polyacc.region"))
        builder.position_at_end(start)
        with ExitStack() as conditions:

            def provided(value: Any) -> None:
                conditions.enter_context(builder.if_then(cgutils.is_not_null(builder, value)))

            if outline.yields or outline.sources.derived or outline.is_worthwhile is not TRUE:
                provided(self._call_generated("size", partial(sizer, outline=outline), frame.address))
            lacks, choice, toll = self._lacks(), self._choice(), I64(0)
            if outline.costs and outline.costs.is_serial is not FALSE:
                provided(builder.or_(cgutils.is_null(builder, lacks), self._evaluate(~outline.costs.is_serial)))
            if not self._has_patience:
                provided(choice)
            elif outline.repeats:
                toll = self._evaluate(outline.smallness.toll)
            place = call_glue(builder, "place", self._slot, call, choice, lacks, toll)
            self._entries.take_note()
            provided(place)
            if outline.yields:
                provided(frame.allocate())
            status = call_glue(builder, "region", self._entries.record, self._slot, call, frame.address, place, lacks)
            builder.store(status, outcome)
            self._entries.take_note()
            provided(builder.icmp_signed(">", status, I64(0)))
            if outline.needs:
                with cgutils.if_unlikely(builder, frame.lacked_room(outline.needs)):
                    frame.release()
                    builder.branch(start)
            frame.store_updates()
            values = frame.results([*type.types[1:], *(column_types(kind) for _, kind in lists)], outline.escapes)
            builder.store(self._context.make_tuple(builder, type, [cgutils.true_bit, *values[: len(type) - 1]]), result)
            for (value, kind), columns in zip(lists, values[len(type) - 1 :], strict=True):
                self._extend(value, kind, columns)
        return builder.load(outcome)

    def _lacks(self) -> Any:
        """Not 0 if the host could not run the region without asking, or what that makes would have to be copied."""
        if not self._asks:
            return I64(0)
        builder, call, outline = self._builder, self._entries.call, self._outline
        lacks = cgutils.alloca_once_value(builder, I64(0))
        with self._host.if_table():
            if outline.yields:
                builder.store(call_glue(builder, "follows", call), lacks)
            found = (span for value, type in self._frame.arrays for span in spans(self._context, builder, type, value))
            for buffer, span in zip(outline.source.interface.buffers, found, strict=False):
                use = I64(WRITE if buffer.name in outline.written else READ)
                builder.store(builder.or_(builder.load(lacks), call_glue(builder, "lacks", call, *span, use)), lacks)
        return builder.load(lacks)

    def _choice(self) -> Any:
        """The place that the cost model or the target gives."""
        if not (costs := self._outline.costs):
            return load_field(self._builder, self._slot, glue.Slot.place)
        write = partial(chooser, interface=self._outline.source.interface, choice=costs.choice)
        return self._call_generated("choose", write, self._frame.address, *self._circumstances().values())

    def _evaluate(self, value: Expr) -> Any:
        return self._frame.evaluate(value, self._circumstances())

    def _circumstances(self) -> dict[Expr, Any]:
        """The inputs of the cost model that are not the region's."""
        builder, manner, double = self._builder, self._entries.manner, llvm.DoubleType()
        threads = builder.select(
            manner.is_among_threads, double(1), load_field(builder, self._slot, glue.Slot.threads, double)
        )
        return {THREADS: threads, MAY_BE_LONG: manner.enters_at_once}

    def _extend(self, items: Any, type: Any, columns: Any) -> None:
        """Append to a list what the region has collected for it."""
        kinds = column_types(type)
        if self._asks:
            self._host.ask_for_value(columns, kinds, READ, self._lines)
        extend(self._context, self._builder, items, type, columns)
        self._host.decref(kinds, columns)

    def _call_generated(self, kind: str, write: Callable[[str], str], *arguments: Any) -> Any:
        """A function of a frame, whose text `write` gives for its name."""
        name, own = f"polyacc.{kind}.{self._region.symbol.removeprefix(glue.STATE)}", self._host.module
        if name not in own.globals:
            module = binding.parse_assembly(write(name))
            module.triple, module.data_layout = own.triple, own.data_layout
            self._host.library.add_llvm_module(module)
        signature = llvm.FunctionType(I64, [POINTER, *(each.type for each in arguments[1:])])
        return self._builder.call(cgutils.get_or_insert_function(own, signature, name), arguments)
