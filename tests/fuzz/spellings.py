"""Jobs that have a mapping of their own, in many spellings. A spoiled one only looks like its job."""

from dataclasses import replace
from itertools import permutations

from .families import settings
from .program import Array, Call, Program


class Speller:
    def __init__(self, rng, exact, spoils):
        """Without `exact` the data are integers, whose sums may be reordered."""
        self.rng, self.exact, self._spoils, self.arrays = rng, exact, spoils, []
        self.dtype = rng.choice(("float64", "float64", "int64")) if exact else "int64"

    def one_of(self, *options):
        return self.rng.choice(options)

    def unless_spoiled(self, usual, *spoiled):
        return self.one_of(*spoiled) if self._spoils and self.rng.random() < 0.15 else usual

    def array(self, name, *axes, dtype=None):
        layout = self.unless_spoiled("C", "F", "A") if len(axes) > 1 else "C"
        pad = 2 if layout == "F" else self.unless_spoiled(0, 1)  # a single row or column is in both orders
        self.arrays.append(Array(name, dtype or self.dtype, axes, pad, layout))

    def loop(self, index, start, stop):
        """In either direction."""
        return f"for {index} in range({self.one_of(f'{start}, {stop}', f'{stop} - 1, {start} - 1, -1')}):"

    def mean(self, *terms):
        return f"({' + '.join(terms)}) * {0.25 if 'float' in self.dtype else 3}"

    def program(self, lines, *sizes):
        """Each of `sizes` has `n`, `m` and `p`."""
        header = f"def f(n, m, p, d, q, {', '.join(array.name for array in self.arrays)}):"
        calls = [Call(dict(zip("nmp", each, strict=True), two=2), self.rng.randrange(10**6)) for each in sizes]
        calls += [Call(calls[0].sizes, 5, special=True), Call(calls[0].sizes, 7, overlap=0)] * self._spoils
        config = self.unless_spoiled(None, settings(self.rng))
        source = "\n".join(nested(header, *lines)) + "\n"
        return Program(source, tuple("nmpdq"), tuple(self.arrays), tuple(calls), self.exact, config)


def nested(header, *body):
    return [header, *(f"    {line}" for line in body)]


def nest(headers, *body):
    return nested(headers[0], *nest(headers[1:], *body)) if headers else list(body)


def elimination(w):
    """The multiplier is in the matrix or in a scalar, the rows are loops or slices, and it starts at either end."""
    w.array("a", "n", "n"), w.array("b", "n")
    is_backwards = w.one_of(False, True)
    first, stop = ("0", "k") if is_backwards else ("k + 1", "n")
    steps = "for k in range(n - 1, -1, -1):" if is_backwards else "for k in range(n):"
    ratio = "a[i, k] / (abs(a[k, k]) + 2)" if "float" in w.dtype else "a[i, k] * a[k, k]"
    setup, factor = w.one_of(
        ([f"a[i, k] = {ratio}"], "a[i, k]"),
        ([f"a[i, k] = {ratio}", "s = a[i, k]"], "s"),
        ([f"s = {ratio}", "a[i, k] = s"], "s"),
        ([f"s = {ratio}"], "s"),
    )
    left, right = w.unless_spoiled((first, stop), ("k", "n"), ("0", "n"), ("0", "k + 1"), ("i", "n"))
    update = w.one_of(
        nested(w.loop("j", left, right), f"a[i, j] -= {factor} * a[{w.unless_spoiled('k', 'i - 1', 'j')}, j]"),
        [f"a[i, {left}:{right}] -= {factor} * a[k, {left}:{right}]"],
    )
    extra = w.unless_spoiled(w.one_of([], [f"b[i] -= {factor} * b[k]"]), ["a[i, k] += 1"], [f"b[k] += {factor}"])
    body = w.unless_spoiled([*setup, *update, *extra], [*setup, "a[i, k] = 1", *update])
    return w.program(nest([steps, w.loop("i", first, stop)], *body), (70, 0, 0), (0, 0, 0), (1, 0, 0), (33, 0, 0))


def substitution(w):
    """From either end, with the sum in a scalar or in place."""
    w.array("a", "n", "n"), w.array("b", "n"), w.array("x", "n")
    outer, first, stop = w.one_of(("for i in range(n):", "0", "i"), ("for i in range(n - 1, -1, -1):", "i + 1", "n"))
    total, term = w.one_of("s", "x[i]"), w.unless_spoiled("{0} - a[i, j] * x[j]", "max({0}, x[j])", "x[j] - {0}")
    terms = nested(w.loop("j", *w.unless_spoiled((first, stop), ("0", "n"))), f"{total} = {term.format(total)}")
    lines = nested(outer, f"{total} = b[i]", *terms, f"x[i] = {total} * a[i, i]")
    return w.program(lines, (150, 0, 0), (0, 0, 0), (2, 0, 0), (33, 0, 0))


def pivots(w):
    """The column's element is hoisted, tested or read anew, and the rows are loops or slices."""
    w.array("a", "n", "n"), w.array("via", "n", "n", dtype=w.one_of("int32", "int64"))
    kept = w.unless_spoiled("a[i, k]", "a[k, i]", "a[i, i]", "a[k, k]", "a[i - 1, k]")
    setup, left = w.one_of(
        ([], "a[i, k]"),
        ([f"s = {kept}"], "s"),
        ([f"s = {kept}", "if s > 2: continue"], "s"),
        ([f"if {kept} > 2: continue"], "a[i, k]"),
    )
    setup += w.unless_spoiled([], ["a[i, k] -= 1"], ["via[i, k] += 1"])
    columns = f"for j in range({w.unless_spoiled(w.one_of('n', 'a.shape[1]'), 'n - 1', 'm')}):"
    better = f"if {left} + a[k, j] < a[i, j]:"
    update = w.one_of(
        nested(columns, f"a[i, j] = min(a[i, j], {left} + a[k, j])"),
        nest([columns, better], f"a[i, j] = {left} + a[k, j]", f"via[i, j] = {w.one_of('k', 'via[k, j]')}"),
        [f"a[i, :] = np.minimum(a[i, :], {left} + a[k, :])"],
    )
    rows = nested("for i in range(n):", *setup, *update)
    whole = ["a[:, :] = np.minimum(a, a[:, k:k + 1] + a[k:k + 1, :])"]
    lines = nested("for k in range(n):", *w.one_of(rows, rows, rows, rows, whole))
    return w.program(lines, (70, 9, 0), (0, 0, 0), (1, 1, 0), (33, 33, 0))


def product(w):
    """The loops are in any order and direction, or blocked by hand, and the result may only be reduced."""
    w.array("a", "n", "p"), w.array("b", "p", "m"), w.array("c", "n", "m")
    stops, order = {"i": "n", "j": "m", "k": "p"}, w.one_of(*permutations("ijk"))
    sizes = (70, 65, 40), (0, 3, 2), (3, 1, 0), (9, 33, 5)
    if w.one_of(False, False, False, True):
        terms = nested(w.loop("k", 0, "p"), "s += a[i, k] * b[k, j]")
        use = w.unless_spoiled(["r += s * s"], ["r += s", "c[i, j] = s"], ["r = max(r, s)"], ["c[i, j] = r", "r += s"])
        loops = [w.loop("i", 0, "n"), w.loop("j", 0, "m")]
        return w.program(["r = 0", *nest(loops, "s = 0", *terms, *use), "return r"], *sizes)
    size, blocked = w.unless_spoiled(w.one_of("8", "(d + 3)"), "q"), w.rng.sample(order, w.one_of(0, 1, 2, 3))
    length = w.unless_spoiled(size, f"({size} + 1)", "5")
    tiles = [f"for {i}{i} in range(0, {w.unless_spoiled(stops[i], stops[i] + ' // 2')}, {size}):" for i in blocked]
    loops = [
        f"for {i} in range({i}{i}, min({i}{i} + {length}, {stops[i]})):" if i in blocked else w.loop(i, 0, stops[i])
        for i in order
    ]
    setup, left = w.one_of(([], "a[i, k]"), (["s = a[i, k]"], "s")) if order[-1] == "j" else ([], "a[i, k]")
    update = w.unless_spoiled(
        f"c[i, j] += {left} * b[k, j]",
        f"c[i, j] = c[i - 1, j - 1] + {left}",
        f"c[i, j] = c[max(i - 1, 0), min(j + 1, m - 1)] + {left}",
        f"c[i, j] = 3 * c[i, j] + {left}",
        f"c[0, 0] = c[0, 0] * 3 + {left}",
        f"a[i, k] = b[k, j] + {left}",
    )
    return w.program(nest([*tiles, *loops[:2]], *setup, *nested(loops[2], update)), *sizes)


def _neighbour(w, edges, index, size, shift):
    moved = f"{index} + {shift}"
    if edges == "periodic":
        wrapped = (moved, f"{index} - 1 if {index} > 0 else {size} - 1") if shift == -1 else ()
        usual = w.one_of(f"({moved}) % {size}", f"({moved} + {size}) % {size}", *wrapped)
        return w.unless_spoiled(usual, f"({moved}) % max({size} - 1, 1)", f"({moved} + p) % {size}", f"({moved}) % 3")
    return {"clamped": f"max({moved}, 0)" if shift < 0 else f"min({moved}, {size} - 1)", "fixed": moved}[edges]


def _sweep(w, axes, edges, source, target):
    """`source` and `target` have a place for the subscripts."""
    indices = "ij"[: len(axes)]
    if set(edges) == {"fixed"} and w.one_of(False, False, True):
        parts = [[f"{1 + s}:{size} - {1 - s}" for size, s in zip(axes, each, strict=False)] for each in _SHIFTS]
        inside, *others = (", ".join(each) for each in parts)
        return [f"{target.format(inside)} = {w.mean(*map(source.format, others))}"]
    cells = (
        ", ".join(
            _neighbour(w, *each) if each[-1] else each[1] for each in zip(edges, indices, axes, shifts, strict=False)
        )
        for shifts in _SHIFTS[1:]
    )
    margins = [int(each == "fixed") for each in edges]
    loops = [w.loop(i, margin, f"{size} - {margin}") for i, size, margin in zip(indices, axes, margins, strict=True)]
    if w.one_of(False, False, False, True):
        around = {
            "fixed": "{0} + d{0}",
            "clamped": "min(max({0} + d{0}, 0), {1} - 1)",
            "periodic": "({0} + d{0}) % {1}",
        }
        cell = ", ".join(around[edge].format(i, size) for edge, i, size in zip(edges, indices, axes, strict=True))
        term = w.unless_spoiled("r += {}", "r = r * 3 - {}", "if di or q: r += {}").format(source.format(cell))
        sums = nest([f"for d{i} in range(-1, 2):" for i in indices], term)
        return nest(loops, "r = 0", *sums, f"{target.format(', '.join(indices))} = {w.mean('r')}")
    return nest(loops, f"{target.format(', '.join(indices))} = {w.mean(*map(source.format, cells))}")


_SHIFTS = (0, 0), (-1, 0), (1, 0), (0, -1), (1, 1)


def _chosen(w, axes, edges):
    """What goes before the loop, and a step whose number picks its buffers. It writes to `c`."""
    odd = w.unless_spoiled(w.one_of("t % 2", "t & 1", "(t + 1) % 2 == 0", "not t % 2"), "t % 3", "t % 4 == 1", "t > 2")
    sweep, held = _sweep(w, axes, edges, "u[{}]", "c[{}]"), w.one_of("(a, b)", "[a, b]")
    other = w.unless_spoiled(w.one_of("(t + 1) % 2", "1 - t % 2"), "t // 2 % 2", "0")
    are_alike = len({array.layout for array in w.arrays if array.name in "ab"}) < 2  # or numba cannot index the pair
    ways = (
        ([], [f"u = a if {odd} else b", f"c = b if {odd} else a", *sweep]),
        ([], [f"u, c = (a, b) if {odd} else (b, a)", *sweep]),
        ([], [f"if {odd}: u, c = a, b", "else: u, c = b, a", *sweep]),
        ([f"both = {held}"], [f"u, c = both[t % 2], both[{other}]", *sweep]),
    )
    return w.one_of(*ways[: 3 + are_alike])


def _ghosts(w, axes, edges, name):
    """The rows or columns at the ends become copies of those next to the other ends."""

    def line(axis, at):
        return f"{name}[{', '.join(at if k == axis else f':{size}' for k, size in enumerate(axes))}]"

    return [
        f"{line(k, ghost)} = {line(k, w.unless_spoiled(real, f'{n} // 2', '1'))}"
        for k, n in enumerate(axes)
        for ghost, real in (("0", f"{n} - 2"), (f"{n} - 1", "1"))
        if edges[k] == "fixed"
    ]


def stencil(w):
    """The buffers are copied back, swapped, chosen or planes of one array. The edges are fixed, clamped or periodic."""
    axes = w.one_of(("n",), ("n", "m"), ("n", "m"))
    edges = [w.one_of("fixed", "fixed", "clamped", "periodic", "periodic") for _ in axes]
    kind, result, setup = w.one_of("twice", "copy", "swap", "swap", "rotate", "planes", "chosen", "chosen"), [], []
    if kind == "planes":
        w.arrays.append(Array("a", w.dtype, ("two", *axes)))
        old, new = w.one_of(("t % 2", "(t + 1) % 2"), ("t & 1", "1 - (t & 1)"), ("(t - 1) % 2", "t % 2"))
        grid, step = f"a[{new}, {{}}]", _sweep(w, axes, edges, f"a[{old}, {{}}]", f"a[{new}, {{}}]")
    elif kind == "chosen":
        w.array("a", *axes), w.array("b", *axes)
        grid, (setup, step) = "c[{}]", _chosen(w, axes, edges)
    else:
        for name in "abc"[: 2 + (kind == "rotate")]:
            w.array(name, *axes)
        grid, step = "a[{}]", _sweep(w, axes, edges, "a[{}]", "b[{}]")
        if "fixed" in edges and kind in ("copy", "swap") and w.one_of(False, True):
            before, after = w.one_of((_ghosts(w, axes, edges, "a"), []), ([], _ghosts(w, axes, edges, "b")))
            step = [*before, *step, *after]
        whole, cell = ", ".join(f":{size}" for size in axes), ", ".join("ij"[: len(axes)])
        step += {
            "twice": _sweep(w, axes, edges, "b[{}]", "a[{}]"),
            "copy": nest([w.loop(i, 0, n) for i, n in zip("ij", axes, strict=False)], f"a[{cell}] = b[{cell}]"),
            "swap": w.unless_spoiled(w.one_of(["a, b = b, a"], ["u = a", "a = b", "b = u"]), ["if t % 3: a, b = b, a"]),
            "rotate": w.unless_spoiled(["a, b, c = b, c, a"], ["a, b, c = b, a, c"], ["a, b, c = b, c, b"]),
        }[kind]
        result = w.one_of([], [f"b[{whole}] += a[{whole}]"], [f"return a[{whole}].max() if n * m else 0"])
    w.array("seen", "p")
    here, beside = (grid.format(", ".join(w.one_of("0", "1", f"{n} // 2", f"{n} - 1") for n in axes)) for _ in range(2))
    extra = w.one_of([], [f"seen[t] = {here}"], [f"{here} += seen[t]"], ["s = seen[t] * seen[t] + t", f"{here} = s"])
    spoiled = (
        [f"seen[t] = {here} - {beside}"],
        [f"seen[0] += {here}"],
        [f"{here} = {beside}"],
        [f"seen[t // 2] = {here}"],
    )
    lines = nested(
        f"for t in range({w.unless_spoiled('p', 'd, p', 'p - 1, -1, -1')}):", *step, *w.unless_spoiled(extra, *spoiled)
    )
    large = ((1300, 1, 19), (2700, 1, 150)) if len(axes) == 1 else ((67, 70, 19), (130, 64, 24))
    return w.program([*setup, *lines, *result], *large, (2, 2, 0), (3, 2, 1), (40, 110, 8))


def relaxation(w):
    """Part of a sweep in place is a slice statement, or a loop of its own."""
    w.array("a", "n", "m")
    shift = w.unless_spoiled(w.one_of(0, 1), -1)
    sums = w.one_of(
        [f"a[i, 1:m - 1] += a[i - 1, 1:m - 1] + a[i + 1, {1 + shift}:m - {1 - shift}] + a[i, 2:m]"],
        nested("for j in range(1, m - 1):", f"a[i, j] += a[i - 1, j + {shift}] + a[i + 1, j]"),
    )
    along = w.unless_spoiled("for j in range(1, m - 1):", "for j in range(m - 2, 0, -1):", "for j in range(2, m // 2):")
    rest = nested(along, f"a[i, j] = {w.mean('a[i, j]', 'a[i, j - 1]')}")
    loops = [*w.one_of([], ["for t in range(p):"]), "for i in range(1, n - 1):"]
    return w.program(
        nest(loops, *w.unless_spoiled(sums + rest, rest + sums)), (70, 75, 3), (0, 2, 1), (3, 3, 2), (9, 2, 1)
    )


def passes(w):
    """A cheap temporary that is read several times, and walls that may meet."""
    w.array("a", "n", "m"), w.array("b", "n", "m")
    target = w.unless_spoiled("b", "a")
    blur = [
        f"u = a[:n, :m - 2] + a[:n, {w.one_of('1:m - 1', '2:m')}]",
        *w.unless_spoiled([], ["a[1, 1] = 2"], ["u[0, 0] = 1"]),
        f"{target}[1:n - 1, 1:m - 1] = u[:n - 2] + u[1:n - 1] + u[2:]",
    ]
    walls = nest(["for i in range(min(p, n)):", "for j in range(m):"], "a[i, j] *= b[i, 0]", "a[n - 1 - i, j] += i")
    return w.program(w.one_of(blur, walls, blur + walls), (70, 33, 6), (2, 2, 0), (9, 3, 5), (40, 7, 40))


def pairs(w):
    """The nearest of some points, or the number of those nearby. Only the call knows how many coordinates they have."""
    w.array("a", "n", "p"), w.array("b", "m", "p"), w.array("c", "n")
    distance = w.one_of(
        ["s = 0", *nested(f"for k in range({w.one_of('p', 'a.shape[1]')}):", "s += (a[i, k] - b[j, k]) ** 2")],
        ["s = 0", *nested("for k in range(p):", "s += abs(a[i, k] - b[j, k])")],
        ["s = np.sum((a[i, :p] - b[j, :p]) ** 2)"],
    )
    use = w.one_of(["best = min(best, s)"], ["if s < best: best, at = s, j"], ["at += s < 9"])
    search = nested("for j in range(m):", *distance, *use, *w.unless_spoiled([], ["c[i] += s"], ["b[j, :1] += 1"]))
    lines = nested("for i in range(n):", "best, at = 999, 0", *search, "c[i] = best + 1000 * at")
    return w.program(lines, (300, 70, 3), (9, 5, 0), (40, 33, 7), (5, 3, 2))


def decimation(w):
    """A filter that keeps every few outputs, forwards or backwards along its taps."""
    w.array("x", "n"), w.array("h", "m"), w.array("y", "n")
    factor = w.one_of("2", "3", "p", "p")
    place = w.one_of(f"i * {factor} + k", f"{factor} * i + m - 1 - k")
    term = w.unless_spoiled(
        "s += x[{}] * h[k]", "s = 3 * s + x[{}]", "s = max(s, x[{}] - h[k])", "if k != d: s += x[{}]"
    )
    taps = nested(f"for k in range({w.unless_spoiled('m', 'min(i, m)', '2, m')}):", term.format(place))
    lines = nested(f"for i in range((n - m) // max({factor}, 1)):", "s = 0", *taps, "y[i] = s")
    program = w.program(lines, (2500, 150, 2), (9, 0, 1), (1500, 17, 5), (300, 7, 0), (900, 200, 1))
    return replace(program, config={**(program.config or {}), "cta_n": w.one_of(64, 256)})


def normalising(w):
    """Rows are divided by a sum that cannot be zero, or by one that only looks so."""
    w.exact = True
    w.array("a", "n", "m", dtype=w.one_of("float64", "float32")), w.array("b", "n", "m", dtype="float64")
    columns, offset = "for j in range(m):", w.one_of("1e-5", "d", "0.0", "q * 1e-200")
    squares = ["s = 0.0", *nested(columns, f"s += a[i, j] * {w.unless_spoiled('a[i, j]', 'b[i, j]')}")]
    divisor = w.one_of("math.sqrt(s / m + {0})", "(s + {0}) * (s + {0})", "max(s, {0})", "abs(s) + {0}").format(offset)
    first, seen = w.unless_spoiled(w.one_of("-np.inf", "a[i, 0] * 999"), "0.0", "b[i, 0] * 999"), "a[i, j] * 999"
    largest = [f"top = {first}", *nested(columns, f"top = max(top, {w.unless_spoiled(seen, seen + ' + 999')})")]
    powers = nested(
        w.unless_spoiled(columns, "for j in range(1, m):"), f"b[i, j] = math.exp({seen} - top)", "s += b[i, j]"
    )
    body = w.one_of([*squares, f"s = {divisor}"], [*largest, "s = 0.0", *powers])
    lines = nested("for i in range(n):", *body, *nested(columns, "b[i, j] /= s"))
    return w.program(lines, (70, 40, 0), (0, 1, 0), (60, 1, 0), (90, 2, 0))


def convergence(w):
    """Steps that shrink integers, until a sum or a maximum of them says so. The buffers may swap or be made anew."""
    w.array("a", "n", dtype="int64"), w.array("b", "n", dtype="int64"), w.array("seen", "p", dtype="int64")
    kind, measure = w.one_of("copy", "swap", "rebind", "in place"), w.one_of("e += abs({})", "e = max(e, abs({}))")
    start = ["a[:n] *= 1 << (m % 50)", *(["x = a[:n].copy()"] if kind == "rebind" else [])]
    target, value = "a[i]" if kind == "in place" else "b[i]", w.unless_spoiled("abs(a[i]) // 2", "abs(a[i - 1]) // 2")
    sweep = nested(w.loop("i", 0, "n"), f"{target} = {value}", measure.format(target))
    sweep = ["y = np.abs(x) // 2", "e = y.sum()"] if kind == "rebind" else ["e = 0", *sweep]
    renew = {"copy": ["a[:n] = b[:n]"], "swap": ["a, b = b, a"], "rebind": ["x = y"], "in place": []}[kind]
    extras = [
        ["if t < p: seen[t] = e"],
        ["r += e + t"],
        ["seen[:p] += e % 5"],
        ["r += 100 // (e - 2)"],
        ["if e % 11 == 3: return r, t, e"],
        nested("if t % 3 == 1:", "seen[:p] -= 1", "if e % 4 == 1: break"),
    ]
    first, second = (w.one_of([], *extras) for _ in range(2))
    ends = w.one_of("e <= d", "e <= d", "t % 2 == 0 and e <= d", "e <= d or r > 999")
    header, test = w.one_of(
        (f"for t in range({w.one_of('p', '60', 'd, p')}):", [f"if {ends}: break"]),
        ("while True:", ["t += 1", f"if {ends} or e == 0: break"]),
        (f"while e > max(d, 0){w.one_of('', ' and t < p', ' + m * 2.5')}:", ["t += 1"]),
    )
    body = w.one_of([*sweep, *first, *test, *second, *renew], [*sweep, *renew, *first, *test, *second])
    start.append(f"r, t, e = 0, 0, {w.one_of('99', 'np.abs(a[:n]).sum()')}")
    result = w.one_of([], [f"b[:n] += {'x' if kind == 'rebind' else 'a[:n]'}"])
    lines = [*start, *nested(header, *body), *result, "return r, t, e"]
    return w.program(lines, (5000, 45, 70), (0, 3, 2), (3, 0, 0), (40, 7, 5), (300, 20, 33))


JOBS = (elimination, substitution, pivots, product, stencil, stencil, relaxation, passes)
JOBS += (pairs, decimation, normalising, convergence, convergence)


def spellings(rng, exact):
    return rng.choice(JOBS)(Speller(rng, exact, spoils=True))
