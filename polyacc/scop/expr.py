"""Pure scalar expressions, as a shared immutable graph.

Equal expressions are one object, so `is` compares them. Every operation is total: it may be
evaluated early, twice, or on garbage. Types and most operations have their LLVM names.

Leaves: `const`; `input`, fixed for a whole run of the region; `index`, a loop counter;
`var`, a value that comes from memory or from an opaque loop.
"""

from __future__ import annotations

import builtins
import operator
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from ctypes import c_float
from functools import reduce
from typing import Any
from weakref import WeakValueDictionary

from .names import DataName, IndexName, index_name

BYTES = {"i1": 1, "i8": 1, "i16": 2, "i32": 4, "i64": 8, "float": 4, "double": 8}
FLOATS = ("float", "double")

_OPPOSITES = "eq:ne slt:sge sgt:sle ult:uge ugt:ule foeq:fune fone:fueq folt:fuge fogt:fule"
_OPPOSITES += " fole:fugt foge:fult ford:funo"
INVERSE = {a: b for pair in _OPPOSITES.split() for a, b in (pair.split(":"), pair.split(":")[::-1])}
"""Each comparison and its negation. Those of floats are LLVM's predicates behind an `f`."""

CASTS = frozenset({"trunc", "zext", "sext", "fptrunc", "fpext", "fptosi", "fptoui", "sitofp", "uitofp", "bitcast"})

Flags = frozenset[str]
NO_FLAGS: Flags = frozenset()


class Expr:
    """One node. Build nodes with `make` and the helpers below, never directly."""

    __slots__ = ("__weakref__", "args", "flags", "free", "op", "type", "value")
    op: str
    type: str
    args: tuple[Expr, ...]
    value: Any
    """The integer or the bits of a constant, the name of a leaf, the function that is called, or a narrow format."""
    flags: Flags
    """How a floating-point operation may or must depart from numba's bits. `fastmath` lists them."""
    free: frozenset[str]
    """The names of the indices and vars below this node. `names` has their types."""

    def varies_only_with(self, *kinds: builtins.type[IndexName]) -> bool:
        return all(isinstance(name, kinds) for name in self.free)

    def varies_with(self, kind: builtins.type[IndexName | DataName]) -> bool:
        return any(isinstance(name, kind) for name in self.free)

    def __add__(self, other: Expr | int) -> Expr:
        return make("add", self.type, self, lift(other, self.type))

    def __sub__(self, other: Expr | int) -> Expr:
        return make("sub", self.type, self, lift(other, self.type))

    def __mul__(self, other: Expr | int) -> Expr:
        return make("mul", self.type, self, lift(other, self.type))

    def __floordiv__(self, other: Expr | int) -> Expr:
        return make("floordiv", self.type, self, lift(other, self.type))

    def __mod__(self, other: Expr | int) -> Expr:
        return make("floormod", self.type, self, lift(other, self.type))

    def __and__(self, other: Expr) -> Expr:
        return make("and", self.type, self, other)

    def __or__(self, other: Expr) -> Expr:
        return make("or", self.type, self, other)

    def __invert__(self) -> Expr:
        return _negate(self)

    def __lt__(self, other: Expr | int) -> Expr:
        return make("slt", "i1", self, lift(other, self.type))

    def __le__(self, other: Expr | int) -> Expr:
        return make("sle", "i1", self, lift(other, self.type))

    def __gt__(self, other: Expr | int) -> Expr:
        return make("sgt", "i1", self, lift(other, self.type))

    def __ge__(self, other: Expr | int) -> Expr:
        return make("sge", "i1", self, lift(other, self.type))

    def equals(self, other: Expr | int) -> Expr:
        return make("eq", "i1", self, lift(other, self.type))

    def __reduce__(self) -> tuple[Any, ...]:
        # A flat listing, because chains of operations outgrow pickle's recursion.
        number = {node: k for k, node in enumerate(postorder([self]))}
        return _from_listing, ([(n.op, n.type, [number[a] for a in n.args], n.value, sorted(n.flags)) for n in number],)

    def __repr__(self) -> str:
        return describe(self)


_NO_NAMES: frozenset[str] = frozenset()
_NODES: WeakValueDictionary[tuple[Any, ...], Expr] = WeakValueDictionary()


def _node(op: str, type: str, args: tuple[Expr, ...], value: Any, flags: Flags = NO_FLAGS) -> Expr:
    key = (op, type, args, value, flags)
    node = _NODES.get(key)
    if node is None:
        node = Expr()
        node.op, node.type, node.args, node.value, node.flags = key
        if op in ("index", "var"):
            node.value = index_name(value) if op == "index" else DataName(value)
            node.free = frozenset([node.value])
        else:
            node.free = _NO_NAMES.union(*(a.free for a in args))
        node = _NODES.setdefault(key, node)
    return node


def _from_listing(listing: list[tuple[str, str, list[int], Any, list[str]]]) -> Expr:
    nodes: list[Expr] = []
    for op, type, args, value, flags in listing:
        nodes.append(_node(op, type, tuple(nodes[k] for k in args), value, frozenset(flags)))
    return nodes[-1]


def bits(type: str) -> int:
    return 1 if type == "i1" else 8 * BYTES[type]


def const(value: float, type: str = "i64") -> Expr:
    """A constant. Integers wrap to their signed value, and floats are kept as a double's bits."""
    if type in FLOATS:
        return float_from_bits(struct.unpack("<Q", struct.pack("<d", value))[0], type)
    half = 1 << bits(type) >> 1
    return _node("const", type, (), int(value) & 1 if type == "i1" else (int(value) + half) % (2 * half) - half)


def float_from_bits(pattern: int, type: str) -> Expr:
    return _node("const", type, (), pattern)


def float_value(constant: Expr) -> float:
    return float(struct.unpack("<d", struct.pack("<Q", constant.value))[0])


def lift(value: Expr | int, type: str = "i64") -> Expr:
    return value if isinstance(value, Expr) else const(value, type)


def input_(name: str, type: str = "i64") -> Expr:
    return _node("input", type, (), name)


def index(name: str) -> Expr:
    return _node("index", "i64", (), name)


def var(name: str, type: str) -> Expr:
    return _node("var", type, (), name)


TRUE, FALSE, ZERO, ONE = const(1, "i1"), const(0, "i1"), const(0), const(1)

_FOLD: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": lambda a, b: a << (b & 63),
    "floordiv": lambda a, b: a // (b or 1),
    "floormod": lambda a, b: a % (b or 1),
    "eq": operator.eq,
    "ne": operator.ne,
    "slt": operator.lt,
    "sle": operator.le,
    "sgt": operator.gt,
    "sge": operator.ge,
}
_FOLD_DOUBLES: dict[str, Callable[[float, float], float]] = {
    "fadd": operator.add,
    "fsub": operator.sub,
    "fmul": operator.mul,
    "fdiv": operator.truediv,
    "folt": operator.lt,
    "fuge": lambda a, b: not a < b,
}
_COMMUTATIVE = ("add", "mul", "and", "or", "xor", "eq", "ne")


def make(op: str, type: str, *args: Expr, value: Any = None, flags: Flags = NO_FLAGS) -> Expr:
    """The node `op(*args)`, after the simplifications that change no bit of any result."""
    if op in _COMMUTATIVE and args[0].op == "const":
        args = args[::-1]
    if op == "select":
        simpler = _simplify_select(*args)
    elif op in CASTS:
        simpler = _simplify_cast(op, type, args[0])
    elif op == "shorten":
        simpler = _simplify_shortening(type, args[0], value)
    elif op == "usually":
        simpler = args[0] if args[0].op == "const" else None
    else:
        simpler = _simplify_binary(op, type, *args) if len(args) == 2 else None
    return simpler or _node(op, type, args, value, flags)


def _simplify_binary(op: str, type: str, a: Expr, b: Expr) -> Expr | None:
    if op in ("fmul", "fadd") and (neutral := const(1.0 if op == "fmul" else -0.0, type)) in (a, b):
        return b if a is neutral else a
    if a.type == "double" and op in _FOLD_DOUBLES and a.op == b.op == "const" and (op != "fdiv" or float_value(b)):
        return const(_FOLD_DOUBLES[op](float_value(a), float_value(b)), type)
    if op in INVERSE and (a.op, b.op) == ("fpext", "const") and c_float(float_value(b)).value == float_value(b):
        return make(op, type, a.args[0], float_from_bits(b.value, "float"))
    if op not in _FOLD or (a.type == "i1" and op in ("slt", "sle", "sgt", "sge")):
        return None
    if a is b and op not in ("add", "mul", "shl", "floordiv", "floormod"):
        return a if op in ("and", "or") else const(_FOLD[op](0, 0), type)
    if b.op != "const":
        return None
    if a.op == "const":
        return const(_FOLD[op](a.value, b.value), type)
    if a.type == "i1" and op in ("and", "or", "xor", "eq", "ne"):
        return select(a, const(_FOLD[op](1, b.value), type), const(_FOLD[op](0, b.value), type))
    if (op, b.value) in (("add", 0), ("sub", 0), ("or", 0), ("xor", 0), ("mul", 1), ("floordiv", 1)):
        return a
    if (op, b.value) in (("mul", 0), ("and", 0), ("floormod", 1)):
        return const(0, type)
    if op == "sub":
        return a + int(-b.value)
    if op == "add" and a.op == "add" and a.args[1].op == "const":
        return a.args[0] + int(a.args[1].value + b.value)
    if op in INVERSE and a.op == "zext" and a.args[0].type == "i1":
        return select(a.args[0], const(_FOLD[op](1, b.value), type), const(_FOLD[op](0, b.value), type))
    if op in ("eq", "ne") and a.op == "select" and any(arm.op == "const" for arm in a.args[1:]):
        return select(a.args[0], make(op, type, a.args[1], b), make(op, type, a.args[2], b))
    return None


def _simplify_select(condition: Expr, yes: Expr, no: Expr) -> Expr | None:
    if condition.op == "const" or yes is no:
        return yes if condition is TRUE else no
    if yes.type != "i1":
        return None
    known = {condition: TRUE, ~condition: FALSE}
    yes, no = known.get(yes, yes), ~known[no] if no in known else no
    if yes is no:
        return yes
    if yes.op == no.op == "const":
        return condition if yes is TRUE else ~condition
    if yes.op == "const":
        return condition | no if yes is TRUE else ~condition & no
    if no.op == "const":
        return ~condition | yes if no is TRUE else condition & yes
    return None


def _simplify_cast(op: str, type: str, a: Expr) -> Expr | None:
    if a.type == type:
        return a
    if a.op == "const" and op in ("trunc", "zext", "sext"):
        return const(a.value % (1 << bits(a.type)) if op == "zext" else -a.value if a is TRUE else a.value, type)
    if a.op == "const" and (op, a.type, type) in (("sitofp", "i64", "double"), ("bitcast", "double", "i64")):
        return const(a.value, type)
    if a.op == "const" and (op, a.type, type) == ("uitofp", "i64", "double"):
        return const(a.value % 2**64, type)
    if op == "sext" and a.op == "narrow" and a.args[0].type == type:
        return a.args[0]
    if op == "trunc" and a.op in ("zext", "sext") and a.args[0].type == type:
        return a.args[0]
    return None


def _simplify_shortening(type: str, a: Expr, format: str) -> Expr | None:
    """See `narrow.py`."""
    if a.op == "fpext":
        return make("shorten", type, a.args[0], value=format)
    return a.args[0] if (a.op, a.value) == ("widen", format) else None


def _negate(condition: Expr) -> Expr:
    def step(node: Expr, negated: Mapping[Expr, Expr]) -> Expr:
        if node.op == "const":
            return const(not node.value, "i1")
        if node.op in INVERSE:
            return _node(INVERSE[node.op], "i1", node.args, None)
        if node.op in ("and", "or"):
            return _node("or" if node.op == "and" else "and", "i1", tuple(negated[a] for a in node.args), None)
        return node.args[0] if node.op == "not" else _node("not", "i1", (node,), None)

    negated: dict[Expr, Expr] = {}
    for node in postorder([condition], lambda node: node.op in ("and", "or")):
        negated[node] = step(node, negated)
    return negated[condition]


def differs(a: Expr, b: Expr) -> Expr:
    """In any bit."""
    return ~make("bitcast", f"i{bits(a.type)}", a).equals(make("bitcast", f"i{bits(b.type)}", b))


def select(condition: Expr, yes: Expr | int, no: Expr | int) -> Expr:
    """An arm that is a Python integer is an i64."""
    return make("select", lift(yes).type, condition, lift(yes), lift(no))


def minimum(a: Expr, b: Expr | int) -> Expr:
    return select(a < b, a, lift(b, a.type))


def maximum(a: Expr, b: Expr | int) -> Expr:
    return select(a > b, a, lift(b, a.type))


def ceil_div(a: Expr, b: Expr | int) -> Expr:
    return (a + b - 1) // b


def product(factors: Iterable[Expr]) -> Expr:
    return reduce(operator.mul, factors, ONE)


def total(terms: Iterable[Expr]) -> Expr:
    return reduce(operator.add, terms, ZERO)


def dot(values: Iterable[Expr], factors: Iterable[Expr | int]) -> Expr:
    """As far as the shorter goes."""
    return total(map(operator.mul, values, factors))


def as_number(condition: Expr) -> Expr:
    return make("zext", "i64", condition)


def as_extreme(node: Expr) -> Callable[[Expr, Expr], Expr] | None:
    """`minimum` or `maximum`, if one of them has made the node."""
    if node.op != "select" or node.args[0].args != node.args[1:]:
        return None
    return {"slt": minimum, "sgt": maximum}.get(node.args[0].op)


def power_of_two(exponent: Expr) -> Expr:
    return make("shl", "i64", ONE, exponent)


def all_of(conditions: Iterable[Expr]) -> Expr:
    return reduce(operator.and_, conditions, TRUE)


def any_of(conditions: Iterable[Expr]) -> Expr:
    return reduce(operator.or_, conditions, FALSE)


def conjuncts(*conditions: Expr) -> tuple[Expr, ...]:
    """The terms whose `and` is all of `conditions`."""
    nodes = postorder(conditions, lambda node: node.op == "and")
    return tuple(node for node in nodes if node.op != "and" and node is not TRUE)


def postorder(roots: Iterable[Expr], enter: Callable[[Expr], bool] | None = None) -> Iterator[Expr]:
    """Each node once, operands first. The operands of a node that fails `enter` are left out."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, ready = stack.pop()
        if ready:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if node.args and (enter is None or enter(node)):
                stack.extend((arg, False) for arg in reversed(node.args))


def maximal(roots: Iterable[Expr], wanted: Callable[[Expr], bool]) -> list[Expr]:
    """The largest subexpressions of `roots` that are `wanted`."""
    return [node for node in postorder(roots, lambda node: not wanted(node)) if wanted(node)]


class Substitution:
    """A function that replaces subexpressions, and remembers its work between calls."""

    def __init__(self, replacements: Mapping[Expr, Expr] | None = None) -> None:
        self._done = dict(replacements or {})

    def rewrite(self, node: Expr) -> Expr:
        """A hook that sees each node after its operands were replaced."""
        return node

    def __call__(self, root: Expr) -> Expr:
        done = self._done
        for node in postorder([root], lambda node: node not in done):
            if node not in done:
                args = tuple(done[arg] for arg in node.args)
                done[node] = self.rewrite(node if args == node.args else rebuild(node, args))
        return done[root]


def rebuild(node: Expr, args: tuple[Expr, ...]) -> Expr:
    return ~args[0] if node.op == "not" else make(node.op, node.type, *args, value=node.value, flags=node.flags)


def flagged(node: Expr, flags: Flags) -> Expr:
    """The same operation with these flags and no others."""
    return _node(node.op, node.type, node.args, node.value, flags)


_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "floormod": "%", "and": "&", "or": "|"}
_SYMBOLS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "shl": "<<", "ashr": ">>"}


def describe(node: Expr, depth: int = 8) -> str:
    """The expression for people to read, cut off below `depth` levels."""
    if node.op == "const":
        return repr(float_value(node) if node.type in FLOATS else node.value)
    if not node.args or not depth:
        return "..." if node.args else str(node.value)
    args = [describe(arg, depth - 1) for arg in node.args]
    if symbol := _SYMBOLS.get(node.op) or _SYMBOLS.get(re.sub("^(fo|f|s)", "", node.op)):
        nested = (f"({text})" if len(arg.args) == 2 else text for arg, text in zip(node.args, args, strict=True))
        return f" {symbol} ".join(nested)
    return f"{node.value if node.op == 'call' else node.op}({', '.join(args)})"
