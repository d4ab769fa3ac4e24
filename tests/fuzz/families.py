"""Programs of the kinds that have a mapping of their own, and near misses of them."""

from contextlib import ExitStack, contextmanager
from dataclasses import fields

from polyacc.abi.settings import Settings

from .program import SIZES


def settings(rng):
    """Some choices that a user or a search might make."""
    chosen = rng.sample(fields(Settings), rng.choice((1, 3, 6)))
    return {"one_pass": True} | {field.name: rng.choice(field.metadata["values"][:12]) for field in chosen}


@contextmanager
def _loops(writer, indices, sizes, margin=0, backwards=0.0):
    with ExitStack() as loops:
        for index, size in zip(indices, sizes, strict=True):
            down = writer.chance(backwards)
            bounds = f"{size} - {margin + 1}, {margin - 1}, -1" if down else f"{margin}, {size} - {margin}"
            loops.enter_context(writer.block(f"for {index} in range({bounds})"))
        yield


def _shifted(writer, indices, reach, most=3):
    moved = writer.rng.sample(indices, writer.rng.randrange(min(most, len(indices)) + 1))
    return [f"{i} + {writer.rng.randrange(-reach, reach + 1)}" if i in moved else i for i in indices]


def matrix_sweeps(writer, scope):
    """Reductions along the rows and down the columns of one matrix, and updates of it."""
    n, m = axes = writer.one_of(*SIZES), writer.one_of(*SIZES)
    matrices = [writer.new_array(float, axes) for _ in range(2)]
    rows, columns = ([writer.new_array(float, (size,)).name for _ in range(2)] for size in axes)
    with writer.block("for t in range(2)") if writer.chance(0.25) else ExitStack():
        for _ in range(writer.one_of(2, 2, 3)):
            row, column, matrix = writer.one_of(*rows), writer.one_of(*columns), writer.one_of(matrices[0], *matrices)
            i = writer.weighted((8, "i"), (1, f"{n} - 1 - i"), (1, "0"))
            element = writer.at(matrices[0], ["i", writer.weighted((8, "j"), (1, f"{m} - 1 - j"))])
            cell, other = writer.one_of((f"{row}[i]", f"{column}[j]"), (f"{column}[j]", f"{row}[{i}]"))
            by_rows = writer.chance(0.7)
            with writer.block(f"for i in range({n})" if by_rows else f"for j in range({m})"):
                if writer.chance(0.3):
                    writer.emit(f"{row}[i] = 1.0" if by_rows else f"{column}[j] = 1.0")
                inner = f"j in range({writer.one_of(m, m, f'min(i + 20, {m})')})" if by_rows else f"i in range({n})"
                with writer.block(f"for {inner}"):
                    forms = (
                        f"{cell} += {element}",
                        f"{cell} -= {element} * min({other}, 2.0)",
                        f"{cell} = max({cell}, {element})",
                        f"{writer.at(matrix, ['i', 'j'])} = {element} - {row}[{i}]",
                    )
                    writer.emit(*(writer.one_of(*forms) for _ in range(writer.one_of(1, 1, 2))))


def wavefront(writer, scope):
    """A table that is filled in place from its own neighbours."""
    axes = tuple(writer.one_of(*SIZES) for _ in range(writer.one_of(2, 2, 2, 3)))
    table, other = (writer.new_array(float, axes, flat=False) for _ in range(2))
    indices, reach = list("ijk"[: len(axes)]), writer.one_of(1, 1, 2)
    with writer.block("for t in range(d)") if writer.chance(0.4) else ExitStack():
        with _loops(writer, indices, axes, reach, backwards=0.2):
            for target in [table, other][: writer.one_of(1, 1, 2)]:
                a, b, c = (writer.at(table, _shifted(writer, indices, reach)) for _ in range(3))
                given = writer.at(other, _shifted(writer, indices, writer.one_of(0, reach)))
                value = writer.one_of(f"max({a}, {b} - 1) + {given}", f"min({a} + 1, {b} + {given}, {c})")
                guard = f"if {given} > 0: " * writer.chance(0.2)
                writer.emit(f"{guard}{writer.at(target, indices)} = max(min({value}, 99.0), -99.0)")


def dynamic_program(writer, scope):
    """Each cell combines a row and a column of the table that it is in."""
    n, kind = writer.one_of(*SIZES), writer.kind()
    writer.volumes.add((n, n, n))
    table, best = writer.new_array(kind, (n, n), flat=False).name, writer.one_of("min", "max")
    if writer.chance(0.5):
        loops = f"for k in range({n})", f"for i in range({n})", f"for j in range({n})"
        rest = "k"
    else:
        shift = writer.one_of(0, 1)
        loops = f"for i in range({n} - 1, -1, -1)", f"for j in range(i + 1, {n})", f"for k in range(i + {1 - shift}, j)"
        rest = f"k + {shift}"
    with writer.block(loops[0]), writer.block(loops[1]), writer.block(loops[2]):
        joined = writer.one_of("{} + {}", "max({}, {})", "min({}, {})").format(f"{table}[i, k]", f"{table}[{rest}, j]")
        writer.emit(f"{table}[i, j] = {best}({table}[i, j], {joined})")


def neighbourhood(writer, scope):
    """One sweep with a wide stencil."""
    axes = tuple(writer.one_of(*SIZES) for _ in range(writer.one_of(2, 3)))
    source, target = (writer.new_array(float, axes) for _ in range(2))
    indices, reach = list("ijk"[: len(axes)]), writer.one_of(1, 2, 3)
    with _loops(writer, indices, axes, reach, backwards=0.1):
        terms = (writer.at(source, _shifted(writer, indices, reach, 2)) for _ in range(writer.one_of(4, 8, 14)))
        writer.emit(f"{writer.at(target, indices)} {writer.one_of('=', '+=')} {' + '.join(terms)}")


def row_recurrence(writer, scope):
    """Independent recurrences along one axis, in memory or in a scalar."""
    axes = writer.one_of(*SIZES), writer.one_of(*SIZES)
    arrays = [writer.new_array(float, axes, flat=False) for _ in range(3)]
    along = writer.one_of(1, 1, 0)

    def at(array, shift=0):
        return writer.at(array, ["i", f"j + {shift}"][:: 1 if along else -1])

    with writer.block(f"for i in range({axes[1 - along]})"):
        for _ in range(writer.one_of(1, 2)):
            writer.emit("r = 1.0")
            with _loops(writer, "j", [axes[along]], 2, backwards=0.4):
                target, shift = writer.one_of(*arrays[:2]), writer.one_of(-1, -1, 1, -2)
                value = f"max({at(target, shift)}, r) - {at(writer.one_of(*arrays), writer.one_of(0, 0, 1))}"
                writer.emit(f"{at(target)} = min(max({value}, -99.0), 99.0)")
                writer.emit(*[f"r = {at(writer.one_of(*arrays))}"] * writer.chance(0.5))


def shared_operands(writer, scope):
    """A filter, or a search over all pairs, with the usual ways of keeping within the array."""
    n, m, p = (writer.one_of(*SIZES) for _ in range(3))
    rows = [writer.one_of(*SIZES)] if writer.chance(0.3) else []
    row, kind = ["y"] * len(rows), writer.kind()
    signal, own, target = (writer.new_array(kind, (*rows, size), flat=False) for size in (p, n, n))
    taps, shift = writer.new_array(kind, (m,), flat=False).name, writer.one_of("0", "2", f"{m} // 2")
    writer.volumes.update((*rows, n, inner) for inner in (m, p))
    with _loops(writer, [*row, "i"], [*rows, n]):
        cell = writer.one_of("total", "total", writer.at(target, [*row, "i"]))
        writer.emit(f"total = {writer.at(own, [*row, 'i'])}", "at = -1")
        place, tap = f"i {writer.one_of('+', '-')} k + {shift} - 2", f"{taps}[k]"
        bounds, place, tap, guard = writer.one_of(
            (m, place, tap, f"0 <= {place} < {p}"),
            (m, f"min(max({place}, 0), {p} - 1)", tap, f"{p} > 0"),
            (m, f"({place}) % max({p}, 1)", tap, f"{p} > 0"),
            (f"max(i - {shift}, 0), min(i - {shift} + {m}, {p})", "k", f"{taps}[k - i + {shift}]", "True"),
            (writer.one_of(p, f"i + 1, {p}"), "k", writer.at(own, [*row, "i"]), writer.one_of("True", "k != i")),
        )
        with writer.block("for u in range(d)") if writer.chance(0.3) else ExitStack():
            with writer.block(f"for k in range({bounds})"), writer.block(f"if {guard}"):
                writer.emit(f"term = {writer.at(signal, [*row, place])} {writer.one_of('+', '-')} {tap}")
                forms = (
                    f"{cell} += term",
                    f"{cell} = max({cell}, term)",
                    f"if term < {cell}: {cell} = term; at = k",
                    f"{cell} = min(max(term - {cell}, -99), 99)",
                )
                with writer.block("for c in range(2)") if writer.chance(0.25) else ExitStack():
                    writer.emit(writer.one_of(*forms))
        writer.emit(f"{writer.at(target, [*row, 'i'])} {writer.one_of('=', '+=')} total + at")


def parallel_steps(writer, scope):
    """Slice statements and loops that are regions, between `prange` loops that may be left to numba. Nothing races."""
    n, m = axes = writer.one_of(*SIZES), writer.one_of(*SIZES)
    matrices = [writer.new_array(float, axes, flat=False).name for _ in range(2)]
    rows, columns = ([writer.new_array(float, (size,)).name for _ in range(2)] for size in axes)
    for number in range(writer.one_of(2, 3, 4, 5)):
        (matrix, other), (row, given), column = writer.rng.sample(matrices, 2), writer.rng.sample(rows, 2), columns[0]
        bound, new = writer.one_of(n, n, f"min({n}, LIMIT)", "min(LIMIT, ROWS)"), f"t{number}"
        loop = f"for i in {writer.one_of('numba.prange', 'numba.prange', 'range')}({bound.replace('ROWS', n)}):"
        forms = (
            [f"{row}[:{n}] = {given}[:{n}] * alpha"],
            [f"{row}[1:{n}] = {given}[:max({n} - 1, 0)]", f"{row}[:1] = 0"],
            [f"{matrix}[:{n}, :{m}] = {other}[:{n}, :{m}] + 1.0"],
            [f"{new} = np.full({n}, alpha)", loop, f"    put({new}, i, {given}[i])", f"{row}[:{n}] = {new}"],
            [
                f"{new} = np.empty({m})",
                f"{new}[:] = {columns[1]}[:{m}]",
                loop,
                f"    fill_row({matrix}, i, {new}, {m})",
            ],
            [loop, f"    put({row}, i, {given}[i])"],
            [loop, f"    fill_row_on_host({matrix}, i, {column}, {m})"],
            [loop, f"    fill_row_on_host({matrix}, i, {other}[i], {m})", f"    {row}[i] = blend({given}[i], 1.0)"],
            [loop, f"    for j in range({m}):", f"        {matrix}[i, j] = blend({other}[i, j], {column}[j])"],
        )
        if writer.chance(0.2):
            with writer.block(writer.one_of("if q > 0", "for _ in range(d)")):
                writer.emit(*writer.one_of(*forms))
        else:
            writer.emit(*writer.one_of(*forms))


FAMILIES = (matrix_sweeps, wavefront, dynamic_program, neighbourhood, row_recurrence, shared_operands)
