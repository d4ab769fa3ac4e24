"""Programs whose inner loops the data bounds: ragged rows that are read and written, blocks, and `while`."""

from .program import Array, Call, Program


class _Writer:
    def __init__(self, rng):
        self.rng, self.before, self.results, self.names = rng, [], [], 0
        self.arrays = [Array("start", self.one_of("int64", "int64", "int32"), ("n",), pad=1, cuts="m")]
        self.is_promised = rng.random() < 0.15

    def one_of(self, *options):
        return self.rng.choice(options)

    def name(self, letter):
        self.names += 1
        return f"{letter}{self.names}"

    def array(self, kind, *axes, pad=0, indexes=None):
        dtype = self.one_of(*(("float64", "float64", "float32") if kind is float else ("int64", "int32")))
        name = self.name("a" if kind is float else "K")
        self.arrays.append(Array(name, dtype, axes, pad, self.one_of("C", "C", "C", "A"), indexes))
        return name

    def value(self, kind):
        x = f"{self.array(kind, 'm')}[k]"
        if self.rng.random() < 0.3:
            return f"{x} * {self.array(kind, 'n')}[{self.array(int, 'm', indexes='n')}[k]]"
        return self.one_of(x, x, f"({x} + i)", f"({x} - (k - start[i]))")

    def perhaps(self, statement):
        return f"if {self.value(float)} > 0: {statement}" if self.rng.random() < 0.3 else statement

    def along_row(self, *body):
        inside = [f"    {line}" for line in body]
        return self.one_of(
            *[["for k in range(start[i], start[i + 1]):", *inside]] * 4,
            ["for k in range(start[i + 1] - 1, start[i] - 1, -1):", *inside],
            ["for k in range(start[i] + 1, start[i + 1]):", *inside],
            ["for k in range(start[i], min(start[i] + 3, m)):", *inside] if not self.is_promised else ["pass"],
            ["k = start[i]", "while k < start[i + 1]:", *inside, "    k += 1"],
            ["for k in range(start[i], start[i + 1]):", *inside, "    if k % 40 == 39: break"],
            ["for k in range(start[i], start[i + 1]):", "    for c in range(2):", *(f"    {each}" for each in inside)],
        )

    def update(self, kind, cell):
        x = self.value(kind)
        return self.perhaps(self.one_of(f"{cell} += {x}", f"{cell} -= {x}", f"{cell} = max({cell}, {x})"))

    def row_result(self):
        kind, s = self.one_of(float, int), self.name("s")
        cell = f"{self.array(kind, 'n')}[i]"
        if self.rng.random() < 0.4:
            return [*[f"{cell} = 1"] * self.one_of(0, 1), *self.along_row(self.update(kind, cell))]
        lines = [f"{s} = {'alpha' if kind is float else 'q'}", *self.along_row(self.update(kind, s)), f"{cell} += {s}"]
        return lines + self.along_row(f"{self.array(kind, 'm')}[k] -= {s}") * self.one_of(0, 1)

    def place_of_best(self):
        best, where, x = self.name("s"), self.name("s"), self.value(float)
        start, test = f"{best}, {where} = alpha, -1", f"{x} {self.one_of('>', '>=', '<')} {best}"
        search = self.along_row(f"if {test}: {best}, {where} = {x}, k")
        if self.is_promised or self.rng.random() < 0.5:
            return [start, *search, f"{self.array(int, 'n')}[i] = {where}"]
        self.before.append(start)
        self.results += best, where
        return search

    def total(self):
        kind, s = self.one_of(float, int), self.name("s")
        self.before.append(f"{s} = {kind(0)}")
        self.results.append(s)
        return self.along_row(self.perhaps(f"{s} += {self.value(kind)}") if self.is_promised else self.update(kind, s))

    def histogram(self):
        kind = self.one_of(float, int)
        bins, key = self.array(kind, "n"), self.array(int, "m", indexes="n")
        both = [f"{bins}[i] += {self.value(kind)}"] * self.one_of(0, 1)
        return self.along_row(*both, self.perhaps(f"{bins}[{key}[k]] -= {self.value(kind)}"))

    def written_row(self):
        kind = self.one_of(float, int)
        out, x = self.array(kind, "m"), self.value(kind)
        forms = f"{out}[k] = {x}", f"{out}[k] += {x}", f"{out}[k] = {out}[start[i]] + {x}"
        return self.along_row(self.perhaps(self.one_of(*forms)))

    def columns(self):
        y, x = (self.array(float, "n", "p") for _ in range(2))
        key, v = self.array(int, "m", indexes="n"), self.value(float)
        row = self.one_of("i", "i", *[f"{key}[k]"] * (not self.is_promised))
        forms = [f"{y}[{row}] += {v} * {x}[{key}[k]]"], ["for e in range(p):", f"    {y}[{row}, e] -= {x}[i, e] + {v}"]
        return self.along_row(*self.one_of(*forms))

    def filled_row(self):
        out, slot, x = self.array(float, "m"), self.name("s"), self.value(float)
        if self.rng.random() < 0.3:
            return [f"{slot} = start[i + 1]", *self.once(f"if {x} > 0: {slot} -= 1; {out}[{slot}] = {x}")]
        return [f"{slot} = start[i]", *self.once(f"if {x} > 0: {out}[{slot}] = {x}; {slot} += 1")]

    def once(self, statement):
        """A loop that visits each element of the row at most once."""
        fixed = ["for j in range(5):", "    k = start[i] + j", "    if k >= start[i + 1]: continue", f"    {statement}"]
        return self.one_of(["for k in range(start[i], start[i + 1]):", f"    {statement}"], fixed)

    def slices(self):
        out, t = self.array(float, "m"), self.name("t")
        row, source = f"{out}[start[i]:start[i + 1]]", self.one_of(out, self.array(float, "m"))
        made = f"{t} = {source}[start[i]:start[i + 1]] * 2.0"
        return self.one_of(
            [made, f"{row} = {t} - {t}.sum()"],
            [made, f"{row} = {t}[::-1]"],
            [made, f"for j in range(1, len({t})): {t}[j] += {t}[j - 1]", f"{row} += {t}"],
            [f"{row} = i"],
            [f"{self.array(float, 'n')}[i] = {source}[start[i]:start[i + 1]].sum()"],
        )

    def block(self):
        out, x = self.array(float, "m"), self.array(float, "m")
        return self.one_of(
            ["for k in range(i * step, min(i * step + step, m)):", f"    {out}[k] = {x}[k] + i"],
            ["for k in range(i * d, min(m, (i + 1) * d)):", f"    {self.array(float, 'n')}[i] += {x}[k]"],
            [f"{out}[i * step:i * step + d] += {x}[i * step:i * step + d]"] if not self.is_promised else ["pass"],
            [f"{self.array(float, 'n')}[i] = {x}[start[i]:start[i] + q].sum()"],
        )

    def source(self):
        kinds = [self.row_result, self.place_of_best, self.total, self.written_row, self.filled_row, self.slices]
        kinds += [self.row_result, self.block, self.columns, *[self.histogram] * (not self.is_promised)]
        body = [line for _ in range(self.one_of(1, 1, 2)) for line in self.one_of(*kinds)()]
        outer = "numba.prange(n)" if self.is_promised else f"range({self.one_of('n', 'n', 'n', 'n - 1, -1, -1')})"
        if not self.is_promised and self.rng.random() < 0.15:
            body = ["for r in range(2):", *(f"    {line}" for line in body)]
        lines = [*self.before, f"for i in {outer}:", *(f"    {line}" for line in body)]
        lines.append(f"return {', '.join([*self.results, 'n'])}")
        names = ", ".join(array.name for array in self.arrays)
        return f"def f(n, m, p, d, step, q, alpha, {names}):\n" + "".join(f"    {line}\n" for line in lines)


def ragged(rng, exact):
    writer = _Writer(rng)
    source = writer.source()

    def call(n, m, **options):
        return Call({"n": n, "m": m, "p": 37 if n < 1000 else 2}, rng.randrange(10**6), **options)

    calls = call(0, 0), call(1, 3000), call(9, 40), call(rng.choice((63, 65, 513)), 6000), call(40, 3000, special=True)
    calls += (call(100_001, 300_000, threaded=True),)
    return Program(source, ("n", "m", "p", "d", "step", "q", "alpha"), tuple(writer.arrays), calls, exact)
