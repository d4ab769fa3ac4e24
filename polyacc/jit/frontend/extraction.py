"""Find the regions of a typed function, and make it call them."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from numba.core import ir_utils, types

from ... import timing
from ...abi.target import TargetKind
from ...ppcg.scheduling.reorder_policy import ReorderPolicy
from ...schedules.replay import intended_kind, replay
from ...scop import limits
from ...scop.budget import TooIntricate, operation_limit
from ...scop.expr import FALSE, TRUE, Expr, any_of, const, maximum
from ...scop.interface import Buffer
from ...scop.rejection import Rejection
from ..call.costs import KINDS, Costs, Demand, costs, covers
from ..call.demands import Origin, demand
from ..call.offsets import spans_in
from ..call.outline import Outline, RegionOutline
from ..call.specialization import Specialization
from ..call.state import FunctionState
from ..call.timeline import holding
from ..call.tiny import Smallness, smallness
from ..call.variants import COMPILING
from .captures import frozen
from .cfg import merge_blocks
from .finder import Candidate
from .lowering.scalars import Code
from .naming import wording_of
from .parfors import keep_in_order, threaded_statements
from .read_only import respects_read_only
from .recompiling import error_model_of
from .residency import Residency
from .rewrite import insert_guards
from .scheduling import UNCHOSEN, chosen_region
from .search import Search
from .shape_slicing import slice_shapes
from .weighing import efforts

_LONGEST_BLOCK = 64
"""Statements of numba IR. LLVM's `sroa` takes time that grows with the square of a block's length."""
_LEAST_LONG, _LONG_PER_ARRAY = 4096, 256
"""The arrays of a list get a launch each if they have more elements than this, and than this many for each array."""


def extract_regions(state: FunctionState, pipeline: Any) -> Specialization:
    """Changes the IR in the state of numba's `pipeline`. The result keeps a copy of it as it was."""
    function, name, exact = pipeline.func_ir, state.function.__name__, state.options.exact
    blocks = {label: block.copy() for label, block in function.blocks.items()}
    typed = Code(name, blocks, pipeline.typemap, pipeline.calltypes, pipeline.targetctx, exact)
    python = frozen(state.function)
    if function.is_generator:
        rejection = Rejection(function.loc.line, "the function is a generator")
        return Specialization(state, python, Outline((), (rejection,), slice_shapes(typed)), typed)
    on_device = state.has_device()
    with holding(COMPILING.held):
        inlined, finder = Search(state.options, on_device, state.options.script is not None).run(typed)
        finder.add_generators()
    code = finder.code
    shapes = slice_shapes(code if any(found.is_stretch for found in finder.regions) else inlined)
    with timing.stage("residency"):
        residency = Residency(code, finder.structure, finder.regions)
        regions = residency.regions
        outlines = [_outline(found, residency, on_device) for found in regions]
        host_uses, rewritten = (residency.host_uses(), residency.rewritten()) if on_device else ((), frozenset[str]())
    wording = wording_of(state.function, code, regions)
    rejections = list(map(wording.rejection, finder.left_to_host(regions)))
    is_alone = len(regions) == 1 and not finder.rejections
    if state.options.script:
        outlines = _with_script(outlines, regions, rejections, state)
    elif not state.options.strict:
        outlines = [
            replace(each, smallness=_smallness(found, residency)) for each, found in zip(outlines, regions, strict=True)
        ]
    outline = Outline(
        tuple(_with_costs(outlines, regions, code, state) if state.options.policy.is_automatic else outlines),
        tuple(rejections),
        shapes,
        decides_early=not regions or (is_alone and residency.comes_first(regions[0])),
        error_model=error_model_of(typed.context),
        asks=on_device,
        host_uses=host_uses,
        rewritten=rewritten,
        respects_read_only=respects_read_only(typed),
        efforts=tuple(efforts(finder, regions)),
        has_arrays=any(isinstance(kind, types.Array) for kind in typed.typemap.values()),
        wording=wording,
    )
    if regions:
        _rewrite(function, code, regions)
    return Specialization(state, python, outline, typed, [found.scop for found in regions])


def _outline(found: Candidate, residency: Residency, on_device: bool) -> RegionOutline:
    scop, group = found.scop, residency.group(found) if on_device else ()
    written = frozenset(buffer.name for name in scop.written if (buffer := scop.arrays[name].buffer))
    repeats = bool(residency.loops_around(found))
    outline = RegionOutline(
        found.lowered.source, scop.assumptions, found.has_loops, found.sources, written, group, repeats, None
    )
    is_worthwhile = _is_worthwhile(found, residency) if on_device else TRUE
    if found.lowered.drawings and len(residency.loops_around(found)) > found.is_stretch:
        with holding(COMPILING.held):
            is_worthwhile &= _demand(found, None, repeats=True).outweighs_a_wait
    if any(other.piece.blocks < found.piece.blocks and other.has_loops for other in residency.regions):
        is_worthwhile &= ~any_of(map(_has_few_long_arrays, found.lists))
    lowered, members = found.lowered, tuple(member for _, member in found.lowered.members)
    outline = replace(outline, yields=found.yields, escapes=lowered.escapes, is_worthwhile=is_worthwhile)
    return replace(outline, needs=lowered.needs, members=members, updates=lowered.updates, drawings=lowered.drawings)


def _has_few_long_arrays(elements: Buffer) -> Expr:
    count, total = elements.shape
    return total // maximum(count, 1) > maximum(count * _LONG_PER_ARRAY, _LEAST_LONG)


def _is_worthwhile(found: Candidate, residency: Residency) -> Expr:
    """On any target, a launch is too much for the small arrays that a loop of the host makes for itself.

    One that only probes elements is taken for a loop of steps, unless the region works on rows of larger arrays.
    """
    if not residency.feeds_host(found, whole=False):
        return TRUE
    with holding(COMPILING.held):
        own = _demand(found, None, repeats=True)
    is_step = FALSE if residency.feeds_host(found, whole=True) else covers(own.bytes, found.scop.interface)
    return own.outweighs_a_wait | is_step


@timing.stage("cost model")
def _smallness(found: Candidate, residency: Residency) -> Smallness:
    """A step of a time loop lies right in that loop, and works on arrays that it has taken no parts of."""
    depth = len(residency.loops_around(found)) - found.is_stretch
    with holding(COMPILING.held), suppress(TooIntricate), operation_limit(limits.COUNTING_OPERATIONS):
        return smallness(
            found.own_scop or found.scop, _origin(found, depth > 0), depth == 1 and not residency.gets_views(found)
        )
    return Smallness()


@timing.stage("schedule's steps")
def _with_script(
    outlines: Sequence[RegionOutline],
    regions: Sequence[Candidate],
    rejections: Sequence[Rejection],
    state: FunctionState,
) -> list[RegionOutline]:
    """Give the user's schedule to its region. Raises `ScheduleError` if it does not hold there."""
    script, candidates = state.options.script, [k for k, found in enumerate(regions) if found.has_loops]
    assert script
    if script == UNCHOSEN:
        return list(outlines)
    lines = [outlines[k].source.line for k in candidates]
    chosen = candidates[chosen_region(state.function.__name__, lines, rejections, script.region)]
    with holding(COMPILING.held):
        replay(regions[chosen].scop, script, state.options.exact)
    return [replace(outline, script=script) if k == chosen else outline for k, outline in enumerate(outlines)]


@timing.stage("cost model")
def _with_costs(
    outlines: Sequence[RegionOutline], regions: Sequence[Candidate], code: Code, state: FunctionState
) -> list[RegionOutline]:
    """Under `strict`, or with a schedule, the user has asked for kernels at any size."""
    device, options = state.gpu(), state.options
    policy = ReorderPolicy(options.exact) if device else None
    with holding(COMPILING.held):
        demands = [_demand(found, policy, each.repeats, code) for found, each in zip(regions, outlines, strict=True)]
    priced = []
    for outline, own in zip(outlines, demands, strict=True):
        with_loops = ["cpu"] if options.strict or outline.script else ["numba", "cpu"]
        on_host = with_loops if outline.has_loops else ["numba"]
        group = [demands[k] for k in outline.group]
        prices = costs(own, group, outline.source.interface, device.chip if device else None, on_host)
        if options.strict:
            prices = replace(prices, is_serial=FALSE)
        if outline.script and (kind := intended_kind(outline.script)):
            kind = kind if device else TargetKind.CPU
            prices = Costs({kind: prices.seconds[kind]}, const(KINDS.index(kind)))
        priced.append(replace(outline, costs=prices))
    return priced


def _origin(found: Candidate, repeats: bool, code: Code | None = None) -> Origin:
    """With the `code`, it is for the choice of a place, which provides for numba's threads and may read offsets."""
    lowered = found.lowered
    if not code:
        return Origin(repeats, lowered.blas_lines, lowered.routine_lines, {})
    threaded, spans = threaded_statements(code, found), spans_in(found.own_scop or found.scop)
    return Origin(repeats, lowered.blas_lines, lowered.routine_lines, threaded, spans)


def _demand(found: Candidate, policy: ReorderPolicy | None, repeats: bool, code: Code | None = None) -> Demand:
    own = demand(found.own_scop or found.scop, policy, _origin(found, repeats, code))
    return own.appending(found.lowered.columns).drawing(found.lowered.drawings)


@timing.stage("rewriting")
def _rewrite(function: Any, code: Code, regions: Sequence[Candidate]) -> None:
    for found in regions if code.context.auto_parallel.enabled else ():
        keep_in_order(code, found)
    insert_guards(code, regions)
    function.blocks = merge_blocks(code.blocks, _LONGEST_BLOCK)
    function._reset_analysis_variables()
    function._definitions = ir_utils.build_definitions(function.blocks)
