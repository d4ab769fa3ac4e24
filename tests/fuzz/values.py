"""The lower half of the fuzzer's grammar: choices, arrays, subscripts and values."""

import itertools
import re
from contextlib import contextmanager
from dataclasses import dataclass, replace

from .program import Array

_DTYPES = {float: ("float64", "float64", "float64", "float32"), int: ("int64", "int64", "int32", "int16", "uint8")}


@dataclass(frozen=True)
class Loop:
    """Its index stays within `range(margin, size - margin)`."""

    index: str
    size: str
    margin: int = 0


@dataclass(frozen=True)
class Scope:
    loops: tuple[Loop, ...] = ()
    values: tuple[tuple[type, str], ...] = ()
    """The scalars, and elements of scratch arrays, that may be read."""

    def inside(self, loop):
        return replace(self, loops=(*self.loops, loop))

    def knowing(self, kind, value):
        return replace(self, values=(*self.values, (kind, value)))


class ValueWriter:
    def __init__(self, rng, exact, room, rounds=False, library=False):
        self.rng, self.exact, self.room, self.rounds, self.library = rng, exact, room, rounds, library
        self.lines, self.depth = [], 1
        self.arrays, self.volumes, self.results = [], set(), []
        self.read, self.written = set(), set()
        self.numbers = itertools.count()

    # Choices and text

    def chance(self, probability):
        return self.rng.randrange(100) >= 100 * (1 - probability)

    def one_of(self, *options):
        return options[self.rng.randrange(len(options))]

    def weighted(self, *options):
        """One of (weight, option)."""
        return self.one_of(*(option for weight, option in options for _ in range(weight)))

    def name(self, prefix):
        return f"{prefix}{next(self.numbers)}"

    def emit(self, *lines):
        self.lines += ("    " * self.depth + line for line in lines)

    @contextmanager
    def block(self, header):
        self.emit(header + ":")
        self.depth += 1
        yield
        self.depth -= 1

    @property
    def has_room(self):
        return len(self.lines) < self.room

    # Arrays and subscripts

    def array(self, kind, axes, writes=False, flat=True):
        avoided = set() if self.chance(0.12) else self.written | (self.read if writes else set())
        fitting = [
            array
            for array in self.arrays
            if array.axes == axes and array.dtype in _DTYPES[kind] and not array.indexes and array not in avoided
            if flat or array.layout != "flat"
        ]
        array = self.one_of(*fitting) if fitting and not self.chance(0.05) else self.new_array(kind, axes, flat=flat)
        (self.written if writes else self.read).add(array)
        return array

    def new_array(self, kind, axes, indexes=None, flat=True):
        layout = self.weighted((7, "C"), (2, "A"), (len(axes) > 1, "F"), (flat and len(axes) == 2, "flat"))
        # An F-ordered array with an axis of 0 or 1 would be C-ordered too, and numba would take it for that.
        pad = 2 if layout == "F" or (layout != "flat" and self.chance(0.3)) else 0
        dtype = self.one_of("int64", "int32") if indexes else self.one_of(*_DTYPES[kind])
        self.arrays.append(
            Array(self.name("aAT"[len(axes) - 1] if kind is float else "K"), dtype, axes, pad, layout, indexes)
        )
        self.volumes.add(axes)
        return self.arrays[-1]

    def indirect(self, scope, size):
        """A subscript for `size` that comes from the data."""
        loop = self.one_of(*scope.loops)
        made = (array for array in self.arrays if (array.axes, array.indexes) == ((loop.size,), size))
        return f"{(next(made, None) or self.new_array(int, (loop.size,), size)).name}[{loop.index}]"

    def subscript(self, scope, loop, array, plain):
        i, n = loop.index, loop.size
        if self.chance(plain):
            return i
        wraps, room = array.layout != "flat", loop.margin + array.pad
        twins = [other.index for other in scope.loops if other.size == n and other is not loop]
        return self.weighted(
            (5 * (room > 0), lambda: f"{i} + {self.one_of(1, room)}"),
            (4 * (wraps or loop.margin > 0), lambda: f"{i} - 1"),
            (3, lambda: f"{n} - 1 - {i}"),
            (wraps, lambda: self.one_of(f"-1 - {i}", f"-{i}", f"{i} - {n}")),
            (room > 1, lambda: f"{i} + d % 3"),
            (1, lambda: self.one_of(f"({i} + 1) % {n}", f"({i} + d) % {n}", f"({i} * 2) % {n}")),
            (1, lambda: self.one_of(f"min({i} + 1, {n} - 1)", f"max({i} - d, 0)", f"{i} // 2", "0", f"{n} - 1")),
            (2 * bool(twins), lambda: self.one_of("({} + {}) // 2", "max({}, {})", "abs({} - {})").format(i, twins[0])),
            (2 * wraps, lambda: self.indirect(scope, n)),
        )()

    def at(self, array, subscripts):
        if array.layout != "flat":
            return f"{array.name}[{', '.join(subscripts)}]"
        row, column = (each if each.isalnum() else f"({each})" for each in subscripts)
        return f"{array.name}[{row} * {array.axes[1]} + {column}]"

    def element(self, scope, kind, loops, writes=False, plain=0.65):
        loops = self.rng.sample(loops, len(loops)) if self.chance(0.2) else loops
        array = self.array(kind, tuple(loop.size for loop in loops), writes)
        text = self.at(array, [self.subscript(scope, loop, array, plain) for loop in loops])
        return f"np.int64({text})" if array.dtype == "uint8" and not writes else text

    def load(self, scope, kind):
        loops = [loop for loop in scope.loops if self.chance(0.8 if loop is scope.loops[-1] else 0.6)]
        return self.element(scope, kind, loops or scope.loops[-1:])

    # Expressions

    def leaf(self, scope, kind):
        known = [value for its_kind, value in scope.values if its_kind is kind]
        return self.weighted(
            (8 * bool(scope.loops), lambda: self.load(scope, kind)),
            (5 * bool(known), lambda: self.one_of(*reversed(known))),
            (bool(scope.loops), lambda: ("{}" if kind is int else "float({})").format(self.one_of(*scope.loops).index)),
            (1, lambda: self.one_of("1", "q", "-2") if kind is int else self.one_of("1.0", "alpha", "-2.0")),
        )()

    def value(self, scope, kind, depth=2):
        if depth == 0 or not self.chance((0.3 if self.has_room else 0.22) * depth):
            return self.leaf(scope, kind)
        forms = ["({a} + {b})", "({a} - {b})", "max({a}, {b})", "min({a}, {b})", "abs({a})", "({a} if {c} else {b})"]
        if kind is int:
            forms += ["({a} * 3)", "({a} ^ {b})", "({a} >> 1)", "({a} // 2)", "({a} // {b})", "({a} % q)", "int({c})"]
        else:
            forms += ["({a} * {b})"] * 4 + ["({a} + {b})", "({a} + {k})", "(-{a})"]
            forms += ["({a} / {b})", "math.sqrt(abs({a}))", "({a} * 0.3)", "np.float32({a})"] * self.rounds
            forms += ["({a} * {b} + {a})", "({a} - {b} * {b})", "blend({a}, {b})"]
            forms += ["math.exp({a})", "math.log(abs({a}))", "math.sin({a})", "(abs({a}) ** {b})"] * self.library
        operands = {
            "a": lambda: self.value(scope, kind, depth - 1),
            "b": lambda: self.value(scope, kind, depth - 1),
            "c": lambda: self.condition(scope),
            "k": lambda: self.leaf(scope, int),
        }
        return re.sub(r"{(\w)}", lambda hole: operands[hole[1]](), self.one_of(*forms))

    def term(self, scope, kind):
        """A value to be stored. An integer is made small, so that no recurrence overflows."""
        value = self.value(scope, kind)
        return f"{value} {self.one_of('% 7', '& 15', '% 9 - 4')}" if kind is int else value

    def condition(self, scope):
        relation = self.one_of("<", ">", "<=", ">=", "==", "!=")
        if not scope.loops:
            return f"q {relation} 1"
        i, j = (self.one_of(*scope.loops) for _ in range(2))
        other = j.index if i is not j else "d"
        return self.weighted(
            (3, lambda: f"{i.index} {relation} {self.one_of(other, '1', f'{i.size} - 2', f'{i.size} - {other}')}"),
            (1, lambda: f"{self.one_of(i.index, f'({i.index} + {other})')} % {self.one_of(2, 3)} {relation} 1"),
            (3, lambda: f"{self.load(scope, float)} {relation} {self.one_of('0.0', '1.0', 'alpha')}"),
            (1, lambda: f"{self.leaf(scope, float)} {relation} {self.leaf(scope, float)}"),
            (1, lambda: f"{self.leaf(scope, int)} {relation} 1"),
            (1, lambda: f"({self.condition(scope)} {self.one_of('and', 'or', 'and not')} {self.condition(scope)})"),
        )()

    def kind(self):
        return int if self.chance(0.3) else float
