"""Functions that make, rebind and return arrays, each called on its own results, also as device arrays.

A function takes and returns two matrices and a vector. The letters of a kind are the sizes of its axes.
"""

import itertools
import warnings
from contextlib import contextmanager
from dataclasses import dataclass

import numba
import numpy as np

import polyacc

from .compare import Invalid, Verdict, device_fault, noting_rounding
from .helpers import NAMES

_KINDS = ("nm", "nm", "nm", "mn", "m", "n")
_ERRORS = ArithmeticError, ValueError


@numba.njit
def edges(x):
    out = np.zeros_like(x)
    out[1:-1] = x[2:] - x[:-2]
    return out


@numba.njit
def repeated(x, times):
    for _ in range(times):
        x = x - edges(x)
    return x


@numba.njit
def halves(x):
    return np.maximum(x, 0.0), (x - 1)[::-1]


@dataclass(frozen=True)
class Chain:
    source: str
    calls: tuple[tuple[int, int, int], ...]
    """The two sizes and the integer argument of each."""
    exact: bool
    order: str
    """That of the second matrix."""

    def function(self):
        namespace = {"np": np, **NAMES, "edges": edges, "repeated": repeated, "halves": halves, "__name__": "fuzzed"}
        exec(compile(self.source, "<fuzzed>", "exec"), namespace)
        return namespace["f"]

    def arrays(self, n, m):
        rng = np.random.default_rng([n, m])
        a, b, v = (rng.integers(-3, 4, shape) + self.exact * rng.random(shape) for shape in ((n, m), (n, m), m))
        return a, np.array(b, order=self.order), v

    def check(self, target):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("error", polyacc.BugWarning)
            theirs = numba.njit(self.function(), no_cfunc_wrapper=True)
            ours, compared = polyacc.jit(self.function(), target=target, exact=self.exact), 0
            for number, (n, m, k) in enumerate(self.calls):
                place = polyacc.to_device if number != 1 else tuple
                for failure in self._steps(theirs, ours, self.arrays(n, m), place(self.arrays(n, m)), k):
                    compared += 1
                    if failure:
                        return Verdict(f"{failure}\nat n={n}, m={m}, k={k}, with {place.__name__}")
        return Verdict(device_fault(ours), bool(set(ours.stats.calls) - {"numba"}), compared)

    def _steps(self, theirs, ours, wanted, got, k):
        """The chain ends where numba rounds, as sums may be reordered, and at new types, which take long to compile."""
        types = list(map(numba.typeof, wanted))
        for _ in range(3):
            try:
                theirs.compile((*map(numba.typeof, wanted), numba.int64))
            except NotImplementedError:  # numba cannot allocate an expression's result whose layout has been widened
                return
            except numba.NumbaError as error:
                raise Invalid(str(error)) from None
            expected, rounded = noting_rounding(_outcome, theirs, wanted, k)
            if rounded and not self.exact:
                return
            try:
                actual = _outcome(ours, got, k)
                yield _difference((*expected, *wanted), (*actual, *got), type(got[0]))
            except Exception as error:
                yield f"{type(error).__name__}: {error}"
            wanted, got = expected[:3], actual[:3]
            if len(wanted) < 3 or (list(map(numba.typeof, wanted)) != types and k != 1):
                return


def _outcome(function, arrays, k):
    try:
        return function(*arrays, k)
    except _ERRORS as error:
        return (type(error),)


def _placement(array):
    """A NumPy array with its addresses, whose elements may not be read."""
    return array._view.array(None) if isinstance(array, polyacc.DeviceArray) else array


def _difference(expected, actual, kind):
    if len(expected) != len(actual):
        return f"gave {actual[0]!r:.60}, and numba {expected[0]!r:.60}"
    arrays = [k for k, each in enumerate(expected) if isinstance(each, np.ndarray)]
    for k, (want, got) in enumerate(zip(expected, actual, strict=True)):
        if type(got) is not (kind if k in arrays else type(want)):
            return f"value {k} is a {type(got).__name__}"
        if k in arrays and _layout(want) != _layout(got):
            return f"value {k} has the layout {_layout(got)}, and numba's {_layout(want)}"
        if want is not got and not np.array_equal(want, np.asarray(got), equal_nan=True):
            return f"value {k} differs"
    for pair in itertools.combinations(arrays, 2):
        want, got = (np.shares_memory(*(_placement(each[k]) for k in pair)) for each in (expected, actual))
        if want != got:
            return f"values {pair} {'share' if got else 'do not share'} memory"
    return None


def _layout(array):
    steps = [stride for stride, extent in zip(array.strides, array.shape, strict=True) if extent > 1 and array.size]
    return array.dtype, array.shape, steps


def generate(rng, exact, lines):
    sizes = (range(2, 7), range(3, 9)), ((1, 4, 33), (0, 1, 5, 65)), ((31, 40, 70), (2, 33, 64))
    calls = tuple((rng.choice(n), rng.choice(m), rng.randrange(4)) for n, m in sizes)
    return Chain(_Writer(rng, exact).function(lines + rng.randrange(3)), calls, exact, rng.choice("CCCF"))


class _Writer:
    def __init__(self, rng, exact):
        self.rng, self.exact, self.one_of = rng, exact, lambda *items: rng.choice(items)
        self.lines, self.margin = ["def f(a, b, v, k):", "    n, m = a.shape", "    s = 1.0"], "    "
        self.variables = {"a": "nm", "b": "nm", "v": "m"}

    def function(self, statements):
        for _ in range(statements):
            self.statement()
        results = [self.one_of(self.variable, self.variable, self.view, self.value)(kind) for kind in ("nm", "nm", "m")]
        extra = self.one_of("s", "s", "None", f"{self.variable('nm')}[1:, ::2]", self.value("n"))
        self.emit(f"return {', '.join(results)}, {extra}")
        return "\n".join(self.lines) + "\n"

    def emit(self, *lines):
        self.lines += (self.margin + line for line in lines)

    @contextmanager
    def block(self, header):
        self.emit(f"{header}:")
        outer, self.margin = dict(self.variables), self.margin + "    "
        yield
        self.variables, self.margin = outer, self.margin[4:]

    def variable(self, kind):
        names = [name for name, own in self.variables.items() if own == kind]
        if not names:
            return f"{self.variable('nm')}.T" if kind == "mn" else f"{self.variable('nm')}.sum(axis=1)"
        return self.one_of(*names, names[-1])

    def view(self, kind):
        x = self.variable(kind)
        if len(kind) == 1:
            return self.one_of(f"{x}[::-1]", f"{x}[:]", f"{self.variable('nm')}[0]" if kind == "m" else x)
        return self.one_of(f"{x}[::-1]", f"{x}[:, ::-1]", f"{self.variable(kind[::-1])}.T", f"{x}[:]")

    def scalar(self):
        return self.one_of("2.0", "-1.0", "k", "s", "0.3" if self.exact else "3.0")

    def value(self, kind, depth=2):
        """A new array."""

        def operand(kind=kind):
            return self.value(kind, depth - 1) if depth and self.rng.random() < 0.3 else self.variable(kind)

        shape = f"({', '.join(kind)},)"
        forms = [
            lambda: f"({operand()} {self.one_of('+', '-', '*')} {operand()})",
            lambda: f"({operand()} + {self.scalar()} * {operand()})",
            lambda: f"({self.view(kind)} - {operand(kind[-1])})",
            lambda: f"np.where({operand()} > 0, {operand()}, {self.scalar()})",
            lambda: f"np.minimum({operand()}, {self.scalar()})",
            lambda: f"{self.one_of(operand, lambda: self.view(kind))()}.copy()",
            lambda: self.one_of(f"np.zeros({shape})", f"np.ones_like({operand()})", f"np.full({shape}, s)"),
            lambda: f"edges({operand()})",
            lambda: self.one_of(f"repeated({operand()}, k)", f"halves({operand()})[{self.one_of(0, 1)}]"),
        ]
        if len(kind) == 1:
            other = "n" if kind == "m" else "m"
            forms += [
                lambda: f"{operand('nm')}.sum(axis={int(kind == 'n')})",
                lambda: f"({operand(kind + other)} @ {operand(other)})",
                lambda: f"(np.arange({kind}) * {self.one_of('1.0', '-2.0')})",
            ]
        else:
            forms += [
                lambda: f"({operand()} @ ({operand(kind[::-1])} @ {operand()}))",
                lambda: f"np.outer({operand(kind[0])}, {operand(kind[1])})",
            ]
        return self.rng.choice(forms)()

    def statement(self):
        name, kind = self.one_of(*self.variables.items())
        forms = [self.define] * 4 + [self.rebind] * 2 + [self.update, self.fill, self.measure]
        self.rng.choice(forms + [self.control] * 2 * (len(self.margin) < 12))(name, kind)

    def define(self, *_):
        name, kind = f"t{len(self.lines)}", self.one_of(*_KINDS)
        self.emit(f"{name} = {self.one_of(self.value, self.value, self.value, self.view)(kind)}")
        self.variables[name] = kind

    def rebind(self, name, kind):
        other = self.one_of(*(each for each, own in self.variables.items() if own == kind))
        new = f"{name} = {name} + {self.value(kind)}", f"{name} = {self.value(kind)}"
        self.emit(self.one_of(*new, *new, f"{name}, {other} = {other}, {name}", f"{name} = {self.view(kind)}"))

    def update(self, name, kind):
        value = self.value(kind)
        self.emit(self.one_of(f"{name} -= {value}", f"{name}[1:] = {value}[:-1]", f"{name}[:1] = {self.scalar()}"))

    def fill(self, source, kind):
        name, first, at = f"t{len(self.lines)}", self.one_of(0, 1), ", ".join("ij"[: len(kind)])
        self.emit(f"{name} = np.{'zeros' if first else 'empty'}_like({source})", f"for i in range({first}, {kind[0]}):")
        value = self.one_of(f"{source}[{at.replace('i', f'i - {first}')}] + i", f"{source}[{at}] + 0 // (k - 3)")
        inner = f"for j in range({kind[1]}): " if len(kind) > 1 else ""
        self.emit(f"    {inner}{name}[{at}] = {value}")
        self.variables[name] = kind

    def measure(self, name, kind):
        element = f"{name}[{', '.join(['-1'] * len(kind))}]"
        probes = f"if m: s = on_host({element})", f"if m: {element} += on_host(s)"
        self.emit(self.one_of(f"s = {name}.sum()", f"s = {name}.max()", *probes))

    def control(self, name, kind):
        with self.block(header := self.one_of("for _ in range(k)", "for _ in range(3)", "if k > 1", "if s > 0")):
            for _ in range(self.one_of(0, 1, 2)):
                self.statement()
            self.rebind(name, kind)
            if header.startswith("for") and self.rng.random() < 0.3:
                self.emit(f"if {name}.sum() > 0: break")
        if header.startswith("if") and self.rng.random() < 0.5:
            with self.block("else"):
                self.rebind(name, kind)
