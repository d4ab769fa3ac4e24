"""One thread for each point."""

from collections.abc import Sequence

from ...abi.chip import Chip
from ...scop.counted import opaque_loops
from ...scop.effects import Load, accesses, operands
from ...scop.expr import (
    BYTES,
    ONE,
    ZERO,
    Expr,
    ceil_div,
    const,
    maximum,
    minimum,
    postorder,
    power_of_two,
    product,
    total,
)
from ..analysis.loop_bounds import Range
from ..analysis.nesting import nests_in
from ..mapping.geometry import MOST_BLOCKS, by_contiguity, count_of, flattened, log2_ceil, unflatten
from ..mapping.launch import Launch
from ..mapping.serial import serial
from ..passes.load_batching import fills_a_batch
from ..plan.nodes import BLOCK, THREAD, Hint, Kernel, Loop, Step
from .grid_reductions import GridReductions
from .vector_accesses import Runs

_LEVELS = 8
"""By default, a full block has 2 ** 8 threads."""
_RESIDENT_THREADS, _RESIDENT_BLOCKS = 2048, 16
"""On one multiprocessor."""
_SLAB_BYTES = 1 << 30


def map_to_threads(launch: Launch, chip: Chip, backwards: bool = False, axes: Sequence[Range] = ()) -> Kernel:
    """The block's shape follows the extents at each launch, and threads stride over what the grid cannot cover.

    `axes` has the fastest first, if the accesses of the launch are not to decide that.
    """
    space, body, is_free, axes = launch.space, launch.body, not axes, axes or by_contiguity(launch)
    totals = GridReductions(launch)
    steps: list[Step] = serial(body.parts, totals.place.at(launch.inside(body.axes)))
    runs = Runs.of(space, axes[0], steps) if axes and is_free else None
    forced = space.settings.threads
    most_levels = forced.bit_length() - 1 if forced else _LEVELS
    most_threads = 1 << most_levels
    resident = min(_RESIDENT_THREADS // most_threads, _RESIDENT_BLOCKS) * chip.multiprocessors
    groups = [group for group in (axes[:1], axes[1:2], axes[2:]) if group]
    extents = [count_of(group) for group in groups] + [ONE] * (3 - len(groups))
    if runs:
        extents[0] = ceil_div(extents[0], runs.width)
    levels = const(most_levels if axes else 0)
    if axes and not forced and any(nests_in(body.parts)):  # few long threads do better spread over the whole chip
        levels = maximum(log2_ceil(product(extents) // (2 * chip.multiprocessors), _LEVELS), 5)
    block = _block_shape(extents, levels)
    slabs = [name for name in space.private if not space.fits_stack(name)]
    most = const(resident // 2 if _holds_batches(launch) else resident) if body.shared else None
    if slabs:
        most_owners = _most_owners(launch, slabs, most_threads, resident)
        most = minimum(most_owners // product(block), resident)
    grid = _grid_shape(extents, block, most)
    thread, number = flattened(THREAD, block), flattened(BLOCK, grid)
    for name in space.private:
        if name in slabs:
            threads = product(block)
            space.put_in_slabs(name, number * threads + thread, most_owners, product(grid) * threads)
        else:
            space.put_on_stack(name)

    for k, group in enumerate(groups):
        if runs and not k:
            steps = [runs.loop(block[0], grid[0])]
            continue
        flat = space.index()
        start, step = BLOCK[k] * block[k] + THREAD[k], grid[k] * block[k]
        hint: Hint = "" if body.shared and not k else "rolled"
        point = extents[k] - 1 - flat if backwards else flat
        steps = [Loop(flat, start, extents[k], (*unflatten(point, group), *steps), step, hint)]
    steps = totals.around(steps, block, levels, grid, most_threads, resident)
    share = f"{runs.length} points, with vector loads and stores" if runs else "point"
    summary = ", ".join([f"one thread for each {share}" if axes else "a single thread", *totals.remarks])
    choices = {"threads": power_of_two(levels)} if axes else {}
    return space.kernel(launch.line, summary, steps, grid, most_threads, choices, block)


def _holds_batches(launch: Launch) -> bool:
    """Whether the threads of a sum will hold a full batch of loads, as those of a dot product do.

    They then need 40 to 64 registers. Half of the usual blocks fit in one wave, and keep the memory as busy.
    """
    effects = [effect for member in launch.members for effect in member.body]
    loads = (each for each in accesses(effects) if isinstance(each, Load) and each.array not in launch.space.private)
    cells = {(each.array, each.subscripts): each for each in loads if any(s.free for s in each.subscripts)}
    is_light = not any(node.free and node.op in ("call", "fdiv") for node in postorder(operands(effects)))
    is_plain = launch.body.gathered and not any(nests_in(launch.body.parts)) and not opaque_loops(effects)
    return bool(is_plain and is_light and fills_a_batch(sum(BYTES[each.result.type] for each in cells.values())))


def _most_owners(launch: Launch, slabs: list[str], threads: int, blocks: int) -> Expr:
    """How many threads get a copy of the `slabs`: a block at least, and no more than the points can keep busy."""
    space = launch.space
    per_block = total(product(space.private[name]) * (BYTES[space.type_of(name)] * threads) for name in slabs)
    affordable = maximum(minimum(const(_SLAB_BYTES) // maximum(per_block, 1), blocks), 1)
    return minimum(affordable * threads, product(launch.largest_extents) * 2 + threads)


def _block_shape(extents: list[Expr], levels: Expr) -> tuple[Expr, Expr, Expr]:
    """A warp lies along x if it can. The other threads go to y and z as far as those reach, and the rest to x."""
    spare = levels - minimum(log2_ceil(extents[0], 5), levels)
    y = minimum(log2_ceil(extents[1], 10), spare) if extents[1] is not ONE else ZERO
    z = minimum(log2_ceil(extents[2], 6), spare - y) if extents[2] is not ONE else ZERO
    return power_of_two(levels - y - z), power_of_two(y), power_of_two(z)


def _grid_shape(extents: list[Expr], block: tuple[Expr, ...], most: Expr | None) -> tuple[Expr, Expr, Expr]:
    grid = []
    for extent, threads, limit in zip(extents, block, MOST_BLOCKS, strict=True):
        grid.append(ONE if extent is ONE else minimum(ceil_div(extent, threads), most or limit))
        most = most and most // grid[-1]
    return grid[0], grid[1], grid[2]
