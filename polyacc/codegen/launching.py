"""The way into a device's host program: find the buffers in the table, queue the region, and fetch its results."""

from __future__ import annotations

from itertools import accumulate

from ..abi.binary import BROKEN, DONE, FAILED, INTERRUPTED, NO_MEMORY, TRAPPED, Bounds, Environment, Transfer
from ..abi.layouts import expand
from ..abi.table import DRIVER, ELEMENTS_PER_LAUNCH, MOST_GPUS, Row, Table
from ..ppcg.plan.nodes import Plan
from ..scop.expr import FALSE, ZERO, Expr, any_of, ceil_div, const, input_, maximum, minimum, select
from ..scop.interface import Buffer
from ..scop.memory import is_empty, stretch
from .host import TableWriter, byte_size, temporaries
from .text import Module

_ALIGNMENT = 256
_MOST_BYTES = 2**56
"""No allocation can meet it, and a sum of some does not wrap."""
_SAVES = input_("table.saves", "i1")
_QUEUE = "@queue(ptr {}, ptr {}, ptr %table, ptr {}, ptr {})"

_TRANSLATE = """
; The device's address for an array of which a region reads and writes these bytes, or 0 if Python has work to do first.
define internal i64 @translate(
    ptr %table, i64 %address, i64 %unit, i64 %read, i64 %read.size, i64 %write, i64 %write.size) {
entry:
  br label %test
test:
  %k = phi i64 [ 0, %entry ], [ %next, %look ]
  %more = icmp slt i64 %k, %table->count
  br i1 %more, label %look, label %absent
look:
  %row = getelementptr %Row, ptr %table->rows, i64 %k
  %next = add i64 %k, 1
  %inside = call i1 @within(i64 %address, i64 1, i64 %row->start, i64 %row->stop)
  %readable = call i1 @within(i64 %read, i64 %read.size, i64 %row->valid_start, i64 %row->valid_stop)
  %writable = call i1 @within(i64 %write, i64 %write.size, i64 %row->dirty_start, i64 %row->dirty_stop)
  %offset = urem i64 %row->shift, %unit
  %aligned = icmp eq i64 %offset, 0
  %usable = and i1 %readable, %writable
  %placed = and i1 %inside, %aligned
  %fits = and i1 %usable, %placed
  br i1 %fits, label %found, label %test
found:
  %theirs = add i64 %address, %row->shift
  ret i64 %theirs
absent:
  ret i64 0
}

define internal i1 @within(i64 %first, i64 %size, i64 %start, i64 %stop) {
  %end = add i64 %first, %size
  %low = icmp uge i64 %first, %start
  %high = icmp ule i64 %end, %stop
  %inside = and i1 %low, %high
  %empty = icmp eq i64 %size, 0
  %result = or i1 %inside, %empty
  ret i1 %result
}
"""


def write_launching(module: Module, plan: Plan) -> None:
    """Adds `enter` and `queue`, and `kernels`, which the runtime points at the kernels' handles on each GPU."""
    module.add(f"@kernels = global [{MOST_GPUS + 1} x ptr] zeroinitializer")
    module.add(expand(_TRANSLATE, table=Table, row=Row))
    _Entry(module, plan, {}).write()
    _Queueing(module, plan, {}).write()


class _Writer(TableWriter):
    def return_if(self, condition: str, status: int) -> None:
        with self.function.when(condition):
            self.function.do(f"ret i32 {status}")
            self.function.begin(self.function.name("b"))

    def is_zero(self, value: str) -> str:
        return self.function.let(f"icmp eq i64 {value}, 0")

    def copy_inputs(self, target: str, source: str) -> None:
        size = 8 * self.plan.interface.trap_word
        self.function.call("void", "llvm.memcpy.p0.p0.i64", f"ptr {target}", f"ptr {source}", f"i64 {size}", "i1 0")

    def journal_after(self) -> str:
        """Where the journal would end with this launch in it."""
        return self.function.let(f"add i64 {self.field('journal')}, {8 * (1 + self.plan.interface.words)}")


class _Entry(_Writer):
    """`enter(frame, table)` launches if the device has all that the region uses. All else it leaves to Python."""

    def write(self) -> None:
        function, plan = self.function, self.plan
        kernels = function.load_word("ptr", "@kernels", self.field("ordinal"))
        self.return_if(function.let(f"icmp eq ptr {kernels}, null"), BROKEN)
        self.return_if(self.is_zero(self.field("is_direct")), BROKEN)
        self.return_if(function.let(f"icmp ugt i64 {self.journal_after()}, {self.field('journal_end')}"), BROKEN)
        self.return_if(self.value(any_of(assumption.broken for assumption in plan.assumptions)), BROKEN)
        self.copy_inputs(theirs := function.at_entry(f"alloca [{plan.interface.words} x i64]"), "%frame")
        for transfer in plan.transfers:
            with function.when(self.value(~is_empty(transfer.buffer))), self.scope():
                address = self._translate(transfer)
                function.store_word(f"i64 {address}", theirs, plan.interface.word[transfer.buffer.address])
        self.write_outputs()
        status = function.let("call i32 " + _QUEUE.format(theirs, "%frame", "%table", kernels))
        function.do(f"ret i32 {status}")
        function.define("i32 @enter(ptr %frame, ptr %table)")

    def _translate(self, transfer: Transfer) -> str:
        buffer = transfer.buffer
        writes = _bytes_around(buffer, transfer.changed) if transfer.written else (ZERO, ZERO)
        query = (buffer.address, const(buffer.unit), *_bytes_around(buffer, transfer.needed), *writes)
        address = self.function.let(f"call i64 @translate(ptr %table, {', '.join(map(self.typed, query))})")
        self.return_if(self.is_zero(address), BROKEN)
        return address


class _Queueing(_Writer):
    """`queue(frame, results, table, launching, kernels)`. `frame` has the device's addresses, `results` the host's.

        clear status; check; fetch status; wait; if not trapped: run
        clear status; save what may change; run; fetch status; wait; if trapped: restore; else: add to the journal

    Only a region that can trap checks first or saves, and only if there is no journal from which to recompute it.
    Only one that can still trap or has results for the host waits for its kernels.
    """

    def outside(self, node: Expr) -> str | None:
        return self.is_zero(self.field("journal")) if node is _SAVES else super().outside(node)

    def write(self) -> None:
        function, plan = self.function, self.plan
        status_bytes = 8 * plan.status_words
        spoilable = [_bytes_around(each.buffer, each.changed) for each in plan.spoilable]
        prechecks = _SAVES & plan.prechecks
        changes = [(start, select(_SAVES & ~prechecks, size, ZERO)) for start, size in spoilable]
        sizes = [const(status_bytes), *map(byte_size, temporaries(plan).values())]
        status, *places = self._share_scratch([*sizes, *(size for _, size in changes)])
        saved = [
            (self.value(start), self.value(size), copy)
            for (start, size), copy in zip(changes, places[len(sizes) - 1 :], strict=True)
        ]
        self._stream = f"ptr {self.field('stream', 'ptr')}"
        self.return_if(self._has_failed("cuCtxPushCurrent", f"ptr {self.field('context', 'ptr')}"), FAILED)
        if prechecks is not FALSE:
            with self._guarded((prechecks,)):
                self._clear(status, status_bytes)
                self.fail_if(self._run(status, places[: len(sizes) - 1], checking=True), INTERRUPTED)
                self.fail_if(self._has_trapped(self._fetch(status, 8)), TRAPPED)
        self._add_to_torn(1)
        with self._guarded((~prechecks,)):
            self._clear(status, status_bytes)
        for start, size, copy in saved:
            self._copy(copy, start, size)
        interrupted = self._run(status, places[: len(sizes) - 1])
        if plan.may_trap or None in plan.outputs:
            with self._guarded(() if None in plan.outputs else (~prechecks,)):
                self._finish(self._fetch(status, 8 + 8 * len(plan.outputs)), saved, interrupted)
        self._add_to_torn(-1)
        self.fail_if(interrupted, INTERRUPTED)
        self._record()
        result = self.arrive()
        self.driver("cuCtxPopCurrent", f"ptr {function.at_entry('alloca ptr')}")
        function.do(f"ret i32 {result}")
        function.define("i32 " + _QUEUE.format("%frame", "%results", "%launching", "%kernels"))

    def _finish(self, fetched: str, saved: list[tuple[str, str, str]], interrupted: str) -> None:
        """Take back the work of a region that has trapped, or else hand on its results."""
        function, plan = self.function, self.plan
        with function.when(self._has_trapped(fetched)), self.scope():
            for start, size, copy in saved:
                self._copy(start, copy, size)
            self._add_to_torn(self.value(select(_SAVES, const(-1), ZERO)))
            self.fail_if("true", function.let(f"select i1 {interrupted}, i32 {INTERRUPTED}, i32 {TRAPPED}"))
        for k in (k for k, value in enumerate(plan.outputs) if value is None):
            value = function.load_word("i64", fetched, 1 + k)
            function.store_word(f"i64 {value}", "%results", plan.interface.trap_word + 1 + k)

    def _has_trapped(self, fetched: str) -> str:
        return self.function.let(f"icmp ne i64 {self.function.load_word('i64', fetched, 0)}, 0")

    def _add_to_torn(self, change: int | str) -> None:
        self.set_field("is_torn", self.function.let(f"add i64 {self.field('is_torn')}, {change}"))

    def _record(self) -> None:
        function, record = self.function, self.field("journal", "ptr")
        self.set_field("elements", ELEMENTS_PER_LAUNCH)
        with function.when(function.let(f"icmp ne ptr {record}, null")):
            function.store_word("ptr @kernels", record, 0)
            self.copy_inputs(function.word(record, 1), "%results")
            self.set_field("journal", self.journal_after())

    def _share_scratch(self, sizes: list[Expr]) -> list[str]:
        """An address for each size. If the table has too little, the function returns before it has done anything."""
        function = self.function
        padded = (ceil_div(minimum(maximum(size, 0), _MOST_BYTES), _ALIGNMENT) * _ALIGNMENT for size in sizes)
        *offsets, wanted = map(self.value, accumulate(padded, initial=ZERO))
        self.set_field("wanted", wanted)
        self.return_if(function.let(f"icmp ugt i64 {wanted}, {self.field('capacity')}"), NO_MEMORY)
        return [function.let(f"add i64 {self.field('scratch')}, {offset}") for offset in offsets]

    def _run(self, status: str, temporaries: list[str], checking: bool = False) -> str:
        """Returns whether a signal handler has raised. What was queued after a trap is taken back even so."""
        function = self.function
        fixed = [function.load_word("i64", "%launching", k) for k in range(Environment.STATUS)]
        kernels = [function.load_word("i64", "%kernels", k) for k in range(len(self.plan.kernels))]
        words = [*fixed, status, *kernels, *temporaries]
        environment = function.at_entry(f"alloca [{len(words)} x i64]")
        for position, value in enumerate(words):
            function.store_word(f"i64 {value}", environment, position)
        mode = "" if self.plan.prechecks is FALSE else f", i1 {int(checking)}"
        result = function.let(f"call i32 @run(ptr %frame, ptr {environment}, ptr %table{mode})")
        interrupted = function.let(f"icmp eq i32 {result}, {INTERRUPTED}")
        self.fail_if(function.let(f"icmp eq i32 {result}, {FAILED}"), FAILED)  # in a wait, which has left its note
        result = function.let(f"select i1 {interrupted}, i32 {DONE}, i32 {result}")
        self.fail_if(self.note(result, len(DRIVER)), FAILED)
        return interrupted

    def _clear(self, address: str, size: int) -> None:
        if size:
            self._ask("cuMemsetD8Async", f"i64 {address}", "i8 zeroext 0", f"i64 {size}", self._stream)

    def _copy(self, target: str, source: str, size: str) -> None:
        with self.function.when(self.function.let(f"icmp ne i64 {size}, 0")):
            self._ask("cuMemcpyDtoDAsync", f"i64 {target}", f"i64 {source}", f"i64 {size}", self._stream)

    def _fetch(self, address: str, size: int) -> str:
        """Other threads may run Python while this one waits."""
        function = self.function
        fetched = function.at_entry(f"alloca [{size} x i8], align 8")
        thread = function.call("ptr", "PyEval_SaveThread")
        has_failed = self.fetch(fetched, address, size)
        function.call("void", "PyEval_RestoreThread", f"ptr {thread}")
        self.fail_if(has_failed, FAILED)
        return fetched

    def _has_failed(self, name: str, *args: str) -> str:
        return self.note(self.driver(name, *args), DRIVER.index(name))

    def _ask(self, name: str, *args: str) -> None:
        self.fail_if(self._has_failed(name, *args), FAILED)


def _bytes_around(buffer: Buffer, box: Bounds) -> tuple[Expr, Expr]:
    """The address and the size of the memory from a box's first element to its last."""
    first, length = stretch(buffer, box)
    return buffer.address + first * buffer.unit, length * buffer.unit
