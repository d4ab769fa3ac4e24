"""The host program: its loops, its launches, and the questions that the runtime asks before it starts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain

from ..abi import layouts
from ..abi.binary import DONE, FAILED, INTERRUPTED, Environment
from ..abi.table import DRIVER, Table
from ..ppcg.passes.trap_precheck import CHECKING
from ..ppcg.plan.nodes import STATUS, Kernel, Memory, Pause, Plan, Poll, Step
from ..scop.expr import BYTES, FALSE, Expr
from ..scop.interface import Interface
from .kernel import Signature
from .steps import Steps, in_memory
from .text import Function, Module
from .values import Values

_POLL_EVERY = 32


def load_input(function: Function, interface: Interface, node: Expr) -> str | None:
    """Its value in `%frame`, or None if `node` is no input."""
    if node.op != "input":
        return None
    value = function.load_word(in_memory(node.type), "%frame", interface.word[node])
    return function.let(f"trunc i8 {value} to i1") if node.type == "i1" else value


class FrameValues(Values):
    """Expressions of a region's inputs, in a function that has the parameter `%frame`."""

    def __init__(self, function: Function, interface: Interface) -> None:
        super().__init__(function)
        self._interface = interface

    def outside(self, node: Expr) -> str | None:
        return load_input(self.function, self._interface, node)


class HostWriter(Steps):
    """A function whose first parameter is `%frame`, and which returns a status by way of the block `leave`."""

    def __init__(self, module: Module, plan: Plan, signatures: Mapping[Kernel, Signature]) -> None:
        super().__init__(Function(module), {STATUS: Memory("status", "i32"), **plan.memories})
        self.plan = plan
        self.signatures = signatures
        self._status = self.function.at_entry("alloca i32")
        self._launches = self.function.at_entry("alloca i32")
        """Since the last poll."""
        self.function.do(f"store i32 0, ptr {self._status}")
        self.function.do(f"store i32 0, ptr {self._launches}")

    def status_address(self) -> str:
        raise NotImplementedError

    def global_address(self, memory: str) -> str:
        raise NotImplementedError

    def launch(self, kernel: Kernel, arguments: str) -> None:
        raise NotImplementedError

    def write(self) -> None:
        raise NotImplementedError

    def outside(self, node: Expr) -> str | None:
        return load_input(self.function, self.plan.interface, node)

    def base(self, memory: str) -> str:
        found = self.memories[memory]
        if found.buffer:
            return "ptr " + self.function.let(f"inttoptr {self.typed(found.buffer.address)} to ptr")
        if found.space == "status":
            return "ptr " + self.function.word(self.status_address(), found.word)
        return "ptr " + self.global_address(found.within or memory)

    def widened(self, value: Expr) -> str:
        return "i8 " + self.function.let(f"zext {self.typed(value)} to i8") if value.type == "i1" else self.typed(value)

    def argument(self, parameter: str | Expr) -> str:
        return self.widened(parameter) if isinstance(parameter, Expr) else self.base(parameter)

    def fail_if(self, condition: str, status: int | str) -> None:
        failure, following = self.function.name("b"), self.function.name("b")
        self.function.branch(condition, failure, following)
        self.function.begin(failure)
        self.function.do(f"store i32 {status}, ptr {self._status}")
        self.function.jump("leave")
        self.function.begin(following)

    def arrive(self) -> str:
        """Begin the block `leave`, and return the status."""
        self.function.jump("leave")
        self.function.begin("leave")
        return self.function.let(f"load i32, ptr {self._status}")

    def write_outputs(self) -> None:
        for word, value in enumerate(self.plan.outputs, self.plan.interface.trap_word + 1):
            if value:
                self.function.store_word(self.widened(value), "%frame", word)

    def special(self, step: Step) -> None:
        if isinstance(step, Pause):
            return self._poll()
        assert isinstance(step, Kernel)
        function, parameters = self.function, self.signatures[step]
        values, pointers = (function.at_entry(f"alloca [{len(parameters)} x i64]") for _ in range(2))
        for k, parameter in enumerate(parameters):
            function.store_word("i64 0", values, k)  # launches are compared by whole words
            function.store_word(self.argument(parameter), values, k)
            function.store_word(f"ptr {function.word(values, k)}", pointers, k)
        self._count_launch()
        self.launch(step, pointers)

    def _count_launch(self) -> None:
        count = self.function.let(f"add i32 {self.function.let(f'load i32, ptr {self._launches}')}, 1")
        self.function.do(f"store i32 {count}, ptr {self._launches}")

    def _poll(self) -> None:
        """Let Python handle its pending signals now and then. The exception that a handler raises stays set."""
        function = self.function
        count = function.let(f"load i32, ptr {self._launches}")
        with function.when(function.let(f"icmp uge i32 {count}, {_POLL_EVERY}")):
            function.do(f"store i32 0, ptr {self._launches}")
            lock = function.call("i32", "PyGILState_Ensure")
            raised = function.call("i32", "PyErr_CheckSignals")
            function.call("void", "PyGILState_Release", f"i32 {lock}")
            self.interrupt_if(function.let(f"icmp ne i32 {raised}, 0"))

    def interrupt_if(self, condition: str) -> None:
        self.fail_if(condition, INTERRUPTED)


def temporaries(plan: Plan) -> dict[str, Memory]:
    return {name: memory for name, memory in plan.memories.items() if memory.space == "global" and not memory.within}


def byte_size(memory: Memory) -> Expr:
    return memory.size * BYTES[memory.type]


def write_probe(module: Module, plan: Plan) -> None:
    """`probe(frame, answers)` fills the words that `Binary` describes, and the outputs that need no kernel."""
    questions = [plan.work, *(assumption.broken for assumption in plan.assumptions)]
    for transfer in plan.transfers:
        questions += (transfer.upload, *chain(*transfer.needed, *transfer.changed))
    writer = HostWriter(module, plan, {})
    for word, question in enumerate(questions):
        writer.function.store_word(writer.widened(question), "%answers", word)
    writer.write_outputs()
    writer.function.do("ret void")
    writer.function.define("void @probe(ptr %frame, ptr %answers) noinline optnone")  # only Python calls it


class HeapHostWriter(HostWriter):
    """A program that runs on the host alone, and so allocates and frees its own temporaries."""

    def __init__(self, module: Module, plan: Plan, signatures: Mapping[Kernel, Signature]) -> None:
        super().__init__(module, plan, signatures)
        self._addresses = {name: self.function.at_entry("alloca ptr") for name in temporaries(plan)}

    def global_address(self, memory: str) -> str:
        return self.function.let(f"load ptr, ptr {self._addresses[memory]}")

    def _clear_addresses(self) -> None:
        for address in self._addresses.values():
            self.function.do(f"store ptr null, ptr {address}")

    def _allocate(self, memory: str, size: str, failure: int, cleared: bool = False) -> None:
        call = self.function.call
        address = call("ptr", "calloc", f"i64 {size}", "i64 1") if cleared else call("ptr", "malloc", f"i64 {size}")
        self.function.do(f"store ptr {address}, ptr {self._addresses[memory]}")
        self.fail_if(self.function.let(f"icmp eq ptr {address}, null"), failure)

    def _free_and_return(self, status: str) -> None:
        for name in self._addresses:
            self.function.call("void", "free", f"ptr {self.global_address(name)}")
        self.function.do(f"ret i32 {status}")


class TableWriter(HostWriter):
    """A function that also has the parameter `%table`, and so can call the driver."""

    def field(self, name: str, type: str = "i64") -> str:
        return self.function.load_word(type, "%table", layouts.word(Table, name))

    def set_field(self, name: str, value: int | str) -> None:
        self.function.store_word(f"i64 {value}", "%table", layouts.word(Table, name))

    def driver(self, name: str, *args: str) -> str:
        return self.function.let(f"call i32 {self.field(name, 'ptr')}({', '.join(args)})")

    def note(self, status: str, number: int | str) -> str:
        """Leave a status of the driver's in the table, and return whether it is a failure."""
        self.set_field("failure", self.function.let(f"sext i32 {status} to i64"))
        self.set_field("failed_in", number)
        return self.function.let(f"icmp ne i32 {status}, {DONE}")

    def fetch(self, target: str, address: str, size: int) -> str:
        """Returns whether that has failed. It waits even if the copy fails, as that may be queued."""
        let, stream = self.function.let, f"ptr {self.field('stream', 'ptr')}"
        copying = self.driver("cuMemcpyDtoHAsync", f"ptr {target}", f"i64 {address}", f"i64 {size}", stream)
        waiting = self.driver("cuStreamSynchronize", stream)
        copy, wait = map(DRIVER.index, ("cuMemcpyDtoHAsync", "cuStreamSynchronize"))
        choice = "select i1 " + let(f"icmp eq i32 {copying}, {DONE}")
        return self.note(let(f"{choice}, i32 {waiting}, i32 {copying}"), let(f"{choice}, i64 {wait}, i64 {copy}"))


class DeviceHostWriter(TableWriter):
    """`run(frame, environment, table)` for a device, whose frame holds device addresses. It releases the GIL.

    With prechecks, a fourth parameter says whether those are to run or the work.
    """

    def __init__(self, module: Module, plan: Plan, signatures: Mapping[Kernel, Signature]) -> None:
        super().__init__(module, plan, signatures)
        self._words: Sequence[object] = [*range(Environment.FIXED), *plan.kernels, *temporaries(plan)]

    def environment(self, key: object) -> str:
        return self.function.load_word("ptr", "%environment", self._words.index(key))

    def outside(self, node: Expr) -> str | None:
        return "%checking" if node is CHECKING else super().outside(node)

    def status_address(self) -> str:
        return self.environment(Environment.STATUS)

    def global_address(self, memory: str) -> str:
        return self.environment(memory)

    def special(self, step: Step) -> None:
        """Where an interrupt discards the device's copies, a handler may run before any launch."""
        if isinstance(step, Poll):
            return self._ask_device(step)
        if isinstance(step, Kernel):
            may_pause = self.environment(Environment.PAUSES_ANYWHERE)
            with self.function.when(self.function.let(f"icmp ne ptr {may_pause}, null")):
                self._poll()
        super().special(step)

    def _ask_device(self, poll: Poll) -> None:
        function, size = self.function, 8 * self.plan.status_words
        fetched = function.at_entry(f"alloca [{size} x i8], align 8")
        places = [function.word(fetched, each) for each in (0, self.memories[poll.flag].word)]
        for place in places:
            function.do(f"store i32 0, ptr {place}")
        with function.when(self.value(poll.is_due)):
            self.flush()
            address = function.let(f"ptrtoint ptr {self.status_address()} to i64")
            self.fail_if(self.fetch(fetched, address, size), FAILED)
        trapped, ended = (function.let(f"load i32, ptr {place}") for place in places)
        self.bind(poll.result, function.let(f"icmp ne i32 {function.let(f'or i32 {trapped}, {ended}')}, 0"))

    def flush(self) -> None:
        """Hand the driver the launches that have been held back."""

    def configuration(self, kernel: Kernel) -> str:
        """The arguments of `cuLaunchKernel` before the stream."""
        shape = [self.function.let(f"trunc {self.typed(extent)} to i32") for extent in (*kernel.grid, *kernel.block)]
        return ", i32 ".join([f"ptr {self.environment(kernel)}", *shape, str(kernel.dynamic_shared_bytes)])

    def launch(self, kernel: Kernel, arguments: str) -> None:
        launcher, stream = map(self.environment, (Environment.LAUNCH, Environment.STREAM))
        given = f"{self.configuration(kernel)}, ptr {stream}, ptr {arguments}, ptr null"
        self.check(self.function.let(f"call i32 {launcher}({given})"))

    def check(self, status: str) -> None:
        self.fail_if(self.function.let(f"icmp ne i32 {status}, 0"), status)

    def write(self) -> None:
        function = self.function
        thread = function.call("ptr", "PyEval_SaveThread")
        self.emit(self.plan.host)
        status = self.arrive()
        function.call("void", "PyEval_RestoreThread", f"ptr {thread}")
        function.do(f"ret i32 {status}")
        mode = "" if self.plan.prechecks is FALSE else ", i1 %checking"
        function.define(f"i32 @run(ptr %frame, ptr %environment, ptr %table{mode})")
