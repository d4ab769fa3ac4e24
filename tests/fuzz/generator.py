"""The grammar of the fuzzed programs. Every choice comes from one `random.Random`, the simplest first.

Subscripts are in bounds by construction, integers stay far from overflow, and every `while` has a counter.
Arrays are made on demand, and a nest seldom reads what it writes, so most nests have a parallel loop.
"""

import re
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

from .draws import draws
from .everyday import everyday
from .families import FAMILIES, parallel_steps, settings
from .functions import with_functions
from .host_code import host_steps
from .irregular import KINDS
from .program import SCALARS, SIZES, Array, Program, choose_calls
from .spellings import spellings
from .values import Loop, Scope, ValueWriter

_MOST_DEPTH = 3


def generate(rng, exact, lines, only=None, library=False):
    """From `lines` lines on, the program only finishes what it has begun. With `library`, it may call `exp` and so on.

    A program whose sums may be reordered only adds and multiplies its floats, so that most calls round nothing.
    `only` may be "draws", "everyday", "families", "functions", "host code", "spellings", "irregular" or one of its
    `KINDS`.
    """
    if kinds := [kind for kind in KINDS if only in ("irregular", kind.__name__)]:
        return rng.choice(kinds)(rng, exact)
    if only == "spellings":
        return spellings(rng, exact)
    if only == "draws":
        return draws(rng, library)
    if only == "everyday":
        return _Writer(rng, True, lines).with_everyday_python()
    if only == "functions":
        return with_functions(rng, exact)
    if only == "host code" or (not only and rng.randrange(16) == 15):
        return _Writer(rng, True, lines).with_host_code()
    if exact or rng.random() < 0.6:
        program = _Writer(rng, exact, lines, rounds=True, library=library).program(only)
        if program.may_round:
            return program
    return _Writer(rng, exact, lines).program(only)


class _Writer(ValueWriter):
    # Loops

    @contextmanager
    def loop(self, scope, size=None, plain=0.5):
        outer = self.one_of(*scope.loops) if scope.loops else None
        i = "ijkl"[len(scope.loops)]
        n = size or self.one_of(*SIZES)
        margin, bounds = 0, n
        if not self.chance(plain):
            stepped = (f"0, {n}, 2", f"1, {n}, 3", f"0, {n}, step", f"{n} - 1, -1, -step", f"{n} - 1, 0, -2")
            margin, n, bounds = self.weighted(
                (4, lambda: (1, n, f"1, {n} - 1")),
                (2, lambda: (0, n, f"{n} - 1, -1, -1")),
                (3, lambda: (0, n, self.one_of(*stepped))),
                (2, lambda: (0, n, self.one_of(f"d, {n}", f"{n} - d", f"{n} // 2", f"min({n}, 3)"))),
                (6 * bool(outer and not size), lambda: (0, outer.size, self.triangle(outer))),
                (bool(outer), lambda: (0, n, f"min({self.leaf(scope, int)} + 2, {n})")),
            )()
        inner = scope.inside(Loop(i, n, margin))
        self.volumes.add(tuple(loop.size for loop in inner.loops))
        header = f"for {i} in range({bounds})"
        if bounds == n and self.chance(0.08):
            item, array = self.name("e"), self.array(float, (n,))
            header, inner = f"for {i}, {item} in enumerate({array.name}[:{n}])", inner.knowing(float, item)
        with self.block(header):
            yield inner

    def triangle(self, outer):
        i, n = outer.index, outer.size
        band = f"max(0, {i} - 2), min({n}, {i} + 3)"
        return self.one_of(
            i, f"{i} + 1", f"{i}, {n}", f"{i} + 1, {n}", f"{n} - {i}", f"{i}, -1, -1", band, f"{i} % 2, {n}, 2"
        )

    def nest(self, scope, last=None):
        """One loop or more, around a body that ends in `last`."""
        with self.loop(scope) as inner:
            while self.has_room and self.chance(0.3):
                inner = self.statement(inner) or inner
            if len(inner.loops) < _MOST_DEPTH and self.chance((0.5 if self.has_room else 0.25) / len(inner.loops)):
                self.nest(inner, last)
            else:
                (last or self.statement_with_effect)(inner)
            if self.has_room and self.chance(0.15):
                self.statement_with_effect(inner)

    # Statements in loops. One that defines a scalar returns the scope that follows it.

    def statement(self, scope):
        return self.weighted((5, self.statement_with_effect), (3, self.private), (1, self.jump), (1, self.search))(
            scope
        )

    def statement_with_effect(self, scope):
        deeper = self.has_room and len(scope.loops) < _MOST_DEPTH
        self.weighted(
            (7, self.store),
            (2, self.update_cell),
            (1, self.histogram),
            (2, self.pair),
            (1, self.row),
            (2 * (len(scope.loops) > 1), self.recurrence),
            (3 * self.has_room, self.branch),
            (4 * deeper, self.reduction),
            (deeper, self.carried),
            (deeper, self.find),
            (deeper, self.tangle),
            (2 * deeper, self.scratch),
            (deeper, self.slices),
        )(scope)

    def store(self, scope, kind=None, value=None):
        kind = kind or self.kind()
        target = self.element(scope, kind, scope.loops, writes=True, plain=0.85)
        self.emit(f"{target} {self.one_of('=', '=', '=', '+=', '-=')} {value or self.term(scope, kind)}")

    def pair(self, scope):
        """Two cells of one array, which may be the same, both read before either is written."""
        kind, loops = self.kind(), scope.loops[self.rng.randrange(len(scope.loops)) :]
        array = self.array(kind, tuple(loop.size for loop in loops), writes=True)
        a, b = (self.at(array, [self.subscript(scope, loop, array, 0.4) for loop in loops]) for _ in range(2))
        forms = ("{a}, {b} = {b}, {a}", "{a}, {b} = {a} + {x}, {b} + 1", "{a} += {x}; {b} -= 1", "{a} = {x}; {b} = 1")
        forms += ("if {x} > {a}: {a} = {x}; {b} = 1",)
        self.emit(self.one_of(*forms).format(a=a, b=b, x=f"({self.term(scope, kind)})"))

    def row(self, scope):
        """A store through a view of a row or a column."""
        if len(scope.loops) < 2:
            return self.store(scope)
        array, view = self.array(float, tuple(loop.size for loop in scope.loops), True, flat=False), self.name("u")
        subscripts = [self.subscript(scope, loop, array, 0.8) for loop in scope.loops]
        free = self.rng.randrange(len(subscripts))
        subscript, subscripts[free] = subscripts[free], self.one_of(":", "::-1")
        self.emit(f"{view} = {self.at(array, subscripts)}")
        self.emit(f"{view}[{subscript}] {self.one_of('=', '+=')} {self.term(scope, float)}")

    def private(self, scope):
        kind, name = self.kind(), self.name("v")
        if self.chance(0.25):  # the old value of an element that is then overwritten
            cell = self.element(scope, float, scope.loops, writes=True, plain=0.9)
            self.emit(f"{name} = {cell}", f"{cell} = {self.term(scope.knowing(float, name), float)}")
            return scope.knowing(float, name)
        self.emit(f"{name} = {self.term(scope, kind)}")
        if self.chance(0.3):
            with self.block(f"if {self.condition(scope)}"):
                self.emit(f"{name} = {self.term(scope.knowing(kind, name), kind)}")
        return scope.knowing(kind, name)

    def jump(self, scope):
        with self.block(f"if {self.condition(scope)}"):
            self.emit("break" if self.chance(0.5 if len(scope.loops) > 1 else 0.1) else "continue")

    def search(self, scope):
        count, value = self.name("c"), self.name("v")
        self.emit(f"{count}, {value} = 0, {self.leaf(scope, float)}")
        scope = scope.knowing(int, count).knowing(float, value)
        with self.block(f"while {count} < 5 and {self.one_of(f'{value} < 4.0', self.condition(scope))}"):
            self.emit(f"{count} += 1")
            if self.chance(0.3):
                self.jump(scope)
            self.emit(f"{value} += {self.leaf(scope, float)}")
            if self.chance(0.2):
                self.store(scope)
        return scope

    def branch(self, scope):
        with self.block(f"if {self.condition(scope)}"):
            self.statement_with_effect(scope)
        if self.chance(0.5):
            with self.block("else" if self.chance(0.7) else f"elif {self.condition(scope)}"):
                self.statement_with_effect(scope)

    def recurrence(self, scope):
        """A store that reads its neighbours, which calls for interchange or a wavefront."""
        array = self.array(float, tuple(loop.size for loop in scope.loops), writes=True)

        def neighbour():
            shifts = (("", " - 1", " + 1") if loop.margin else ("", " - 1") for loop in scope.loops)
            return self.at(array, [loop.index + self.one_of(*by) for loop, by in zip(scope.loops, shifts, strict=True)])

        value = self.one_of(
            "max({}, {}) + {}", "min({} + {}, {})", "{} - abs({}) * {}" if self.exact else "max({}, {})"
        )
        here = self.at(array, [loop.index for loop in scope.loops])
        self.emit(f"{here} = {value.format(neighbour(), neighbour(), self.leaf(scope, float))}")

    def update(self, scope, kind, cell, operation):
        """One contribution to a reduction, in one of its spellings."""
        x = self.term(scope, kind)
        if operation == "+":
            forms = ("{s} += {x}", "{s} = ({x}) + {s}", "{s} -= {x}", "{s} = {s} + ({x}) - 1")
        elif operation == "*":
            x, forms = f"(-1 if {self.condition(scope)} else 1)", ("{s} *= {x}", "{s} = {x} * {s}")
        elif operation in ("min", "max"):
            order = self.one_of("<", "<=") if operation == "min" else self.one_of(">", ">=")
            forms = ("{s} = {f}({s}, {x})", "{s} = {f}({x}, {s})", f"{{s}} = {{x}} if {{x}} {order} {{s}} else {{s}}")
            forms += (f"if {{x}} {order} {{s}}: {{s}} = {{x}}", f"if not {{s}} {order} {{x}}: {{s}} = {{x}}")
        else:
            forms = ("{s} {f}= {x}",)
        line = self.one_of(*forms).format(s=cell, x=x, f=operation.replace("last", ""))
        if self.chance(0.25):
            with self.block(f"if {self.condition(scope)}"):
                self.emit(line)
        else:
            self.emit(line)

    def operation(self, kind):
        return self.one_of("+", "+", "+", "max", "min", "*", "last", *(("|", "&", "^") if kind is int else ()))

    def update_cell(self, scope):
        kind = self.kind()
        if loops := [loop for loop in scope.loops if self.chance(0.5)]:
            cell = self.element(scope, kind, loops, writes=True, plain=0.8)
        else:
            cell = self.at(self.array(kind, (scope.loops[0].size,), writes=True), [self.one_of("0", "-1")])
        self.update(scope, kind, cell, self.operation(kind))

    def histogram(self, scope):
        kind, size = self.kind(), self.one_of(*scope.loops).size
        bins = self.array(kind, (size,), writes=True)
        subscript = self.indirect(scope, size) if self.chance(0.6) else f"{self.leaf(scope, int)} % {size}"
        self.update(scope, kind, self.at(bins, [subscript]), self.operation(kind))

    def keep(self, scope, kind, name):
        """Use a scalar after its loop."""
        if not scope.loops:
            self.results.append(name)
        elif len(scope.loops) < _MOST_DEPTH and self.has_room and self.chance(0.25):
            self.nest(scope.knowing(kind, name))
        else:
            self.store(scope, kind, f"{name} % 101" if kind is int else name)

    def reduction(self, scope):
        kind, name = self.kind(), self.name("s")
        if self.chance(0.25):
            return self.choice(scope, kind, name)
        if self.chance(0.1):
            return self.flag(scope, name)
        operation, first = self.operation(kind), self.one_of("0", "1", "-1")
        self.emit(f"{name} = {self.term(scope, kind) if self.chance(0.3) else kind(first)}")

        def contribute(inner):
            self.update(inner, kind, name, operation)
            if self.chance(0.15):
                self.update(inner, kind, name, operation if self.chance(0.7) else self.operation(kind))

        self.nest(scope, contribute)
        self.keep(scope, kind, name)
        return scope.knowing(kind, name)

    def choice(self, scope, kind, best):
        """argmin and argmax."""
        where, value, order = self.name("w"), self.name("v"), self.one_of("<", ">", "<=", ">=")
        test = self.one_of("{v} {o} {b}", "{b} {o} {v}", "not {v} {o} {b}", "{v} {o} {b} or {v} != {v}")
        self.emit(f"{best}, {where} = {self.leaf(scope, kind)}, -1")

        def compare(inner):
            self.emit(f"{value} = {self.term(inner, kind)}")
            with self.block("if " + test.format(v=value, o=order, b=best)):
                self.emit(f"{best} = {value}")
                if self.chance(0.25):
                    self.update(inner, int, where, self.operation(int))
                else:
                    self.emit(f"{where} = {' + 7 * '.join(loop.index for loop in inner.loops)}")

        self.nest(scope, compare)
        self.keep(scope, int, where)
        if self.chance(0.5):
            self.keep(scope, kind, best)

    def flag(self, scope, name):
        """any and all."""
        form = self.one_of("{0} = {0} or {1}", "{0} = {0} and {1}", "{0} |= {1}", "if {1}: {0} = False")
        self.emit(f"{name} = {'and' in form or 'False' in form}")
        self.nest(scope, lambda inner: self.emit(form.format(name, self.condition(inner))))
        self.keep(scope, int, f"int({name})")

    def carried(self, scope):
        """A scalar that the next iteration sees: a running value, a counter, or the index after its loop."""
        kind, name = self.kind(), self.name("r")
        self.emit(f"{name} = {kind(0)}")
        with self.loop(scope) as inner:
            if kind is int and self.chance(0.6):
                self.count(inner, name)
            else:
                inner = inner.knowing(kind, name)
                self.store(inner, kind)
                self.emit(f"{name} = {self.term(inner, kind)}")
        self.keep(scope, kind, name)

    def find(self, scope):
        """A loop that may end early, and its index after it."""
        name = self.name("w")
        self.emit(f"{name} = -1")
        with self.loop(scope) as inner:
            self.emit(f"{name} = {inner.loops[-1].index}")
            self.jump(inner)
            if self.chance(0.5):
                self.store(inner)
        if self.chance(0.3):
            with self.block("else"):
                self.emit(f"{name} += 2")
        self.keep(scope, int, name)

    def tangle(self, scope):
        """Two scalars that look like reductions, and may see each other or be seen while they run."""
        kind, a, b = self.kind(), self.name("s"), self.name("s")
        self.emit(f"{a}, {b} = {kind(0)}, {self.leaf(scope, kind)}")

        def contribute(inner):
            seeing = inner.knowing(kind, a).knowing(kind, b) if self.chance(0.4) else inner
            self.update(inner, kind, a, self.operation(kind))
            self.weighted(
                (4, lambda: self.update(seeing, kind, b, self.operation(kind))),
                (1, lambda: self.emit(f"if {self.condition(seeing)}: {a}, {b} = {b}, {a}")),
                (1, lambda: self.emit(f"if {self.condition(seeing)}: {a} = {kind(0)}")),
                (1, lambda: self.store(seeing, kind)),
            )()

        self.nest(scope, contribute)
        self.keep(scope, kind, f"({a} - {b})")

    def count(self, scope, counter):
        array = self.array(float, tuple(loop.size for loop in scope.loops), writes=True)
        store = f"{self.at(array, [*(loop.index for loop in scope.loops[:-1]), counter])} = {self.term(scope, float)}"
        with self.block(f"if {self.condition(scope) if self.chance(0.4) else True}"):
            self.emit(store, f"{counter} += 1")

    def scratch(self, scope):
        """An array that each iteration fills and then reads: its own, or one from the caller."""
        size = self.one_of(*SIZES)
        if self.chance(0.5):
            array = Array(self.name("t"), "float64", (size,))
            self.emit(f"{array.name} = np.zeros({size})")
        else:
            array = self.array(float, (size,), writes=True)
        with self.loop(scope, size, plain=0.85) as inner:
            self.emit(f"{array.name}[{inner.loops[-1].index}] {self.one_of('=', '=', '+=')} {self.term(inner, float)}")
        with self.loop(scope, size, plain=0.7) as inner:
            element = self.at(array, [self.subscript(inner, inner.loops[-1], array, 0.5)])
            self.store(inner, float, f"{element} + {self.leaf(inner.knowing(float, element), float)}")

    def slices(self, scope):
        size = self.one_of(*SIZES)
        self.volumes.add((*(loop.size for loop in scope.loops), size))
        whole = (f":{size}",)
        parts = self.one_of(whole, whole, (f"1:{size}", f":max({size} - 1, 0)"), (f":{size}:2",), (f"d:{size}",))

        def view(writes=False):
            places = [(loop.size, loop.index) for loop in scope.loops if writes or self.chance(0.7)]
            places.insert(len(places) if self.chance(0.8) else 0, (size, self.one_of(*parts)))
            axes, subscripts = zip(*places, strict=True)
            return self.at(self.array(float, axes, writes, flat=False), subscripts) + "[::-1]" * self.chance(0.15)

        if scope.loops and self.chance(0.3):
            return self.store(
                scope, float, self.one_of("{}.sum()", "np.sum({})", "{}.max()", "{}.min()").format(view())
            )
        target = view(writes=True)
        source = target.replace(*parts) if len(parts) > 1 and self.chance(0.4) else view()
        value = self.one_of("{0}", "{1}", "{0} * {1}", "{0} - {2}").format(source, self.leaf(scope, float), view())
        self.emit(f"{target} {self.one_of('=', '+=')} {value}")

    # Whole nests

    def contraction(self, scope):
        kind, tiled = self.kind(), 0.9
        with self.loop(scope, plain=0.8) as rows, self.loop(rows, plain=0.7) as cells:
            i, j = cells.loops
            cell = self.element(cells, kind, [i, j], writes=True, plain=tiled)
            total = self.name("s") if self.chance(0.5) else cell
            if total != cell or self.chance(0.5):
                self.emit(f"{total} = {self.one_of(kind(0), cell)}")
            with self.loop(cells, plain=0.7) as inner:
                k = inner.loops[-1]
                a, b = (self.element(inner, kind, loops, plain=tiled) for loops in ([i, k], [k, j]))
                forms = (
                    "{s} += {a} * {b}",
                    "{s} -= {a} * {b} * 2",
                    "{s} = min({s}, {a} + {b})",
                    "if {a} > 0: {s} += {b}",
                )
                if kind is int:
                    a, b = f"({a} & 7)", f"({b} % 5)"
                self.emit(self.one_of(*forms).format(s=total, a=a, b=b))
            if total != cell:
                self.emit(f"{cell} = {total}")
            elif self.chance(0.3):
                self.store(cells, kind, cell)

    def whole_arrays(self, scope):
        """A statement over two-dimensional slices, or a copy that a nest then reads."""
        axes = (self.one_of(*SIZES), self.one_of(*SIZES))
        source, target = self.array(float, axes, flat=False), self.array(float, axes, writes=True, flat=False)
        if self.chance(0.5):
            copy = replace(source, name=self.name("t"))
            self.emit(f"{copy.name} = {self.one_of('{}.copy()', '{} * 2', 'np.ones_like({})').format(source.name)}")
            with self.loop(scope, axes[0]) as rows, self.loop(rows, axes[1]) as cells:
                i, j = (self.subscript(cells, loop, copy, 0.5) for loop in cells.loops)
                self.emit(f"{source.name}[i, j] = {copy.name}[{i}, {j}] + {self.leaf(cells, float)}")
            return

        def view(array):
            return self.at(array, [self.one_of(f"1:{n}", f":max({n} - 1, 0)") for n in axes])

        other = self.one_of(self.leaf(scope, float), view(source), view(target))
        self.emit(f"{view(target)} {self.one_of('=', '+=')} {view(source)} {self.one_of('+', '*')} {other}")

    def time_loop(self, scope):
        """Sweeps, each of which may read what the last one wrote."""
        time, counted = self.name("t"), self.chance(0.7)
        if not counted:
            self.emit(f"{time} = 0")
        with self.block(f"for {time} in range({self.one_of('3', 'd')})" if counted else f"while {time} < d"):
            for _ in range(self.one_of(1, 2, 1 + self.has_room)):
                self.sweep(scope.knowing(int, time))
            twins = [(a.name, b.name) for a in self.written for b in self.read if a is not b and a.may_alias(b)]
            if twins and self.chance(0.3):
                self.emit("{0}, {1} = {1}, {0}".format(*min(twins)))
            if not counted:
                self.emit(f"{time} += 1")

    def stencil(self, scope):
        """Time steps between two arrays, of which one launch may run several."""
        axes = tuple(self.one_of(*SIZES) for _ in range(self.one_of(1, 2, 2, 3)))
        first, time = self.new_array(float, axes, flat=False), self.name("t")
        self.arrays.append(second := replace(first, name=self.name("b")))
        with self.block(f"for {time} in range(3 * d + step)"):
            for source, target in ((first, second), (second, first)):
                reach, indices = self.one_of(1, 1, 2), "ijk"[: len(axes)]
                with ExitStack() as loops:
                    for i, n in zip(indices, axes, strict=True):
                        loops.enter_context(self.block(f"for {i} in range({reach}, {n} - {reach})"))
                    shifts = ("", f" - {reach}", " + 1", f" + {reach}")
                    a, b, c = (self.at(source, [i + self.one_of(*shifts) for i in indices]) for _ in range(3))
                    value = self.one_of(f"{a} + {b} - {c}", f"max({a}, {b}) - {time}", f"min({a} + {b}, {c} + i)")
                    self.emit(f"{self.at(target, indices)} {self.one_of('=', '=', '-=')} {value}")

    def sweep(self, scope):
        self.read, self.written = set(), set()
        self.weighted((6, self.nest), (1, self.slices), (1, lambda scope: self.nest(scope, self.update_cell)))(scope)

    def program(self, only):
        scope = Scope()
        general = [(10, self.nest), (4, self.reduction), (2, self.time_loop)]
        general += [(1, part) for part in (self.slices, self.carried, self.tangle, self.whole_arrays)]
        if not only and self.chance(0.08):
            self.room = 0
            parallel_steps(self, scope)
        while not self.lines or (self.has_room and self.chance(0.35)):
            self.read, self.written = set(), set()
            part = self.weighted(
                *([] if only else general),
                (3, self.contraction),
                (1, self.stencil),
                *((1, partial(family, self)) for family in FAMILIES),
            )
            scope = part(scope) or scope
        return self._finished()

    def with_everyday_python(self):
        everyday(self)
        return self._finished()

    def with_host_code(self):
        """Each call is made twice, the second time with a fault."""
        host_steps(self)
        program = self._finished()
        calls = [call for call in program.calls if min(call.sizes.values()) > 1 and not call.threaded]
        calls += [replace(program.calls[0], sizes=dict.fromkeys(SIZES, 48), seed=self.rng.randrange(10**6))]
        faulty = (replace(call, fault=self.rng.randrange(1, 60)) for call in calls)
        return replace(program, calls=(*calls, *faulty))

    def _finished(self):
        if self.results:
            self.emit(f"return {', '.join(self.results)}")
        words = set(re.findall(r"\w+", "\n".join(self.lines)))
        arrays = tuple(array for array in self.arrays if array.name in words)
        scalars = [name for name in (*SIZES, *SCALARS) if name in words]
        for array in (array for array in arrays if array.layout != "flat" and not array.pad):
            if array.axes[0] in scalars and self.chance(0.5):
                scalars.remove(array.axes[0])
                self.lines.insert(0, f"    {array.axes[0]} = {array.name}.shape[0]")
        header = f"def f({', '.join([*scalars, *(array.name for array in arrays)])}):"
        source = "\n".join([header, *self.lines, ""])
        calls, config = choose_calls(self.rng, self.volumes), settings(self.rng) if self.chance(0.5) else None
        if "term" in words and config:  # strips would not pay at these sizes
            config |= {"cta_n": self.one_of(32, 64, 128, 256)}
        return Program(source, tuple(scalars), arrays, calls, self.exact, config)
