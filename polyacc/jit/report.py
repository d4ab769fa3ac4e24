"""What `explain` returns: the function's source, with what became of each loop."""

from __future__ import annotations

import html
import linecache
import os
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ..binary import Binary
from ..ppcg.plan import LoopNote, Transfer
from ..scop.expr import FALSE, Expr, Substitution, product, total
from ..scop.rejection import Rejection

_WIDTH = 100
_PLACES = {"cuda": "on the GPU", "emulate": "on the emulated GPU", "cpu": "on the CPU"}


@dataclass(frozen=True)
class Kernel:
    name: str
    line: int


@dataclass(frozen=True)
class Report:
    """Print it to see the annotated source."""

    kernels: list[Kernel]
    rejections: list[Rejection]
    """The loops that run as numba's own."""
    _text: str = field(repr=False)

    def __str__(self) -> str:
        return self._text

    __repr__ = __str__

    def _repr_html_(self) -> str:
        rows = (
            f'<span style="color: #1a7f6e">{html.escape(row)}</span>'
            if row.lstrip().startswith("|")
            else html.escape(row)
            for row in self._text.splitlines()
        )
        return "<pre>" + "\n".join(rows) + "</pre>"


@dataclass(frozen=True)
class Outcome:
    """Of one region."""

    line: int
    result: Binary | Rejection
    known: Mapping[Expr, Expr]
    resident: bool


def make_report(
    name: str, filename: str, lines: range, kind: str, outcomes: Sequence[Outcome], rejections: Sequence[Rejection]
) -> Report:
    refused = [*rejections, *(outcome.result for outcome in outcomes if isinstance(outcome.result, Rejection))]
    kernels: list[Kernel] = []
    notes: dict[int, list[str]] = defaultdict(list)
    for rejection in refused:
        notes[rejection.line].append(f"this loop runs as numba's own: {rejection.reason}.")
    for outcome in outcomes:
        if isinstance(outcome.result, Binary):
            kernels += (Kernel(kernel.name, kernel.line) for kernel in outcome.result.kernels)
            for line, note in _notes(outcome, outcome.result):
                notes[line].append(note)
    count = f"{len(kernels)} kernel{'s' * (len(kernels) != 1)} {_PLACES[kind]}" if kernels else "nothing is offloaded"
    rows = [f"{os.path.basename(filename)}:{lines.start}: `{name}`: {count}"]
    for number in sorted({*lines, *notes}):
        source = linecache.getline(filename, number).rstrip()
        if source or number in notes:
            rows.append(f"{number:5}  {source}".rstrip())
        margin = " " * (7 + len(source) - len(source.lstrip())) + "| "
        for note in notes.get(number, ()):
            rows += textwrap.wrap(
                note, max(_WIDTH, len(margin) + 50), initial_indent=margin, subsequent_indent=margin + "  "
            )
    return Report(kernels, sorted(refused, key=lambda rejection: rejection.line), "\n".join(rows))


def _notes(outcome: Outcome, binary: Binary) -> Iterator[tuple[int, str]]:
    value = Substitution(outcome.known)
    if binary.target.kind != "cpu":
        yield outcome.line, _copies(binary, value, outcome.resident)
    for kernel in binary.kernels:
        grid, block = (_shape([value(extent) for extent in shape]) for shape in (kernel.grid, kernel.block))
        if not grid or not block:
            size = "sized at each launch"
        else:
            size = f"{grid} tasks" if binary.target.kind == "cpu" else f"grid {grid}, block {block}"
        yield kernel.line, f"{kernel.name}: {kernel.summary}; {size}."
    yield from ((note.line, _role(note)) for note in binary.loops)


def _shape(extents: list[Expr]) -> str | None:
    if any(extent.op != "const" or extent.value < 1 for extent in extents):
        return None
    while len(extents) > 1 and extents[-1].value == 1:
        extents.pop()
    return " x ".join(str(extent.value) for extent in extents)


def _copies(binary: Binary, value: Substitution, resident: bool) -> str:
    def listed(transfers: Sequence[Transfer]) -> str:
        size = value(total(product(transfer.buffer.shape) * transfer.buffer.itemsize for transfer in transfers))
        names = ", ".join(f"`{transfer.buffer.name}`" for transfer in transfers) or "nothing"
        return f"{names} ({size.value:,} bytes)" if transfers and size.op == "const" else names

    inward = listed([transfer for transfer in binary.transfers if value(transfer.upload) is not FALSE])
    outward = listed([transfer for transfer in binary.transfers if transfer.written])
    return f"copies in {inward} and out {outward}" + (", once for the surrounding code." if resident else ".")


def _role(note: LoopNote) -> str:
    loop, why = f"the loop over `{note.name}`", f": {note.reason}" if note.reason else ""
    return {
        "parallel": f"{loop} runs in parallel in {note.kernel}.",
        "reduction": f"{loop} is a parallel reduction in {note.kernel}.",
        "host": f"{loop} stays sequential, on the host{why}.",
        "sequential": f"{loop} stays sequential, inside each thread of {note.kernel}{why}.",
    }[note.role]
