"""Programs with tuples of arrays, ranges as values, None, window buffers, look-ups and numba's other decorators."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace

from .program import SIZES


def _twins(writer, axes, count):
    """Arrays of one type, as a tuple needs them. Their first axes may differ."""
    first = writer.new_array(float, axes, flat=False)
    others = [replace(first, name=writer.name("b"), axes=(writer.one_of(*SIZES), *axes[1:])) for _ in range(count - 1)]
    writer.arrays += others
    writer.volumes.update(each.axes for each in others)
    return [each.name for each in (first, *others)]


def _vector(writer, size, kind=float):
    return writer.new_array(kind, (size,)).name


@contextmanager
def _perhaps_outside(writer):
    """What is written within may be cut off from the region that follows."""
    yield
    writer.emit(*["on_host(0)"] * writer.chance(0.5))


def tuples(writer):
    n, count, group = writer.one_of(*SIZES), writer.one_of(2, 3), writer.name("g")
    out = _vector(writer, n)
    with _perhaps_outside(writer):
        writer.emit(f"{group} = {', '.join(_twins(writer, (n,), count))}")
    item, header = writer.one_of(
        ("x", f"k, x in enumerate({group})"),
        ("x", f"k, x in zip(range(d + 1), {group})"),
        ("x", f"k, (x, _) in enumerate(zip({group}[::-1], {group}))"),
        (f"{group}[k]", f"k in range(len({group}))"),
        (f"{group}[k]", f"k in range(min(d, {count}))"),
        (f"{group}[-1 - k]", f"k in range({count - 1}, -1, -1)"),
        (f"{group}[(k + 1) % {count}]", "k in range(4)"),
    )
    item, header = (text.replace("x", f"{group}x") for text in (item, header))
    loops = [f"for {header}", f"for i in range({n})"][:: writer.one_of(1, -1)]
    with writer.block(loops[0]), writer.block(loops[1]), writer.block(f"if i < len({item})"):
        if writer.chance(0.3):
            writer.emit(f"if {item}[i] > 2: {writer.one_of('continue', 'break')}")
        forms = (
            f"{out}[i] = {out}[i] * 0.5 + {item}[i] + k",
            f"{item}[i] = {out}[i] - k",
            f"{out}[i] -= added(i, k * 1.0, {item})",
            f"{out}[i] = added(i, alpha, *({item}, {item}))",
        )
        writer.emit(writer.one_of(*forms))


def ranges(writer):
    n, m = axes = writer.one_of(*SIZES), writer.one_of(*SIZES)
    matrix, out, span = writer.new_array(float, axes, flat=False).name, _vector(writer, n), writer.name("r")
    forms = (m, f"d, {m}", f"{m} - 1, -1, -step", f"0, {m}, step", f"min({m}, step ** d)", f"min({m}, q ** (d + 1))")
    one, other = (f"range({writer.one_of(*forms)})" for _ in range(2))
    is_inside = writer.chance(0.4)
    if not is_inside:
        with _perhaps_outside(writer):
            writer.emit(f"{span} = {writer.one_of(one, f'{one} if q > 0 else {other}')}")
    with writer.block(f"for i in range({n})"):
        writer.emit(*[f"{span} = {one} if {out}[i] > 0 else {other}"] * is_inside)
        extra = writer.one_of("1", f"len({span})", f"{span}.start", f"{span}.stop - {span}.step")
        with writer.block(f"for j in {span}"):
            writer.emit(writer.one_of(f"{matrix}[i, j] += {extra}", f"{out}[i] = {matrix}[i, j] - {out}[i] * {extra}"))


def optionals(writer):
    n, maybe = writer.one_of(*SIZES), writer.name("o")
    source, out, other = (_vector(writer, n) for _ in range(3))
    given = writer.one_of(other, f"{other}[::-1]", f"np.ones({n})", f"{source} * 2")
    with _perhaps_outside(writer):
        writer.emit(f"{maybe} = {given} if q > 0 else None", f"{maybe}s = alpha if d else None")
    with writer.block(f"for i in range({n})"):
        writer.emit(f"{out}[i] = {source}[i] + weight({maybe}, i) + (1 if {maybe}s is None else {maybe}s * 2)")
        with writer.block("if " + writer.one_of("q > 0", f"{maybe} is not None", f"q > 1 and {source}[i] > 0")):
            writer.emit(writer.one_of(f"{maybe}[i] = {out}[i] - 1", f"{out}[i] *= {maybe}[i] + len({maybe})"))


def windows(writer):
    n, m = axes = writer.one_of(*SIZES), writer.one_of(*SIZES)
    source, out = (writer.new_array(float, axes, flat=False).name for _ in range(2))
    window = writer.name("w")
    with _perhaps_outside(writer):
        writer.emit(f"{window} = np.ones(2 * d + 1)")
    with writer.block(f"for i in range({n})"), writer.block(f"for j in range({m})"):
        writer.emit(writer.one_of(f"{window}.fill(alpha)", f"{window}[:] = 0", f"{window}[:] = i", f"{window}[1:] = 0"))
        with writer.block(f"for k in range(max(j - d, 0), min(j + d + 1, {m}))"):
            place = writer.one_of("k - j + d", "k - j + d", f"int({source}[i, k] > 1) * d")
            writer.emit(f"if {source}[i, k] > 0: {window}[{place}] {writer.one_of('=', '+=')} {source}[i, k]")
        writer.emit(f"{out}[i, j] = {writer.one_of('{}.max()', '{}.sum()', '{0}[d] - {0}[0]').format(window)}")
    writer.results += [f"{window}[0] - {window}[-1]"] * writer.chance(0.5)


def sliding(writer):
    n, m = axes = writer.one_of(*SIZES), writer.one_of(*SIZES)
    source, out = (writer.new_array(float, axes, flat=False).name for _ in range(2))
    reach, weights = writer.one_of("d", "1", "(d + q) // 2"), _vector(writer, m)
    points, taps = writer.one_of(
        (m, f"max(j - {reach}, 0), min(j + {reach} + 1, {m})"),
        (m, f"j, min(j + {reach}, {m})"),
        (f"{reach}, {m} - {reach}", f"j - {reach}, j + {reach} + 1"),
    )
    rows = writer.one_of("i, i + 1", f"max(i - 1, 0), min(i + d, {n})")
    with writer.block(f"for i in range({n})"), writer.block(f"for j in range({points})"):
        writer.emit(f"{out}[i, j] = 0")
        with writer.block(f"for r in range({rows})"), writer.block(f"for k in range({taps})"):
            term = f"{source}[r, k] * {writer.one_of('(k - j)', 'k', f'{weights}[k]', f'{source}[i, j]')}"
            writer.emit(f"{out}[i, j] " + writer.one_of(f"+= {term}", f"= max({out}[i, j], {term})"))


def lookups(writer):
    n, m = writer.one_of(*SIZES), writer.one_of(*SIZES)
    table, out, key = _vector(writer, m), _vector(writer, n), f"{_vector(writer, n, int)}[i]"
    key = writer.one_of(key, f"({key} * 9 - d)", f"({key} & 7)", f"(({key} & 15) >> 1)", f"({key} // 2 + q)")
    place, condition = writer.one_of(
        (f"min(max({key}, 0), {m} - 1)", f"{m} > 0"),
        (f"max(min({key}, len({table}) - 2), -1) + 1", f"{m} > 0"),
        (f"min({key}, {m} - 1)", f"{m} > 0"),
        (f"{key} % {m}", f"{m} > 0"),
        (key, f"0 <= {key} < {m}"),
        (key, f"{key} < len({table})"),
        (key, "True"),
    )
    with writer.block(f"for i in range({n})"), writer.block(f"if {condition}"):
        writer.emit(writer.one_of(f"{out}[i] += {table}[{place}]", f"{out}[i] = 1 / {table}[{place}]"))


def decorators(writer):
    n, m = axes = writer.one_of(*SIZES), writer.one_of(*SIZES)
    a, b, out = (f"{writer.new_array(float, axes, flat=False).name}[:{n}, :{m}]" for _ in range(3))
    row, column = f"{_vector(writer, m)}[:{m}]", f"{_vector(writer, n)}[:{n}]"
    ufunc, second = writer.one_of("shrunk", "quotient"), writer.one_of("alpha", "q", row, b, out)
    forms = (
        [f"{out} = {ufunc}({a}, {second}) + 1"],
        [f"{ufunc}({a} * 2, {second}, {out})"],
        [f"for i in range({n}):", f"    {column}[i] = {ufunc}({column}[i], d)"],
        [f"scaled_row({a}, {writer.one_of('alpha', column)}, {out}, {_vector(writer, n)}[:{n}])"],
        [f"for i in range({n}):", f"    scaled_row({a}[i], alpha, {out}[i : i + 1], {column}[i : i + 1])"],
        [f"{out} = cross({a}) - {b}"],
        [f"{out} = slanted({a}, {b}, (alpha, 1.0))"],
    )
    with writer.block("for t in range(d)") if writer.chance(0.2) else ExitStack():
        writer.emit(*writer.one_of(*forms))


def everyday(writer):
    for _ in range(writer.one_of(1, 1, 2)):
        writer.one_of(tuples, ranges, optionals, windows, sliding, lookups, decorators)(writer)
