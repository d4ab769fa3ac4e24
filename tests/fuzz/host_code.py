"""Programs with host code between the regions of a loop of steps, which exercise the table of buffers and its journal.

All their arrays are matrices of one type, with at least one element. `on_host` keeps a statement out of the regions.
"""

from dataclasses import replace

from .program import SIZES

_VIEWS = ("[1:]", "[:-1]", "[:, 1:]", "[::2]", "[::-1]", "[:, ::-2]", ".T", "[t % 2 : t % 2 + 1]", "[-1:]", "[:]")


def host_steps(writer):
    axes = writer.one_of(*SIZES), writer.one_of(*SIZES)
    first = writer.new_array(float, axes, flat=False)
    writer.arrays += (replace(first, name=writer.name("B")) for _ in range(2))
    steps = _Steps(writer, [array.name for array in writer.arrays])
    writer.emit("s, t = 0.0, 0")
    with writer.block(f"if min({', '.join(axes)}) > 1"):
        for _ in range(writer.one_of(0, 1, 2)):
            steps.views.append(name := writer.name("v"))
            writer.emit(f"{name} = {writer.one_of(*steps.wholes)}{writer.one_of(*_VIEWS)}")
        with writer.block("for t in range(3 + d)"):
            for _ in range(writer.one_of(2, 3, 4)):
                steps.host_code()
                steps.region()
        steps.host_code()
    writer.results.append("s")


class _Steps:
    def __init__(self, writer, wholes):
        self.writer, self.wholes, self.views = writer, wholes, []

    def _array(self):
        return self.writer.one_of(*self.wholes, *self.views)

    def _element(self):
        array = self._array()
        choices = ("0", "-1", "t % {}", "{} // 2", "-1 - t % {}")
        return f"{array}[{', '.join(self.writer.one_of(*choices).format(f'{array}.shape[{k}]') for k in (0, 1))}]"

    def region(self):
        """It covers a box or a part of one, and may divide by zero in step `q`."""
        writer, target, source = self.writer, self._array(), self._array()
        rows, columns = (f"min({target}.shape[{k}], {source}.shape[{k}])" for k in (0, 1))
        rows = writer.one_of(rows, rows, f"1, {rows}", f"{rows} // 2", f"t, min(t + 1, {rows})", f"0, {rows}, 2")
        columns = writer.one_of(columns, columns, columns, f"1, {columns}", f"{columns} // 2")
        x, y = f"{target}[i, j]", f"{source}[i, j]"
        statement = writer.weighted(
            (3, f"{x} = 0.5 * {y} + j"),
            (3, f"{x} = 0.5 * {x} - {y} + t"),
            (1, f"{x} = i - t"),
            (1, f"if {y} > 0: {x} = -{y}"),
            (1, f"s = max(s, {y})"),
            (2, f"{x} = {y} + 1 / (t - q + 9 * (i + j) * int({y} < 1e9))"),
        )
        writer.emit(f"for i in range({rows}):", f"    for j in range({columns}):", f"        {statement}")

    def host_code(self):
        writer = self.writer
        for _ in range(writer.one_of(1, 1, 2, 3)):
            (a, b), array = writer.rng.sample(self.wholes, 2), self._array()
            view = writer.one_of(*self.views or ["unused"])
            statement = writer.weighted(
                (3, f"s = 0.5 * s + on_host({self._element()})"),
                (3, f"{self._element()} = on_host(s + t)"),
                (2, f"{self._element()} += on_host({self._element()})"),
                (1, f"{self._element()} -= 1"),
                (1, f"s = 0.5 * s + last_on_host({array})"),
                (1, f"for k in range({array}.shape[1]): s = 0.5 * s + on_host({array}[0, k])"),
                (1, f"for k in range({array}.shape[0]): {array}[k, -1] += on_host(k)"),
                (1, f"{array}[-1] = on_host(s)"),
                (2, f"{a}, {b} = {b}, {a}; on_host(0)"),
                (2, f"{view} = {a}{writer.one_of(*_VIEWS)}; on_host(0)"),
                (2, f"{a} = np.empty_like({b}); on_host(0); {a}[:, :] = {b}"),
                (1, f"{a} = {writer.one_of('{}.copy()', '{} + {}', 'np.zeros_like({})').format(b, a)}; on_host(0)"),
            )
            if writer.chance(0.25):
                writer.emit(f"if t % {writer.one_of(2, 3)} == 1:", f"    {statement}")
            else:
                writer.emit(statement)
        if writer.chance(0.05):
            writer.emit("on_host(1 // (t - q))")
