"""`with polyacc.profile() as p`: where the time of kernels and copies goes."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Self

from .runtime.timers import RECORDER, Detail, Recording, Row

_HEADINGS = {
    "cuda": "On the GPU",
    "cpu": "On the CPU",
    "emulate": "On the emulator (these are not GPU times)",
}
_COLUMNS = "{:>8} {:>10} {:>9} {:>10} {:>10} {:>10}  {}"


class Profile:
    """The kernels and copies that any thread has run within its `with` blocks. Print it for the table."""

    def __init__(self, detail: Detail) -> None:
        self._recording = Recording(detail)
        self._is_open = False

    def __enter__(self) -> Self:
        if self._is_open:
            raise RuntimeError("this profile is open already. Call polyacc.profile() again for one inside it.")
        RECORDER.start(self._recording)
        self._is_open = True
        return self

    def __exit__(self, *_: object) -> None:
        self._is_open = False
        RECORDER.stop(self._recording)

    @property
    def rows(self) -> list[Row]:
        """The longest first."""
        return sorted(RECORDER.rows(self._recording), key=lambda row: (-row.seconds, row.name))

    @property
    def kernel_seconds(self) -> float:
        return sum((row.seconds for row in self.rows if row.kind != "copy"), 0.0)

    @property
    def copy_seconds(self) -> float:
        return sum((row.seconds for row in self.rows if row.kind == "copy"), 0.0)

    def __str__(self) -> str:
        rows = self.rows
        groups = {heading: [row for row in rows if row.target == target] for target, heading in _HEADINGS.items()}
        tables = ("\n".join([f"{heading}:", *_table(group)]) for heading, group in groups.items() if group)
        return "\n\n".join(tables) or "No kernel has run."

    __repr__ = __str__


def profile(*, per_kernel: bool = True, graphs: bool = True) -> Profile:
    """Time the kernels and copies of a `with` block.

    per_kernel  Time each launch, which keeps launches out of CUDA graphs. Otherwise time each region as a whole.
    graphs      Whether a region that is timed as a whole may replay CUDA graphs, as it does outside a profile.
    """
    return Profile(Detail.KERNELS if per_kernel else Detail.REGIONS if graphs else Detail.REGIONS_WITHOUT_GRAPHS)


def _table(rows: Sequence[Row]) -> Iterator[str]:
    whole, width = sum(row.seconds for row in rows) or 1.0, max(len(row.name) for row in rows)
    yield _COLUMNS.format("Time(%)", "Time", "Calls", "Avg", "Min", "Max", "Name")
    for row in rows:
        total, *each = map(duration, (row.seconds, row.average, row.minimum, row.maximum))
        where = f"{row.bytes:,} bytes" if row.kind == "copy" else f"{os.path.basename(row.file)}:{row.line}"
        yield _COLUMNS.format(f"{row.seconds / whole:.2%}", total, row.calls, *each, f"{row.name:{width}}  {where}")


def duration(seconds: float) -> str:
    """With four digits, as in `1.250ms`."""
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("us", 1e-6)):
        if (value := float(f"{seconds / size:.4g}")) >= 1:
            return f"{value:.{max(4 - len(str(int(value))), 0)}f}{unit}"
    return f"{seconds * 1e9:.0f}ns"
