"""The marker calls that `scop.reader` understands, and integer arithmetic to feed them."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from ....scop.interface import Buffer
from ....scop.rejection import Unsupported
from ...narrow_types import Narrow

I1, I64, VOID = ir.IntType(1), ir.IntType(64), ir.VoidType()


def _operator(fold: Callable[[int, int], int], method: str, *predicate: str) -> Callable[[Int, Int | int], Int]:
    """An operator of `Int`: `fold` for two constants, and otherwise the builder's `method`."""

    def apply(left: Int, right: Int | int) -> Int:
        markers, right = left.markers, left.markers.int(right)
        if left.constant is not None and right.constant is not None:
            return Int(markers, (I1 if predicate else left.value.type)(int(fold(left.constant, right.constant))))
        return Int(markers, getattr(markers.builder, method)(*predicate, left.value, right.value))

    return apply


@dataclass(frozen=True, eq=False)
class Int:
    """A 64-bit integer or a truth value in the function being lowered. Constants fold."""

    markers: Markers
    value: Any

    @property
    def constant(self) -> int | None:
        return self.value.constant if isinstance(self.value, ir.Constant) else None

    __add__ = _operator(operator.add, "add")
    __sub__ = _operator(operator.sub, "sub")
    __mul__ = _operator(operator.mul, "mul")
    __and__ = _operator(operator.and_, "and_")
    __or__ = _operator(operator.or_, "or_")
    __xor__ = _operator(operator.xor, "xor")
    __lt__ = _operator(operator.lt, "icmp_signed", "<")
    __le__ = _operator(operator.le, "icmp_signed", "<=")
    __gt__ = _operator(operator.gt, "icmp_signed", ">")
    __ge__ = _operator(operator.ge, "icmp_signed", ">=")
    equals = _operator(operator.eq, "icmp_signed", "==")

    def __floordiv__(self, other: Int | int) -> Int:
        return Int(self.markers, self.markers.call("floordiv", I64, self.value, self.markers.int(other).value))

    def __mod__(self, other: Int | int) -> Int:
        return Int(self.markers, self.markers.call("floormod", I64, self.value, self.markers.int(other).value))

    def __invert__(self) -> Int:
        return self ^ Int(self.markers, I1(1))

    def choose(self, yes: Int | int, no: Int | int) -> Int:
        yes, no = self.markers.int(yes), self.markers.int(no)
        if self.constant is not None:
            return yes if self.constant else no
        return Int(self.markers, self.markers.builder.select(self.value, yes.value, no.value))

    def usually(self, otherwise: str) -> Int:
        """This condition, which the model may assume. `otherwise` tells the user what its failing means."""
        if self.constant is not None:
            return self
        return Int(self.markers, self.markers.call("usually", I1, self.value, self.markers.note(otherwise)))


@dataclass(frozen=True)
class Storage:
    """A whole array: a buffer of the caller, or one that the region allocates."""

    buffer: Buffer
    dtype: Any


def is_number(type: Any) -> bool:
    return isinstance(type, types.Number | types.Boolean) and type != types.float16


def is_time(type: Any) -> bool:
    return isinstance(type, types.NPDatetime | types.NPTimedelta)


def is_element(type: Any) -> bool:
    """Whether a buffer can hold values of a type."""
    return is_number(type) or is_time(type) or isinstance(type, Narrow)


class Markers:
    """The state of lowering one region, shared with the helpers that are inlined into it."""

    def __init__(self, context: Any, builder: Any, exact: bool, line: int) -> None:
        self.context = context
        self.builder = builder
        self.exact = exact
        self.line = line
        self.notes: dict[str, int] = {}
        self.locals: list[Buffer] = []
        self.allocations: dict[str, tuple[Any, Sequence[Int]]] = {}
        """The type of the elements and the shape of each array that has been allocated."""
        self.distinct: set[frozenset[str]] = set()
        self.writes: Counter[str] = Counter()
        """How many stores to each array have been lowered so far."""
        self.blas_lines: set[int] = set()
        """Those with a product that numba would hand to BLAS."""
        self.routine_lines: set[int] = set()
        """Those that call one of polyacc's own functions, whose loops are never long."""
        self.in_loop = False
        """Whether one of the user's loops is around the code being lowered."""
        self.scratch: set[str] = set()
        """The arrays that are allocated in such a loop, and that no iterator has been given."""
        self.own: set[str] = set()
        """The same for those outside the loops."""
        self.roomy: set[str] = set()
        """The arrays of which the data decides how much is used."""
        self.needs: dict[str, Any] = {}
        """For those whose length the host chooses, the counter of the rows that they should have."""
        self.meanings: dict[Any, Any] = {}
        """For the slot of each variable that is assigned only once, the value in it."""
        self.in_any_order = 0
        """Not 0 within a function of elements, which may be evaluated in another order than numba's, or twice."""
        self.generators: Any = None
        """The region's `Generators`."""
        self._names: Counter[str] = Counter()

    def int(self, value: Any) -> Int:
        if isinstance(value, Int):
            return value
        return Int(self, I64(value) if isinstance(value, int) else value)

    def note(self, text: str) -> Any:
        return I64(self.notes.setdefault(text, len(self.notes)))

    def unique(self, name: str) -> str:
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name} ({self._names[name]})"

    def call(self, marker: str, result: Any, *args: Any) -> Any:
        name = f"polyacc.{marker}"
        if marker not in ("line", "loop", "trap"):
            name += "".join(f".{type}" for type in (result, *(arg.type for arg in args)))
        signature = ir.FunctionType(result, [arg.type for arg in args])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        function.attributes.add("noduplicate")
        return self.builder.call(function, args)

    def mark_line(self, line: Any = None) -> None:
        self.line = line or self.line
        self.call("line", VOID, I64(self.line))

    def unsupported(self, reason: str) -> Unsupported:
        return Unsupported(reason, self.line)

    def unknown_function(self, what: str) -> Unsupported:
        remedy = ". Write it out as a loop, or call it in a loop of its own" if self.in_loop else ""
        return self.unsupported(f"{what} is not offloaded{remedy}")

    def trap(self) -> None:
        self.call("trap", VOID)
        self.builder.unreachable()

    def trap_if(self, condition: Int) -> None:
        if condition.constant != 0:
            with self.builder.if_then(condition.value):
                self.trap()

    def decline_if(self, condition: Int, reason: str) -> None:
        """Leave the call to numba, for another reason than an exception."""
        if condition.constant != 0:
            self.call("decline", VOID, condition.value, self.note(reason))

    @contextmanager
    def any_order(self) -> Iterator[None]:
        self.in_any_order += 1
        yield
        self.in_any_order -= 1

    def reveal(self, name: str, value: Int) -> None:
        """Let the caller have the value as a formula, from `reader.revealed`."""
        self.call("reveal", VOID, self.note(name), value.value)

    def describe(self, name: str, type: Any) -> Storage:
        """Storage for an array of the numba type `type`."""
        if not is_element(type.dtype):
            raise self.unsupported(f"the elements of `{name}` are of type {type.dtype}")
        pairs = isinstance(type.dtype, types.Complex)
        part = self.context.get_data_type(type.dtype.underlying_float if pairs else type.dtype)
        return Storage(Buffer(self.unique(name), str(part), type.ndim, type.layout, 1 + pairs), type.dtype)

    def allocate(self, name: str, dtype: Any, shape: Sequence[Int]) -> Storage:
        return self.place(self.describe(name, types.Array(dtype, len(shape), "C")), shape)

    def place(self, storage: Storage, shape: Sequence[Int]) -> Storage:
        self.locals.append(storage.buffer)
        self.allocations[storage.buffer.name] = storage.dtype, shape
        (self.scratch if self.in_loop else self.own).add(storage.buffer.name)
        self.call("allocate", VOID, self.note(storage.buffer.name), *(extent.value for extent in shape))
        return storage

    def load(self, storage: Storage, subscripts: Sequence[Int]) -> Any:
        model = self.context.data_model_manager[storage.dtype]
        name, position = self.note(storage.buffer.name), [subscript.value for subscript in subscripts]
        data = model.get_data_type()
        if storage.buffer.parts == 1:
            return model.from_data(self.builder, self.call("load", data, name, *position))
        parts = [self.call("load", part, name, *position, I64(k)) for k, part in enumerate(data.elements)]
        return cgutils.make_anonymous_struct(self.builder, parts)

    def store(self, storage: Storage, subscripts: Sequence[Int], value: Any, part: Any = None) -> None:
        """With a `part`, only the real (0) or the imaginary (1) part of a complex `value` is stored."""
        self.writes[storage.buffer.name] += 1
        name, position = self.note(storage.buffer.name), [subscript.value for subscript in subscripts]
        if storage.buffer.parts == 1:
            data = self.context.data_model_manager[storage.dtype].as_data(self.builder, value)
            self.call("store", VOID, name, data, *position)
        else:
            for k in range(storage.buffer.parts) if part is None else [part]:
                self.call("store", VOID, name, self.builder.extract_value(value, k), *position, I64(k))

    def counter(self, start: Int) -> Any:
        return cgutils.alloca_once_value(self.builder, start.value)

    def advance(self, counter: Any, stop: Int, name: str, is_promised: bool = False) -> tuple[Int, Any]:
        """The test at the top of a counted loop. Returns the index, and whether it is in range."""
        self.mark_line()
        position = self.int(self.builder.load(counter))
        self.builder.store((position + 1).value, counter)
        return position, self.call("loop", I1, position.value, stop.value, self.note(name), I64(int(is_promised)))

    @contextmanager
    def nest(self, shape: Sequence[Int], order: str = "C", is_promised: bool = False) -> Iterator[list[Int]]:
        """Loops over all the positions in an array, the last axis fastest unless `order` is F."""
        builder, indices, ends = self.builder, [], []
        for extent in shape if order != "F" else shape[::-1]:
            counter = self.counter(self.int(0))
            header, body, after = (builder.append_basic_block() for _ in range(3))
            builder.branch(header)
            builder.position_at_end(header)
            position, running = self.advance(counter, extent, "", is_promised)
            builder.cbranch(running, body, after)
            builder.position_at_end(body)
            indices.append(position)
            ends.append((header, after))
        yield indices if order != "F" else indices[::-1]
        for header, after in reversed(ends):
            builder.branch(header)
            builder.position_at_end(after)
