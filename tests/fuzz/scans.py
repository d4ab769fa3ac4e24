"""Programs with running values and filters."""

from .program import Array, Call, Program

_TILES = (1, 2, 255, 257, 767, 768, 769, 1791, 1792, 1793, 3585)
"""Lengths around the edges of a GPU's tiles."""
_DTYPES = {float: ("float64", "float64", "float32"), int: ("int64", "int64", "int32", "uint8")}


class _Writer:
    def __init__(self, rng):
        self.rng, self.arrays, self.before, self.body, self.after = rng, [], [], [], []
        self.is_nest = rng.random() < 0.25
        self.known = {float: [], int: []}
        self.results = []

    def one_of(self, *options):
        return self.rng.choice(options)

    def array(self, kind, axes, pad=0):
        layout = self.one_of("C", "C", "A")
        self.arrays.append(
            Array(f"{'a' if kind is float else 'K'}{len(self.arrays)}", self.one_of(*_DTYPES[kind]), axes, pad, layout)
        )
        return self.arrays[-1].name

    def element(self, kind):
        return f"{self.array(kind, ('n', 'm'))}[i, j]" if self.is_nest else f"{self.array(kind, ('n',))}[i]"

    def value(self, kind):
        if not self.known[kind] or self.rng.random() < 0.3:
            self.known[kind].append(self.element(kind))
        return self.one_of(*self.known[kind], "alpha" if kind is float else "i")

    def condition(self):
        x, k = self.value(float), self.value(int)
        return self.one_of(
            f"{x} > 0", f"{x} >= alpha", f"not np.isnan({x})", f"{k} == 2", f"{k} != q", "i % 700 == 3", "q > 0"
        )

    def step(self, kind, s):
        """The next value after `s`."""
        x, c = self.value(kind), self.condition()
        either = (
            f"{s} + {x}",
            f"{x} - {s}",
            f"max({s}, {x})",
            f"min({x}, {s})",
            f"np.maximum({s}, {x})",
            f"np.fmin({x}, {s})",
            x,
        )
        floats = (
            f"{s} * (-1.0 if {c} else 1.0)",
            f"({s} if {c} else 0.0) + {x}",
            f"{s} + ({x} - {s}) * ({c})",
            f"alpha * {s} + {x}",
        )
        integers = (
            f"{s} * 3 + {x}",
            f"{s} ^ {x}",
            f"{s} | {x}",
            f"{s} + 1 if {c} else 0",
            f"{s} * {x}",
            f"({s} << 1) - {x}",
        )
        return self.one_of(*either, *(floats if kind is float else integers))

    def assign(self, kind, target, source):
        """Without `else`, a moving element keeps what it had."""
        step, x, c = self.step(kind, source), self.value(kind), self.condition()
        self.body += self.one_of(
            [f"{target} = {step}"],
            [f"{target} = {step}"],
            [f"if {c}: {target} = {step}"],
            [f"if {c}: {target} = {x}", f"else: {target} = {step}"],
            [f"if {x} >= {source}: {target} = {x}", f"else: {target} = {source}"],
        )

    def scalar(self):
        kind, s = self.one_of(float, int), f"s{len(self.body)}"
        if self.rng.random() < 0.15:
            s = f"{self.array(kind, ('p',), pad=1)}[0]"
        else:
            self.before.append(f"{s} = {'alpha' if kind is float else 'q'}")
            self.results.append(s)
        use = f"{self.element(kind)} {self.one_of('=', '+=')} {s}"
        is_early = self.rng.random() < 0.3
        self.body += [use] * is_early
        self.assign(kind, s, s)
        self.body += [use] * (not is_early)
        self.known[kind] += [s] * (kind is int)

    def moving(self):
        kind = self.one_of(float, int)
        y = self.array(kind, ("n",), pad=1)
        self.assign(kind, *(f"{y}[i]", f"{y}[i + 1]")[:: 1 if self.is_backwards else -1])

    def filter(self):
        count, c, x = f"c{len(self.body)}", self.condition(), self.value(float)
        self.arrays.append(
            Array(out := f"a{len(self.arrays)}", "float64", ("n", "m") if self.is_nest else ("n", "p"), 0, "flat")
        )
        self.before.append(f"{count} = 0")
        self.results.append(count)
        self.body += self.one_of(
            [f"if {c}: {out}[{count}] = {x}; {count} += 1"],
            [f"if {c}: {count} += 1; {out}[{count} - 1] = i"],
            [
                f"if {c}: {out}[{count}] = {x}; {count} += 1",
                f"elif {self.condition()}: {out}[{count}] = -i; {count} += 1",
            ],
            [f"if not ({c}): continue", f"{out}[{count}] = {x}", f"{count} += 1"],
            [f"for k in range(min({self.value(int)}, 1)): {out}[{count}] = {x}; {count} += 1"],
            [f"{out}[{count}] = {x}", f"{count} += {c}"],
        )
        self.known[int].append(count)
        self.after += [f"{self.array(int, ('n',))}[i] = {count}"] * (self.is_nest and self.rng.random() < 0.4)

    def total(self):
        self.before.append(f"{(t := f't{len(self.body)}')} = 0")
        self.results.append(t)
        k = self.value(int)
        self.body.append(
            self.one_of(f"{t} += {k}", f"{t} = max({t}, {k})", f"{self.array(int, ('p',), pad=4)}[{k} & 3] += 1")
        )

    def source(self):
        self.is_backwards = self.rng.random() < 0.2
        kinds = (self.scalar, self.scalar, self.filter, *[self.moving] * (not self.is_nest))
        for _ in range(self.one_of(1, 1, 2, 3)):
            self.one_of(*kinds)()
        if self.rng.random() < 0.3:
            self.total()
        loops = [f"for i in range({'n - 1, -1, -1' if self.is_backwards else self.one_of('n', 'n', 'd, n')}):"]
        loops += [f"    for j in range({self.one_of('m', 'min(i, m)', 'i % 3, m')}):"] * self.is_nest
        lines = [
            *self.before,
            *loops,
            *("    " * len(loops) + line for line in self.body),
            *(f"    {line}" for line in self.after),
        ]
        lines.append(f"return {', '.join([*self.results, 'n'])}")
        return f"def f(n, m, d, q, alpha, {', '.join(a.name for a in self.arrays)}):\n" + "".join(
            f"    {line}\n" for line in lines
        )


def scans(rng, exact):
    writer = _Writer(rng)
    source = writer.source()

    def call(length, **options):
        rows = rng.choice((1, 3, 40)) if writer.is_nest else 1
        return Call({"n": -(-length // rows), "m": rows, "p": 1}, rng.randrange(10**6), **options)

    calls = call(0), call(7), *(call(rng.choice(_TILES), special=special) for special in (False, False, True))
    calls += call(150_001, threaded=True), call(150_001, threaded=True, special=True)
    return Program(source, ("n", "m", "d", "q", "alpha"), tuple(writer.arrays), calls, exact)
