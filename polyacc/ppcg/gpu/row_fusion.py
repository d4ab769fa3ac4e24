"""One pass over a matrix in place of several kernels, at the sizes where that pays. A team takes a row."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...abi.chip import Chip
from ...scop.expr import BYTES, TRUE, Expr, ceil_div, const, make, maximum, minimum, select
from ...scop.floats import volume
from ...scop.partials import for_strided
from ..analysis.loop_bounds import Range, Scanner
from ..analysis.nesting import Body, Nest, body_of, nests_in
from ..mapping.accumulators import Accumulator
from ..mapping.geometry import log2_ceil
from ..mapping.host_program import Site
from ..mapping.launch import Launch
from ..mapping.serial import Place
from ..plan.nodes import BLOCK, THREAD, Barrier, If, Step, for_range, when
from ..scheduling.rows import Columns, RowPass, row_passes
from ..scheduling.schedule import Parallel
from .split_reduction import is_divisible
from .teams import SHORT, Team, TeamKernel

_SUMMARY = "one pass over the rows, in place of {} kernels where the shape suits it"
_LONG_ROW = 4096
"""A block takes longer over this than a launch does, so fewer rows than multiprocessors would show."""
_LEVELS, _RESIDENT_BLOCKS = 9, 2
"""With sums of columns. While one block combines a row's results, the other keeps the memory busy."""
_SCRATCH_BYTES = 5 << 10
_FEWEST_ELEMENTS, _FEWEST_ROWS = 1 << 21, 4
"""In the matrix and for each block. With fewer, the partial results cost more than a second pass through the cache."""


def map_sequence(nodes: Sequence[Parallel], site: Site, chip: Chip) -> Iterator[Step]:
    settings = site.schedule.config.everywhere
    wanted = settings.teams and settings.one_pass
    while nodes:
        candidates = row_passes(site.schedule, nodes) if wanted is not False else ()
        found = next(((each, body) for each in candidates if (body := _body(each, site))), None)
        if not found:
            yield from site.steps(nodes[0])
        elif found[0].columns:
            yield from _with_columns(*found, found[0].columns, site, chip, bool(wanted))
        else:
            yield from _rows_only(*found, site, chip, bool(wanted))
        nodes = nodes[found[0].length if found else 1 :]


def _body(found: RowPass, site: Site) -> Body | None:
    """None unless the lanes of a team can share all the loops."""
    body = body_of(replace(site.schedule, dependences=found.dependences), found.kernel)
    loops = list(nests_in(body.parts))
    counts = (nest.range(site.scanner)[0].count for nest in loops)
    if not body.axes or any(nest.kind == "sequential" or nest not in body.parts for nest in loops):
        return None
    if any(count is not None and count <= SHORT for count in counts):
        return None
    if found.columns:
        own = site.program.body(found.columns.kernel)
        reducing = list(nests_in(own.parts))
        if len(reducing) != 1 or own.shared or not is_divisible(own, reducing):
            return None
    return body


def _loops(launch: Launch) -> list[Nest]:
    return list(nests_in(launch.body.parts))


def _rows_only(found: RowPass, body: Body, site: Site, chip: Chip, forced: bool) -> list[Step]:
    apart = tuple(step for node in found.replaced for step in site.steps(node))
    guard, launch = site.launch(body)
    kernel = TeamKernel(launch, _loops(launch), chip)
    suits = TRUE if forced else (kernel.points >= chip.multiprocessors) | (kernel.longest <= _LONG_ROW)
    return [If(guard & suits, tuple(kernel.steps(_SUMMARY.format(found.length))), apart)]


def _with_columns(found: RowPass, body: Body, columns: Columns, site: Site, chip: Chip, forced: bool) -> list[Step]:
    """Each team sums the columns of its rows in shared memory. The columns' own kernel then combines the blocks."""
    apart = tuple(step for node in found.replaced for step in site.steps(node))
    needed, finishing = site.launch(site.program.body(columns.kernel))
    guard, launch = site.launch(body)
    (axis,) = finishing.axes.values()
    blocks = const(_RESIDENT_BLOCKS * chip.multiprocessors)
    cell_bytes = sum(BYTES[part.type] for part in for_strided(columns.reduction).identity)
    capacity = (chip.shared_bytes // _RESIDENT_BLOCKS - _SCRATCH_BYTES) // cell_bytes

    rows = TeamKernel(launch, _loops(launch), chip)
    large = make("foge", "i1", volume([rows.points, axis.extent]), const(_FEWEST_ELEMENTS, "double"))
    suits = TRUE if forced else large & (rows.points >= blocks * _FEWEST_ROWS)
    suits &= guard & needed & (axis.extent <= capacity)

    finisher = TeamKernel(finishing, _loops(finishing), chip)
    assert finisher.team.slices
    widest = Scanner.outermost(site.scanner.affine).range(axis.index.value, finishing.points)[0]
    room = select(widest.guard if suits.free else suits, minimum(widest.extent, capacity) * blocks, 0)
    slices = finisher.team.slices.from_elsewhere(suits, blocks, room)
    finisher.team = replace(finisher.team, slices=slices)
    last = when(needed, finisher.steps())
    site.program.notes.add(finishing, _loops(finishing))

    crowded = log2_ceil(ceil_div(axis.extent * (1 << _LEVELS), capacity), _LEVELS)
    levels = maximum(log2_ceil(ceil_div(rows.longest, 16), _LEVELS), crowded)
    rows.team = Team(rows.team.shared, levels, const(_LEVELS), neighbours=True, most_threads=1 << _LEVELS)
    (partials,) = slices.partials.values()
    steps = _summing_columns(rows, launch, columns, axis, capacity, partials, blocks)
    return [If(suits, (rows.kernel(_SUMMARY.format(found.length), blocks, steps),), apart), *last]


def _summing_columns(
    rows: TeamKernel, launch: Launch, columns: Columns, axis: Range, capacity: int, partials: list[str], blocks: Expr
) -> list[Step]:
    space, team, threads = launch.space, rows.team, const(1 << _LEVELS)
    instance = next(member for member in launch.members if columns.reduction in member.reductions)
    total = Accumulator.new(space, for_strided(instance.reductions[columns.reduction]))
    copies = total.memories(space.shared, capacity)
    column, number = space.index(), space.index()
    slot = team.number * axis.extent + instance.indices[columns.loop] - axis.start
    place = Place(space, launch.scanner, {columns.reduction: total.kept_in(copies, slot)})
    of_teams = for_range(number, 0, team.per_block, total.absorb(copies, number * axis.extent + column))
    of_block = (*total.clear(), of_teams, *total.save(partials, BLOCK[0] * axis.extent + column))
    return [
        for_range(column, THREAD[0], team.per_block * axis.extent, total.kept_in(copies, column).clear(), threads),
        Barrier(),
        *rows.each_point(place, blocks),
        for_range(column, THREAD[0], axis.extent, of_block, threads),
    ]
