"""The way into a host program for arrays that are on the GPU already. It does in native code what a session does."""

from __future__ import annotations

from itertools import accumulate

from ..abi.binary import BROKEN, DONE, FAILED, INTERRUPTED, NO_MEMORY, TRAPPED, Environment, InPlace, Transfer
from ..ppcg.plan.nodes import Plan
from ..scop.expr import BYTES, ZERO, Expr, any_of, ceil_div, const, maximum, minimum
from ..scop.memory import is_empty, stretch
from .host import HostWriter, byte_size, temporaries
from .text import Module

_ALIGNMENT = 256
_MOST_BYTES = 2**56
"""No allocation can meet it, and a sum of some does not wrap."""
_LAUNCH = "@launch_in_place(ptr {}, ptr {}, ptr %channel, ptr {}, ptr {})"


def write_in_place(module: Module, plan: Plan) -> None:
    """Adds `enter` and `launch_in_place`, and `kernels` for the runtime to fill with their handles."""
    module.add(f"@kernels = global [{len(plan.kernels)} x ptr] zeroinitializer")
    _Entry(module, plan, {}).write()
    _Launcher(module, plan, {}).write()


class _Writer(HostWriter):
    def return_if(self, condition: str, status: int) -> None:
        with self.function.when(condition):
            self.function.do(f"ret i32 {status}")
            self.function.begin(self.function.name("b"))


class _Entry(_Writer):
    """`enter(frame, key)` takes the place of `run` in a region's slot. Whatever is unusual, it leaves to Python."""

    def write(self) -> None:
        function, plan = self.function, self.plan
        function.do(f"%channel = bitcast ptr {function.call('ptr', 'PyThread_tss_get', 'ptr %key')} to ptr")
        table = function.load_word("ptr", "%channel", InPlace.MIRRORS)
        self.return_if(function.let(f"icmp eq ptr {table}, null"), BROKEN)
        self.return_if(self.value(any_of(assumption.broken for assumption in plan.assumptions)), BROKEN)
        theirs = function.at_entry(f"alloca [{plan.interface.words} x i64]")
        for word in range(plan.interface.trap_word):
            function.store_word(f"i64 {function.load_word('i64', '%frame', word)}", theirs, word)
        for transfer in plan.transfers:
            with function.when(self.value(~is_empty(transfer.buffer))), self.scope():
                address = self._on_device(table, transfer)
                function.store_word(f"i64 {address}", theirs, plan.interface.word[transfer.buffer.address])
        self.write_outputs()
        status = function.let("call i32 " + _LAUNCH.format(theirs, "%frame", "%channel", "@kernels"))
        function.do(f"ret i32 {status}")
        function.define("i32 @enter(ptr %frame, ptr %key)")

    def _on_device(self, table: str, transfer: Transfer) -> str:
        function, let = self.function, self.function.let
        address, found = self.value(transfer.buffer.address), function.at_entry("alloca i64")
        function.do(f"store i64 0, ptr {found}")
        with function.loop("0", function.load_word("i64", table, 0)) as number:
            row = let(f"getelementptr [4 x i64], ptr {function.word(table, 1)}, i64 {number}")
            start, stop, shift, writable = (function.load_word("i64", row, word) for word in range(4))
            inside = let(f"icmp ult i64 {let(f'sub i64 {address}, {start}')}, {let(f'sub i64 {stop}, {start}')}")
            allowed = let(f"icmp sge i64 {writable}, {int(transfer.written)}")
            with function.when(let(f"and i1 {inside}, {allowed}")):
                function.do(f"store i64 {let(f'add i64 {address}, {shift}')}, ptr {found}")
        result = let(f"load i64, ptr {found}")
        self.return_if(let(f"icmp eq i64 {result}, 0"), BROKEN)
        return result


class _Launcher(_Writer):
    """`launch_in_place(frame, results, channel, launching, kernels)` queues a region, whose frame is the device's.

        clear status; save what may change; run; fetch status; wait; if trapped: restore

    Only a region that can trap saves anything, and only one that can trap or has results for the host waits.
    """

    def write(self) -> None:
        function, plan = self.function, self.plan
        status_bytes = 8 * (len(plan.outputs) + 2) * plan.needs_status
        changes = [_changed_bytes(transfer) for transfer in plan.transfers if transfer.written and plan.may_trap]
        sizes = [const(status_bytes), *map(byte_size, temporaries(plan).values())]
        status, *places = self._share_scratch([*sizes, *(size for _, size in changes)])
        saved = [
            (self.value(start), self.value(size), copy)
            for (start, size), copy in zip(changes, places[len(sizes) - 1 :], strict=True)
        ]
        self._stream = f"ptr {function.load_word('ptr', '%channel', Environment.STREAM)}"
        context = function.load_word("ptr", "%channel", InPlace.CONTEXT)
        self.return_if(self._has_failed("cuCtxPushCurrent", f"ptr {context}"), FAILED)
        if status_bytes:
            self._ask("cuMemsetD8Async", f"i64 {status}", "i8 zeroext 0", f"i64 {status_bytes}", self._stream)
        for start, size, copy in saved:
            self._copy(copy, start, size)
        interrupted = self._run(status, places[: len(sizes) - 1])
        if plan.may_trap or None in plan.outputs:
            fetched = self._fetch(status, status_bytes - 8)
            with function.when(function.let(f"icmp ne i64 {function.load_word('i64', fetched, 0)}, 0")):
                for start, size, copy in saved:
                    self._copy(start, copy, size)
                self.fail_if(function.let(f"xor i1 {interrupted}, true"), TRAPPED)
            for k in (k for k, value in enumerate(plan.outputs) if value is None):
                value = function.load_word("i64", fetched, 1 + k)
                function.store_word(f"i64 {value}", "%results", plan.interface.trap_word + 1 + k)
        self.fail_if(interrupted, INTERRUPTED)
        result = self.arrive()
        self._driver("cuCtxPopCurrent", f"ptr {function.at_entry('alloca ptr')}")
        function.do(f"ret i32 {result}")
        function.define("i32 " + _LAUNCH.format("%frame", "%results", "%launching", "%kernels"))

    def _share_scratch(self, sizes: list[Expr]) -> list[str]:
        """An address for each size. If the channel has too little, the function returns before it has done anything."""
        function = self.function
        padded = (ceil_div(minimum(maximum(size, 0), _MOST_BYTES), _ALIGNMENT) * _ALIGNMENT for size in sizes)
        *offsets, wanted = map(self.value, accumulate(padded, initial=ZERO))
        function.store_word(f"i64 {wanted}", "%channel", InPlace.WANTED)
        capacity, base = (function.load_word("i64", "%channel", word) for word in (InPlace.CAPACITY, InPlace.SCRATCH))
        self.return_if(function.let(f"icmp ugt i64 {wanted}, {capacity}"), NO_MEMORY)
        return [function.let(f"add i64 {base}, {offset}") for offset in offsets]

    def _run(self, status: str, temporaries: list[str]) -> str:
        """Returns whether a signal handler has raised. What was queued after a trap is taken back even so."""
        function = self.function
        fixed = [function.load_word("i64", "%launching", word) for word in range(Environment.STATUS)]
        kernels = [function.load_word("i64", "%kernels", k) for k in range(len(self.plan.kernels))]
        words = [*fixed, status, *kernels, *temporaries]
        environment = function.at_entry(f"alloca [{len(words)} x i64]")
        for position, word in enumerate(words):
            function.store_word(f"i64 {word}", environment, position)
        result = function.let(f"call i32 @run(ptr %frame, ptr {environment})")
        interrupted = function.let(f"icmp eq i32 {result}, {INTERRUPTED}")
        result = function.let(f"select i1 {interrupted}, i32 {DONE}, i32 {result}")
        self.fail_if(self._note(result, len(InPlace.DRIVER)), FAILED)
        return interrupted

    def _copy(self, target: str, source: str, size: str) -> None:
        with self.function.when(self.function.let(f"icmp ne i64 {size}, 0")):
            self._ask("cuMemcpyDtoDAsync", f"i64 {target}", f"i64 {source}", f"i64 {size}", self._stream)

    def _fetch(self, address: str, size: int) -> str:
        """Other threads may run Python while this one waits. It waits even if the copy fails, as that may be queued."""
        function = self.function
        fetched = function.at_entry(f"alloca [{size} x i8], align 8")
        thread = function.call("ptr", "PyEval_SaveThread")
        copying = self._driver("cuMemcpyDtoHAsync", f"ptr {fetched}", f"i64 {address}", f"i64 {size}", self._stream)
        waiting = self._driver("cuStreamSynchronize", self._stream)
        function.call("void", "PyEval_RestoreThread", f"ptr {thread}")
        for status, name in ((copying, "cuMemcpyDtoHAsync"), (waiting, "cuStreamSynchronize")):
            self.fail_if(self._note(status, InPlace.DRIVER.index(name)), FAILED)
        return fetched

    def _driver(self, name: str, *args: str) -> str:
        callee = self.function.load_word("ptr", "%channel", InPlace.FUNCTIONS + InPlace.DRIVER.index(name))
        return self.function.let(f"call i32 {callee}({', '.join(args)})")

    def _has_failed(self, name: str, *args: str) -> str:
        return self._note(self._driver(name, *args), InPlace.DRIVER.index(name))

    def _ask(self, name: str, *args: str) -> None:
        self.fail_if(self._has_failed(name, *args), FAILED)

    def _note(self, status: str, number: int) -> str:
        """Leave a status of the driver's in the channel, and return whether it is a failure."""
        function = self.function
        function.store_word(f"i64 {function.let(f'sext i32 {status} to i64')}", "%channel", InPlace.FAILURE)
        function.store_word(f"i64 {number}", "%channel", InPlace.FAILED_IN)
        return function.let(f"icmp ne i32 {status}, {DONE}")


def _changed_bytes(transfer: Transfer) -> tuple[Expr, Expr]:
    """The address and the size of a stretch of memory around all that a region may write."""
    buffer, (first, length) = transfer.buffer, stretch(transfer.buffer, transfer.changed)
    return buffer.address + first * BYTES[buffer.type], length * BYTES[buffer.type]
