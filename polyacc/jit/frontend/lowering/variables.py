"""The variables and constants of one function while it is being lowered."""

from __future__ import annotations

import dis
import operator
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numba.core import cgutils, ir, types

from ....scop.flow import Flow
from ....scop.rejection import Unsupported
from ...call.wording import INLINED_PREFIX
from .blocks import assignments, dominates, op_of, straight_before
from .markers import Markers
from .samples import Samples
from .scalars import Code, ScalarLowering, is_phantom, is_plain
from .values import TEMPORARY, Elements, Flat, Lazy, Maybe, Method, Slice, Typed, View

ConstantArray = Callable[[str, Any, Any], View]
"""Gives the view of a global array, from its name, its value and its type."""

_KINDS = {
    types.List | types.ListType | types.LiteralList: "a list",
    types.DictType | types.LiteralStrKeyDict: "a dictionary",
    types.Set: "a set",
    types.UnicodeType: "a string",
    types.Optional: "a value that may be None",
    types.Record: "a record",
    types.Generator: "a generator",
    types.ClassInstanceType: "an instance of a class",
    types.NumPyRandomGeneratorType: "a generator of random numbers",
}

_STEPS = "|".join(name.lower() for name in dis.opmap)
_INLINED_TEMPORARY = re.compile(
    rf"_v\d+_(?:implicit0|_v(?:phi\d+|const\d+|\d+(?:{_STEPS}|pred)|binop_[a-z_]+\d+))(?:_\d+)*$"
)
"""Where numba has inlined a function `f`, its `$phi6.0` is `f_v2__vphi6_0`, and its `i` is `f_v2_i`."""


def user_name(variable: str) -> str | None:
    """A variable's name in the source, or None for one that numba made up."""
    name = variable.split(".")[0]
    return None if name.startswith("$") or _INLINED_TEMPORARY.search(name) else name


def loop_name(name: str) -> str:
    """Without the number that an inlined function has in this process, since schedules go by the names of loops."""
    return INLINED_PREFIX.sub("", name)


def loop_variables(statements: Sequence[Any]) -> list[str]:
    """The user's names for the item that a loop fetches, or for its parts."""
    parts: set[str] = set()
    names = []
    for statement in (s for s in statements if isinstance(s, ir.Assign)):
        value, op = statement.value, op_of(statement)
        is_widening = op == "unary" and value.fn is operator.pos
        source = value.value if op in ("exhaust_iter", "static_getitem") or is_widening else value
        if op == "pair_first" or (isinstance(source, ir.Var) and source.name in parts):
            if name := user_name(statement.target.name):
                names.append(loop_name(name))
            else:
                parts.add(statement.target.name)
    return names


def describe(type: Any) -> str:
    if isinstance(type, types.Array):
        return f"an array of {'records' if isinstance(type.dtype, types.Record) else type.dtype}"
    return next((text for kind, text in _KINDS.items() if isinstance(type, kind)), f"a value of type {type}")


def _arrays_in(value: Any) -> frozenset[str]:
    """The names of the arrays that a variable's value refers to."""
    match value:
        case Elements():
            return value.sources
        case Flat():
            return value.array.sources
        case Method():
            return _arrays_in(value.receiver[0])
        case Maybe():
            return _arrays_in(value.value)
        case tuple():
            return frozenset().union(*map(_arrays_in, value))
    return frozenset()


class Variables(ScalarLowering):
    """A plain variable lives in memory. Any other is bound to a Python object, anew only in code that `runs_once`.

    Elsewhere a variable may get another scratch array, which `complete_moves` turns into a copy.
    """

    def __init__(self, markers: Markers, code: Code, constant_array: ConstantArray) -> None:
        super().__init__(markers, code)
        self.constant_array = constant_array
        self._slots: dict[str, Any] = {}
        self._assignments = Counter(each.target.name for each in assignments(code.blocks))
        self._bound: dict[str, Any] = {}
        self.label = 0
        """Of the block being lowered."""
        self.runs_once = False
        """Whether every way through the function passes that block exactly once."""
        self.moves: dict[str, View] = {}
        """The variables that have been given another array since the last branch."""
        self._bound_in: dict[str, int] = {}
        self._foreign = markers.scratch | markers.own
        """The caller's arrays, whose other names are out of sight."""
        self.may_converge = False
        """Whether the last outermost loop can end early. It would wait for each step on the host, so copies pay."""
        self._narrowed: dict[str, Any] = {}
        self._rotating: Collection[str] = ()

    @contextmanager
    def rotating(self, names: Collection[str]) -> Iterator[None]:
        """Meanwhile, these variables may get one another's arrays. In the end, each has to have its own again."""
        before, self._rotating = {name: self.loadvar(name) for name in names}, names
        yield
        self._rotating = ()
        for name in (name for name in names if self._bound[name] is not before[name]):
            raise self._not_the_same(name)

    @contextmanager
    def narrowed(self, names: Iterable[str]) -> Iterator[None]:
        """Meanwhile, those of the variables that may be None have their values, or else the region has trapped."""
        optional = [name for name in names if isinstance(self.typeof(name), types.Optional)]
        self._narrowed = {name: self.unwrap(self.loadvar(name)) for name in optional}
        yield
        self._narrowed = {}

    @contextmanager
    def scope(self, live: set[str]) -> Iterator[None]:
        """What is bound meanwhile is forgotten afterwards, so none of it may be `live` then."""
        before = set(self._bound)
        yield
        for name in sorted(self._bound.keys() - before):
            if name in live:
                raise self._not_the_same(name)
            del self._bound[name], self._bound_in[name]

    def typeof(self, name: str) -> Any:
        type = self.fndesc.typemap[name]
        return type.type if name in self._narrowed else type

    def _is_stored(self, name: str) -> bool:
        """Whether it lives in memory although it is not plain, which lets branches give it different values."""
        type = self.typeof(name)
        is_numbers = isinstance(type, types.RangeType) or (isinstance(type, types.Optional) and is_plain(type.type))
        return is_numbers and self._assignments[name] != 1

    def _as_struct(self, value: Any, type: Any) -> Any:
        if isinstance(value, Maybe):
            number = self.context.get_constant_null(type.type) if value.value is None else value.value
            return cgutils.make_anonymous_struct(self.builder, [number, value.is_present.value])
        if isinstance(type, types.RangeType) and hasattr(value, "given"):
            parts = (self.convert(part.value, types.int64, type.dtype) for part in vars(value.given).values())
            return cgutils.make_anonymous_struct(self.builder, list(parts))
        return value

    def loadvar(self, name: str) -> Any:
        type = self.typeof(name)
        if name in self._narrowed:
            return self._narrowed[name]
        if self._is_stored(name):
            struct = self.builder.load(self._slot(name))
            if isinstance(type, types.RangeType):
                return struct
            number, is_present = cgutils.unpack_tuple(self.builder, struct, 2)
            return Maybe(self.markers.int(is_present), number)
        if name in self._bound:
            return self.moves.get(name, self._bound[name])
        if is_phantom(type):
            return self.context.get_dummy_value()
        if not is_plain(type):
            raise self.unsupported_value(name, type)
        if isinstance(type, types.Literal):
            return self.context.get_constant_generic(self.builder, type.literal_type, type.literal_value)
        if isinstance(type, types.BaseTuple) and not len(type):  # LLVM would leave it in memory
            return self.pack([], type)
        return self.builder.load(self._slot(name))

    def storevar(self, value: Any, name: str) -> None:
        type = self.typeof(name)
        if isinstance(type, types.BaseTuple) and not len(type):
            return
        if is_plain(type):
            self.builder.store(value, self._slot(name))
            if self._assignments[name] == 1:
                self.markers.meanings[self._slot(name)] = value
        elif self._is_stored(name):
            self.builder.store(self._as_struct(value, type), self._slot(name))
        elif not is_phantom(type):
            if isinstance(value, Lazy):
                value.layout = value.layout or type.layout
            elif isinstance(value, Maybe) and isinstance(value.value, Lazy):
                value.value.layout = value.value.layout or type.type.layout
            if label := user_name(name):
                value = self._keep(value, label, type)
            if name in self._rotating:
                self._bound[name] = value
            elif self.runs_once and name not in self.moves:
                self._bound[name], self._bound_in[name] = value, self.label
            self._bound_in.setdefault(name, self.label)
            first = self._bound.setdefault(name, value)
            if first is value or (isinstance(value, tuple) and all(map(operator.is_, first, value))):
                return
            if not label or not self._is_scratch(value) or not self._may_hold(first, value):
                raise self._not_the_same(name)
            self.moves[name] = value

    def _not_the_same(self, name: str) -> Unsupported:
        label, what = user_name(name), "array" if isinstance(self.typeof(name), types.Array) else "object"
        cause = f"`{label}` is not always the same {what}" if label else f"this chooses between two {what}s"
        remedy = ". If a condition picks it, pick the element instead, as in `a[i] if c else b[i]`"
        return self.markers.unsupported(cause + remedy if what == "array" else cause)

    def _is_scratch(self, value: Any) -> bool:
        return isinstance(value, View) and value.is_whole and value.name in self.markers.scratch - self._foreign

    def _may_hold(self, home: Any, value: Any) -> bool:
        """Whether it can take a scratch array's values: it is one too, or was made before a convergence loop."""
        if self._is_scratch(home) or not self.may_converge or not isinstance(home, View):
            return self._is_scratch(home)
        resizes = any(map(Samples(self.markers).is_resized, home.shape, value.shape))
        return home.is_whole and home.name in self.markers.own - self._foreign and not resizes

    def complete_moves(self, live: set[str], flow: Flow[int]) -> None:
        """Keep each variable in its first array, which is right if no other `live` name has that or the new one.

            y = y + dy   ->   y[:] = y + dy

        A name that the new array has got since the last branch goes with it, as numba's second name for `y` does.
        """
        moves = {name: source for name, source in self.moves.items() if name in live}
        self.moves = {}
        straight = straight_before(flow, self.label)
        recent = [name for name in live - moves.keys() if self._bound_in.get(name) in straight]
        twins = {name: self._bound[old] for name in recent for old, new in moves.items() if self._bound[name] is new}
        others = {array for name in live - moves.keys() - twins.keys() for array in _arrays_in(self._bound.get(name))}
        if late := [name for name in moves if not dominates(flow, self._bound_in[name], self.label)]:
            raise self._not_the_same(late[0])
        moves = dict({(self._bound[name].name, each.name): (name, each) for name, each in moves.items()}.values())
        homes = [self._bound[name].name for name in moves]
        sources = [source.name for source in moves.values()]
        for name, source in moves.items():
            home = self._bound[name]
            shared = homes.count(home.name) > 1 or sources.count(source.name) > 1 or others & {home.name, source.name}
            if shared:
                raise self._not_the_same(name)
            home.require_shape(source.shape)
            if source.name in homes[: homes.index(home.name)]:
                moves[name] = source.copy(TEMPORARY)
        for name, source in moves.items():
            self._bound[name].assign(source)
        self._bound |= twins

    def _keep(self, value: Any, label: str, type: Any) -> Any:
        """A value that may be used any number of times, at any later time."""
        if isinstance(value, Flat):
            return value if value.is_named else Flat(value.array, is_named=True)
        if isinstance(type, types.IteratorType):
            raise self.markers.unsupported(f"the iterator `{label}` is kept in a variable")
        if isinstance(value, Maybe) and (kept := self._keep(value.value, label, type.type)) is not value.value:
            return Maybe(value.is_present, kept)
        if isinstance(value, tuple):
            items = tuple(self._keep(item, label, kind) for item, kind in zip(value, type, strict=True))
            return value if all(map(operator.is_, items, value)) else items
        return value.view(label) if isinstance(value, Lazy) else value

    def evaluate_now(self, names: Iterable[str]) -> None:
        """Store the expressions that these variables hold, before their operands change."""
        for name in names:
            if isinstance(value := self._bound.get(name), Lazy) and value.sources:
                value.view()

    def _slot(self, name: str) -> Any:
        if name not in self._slots:
            type = self.context.get_value_type(self.typeof(name))
            self._slots[name] = cgutils.alloca_once(self.builder, type, name=user_name(name) or "")
        return self._slots[name]

    def constant(self, value: Any, name: str) -> Typed:
        type = self.context.typing_context.resolve_value_type(value)
        if is_plain(type):
            return self.context.get_constant_generic(self.builder, type, value), type
        if isinstance(value, tuple):
            return tuple(self.constant(item, name)[0] for item in value), type
        if isinstance(value, slice):
            parts = (value.start, value.stop, value.step)
            return Slice(*(None if part is None else self.markers.int(int(part)) for part in parts)), type
        if isinstance(value, np.ndarray):
            return self.constant_array(name, value, type), type
        if not is_phantom(type):
            raise self.unsupported_value(name, type)
        return None, type

    def unsupported_value(self, name: str, type: Any) -> Unsupported:
        what = f"`{label}` is" if (label := user_name(name)) else "this uses"
        cause = f"{what} {describe(type)}, and kernels work on numbers and arrays of numbers"
        return self.markers.unsupported(f"{cause}. Use those in the loop, and convert before or after it")
