"""`parallel=True`: numba's own threads for the loops that stay numba's, also those that a region falls back on.

numba's parallel passes get a function that calls its regions, and whose blocks are cut at those. Some of the passes
go wrong across such cuts. Each case is provided for here, and the result is verified.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import islpy as isl
from numba import pndindex, prange
from numba.core import compiler_machinery, errors, ir, ir_utils, typed_passes, types
from numba.parfors.parfor import Parfor

from ... import timing
from ...ppcg.passes.promises import take_promises
from ...ppcg.scheduling.reorder_policy import ReorderPolicy
from ...scop import limits
from ...scop.affine import loop_index, outputs
from ...scop.budget import TooIntricate, operation_limit
from ...scop.effects import Load
from ...scop.model import Access, Scop, Statement
from ..call.timeline import holding
from ..call.variants import COMPILING
from .cfg import merge_blocks
from .finder import Candidate
from .lowering.blocks import assignments, liveness, op_of
from .lowering.sampling import generator_of
from .lowering.scalars import Code, is_phantom
from .rewrite import TEMPORARY, is_region_call
from .typed_ir import detached

NUMBAS_PASSES = (
    typed_passes.PreParforPass,
    typed_passes.ParforPass,
    typed_passes.ParforFusionPass,
    typed_passes.ParforPreLoweringPass,
)
"""`MakeParfors` takes their place, because regions are found in the loops as they were written."""


class NoParfors(Exception):
    """The function is to be compiled again without them, and nothing is wrong."""


class ParforsFailed(Exception):
    """numba's own code for `parallel=True` has raised the `__cause__` of this."""


@contextmanager
def numbas_parfors() -> Iterator[None]:
    try:
        yield
    except (Warning, ParforsFailed):
        raise
    except Exception as error:
        raise ParforsFailed from error


@compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
class MakeParfors(compiler_machinery.FunctionPass):
    _name = "polyacc_make_parfors"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        compiled, function = state.metadata["polyacc"], state.func_ir
        compiled.code = detached(compiled.code)
        if not compiled.regions:
            _run_numbas_passes(state)
        else:
            function.blocks = merge_blocks(function.blocks)  # a `prange` has to be in the block before its loop
            _run_around_regions(state)
        for parfor in _parfors(function.blocks):
            if compiled.options.exact and any(_is_rounded(state.typemap[name]) for name in parfor.redvars):
                raise NoParfors
        function._definitions = ir_utils.build_definitions(function.blocks)
        return True


def keep_in_order(code: Code, found: Candidate) -> None:
    """Hide from numba's passes what its threads would get wrong in the code that a region falls back on.

    They would race for the cells of a histogram or for a `Generator`, and draw from Mersenne Twisters of their own.
    The passes know a function by the statement that names it. The call itself goes by its type.
    """
    would_race = _would_race(found)

    def is_hidden(type: Any) -> bool:
        is_prange = getattr(type, "typing_key", None) in (prange, pndindex)
        return would_race if is_prange else bool(found.lowered.drawings and generator_of(type))

    for block in (code.blocks[label] for label in found.piece.blocks):
        block.body = [
            ir.Assign(ir.Global("range", range, each.loc), each.target, each.loc)
            if isinstance(each, ir.Assign) and is_hidden(code.typemap[each.target.name])
            else each
            for each in block.body
        ]


def threaded_statements(code: Code, found: Candidate) -> dict[Statement, int]:
    """Those that numba's threads share in that code, each with the depth of its `prange` or array expression."""
    statements = (found.own_scop or found.scop).statements if code.context.auto_parallel.enabled else ()
    depths = {each: 0 for each in statements if each.loops and not each.loops[0].name and not found.lowered.drawings}
    if statements and not _would_race(found):
        depths |= {each: depth for each in statements if (depth := _prange_depth(each)) is not None}
    return depths


def _would_race(found: Candidate) -> bool:
    """Where the kernels would take a `prange` at its word, numba's threads may too."""

    def shares_cells(scop: Scop) -> bool:
        return any(_shares_cells(scop, each) for each in scop.statements)

    if _draws_on_threads(found) or not shares_cells(found.scop):
        return _draws_on_threads(found)
    with holding(COMPILING.held), suppress(TooIntricate), operation_limit(limits.MODELLING_OPERATIONS):
        return shares_cells(take_promises(found.scop, ReorderPolicy(exact=False)))
    return True


def _prange_depth(statement: Statement) -> int | None:
    return next((k for k, loop in enumerate(statement.loops) if loop.is_promised and loop.name), None)


def _draws_on_threads(found: Candidate) -> bool:
    """Whether a `prange` uses a generator with a state. One that has a key does not."""
    scop, arrays = found.scop, {each.array for each in found.lowered.drawings}
    threaded = (each for each in scop.statements if _prange_depth(each) is not None)
    return any(scop.arrays[access.array].name in arrays for each in threaded for access in each.accesses)


def _shares_cells(scop: Scop, statement: Statement) -> bool:
    """Whether the iterations of a `prange` update the same elements, other than of a whole array at once."""
    if (depth := _prange_depth(statement)) is None:
        return False
    unnamed = {loop_index(k).value for k, loop in enumerate(statement.loops) if not loop.name}
    for update in statement.stores:
        if not (reduction := update.reduction):
            continue
        if update.array in statement.loops[depth].owns and not isinstance(reduction.replaces[0], Load):
            continue  # it is promised that no write is the last of several
        array = scop.arrays[update.array]
        is_whole = all(each.free and each.free <= unnamed for each in update.effect.subscripts)
        if array.scope <= depth and not is_whole and not _has_one_owner(update, depth):
            return True
    return False


def _has_one_owner(access: Access, depth: int) -> bool:
    """Whether each element belongs to one iteration of the loop at `depth`, while those around it stand still."""
    within = access.relation.move_dims(isl.dim_type.param, 0, isl.dim_type.in_, 0, depth)
    return bool(outputs(within.reverse(), 0, 1).is_single_valued())


@timing.stage("parfors")
def _run_numbas_passes(state: Any) -> None:
    first, *others, last = NUMBAS_PASSES
    for each in (first, typed_passes.NopythonRewrites, *others, last):
        state.func_ir._definitions = ir_utils.build_definitions(state.func_ir.blocks)
        if each is last:
            _use_globals_before_parfors(state.func_ir)
        with numbas_parfors():
            each().run_pass(state)


def _run_around_regions(state: Any) -> None:
    function, unassigned, calls = state.func_ir, _unassigned(state), _region_calls(state.func_ir.blocks)
    _end_copies_at_cuts(function)
    _rename_updated_arrays(state)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*no transformation for", errors.NumbaPerformanceWarning)
        _run_numbas_passes(state)
    if any(_region_calls(parfor.loop_body) for parfor in _parfors(function.blocks)):
        raise NoParfors  # a parfor's body becomes a function of its own, which knows nothing of this call
    for block in function.blocks.values():
        block.body = [statement for statement in block.body if not isinstance(statement, _KillCopies)]
    if dropped := calls - _region_calls(function.blocks):
        raise AssertionError(f"numba's parallel passes have dropped {', '.join(sorted(dropped))}")
    if lost := _unassigned(state) - unassigned:
        raise AssertionError(f"after numba's parallel passes, {', '.join(sorted(lost))} may be used before assignment")


def _unassigned(state: Any) -> set[str]:
    """Those of the variables outside the parfors that are live on entry, unless their types say all about them."""
    blocks = state.func_ir.blocks
    outside = {assignment.target.name for assignment in assignments(blocks)}
    return {name for name in outside & liveness(blocks)[min(blocks)] if not is_phantom(state.typemap[name])}


class _KillCopies(ir.Stmt):
    """Copy propagation forgets here what it knows of some variables."""

    def __init__(self, names: set[str], loc: Any) -> None:
        self.names, self.loc = names, loc

    def list_vars(self) -> list[Any]:
        return []


ir_utils.copy_propagate_extensions[_KillCopies] = lambda kill, typemap: (set(), kill.names)


def _end_copies_at_cuts(function: Any) -> None:
    """numba's copy propagation takes every copy in a block to hold at its end, although a later statement may undo it.

        old = x; x = new; <cut>; use(old)   would become   use(x)

    Only a variable with several assignments can change so. Every way across a cut leads through a block of ours.
    """
    definitions = ir_utils.build_definitions(function.blocks)
    changing = {name for name, values in definitions.items() if len(values) > 1}
    for block in function.blocks.values():
        if any(variable.name.startswith(TEMPORARY) for statement in block.body for variable in statement.list_vars()):
            block.insert_before_terminator(_KillCopies(changing, block.terminator.loc))


def _rename_updated_arrays(state: Any) -> None:
    """numba needs the shape of an array that is updated, and a join makes it forget that of a reassigned variable.

    a += b   ->   t = a; t += b
    """
    for block in state.func_ir.blocks.values():
        for assignment in list(block.find_insts(ir.Assign)):
            update, loc = assignment.value, assignment.loc
            if op_of(update) == "inplace_binop" and isinstance(type := state.typemap[update.lhs.name], types.Array):
                renamed = ir.Var(block.scope, ir_utils.mk_unique_var("$updated"), loc)
                _insert_before(assignment, block, [ir.Assign(update.lhs, renamed, loc)])
                update.lhs, state.typemap[renamed.name] = renamed, type


def _use_globals_before_parfors(function: Any) -> None:
    """numba loads a global, or an attribute of one, again in each block, before the first statement that uses it.

    It overlooks a parfor's bounds and set-up when it looks for that statement, but not when it renames the variable:

        parfor(n); use(n)   would become   parfor(m); m = config.N; use(m)

    So `n = n` goes before the parfor. numba removes that afterwards.
    """
    loads = {
        assignment.target.name: label
        for label, block in function.blocks.items()
        for assignment in block.find_insts(ir.Assign)
        if isinstance(assignment.value, ir.Global) or op_of(assignment) == "getattr"
    }
    for label, block in function.blocks.items():
        for parfor in list(block.find_insts(Parfor)):
            used = {each.name: each for each in parfor.list_vars() if loads.get(each.name, label) != label}
            _insert_before(parfor, block, [ir.Assign(each, each, parfor.loc) for each in used.values()])


def _insert_before(statement: Any, block: Any, new: list[Any]) -> None:
    position = next(k for k, each in enumerate(block.body) if each is statement)
    block.body[position:position] = new


def _region_calls(blocks: dict[int, Any]) -> set[str]:
    return {each.value.func.name for each in assignments(blocks) if is_region_call(each.value)}


def _parfors(blocks: dict[int, Any]) -> Iterator[Any]:
    for block in blocks.values():
        for parfor in block.find_insts(Parfor):
            yield parfor
            yield from _parfors(parfor.loop_body)


def _is_rounded(type: Any) -> bool:
    """Whether the order of a reduction into a variable of this type shows in the result."""
    return isinstance(getattr(type, "dtype", type), types.Float | types.Complex)
