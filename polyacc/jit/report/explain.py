"""What `explain` returns: the function's source, with what became of each loop."""

from __future__ import annotations

import html
import linecache
import os
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from types import CodeType
from typing import Any

from ...abi.binary import Binary, KernelInfo, LoopNote, Transfer
from ...abi.settings import Config
from ...runtime.boxes import Packing, volume
from ...scop.convergence import WHILE
from ...scop.expr import FALSE, TRUE, Expr, Substitution
from ...scop.rejection import Rejection, too_small
from ..call.coverage import Coverage, Obstacle, coverage
from ..call.specialization import Specialization
from ..frontend.lowering.variables import user_name
from .dry_run import Choice, DryRun, Totals
from .promotion import promotions

_WIDTH = 100
_PLACES = {"cuda": "on the GPU", "emulate": "on the emulated GPU", "cpu": "on the CPU", "numba": "in numba's loops"}


@dataclass(frozen=True)
class KernelReport:
    name: str
    line: int
    config: dict[str, int | str] = field(default_factory=dict, compare=False)
    """The choices that the compiler made for these arguments, as `jit(config=...)` takes them."""


@dataclass(frozen=True)
class Report:
    """Print it to see the annotated source."""

    kernels: list[KernelReport]
    rejections: list[Rejection]
    """The loops, and the statements on whole arrays, that run as numba's own."""
    obstacles: list[Obstacle]
    """Their causes, each once. The one that holds back the most work comes first."""
    share: float
    """Of the call's work, the part that is offloaded, by a rough count of operations."""
    _text: str = field(repr=False)
    _totals: Totals | None = field(repr=False, compare=False)

    @staticmethod
    def of_refusal(function: Any, why: Rejection) -> Report:
        """For a call that is left to numba before anything is compiled."""
        code = function.__code__
        title = f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}: `{function.__name__}`"
        rows = _annotated(code, {why.line: [f"this call is numba's own: {why.reason}."]})
        obstacle = Obstacle(code.co_filename, why.line, why.message, why.remedy, "this call", why.line, 1.0)
        return Report([], [why], [obstacle], 0.0, "\n".join([f"{title}: nothing is offloaded", *rows]), None)

    @property
    def flops(self) -> int | None:
        """The floating-point operations of the call as it is written, or None if the model cannot tell."""
        return self._totals.flops if self._totals else None

    @property
    def bytes(self) -> int | None:
        """The least traffic with memory: each element read once if its old value counts, and written once."""
        return self._totals.bytes if self._totals else None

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


def make_report(
    compiled: Specialization, arguments: Sequence[Any], regions: Sequence[DryRun], in_place: bool
) -> Report:
    """`in_place` is whether kernels get arguments that are on the GPU."""
    refusals: dict[int, Rejection] = {}
    unused: set[int] = set()
    kernels: list[KernelReport] = []
    counts: Counter[str] = Counter()
    own_notes: list[tuple[int, str]] = []
    for number, each in enumerate(regions):
        run = each if each.is_too_small else each.as_called()
        if isinstance(program := too_small(run.region.line) if run.is_too_small else run.program, Rejection):
            refusals[number] = compiled.outline.wording.rejection(program)
            continue
        binary, idleness = program.binary, _idleness(run, in_place, len(regions) == 1)
        kernels += (KernelReport(k.name, k.line, chosen_settings(k, run.known)) for k in binary.kernels)
        counts[idleness or _place(run)] += len(binary.kernels)
        unused |= {number} if idleness else set()
        own_notes += _notes(run, binary, in_place)
    found = coverage(compiled, arguments, refusals, unused)
    notes = defaultdict[int, list[str]](list, {each.line: [] for each in compiled.outline.efforts})
    for line, note in chain(_obstacle_notes(compiled, found), own_notes, _host_uses(compiled) if in_place else ()):
        notes[line].append(compiled.outline.wording.text(note))
    rows = [*_heading(compiled, counts, found), *_annotated(compiled.state.function.__code__, notes)]
    refused = sorted([*compiled.rejections, *refusals.values()], key=lambda rejection: rejection.line)
    return Report(kernels, refused, list(found.obstacles), found.share, "\n".join(rows), Totals(compiled, arguments))


def _place(run: DryRun) -> str:
    return _PLACES[run.kind] if not run.choice or run.choice.kind else f"{_PLACES[run.kind]} if the sizes are large"


def _idleness(run: DryRun, in_place: bool, is_alone: bool) -> str | None:
    """If the call would not launch the kernels of the region, how the heading says so."""
    if not run.runs_kernels or (in_place and run.is_serial) or (is_alone and run.follows_arrays and not in_place):
        return f"{_PLACES[run.kind].replace('on', 'for', 1)}, unused {'here' if run.follows_arrays else 'at this size'}"
    return None


def _heading(compiled: Specialization, counts: Mapping[str, int], found: Coverage) -> Iterator[str]:
    parts = [f"{n} kernel{'s' * (n != 1)} {place}" for place, n in counts.items() if n]
    parts += (f"the kernels of `{name}`" for name in dict.fromkeys(found.helpers.values()))
    share = f", with {found.portion} of the work" if found.share or (parts and found.obstacles) else ""
    title = f"{os.path.basename(compiled.filename)}:{compiled.line}: `{compiled.name}`"
    yield f"{title}: {' and '.join(parts) or 'nothing is offloaded'}{share}"
    if len(found.obstacles) > 1 and (main := found.obstacles[0]).share >= 0.01:
        yield f"The main obstacle is at {os.path.basename(main.file)}:{main.start}."


def _obstacle_notes(compiled: Specialization, found: Coverage) -> Iterator[tuple[int, str]]:
    """Those of a helper stand in the line that calls it."""
    for line, name in found.helpers.items():
        yield line, f"`{name}` offloads its own loops, and `{name}.explain(...)` says how."
    for each in sorted(found.obstacles, key=lambda each: each.start):
        yield (each.call, str(each)) if each.call else (each.start, each.text)


def _host_uses(compiled: Specialization) -> Iterator[tuple[int, str]]:
    for line, names in compiled.outline.host_uses:
        listed = ", ".join(f"`{name}`" for name in names) or "any array"
        yield line, f"runs on the host, so what is on the GPU of {listed} is copied there, and back if it changes."


def chosen_settings(kernel: KernelInfo, known: Mapping[Expr, Expr]) -> dict[str, int | str]:
    """Without the choices that vary from launch to launch."""
    value, config = Substitution(known), {}
    for name, choice in kernel.choices.items():
        if not isinstance(choice, Expr):
            config[name] = choice
        elif (found := value(choice)).op == "const":
            config[name] = bool(found.value) if found.type == "i1" else max(found.value, 1)
    return config


def _annotated(code: CodeType, notes: Mapping[int, Sequence[str]]) -> Iterator[str]:
    """The source lines, each with its notes below it. Without a source file, the notes have only line numbers."""
    last = max((end for _, end, _, _ in code.co_positions() if end), default=code.co_firstlineno)
    for number in sorted({*range(code.co_firstlineno, last + 1), *notes}):
        source = linecache.getline(code.co_filename, number).rstrip()
        if source or notes.get(number):
            yield f"{number:5}  {source}".rstrip()
        margin = " " * (7 + len(source) - len(source.lstrip())) + "| "
        width = max(_WIDTH, len(margin) + 50)
        for note in dict.fromkeys(notes.get(number, ())):
            yield from textwrap.wrap(
                note, width, initial_indent=margin, subsequent_indent=margin + "  ", break_on_hyphens=False
            )


def _notes(run: DryRun, binary: Binary, in_place: bool) -> Iterator[tuple[int, str]]:
    value, region = Substitution(run.known), run.region
    if run.choice:
        yield region.line, _choice(run.choice)
    if most := run.most_launches:
        yield region.line, f"has too little work for a launch: after {most} in a row, numba's loops take over."
    if in_place and run.is_serial:
        yield region.line, "has too few parallel iterations for the GPU, so numba's loops run it on copies."
    choices = run.compiled.choices
    winner = choices.winner(region, run.kind, run.known)
    if winner and Config.of(winner.config) == binary.target.config:
        yield region.line, f"uses {winner.variant}, the choice that tuning saved for these sizes in {choices.file}."
    if in_place:
        yield region.line, _in_place(binary)
    elif binary.target.kind.has_device:
        yield region.line, _copies(binary, value, run)
    for kernel in binary.kernels:
        grid, block = (_shape([value(extent) for extent in shape]) for shape in (kernel.grid, kernel.block))
        if not grid or not block:
            size = "sized at each launch"
        else:
            tasks = f"{grid} task{'s' * (grid != '1')}"
            size = f"grid {grid}, block {block}" if binary.target.kind.has_device else tasks
        yield kernel.line, f"{kernel.name}: {kernel.summary}; {size}."
    for note in binary.loops:
        if role := _role(note, bool(region.outline.script) or note.name in run.compiled.outline.wording.names):
            yield note.line, role
    for drawing in (each for each in region.outline.drawings if each.is_stream):
        yield drawing.line, "kernels make numba's own random numbers ahead of the loop that uses them."
    if binary.target.kind.has_device:
        variants, chip = region.variants, binary.target.chip  # a function from the cache has no model yet
        yield from variants.cache.fetch(f"promotions {chip}", lambda: list(promotions(variants.scop, chip)))


def _choice(choice: Choice) -> str:
    estimates = ", ".join(f"{_duration(seconds)} {_PLACES[kind]}" for kind, seconds in choice.seconds.items())
    verdict = f"runs {_PLACES[choice.kind]}" if choice.kind else "is placed by sizes that only the call will tell"
    proviso = ", if the loops that the data ends are long" if choice.is_guess else ""
    return f"this call {verdict}" + (f" (estimates: {estimates}{proviso})." if estimates else ".")


def _duration(seconds: float) -> str:
    scale, unit = next((each for each in ((1, "s"), (1e-3, "ms"), (1e-6, "µs")) if seconds >= each[0]), (1e-9, "ns"))
    return f"{float(f'{seconds / scale:.2g}'):g} {unit}"


def _shape(extents: list[Expr]) -> str | None:
    if any(extent.op != "const" or extent.value < 1 for extent in extents):
        return None
    while len(extents) > 1 and extents[-1].value == 1:
        extents.pop()
    return " x ".join(str(extent.value) for extent in extents)


def _in_place(binary: Binary) -> str:
    if binary.may_trap:
        waiting = "As it can raise, it checks first or else keeps a copy of what it writes, and waits for the GPU"
    elif binary.converges:
        waiting = "It waits for the GPU every few steps, to learn whether its loop has ended"
    else:
        waiting = "It waits for the GPU's result" if binary.computed_outputs else "It does not wait for them"
    return f"uses the arrays that are on the GPU in place, and copies only those of the host. {waiting}."


def _copies(binary: Binary, value: Substitution, run: DryRun) -> str:
    def listed(side: int) -> str:
        moved = [(transfer.buffer, sizes[side]) for transfer, sizes in traffic if sizes[side] != 0]
        names = wording.arrays([variables.get(buffer.name, buffer.name) for buffer, _ in moved])
        known = [size for _, size in moved if size]
        return f"{names} ({sum(known):,} bytes)" if moved and len(known) == len(moved) else names or "nothing"

    outline, wording = run.region.outline, run.compiled.outline.wording
    new = {buffer.name for buffer in binary.interface.buffers if buffer.is_new}
    variables = {name: user_name(each) or name for each, name in outline.sources.results.items() if name in new}
    traffic = [(transfer, _traffic(transfer, value, bool(outline.group))) for transfer in binary.transfers]
    if outline.group:
        return f"reads {listed(0)} and writes {listed(1)} on the GPU, where arrays stay until the host needs them."
    return f"copies in {listed(0)} and out {listed(1)}."


def _traffic(transfer: Transfer, value: Substitution, resident: bool) -> tuple[int | None, int | None]:
    """The bytes that go in and out. None stands for some that depend on what only the call will tell."""

    def numbers(values: Iterable[Expr]) -> list[int] | None:
        found = [value(each) for each in values]
        return [each.value for each in found] if all(each.op == "const" for each in found) else None

    buffer, upload = transfer.buffer, value(transfer.upload) is not FALSE
    shape, needed, changed = map(numbers, (buffer.shape, chain(*transfer.needed), chain(*transfer.changed)))
    if shape is None or needed is None or changed is None:
        is_empty = any(value(start >= stop) is TRUE for start, stop in transfer.needed)
        return None if upload and not is_empty else 0, None if transfer.written else 0
    packing = Packing.of(buffer, shape, numbers(buffer.strides) or shape)
    dirty = packing.box(*changed) if transfer.written else None
    inward = packing.first_upload(packing.box(*needed) if upload else None, dirty, resident)
    return volume(inward) * buffer.itemsize, volume(dirty and packing.rounded(dirty)) * buffer.itemsize


def _role(note: LoopNote, is_users: bool) -> str | None:
    """A loop of NumPy's function has a name that the user has never seen, and nothing that the user could change."""
    loop = f"the loop over `{note.name}`" if is_users else "a loop of the function that is called here"
    if note.name == WHILE:
        loop, is_users = "the `while` loop", True
    why = f": {note.reason}" if note.reason and is_users else ""
    return {
        "parallel": f"{loop} runs in parallel in {note.kernel}{why}.",
        "ranking": f"{loop} runs in parallel in {note.kernel}, which ranks the iterations that share a cursor.",
        "wavefront": f"{loop} is part of a wavefront in {note.kernel}, parallel within each diagonal.",
        "host": f"{loop} stays sequential, on the host{why}.",
        "sequential": f"{loop} stays sequential, inside each thread of {note.kernel}{why}." if is_users else None,
    }.get(note.role, f"{loop} is a parallel {note.role} in {note.kernel}{why}.")
