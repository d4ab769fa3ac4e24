"""Find the regions of a typed function, and make it call them."""

from __future__ import annotations

import traceback
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from numba.core import ir_utils
from numba.core.compiler_lock import global_compiler_lock

from ... import timing
from ...errors import BugWarning
from ...ppcg.scheduling.reorder_policy import ReorderPolicy
from ...schedules.replay import intended_kind, replay
from ...scop import limits
from ...scop.budget import TooIntricate, operation_limit
from ...scop.expr import const
from ...scop.model import Scop
from ...scop.rejection import Rejection
from ..call import glue
from ..call.costs import KINDS, Costs, Demand, costs, demand
from ..call.specialization import FunctionState, Outline, Region, RegionOutline, Specialization
from ..call.timeline import holding
from ..call.variants import COMPILING
from .captures import frozen
from .cfg import Piece, Structure, merge_blocks, split_statements
from .finder import Candidate, Finder
from .lowering.blocks import control_flow
from .lowering.scalars import Code
from .lowering.variables import user_name
from .read_only import respects_read_only
from .recompiling import error_model_of
from .residency import Scope, find_scopes, is_beside_loops, is_harmless
from .rewrite import Rewriter
from .scheduling import UNCHOSEN, chosen_region
from .shape_eval import ShapeEvaluator, Sources
from .touches import Site, find_sites

_LONGEST_BLOCK = 64
"""Statements of numba IR. LLVM's `sroa` takes time that grows with the square of a block's length."""


def extract_regions(state: FunctionState, function: Any, typed: Code) -> Specialization:
    """Changes `function`, which is numba's IR. `typed` is a copy of that, and stays as it is."""
    python, shapes = frozen(state.function), ShapeEvaluator.of(typed, control_flow(typed.blocks).order)
    if function.is_generator:
        rejection = Rejection(function.loc.line, "the function is a generator")
        return Specialization(state, python, Outline((), (rejection,), shapes), glue.new_symbol())
    on_device, in_place = state.has_device(), state.options.in_place
    with timing.stage("control flow"):
        code = replace(typed, blocks=split_statements(function.blocks, typed.typemap))
        finder = Finder(python.__name__, code, state.options.exact, on_device, state.options.script is not None)
    with holding(COMPILING.held):
        finder.run()
    with timing.stage("scopes"):
        scopes = list(find_scopes(code, finder.structure, finder.regions)) if on_device and not in_place else []
    resident = {found.piece for scope in scopes for found in scope.regions}
    if in_place:
        resident = {found.piece for found in finder.regions if is_beside_loops(finder.structure, found, finder.regions)}
    regions = [found for found in finder.regions if found.has_loops or found.piece in resident]
    sites = list(find_sites(code, finder.structure, [found.piece for found in regions])) if in_place else []
    is_alone = len(regions) == 1 and not finder.rejections
    outlines = [_outline(found, regions, scopes, finder.structure) for found in regions]
    if state.options.script:
        outlines = _with_script(outlines, regions, finder.rejections, state)
    outline = Outline(
        tuple(_with_costs(outlines, regions, state) if state.options.target == "auto" else outlines),
        tuple(sorted(finder.rejections, key=lambda rejection: rejection.line)),
        shapes,
        decides_early=not regions or (is_alone and _comes_first(regions[0].piece, code, finder.structure)),
        error_model=error_model_of(typed.context),
        touches=tuple(site.touch for site in sites),
        respects_read_only=respects_read_only(typed.blocks, typed.typemap, typed.calltypes),
    )
    compiled = Specialization(state, python, outline, glue.new_symbol(), [found.scop for found in regions])
    if regions or sites:
        _rewrite(function, finder, dict(zip(compiled.regions, regions, strict=True)), scopes, sites)
    return compiled


def whole_model(compiled: Specialization) -> list[tuple[Scop, Sources]] | None:
    """Regions that cover all the loops, sequential ones too, and run once each. None if there are no such."""
    if not compiled.rejections:
        once = not any(region.outline.repeats for region in compiled.regions)
        return [(region.variants.scop, region.outline.sources) for region in compiled.regions] if once else None
    if not (typed := compiled.code):
        return None
    with global_compiler_lock, COMPILING.held:
        typed = replace(typed, typemap=dict(typed.typemap))
        code = replace(typed, blocks=split_statements(typed.blocks, typed.typemap))
        finder = Finder(compiled.name, code, compiled.options.exact, keep_scalar_code=False, by_hand=True)
        finder.run()
    return None if finder.rejections or not finder.regions else [(each.scop, _sources(each)) for each in finder.regions]


def _sources(found: Candidate) -> Sources:
    variables = tuple((name, user_name(name) or "") for name in found.lowered.inputs)
    return Sources(variables, tuple(value.shape for value, _ in found.lowered.constants))


def _outline(
    found: Candidate, regions: Sequence[Candidate], scopes: Sequence[Scope], structure: Structure
) -> RegionOutline:
    lowered = found.lowered
    blocks = next((scope.blocks for scope in scopes if found.piece.entry in scope.blocks), frozenset())
    scope = tuple(k for k, other in enumerate(regions) if other.piece.entry in blocks)
    repeats = _repeats(found.piece, structure)
    return RegionOutline(lowered.source, found.scop.assumptions, found.has_loops, _sources(found), scope, repeats, None)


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
    outlines: Sequence[RegionOutline], regions: Sequence[Candidate], state: FunctionState
) -> list[RegionOutline]:
    """Under `strict`, or with a schedule, the user has asked for kernels at any size."""
    device, options = state.gpu(), state.options
    policy = ReorderPolicy(options.exact) if device else None
    with holding(COMPILING.held):
        demands = [_demand(found.scop, policy, each.repeats) for found, each in zip(regions, outlines, strict=True)]
    priced = []
    for outline, own in zip(outlines, demands, strict=True):
        on_host = (
            ["numba"] if not outline.has_loops else ["cpu"] if options.strict or outline.script else ["numba", "cpu"]
        )
        scope, inputs = [demands[k] for k in outline.scope], outline.source.interface.inputs
        prices = costs(own, scope, inputs, device.chip if device else None, on_host)
        if outline.script and (kind := intended_kind(outline.script)):
            kind = kind if device else "cpu"
            prices = Costs({kind: prices.seconds[kind]}, const(KINDS.index(kind)))
        priced.append(replace(outline, costs=prices))
    return priced


def _demand(scop: Scop, policy: ReorderPolicy | None, repeats: bool) -> Demand:
    try:
        with operation_limit(limits.COUNTING_OPERATIONS):
            return demand(scop, policy, repeats)
    except TooIntricate:
        pass
    except Exception:
        message = f"`{scop.function}`: a bug in polyacc spoils its cost model:\n{traceback.format_exc()}"
        warnings.warn(message, BugWarning, stacklevel=1)
    return Demand.roughly(scop, repeats)


def _repeats(piece: Piece, structure: Structure) -> bool:
    return any(piece.exit in loop and piece.entry in loop for loop in structure.flow.loops.values())


def _comes_first(piece: Piece, code: Code, structure: Structure) -> bool:
    """Whether a piece runs at most once, and before anything else that could change an argument."""
    before = structure.flow.reaching([piece.entry]) - piece.blocks
    repeats = any(piece.exit in loop for loop in structure.flow.loops.values())
    return not repeats and all(is_harmless(code, code.blocks[label]) for label in before)


@timing.stage("rewriting")
def _rewrite(
    function: Any, finder: Finder, guarded: dict[Region, Candidate], scopes: Sequence[Scope], sites: Sequence[Site]
) -> None:
    rewriter = Rewriter(finder.code, finder.structure, scopes)
    for region, found in guarded.items():
        rewriter.guard(found, region)
    for scope in scopes:
        rewriter.defer(scope)
    for number, site in enumerate(sites):
        rewriter.touch(site, number)
    function.blocks = merge_blocks(finder.code.blocks, _LONGEST_BLOCK)
    function._reset_analysis_variables()
    function._definitions = ir_utils.build_definitions(function.blocks)
