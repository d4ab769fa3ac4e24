"""Find the regions of a typed function, and make it call them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from numba.core import ir_utils

from .. import timing
from ..scop.rejection import Rejection
from . import glue
from .cache.captures import frozen
from .compiled import Compiled, Family, Outline, Region, RegionOutline
from .finder import Finder, Found
from .foresight import Foresight, Sources
from .lowering.blocks import control_flow
from .lowering.scalars import Code
from .lowering.variables import user_name
from .pieces import Piece, Structure, merge_blocks, split_statements
from .residency import Scope, find_scopes, is_harmless
from .rewrite import Rewriter
from .timeline import holding
from .variants import COMPILING

_LONGEST_BLOCK = 64
"""Statements of numba IR. LLVM's `sroa` takes time that grows with the square of a block's length."""


def extract_regions(family: Family, function: Any, typed: Code) -> Compiled:
    """Changes `function`, which is numba's IR. `typed` is a copy of that, and stays as it is."""
    python, foresight = frozen(family.function), Foresight.of(typed, control_flow(typed.blocks).order)
    if function.is_generator:
        rejection = Rejection(function.loc.line, "the function is a generator")
        return Compiled(family, python, Outline((), (rejection,), foresight), glue.new_symbol())
    on_device = family.has_device()
    with timing.stage("control flow"):
        code = replace(typed, blocks=split_statements(function.blocks, typed.typemap))
        finder = Finder(python.__name__, code, family.options.exact, on_device)
    with holding(COMPILING.held):
        finder.run()
    with timing.stage("scopes"):
        scopes = list(find_scopes(code, finder.structure, finder.regions)) if on_device else []
    resident = {found.piece for scope in scopes for found in scope.regions}
    regions = [found for found in finder.regions if found.has_loops or found.piece in resident]
    is_alone = len(regions) == 1 and not finder.rejections
    outline = Outline(
        tuple(_outline(found, regions, scopes) for found in regions),
        tuple(sorted(finder.rejections, key=lambda rejection: rejection.line)),
        foresight,
        decides_early=not regions or (is_alone and _comes_first(regions[0].piece, code, finder.structure)),
    )
    compiled = Compiled(family, python, outline, glue.new_symbol(), [found.scop for found in regions])
    if regions:
        _rewrite(function, finder, dict(zip(compiled.regions, regions, strict=True)), scopes)
    return compiled


def _outline(found: Found, regions: Sequence[Found], scopes: Sequence[Scope]) -> RegionOutline:
    lowered = found.lowered
    blocks = next((scope.blocks for scope in scopes if found.piece.entry in scope.blocks), frozenset())
    variables = tuple((name, user_name(name) or "") for name in lowered.inputs)
    sources = Sources(variables, tuple(value.shape for value, _ in lowered.constants))
    scope = tuple(k for k, other in enumerate(regions) if other.piece.entry in blocks)
    return RegionOutline(lowered.source, found.scop.assumptions, found.has_loops, sources, scope)


def _comes_first(piece: Piece, code: Code, structure: Structure) -> bool:
    """Whether a piece runs at most once, and before anything else that could change an argument."""
    before = structure.flow.reaching([piece.entry]) - piece.blocks
    repeats = any(piece.exit in loop for loop in structure.flow.loops.values())
    return not repeats and all(is_harmless(code, code.blocks[label]) for label in before)


@timing.stage("rewriting")
def _rewrite(function: Any, finder: Finder, guarded: dict[Region, Found], scopes: Sequence[Scope]) -> None:
    rewriter = Rewriter(finder.code, finder.structure, scopes)
    for region, found in guarded.items():
        rewriter.guard(found, region)
    for scope in scopes:
        rewriter.defer(scope)
    function.blocks = merge_blocks(finder.code.blocks, _LONGEST_BLOCK)
    function._reset_analysis_variables()
    function._definitions = ir_utils.build_definitions(function.blocks)
