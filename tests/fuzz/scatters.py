"""Programs in which one iteration prevails: scatters, and loops that end early. Some only look like those."""

from .program import Array, Call, Program

_LENGTHS = (1, 2, 63, 64, 65, 255, 256, 257, 1025)
"""Around the edges of a block, and of the CPU's stretches."""
_DTYPES = ("float64", "float64", "float32", "int64", "int32", "uint8")


class _Writer:
    def __init__(self, rng):
        self.rng, self.arrays, self.before, self.results = rng, [], [], []
        self.is_nest = rng.random() < 0.3

    def one_of(self, *options):
        return self.rng.choice(options)

    def array(self, dtype, axes, pad=0, indexes=None):
        name = f"{'a' if 'float' in dtype else 'K'}{len(self.arrays)}"
        self.arrays.append(Array(name, dtype, axes, pad, self.one_of("C", "C", "A"), indexes))
        return name

    def element(self, dtype=None, indexes=None):
        name = self.array(dtype or self.one_of(*_DTYPES), ("n", "m") if self.is_nest else ("n",), indexes=indexes)
        return f"{name}[i, j]" if self.is_nest else f"{name}[i]"

    def scalar(self, initial):
        self.before.append(f"{(name := f's{len(self.before)}')} = {initial}")
        self.results.append(name)
        return name

    def condition(self):
        return self.one_of(f"{self.element()} > 0", f"{self.element()} != q", "i % 3 != 1", "q > 0")

    def loops(self, body):
        loops = [f"for i in range({self.one_of('n', 'n', 'd, n', 'n - 1, -1, -1')}):"]
        loops += [f"    for j in range({self.one_of('m', 'min(i, m)', 'i % 3, m')}):"] * self.is_nest
        return [*loops, *("    " * len(loops) + line for line in body)]

    def program(self, lines, exact):
        def call(length, **options):
            rows = self.one_of(1, 3, 40) if self.is_nest else 1
            sizes = {"n": -(-length // rows), "m": rows, "p": self.one_of(1, 3, 50, 3000)}
            return Call(sizes, self.rng.randrange(10**6), **options)

        header = f"def f(n, m, p, d, q, alpha, {', '.join(array.name for array in self.arrays)}):\n"
        source = header + "".join(f"    {line}\n" for line in (*self.before, *lines))
        calls = call(0), call(7), *(call(self.one_of(*_LENGTHS), special=special) for special in (False, True, True))
        calls += call(150_001, threaded=True), call(150_001, threaded=True, special=True)
        return Program(source, ("n", "m", "p", "d", "q", "alpha"), tuple(self.arrays), calls, exact)


class _Scatters(_Writer):
    def key(self):
        index = self.element(self.one_of("int64", "int32"), indexes="p")
        return self.one_of(index, index, index, f"(i * q + {index}) % p", "i % p")

    def cells(self, dtype=None):
        return self.array(dtype or self.one_of(*_DTYPES), ("p",), pad=self.one_of(0, 0, 0, 1))

    def followers(self, k):
        """What else a winner does."""
        options = (
            lambda: f"{self.cells('int64')}[{k}] = i",
            lambda: f"{self.cells('float64')}[{k}] = {self.element()}",
            lambda: f"{self.array('float64', ('p', 'm'))}[{k}, :] = {self.element()}",
            lambda: f"{self.cells('float64')}[{k}] = 1 / {self.element()}",
            lambda: f"{self.scalar(0)} += 1",
            lambda: f"{self.element('int64')} = 1",
            lambda: f"{self.cells('int64')}[{self.one_of(k, self.key())}] {self.one_of('=', '+=')} i",
        )
        return [self.rng.choices(options, (4, 4, 2, 1, 1, 1, 1))[0]() for _ in range(self.one_of(0, 1, 1, 2))]

    def under(self, test, store, k):
        lines = [store, *self.followers(k)]
        self.rng.shuffle(lines)
        return [f"if {test}:", *(f"    {line}" for line in lines)]

    def last(self):
        cells = self.cells("float64")
        return [
            f"{cells}[{self.key()}] = {self.one_of(self.element(), 'i', 'alpha')}" for _ in range(self.one_of(1, 2))
        ]

    def first(self):
        k, cell = self.key(), self.cells(dtype := self.one_of("int64", "float64", "bool"))
        if dtype == "bool":
            marking = f"{cell}[{k}] = True"
            return self.one_of(
                self.under(f"not {cell}[{k}]", marking, k), [*self.under(f"not {cell}[{k}]", "pass", k), marking]
            )
        test = f"{cell}[{k}] {self.one_of('< 0', '== -1', '<= q', '!= 2')}"
        test = self.one_of(test, test, f"{test} and {self.condition()}", f"{self.condition()} and {test}")
        return self.under(test, f"{cell}[{k}] = {self.one_of('i', '2', self.element('int64'))}", k)

    def best(self):
        dtype = self.one_of(*_DTYPES)
        k, cells = self.key(), self.cells(dtype)
        cell, x = f"{cells}[{k}]", self.element("float64" if "float" in dtype and self.rng.random() < 0.4 else dtype)
        test = f"{x} {self.one_of('<', '<=', '>', '>=')} {cell}"
        tests = (test, test, f"np.isnan({cell}) or {test}", f"{test} or {x} != {x}", f"not {test}")
        function = self.one_of("min", "max", "np.minimum", "np.fmax")
        if self.rng.random() < 0.7:
            return self.under(self.one_of(*tests), f"{cell} = {x}", k)
        both_ends = (cell, f"{cells}[{self.key()}]")[: self.one_of(1, 2)]
        return [f"{each} = {function}({', '.join(self.rng.sample([each, x], 2))})" for each in both_ends]


def scatters(rng, exact):
    writer, body = _Scatters(rng), []
    for _ in range(writer.one_of(1, 1, 2)):
        lines = writer.one_of(writer.last, writer.first, writer.best, writer.best)()
        around = writer.one_of(*[None] * 4, f"if {writer.condition()}:", f"for r in range({writer.element('int64')}):")
        body += [around, *(f"    {line}" for line in lines)] if around else lines
    if rng.random() < 0.3:
        body.append(f"{writer.cells('int64')}[{writer.key()}] += 1")
    return writer.program([*writer.loops(body), f"return {', '.join([*writer.results, 'n'])}"], exact)


class _Exits(_Writer):
    def hit(self, x):
        late = self.one_of("i >= 0", "i > n // 2", "i > n - 3", "i % 64 == 63", "i > 3 * q")
        test = self.one_of(f"{x} > 2", f"{x} != {x}", f"{x} >= alpha", f"6 / {x} > 2", f"{x} == {self.element()}")
        return self.one_of(f"{late} and {test}", f"{test} and {late}", test)

    def work(self, x):
        options = (
            lambda: f"{self.element('float64')} = {x} * 2",
            lambda: f"{x} = q",
            lambda: f"{self.scalar(0)} += {self.element('int64')}",
            lambda: f"{self.scalar('q')} += 2",
            lambda: f"if {self.condition()}: {self.scalar(-1)} = i",
            lambda: f"{self.element('float64')} = 1 / {self.element()}",
            lambda: f"{self.array('int64', ('p',))}[{self.element('int64', 'p')}] {self.one_of('=', '+=')} i",
            lambda: f"if {self.condition()}: continue",
        )
        return [self.one_of(*options)() for _ in range(self.one_of(0, 0, 0, 1, 2))]


def exits(rng, exact):
    writer = _Exits(rng)
    x, place = writer.element(), "i * m + j" if writer.is_nest else "i"
    body, after = [*writer.work(x), None, *writer.work(x)], []
    body += [None] * (rng.random() < 0.2)
    if rng.random() < 0.25:
        count = writer.scalar(0)
        body.insert(rng.randrange(len(body)), f"if {writer.condition()}: {count} += 1")
        body.insert(rng.randrange(len(body)), f"if {count} {writer.one_of('== 3', '> n // 3', '> q')}: break")
    found, value = writer.scalar(-1), writer.scalar("alpha")
    results = ", ".join(writer.results)
    if has_flag := writer.is_nest and rng.random() < 0.3:
        writer.before.append("done = False")
        after = ["    if done: break"]
    breaking = "done = True; break" if has_flag else "break"
    leaving = (f"{found} = {place}; {value} = {x} + 0.5; {writer.one_of(breaking, f'return {results}')}" for _ in body)
    lines = writer.loops([line or f"if {writer.hit(x)}: {next(leaving)}" for line in body])
    after += [f"else: {found} = -2"] * (rng.random() < 0.2)
    return writer.program([*lines, *after, f"return {results}"], exact)
