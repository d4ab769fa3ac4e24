"""Programs that chain views and NumPy's functions, read through them and write through them."""

from dataclasses import dataclass

from .program import SIZES, Array, Program, choose_calls

_DTYPES = "float64", "float64", "float32", "int64", "int32", "uint8"


@dataclass(frozen=True)
class _Term:
    text: str
    rank: int
    contiguous: bool
    """Whether numba types it as C-ordered, without which it does not reshape it."""

    def apply(self, form, rank=None, contiguous=True):
        return _Term(form.replace("@", self.text), self.rank if rank is None else rank, contiguous)

    @property
    def packed(self):
        return self if self.contiguous else self.apply("@.copy()")


class _Writer:
    def __init__(self, rng):
        self.rng, self.lines, self.indent = rng, [], 1

    def one_of(self, *choices):
        return self.rng.choice(choices)

    def emit(self, line):
        self.lines.append("    " * self.indent + line)

    def named(self, term):
        self.emit(f"t{len(self.lines)} = {term.text}")
        return _Term(f"t{len(self.lines) - 1}", term.rank, term.contiguous)

    def axis(self, rank):
        return self.rng.randrange(-rank, rank)

    def view(self, x):
        """One that may be written through."""
        order = ", ".join(map(str, self.rng.sample(range(x.rank), x.rank)))
        forms = [x.apply("@.ravel()", 1), x.apply("np.flip(@)", contiguous=False)]
        forms += [x.apply(f"np.swapaxes(@, {self.axis(x.rank)}, {self.axis(x.rank)})", contiguous=False)]
        forms += [x.apply(f"@.transpose(({order},))", contiguous=False)]
        if x.rank < 3:
            forms += [x.apply(f"np.expand_dims(@, {self.axis(x.rank + 1)})", x.rank + 1, contiguous=False)]
        if x.contiguous:
            shapes = [
                "-1, 1",
                "len(@), -1",
                "-1, @.shape[-1]",
                "1, @.size",
                "@.shape[-1], -1",
                "-1, 2",
                "len(@), 1, -1",
            ]
            forms += [x.apply(f"@.reshape({shape})", shape.count(",") + 1) for shape in self.rng.sample(shapes, 4)]
        return self.rng.choice(forms)

    def function(self, x):
        tail = self.one_of("alpha", "np.arange(alpha, q, 0.7)", "np.linspace(alpha, 0.3, d)")
        knots = self.one_of("np.linspace(-2, 3, 7)", "np.arange(7) ** 2 / 9 - 2")
        k, twice = self.one_of("q", "q", "0", "1", "-1"), "(@, np.flip(@) * 2)"
        forms = [
            x.apply("@.flatten()", 1),
            x.apply(f"np.roll(@, {k})"),
            x.apply(f"np.repeat(@, {self.one_of('d', 2)})", 1),
            x.packed.apply(f"np.diff(@, {self.one_of(1, 1, 0, 2)})"),
            x.apply(f"np.concatenate({twice}, {self.axis(x.rank)})", contiguous=False),
            x.apply(f"np.append(@, {tail})", 1),
            x.apply("(@ + 1)", contiguous=False),
            x.apply(f"np.digitize(@, {self.edges()}, d > 1)"),
            x.apply(f"np.interp(@, {knots}, np.arange(7) % 3)"),
            x.apply(f"np.histogram(@, {self.one_of('d', '5, (alpha, 3.0)', self.edges())})[{self.one_of(0, 0, 1)}]", 1),
        ]
        if x.rank < 3:
            stack, rank = self.one_of(("hstack", x.rank), ("vstack", 2), ("dstack", 3), ("column_stack", 2))
            forms += [
                x.apply(f"np.{stack}({twice})", rank, contiguous=False),
                x.apply(f"np.stack({twice}, {self.axis(x.rank + 1)})", x.rank + 1, contiguous=False),
                x.apply("np.broadcast_to(@, (d,) + @.shape).copy()", x.rank + 1),
            ]
        if x.rank == 2:
            forms += [
                x.apply(f"np.diag(@, {k})", 1),
                x.apply(f"np.{self.one_of('triu', 'tril')}(@, {k})", contiguous=False),
                x.apply(f"(@ * np.eye(len(@), @.shape[1], {k}))", contiguous=False),
            ]
        if x.rank == 1:
            name, mode = self.one_of("convolve", "correlate"), self.one_of("full", "same", "valid")
            forms += [
                x.apply(f"np.diag(@[:9], {k})", 2),
                x.apply(f"np.{name}(np.digitize(@, np.arange(3)), np.arange(d + 2), '{mode}')"),
                x.apply(
                    f"np.bincount(np.digitize(@, np.arange(3)), {self.one_of('np.arange(len(@))', 'minlength=q')})"
                ),
            ]
        return self.rng.choice(forms)

    def edges(self):
        return self.one_of("np.arange(-2, 3)", "np.linspace(alpha, 2.0, 5)")

    def chain(self, x, *steps):
        for _ in range(self.one_of(1, 2, 2)):
            x = self.rng.choice(steps)(x)
            x = self.named(x) if self.rng.random() < 0.4 or len(x.text) > 50 else x
        return x

    def write(self, x):
        target = self.named(self.chain(x, self.view)) if self.rng.random() < 0.7 else self.view(x)
        forms = (
            "@[...] = np.flip(@)",
            "@[1:] += np.uint8(1)",
            "@[::2] = d",
            "for k in range(len(@)): @[k] += np.uint8(k)",
        )
        self.emit(target.apply(self.rng.choice(forms)).text)

    def program(self, exact):
        axes = tuple(self.rng.sample(SIZES, self.one_of(1, 2, 2, 3)))
        layout = self.rng.choice("CCCFA" if len(axes) > 1 else "CCA")
        pad = 2 if layout == "F" else self.one_of(0, 1)  # with one row, numba would type it as C-ordered
        array, x = Array("a", self.rng.choice(_DTYPES), axes, pad, layout), _Term("a", len(axes), layout == "C")
        if x.rank > 1 and self.rng.random() < 0.3:
            self.emit("out = np.zeros(len(a))")
            self.emit("for i in range(len(a)):")
            self.indent += 1
            row = self.named(x.apply("@[i]", x.rank - 1, x.contiguous))
            self.write(row)
            reduce = self.one_of("ptp", "nanmin", "nanmax")
            self.emit(f"out[i] = np.{reduce}({self.chain(row, self.view, self.function).text})")
            self.indent -= 1
            result = "out"
        else:
            made = self.named(self.chain(x, self.view, self.function, self.function))
            if self.rng.random() < 0.5:
                self.write(self.one_of(x, made))
            result = made.text
        source = "\n".join(["def f(d, q, alpha, a):", *self.lines, f"    return {result}", ""])
        calls = choose_calls(self.rng, {axes})
        return Program(source, ("d", "q", "alpha"), (array,), calls, exact)


def with_functions(rng, exact):
    return _Writer(rng).program(exact)
