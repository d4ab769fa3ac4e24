"""Find the regions of a function, also in the helpers that no region can take as a whole.

    u = solve(u)   ->   while not done: <region>        from the typed IR of `solve`

Once such a helper is inlined into the host code, its regions are the caller's, and share their table of buffers.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from numba.core import ir, ir_utils, types, typing

from ... import timing
from ...scop.rejection import Rejection, Unsupported
from ..call.specialization import Specialization
from ..options import Options
from .cfg import add_block, pending_temporaries, retarget, split_statements
from .exits import join_exits
from .finder import Finder
from .lowering import helpers
from .lowering.blocks import SUBSCRIPTS, assignments, is_in_try, liveness, op_of
from .lowering.markers import Markers
from .lowering.scalars import Code
from .recompiling import error_model_of
from .trimming import sized_by_data, with_trims
from .workload import Work, Workload

_MOST_DEPTH = 8


@dataclass(frozen=True)
class Search:
    options: Options
    on_device: bool
    by_hand: bool

    def run(self, code: Code, depth: int = 0) -> tuple[Code, Finder]:
        """The code with its helpers inlined, and what was found there. The type maps of `code` grow."""
        code, finder = self._trimmed(code)
        candidates = list(self._calls(finder)) if depth < _MOST_DEPTH and not self.by_hand else []
        inlined = [(call, body) for call in candidates if (body := self._body(call.value, code, depth))]
        if not inlined:
            return code, finder
        code = replace(code, blocks={label: block.copy() for label, block in code.blocks.items()})
        for call, body in inlined:
            _splice(code, call, body)
        return self._trimmed(code)

    def _trimmed(self, code: Code) -> tuple[Code, Finder]:
        """The arrays that the data sizes and that no region has are trimmed, if one then has them."""
        finder = self._finder(code)
        wanted = set(sized_by_data(finder.host_statements(), finder.code)) if not self.by_hand else set()
        reasons: dict[int, Rejection] = {}
        while wanted:
            changed, roomy = with_trims(code, wanted)
            second = self._finder(changed)
            left = {each.target.name for each in second.host_statements() if isinstance(each, ir.Assign)}
            if (taken := {name for name, made in roomy.items() if made not in left}) == wanted:
                return changed, second
            wanted, reasons = taken, second.refused | reasons
        finder.refused |= {line: reason for line, reason in reasons.items() if line in finder.refused}
        return code, finder

    def _finder(self, code: Code) -> Finder:
        keeps_blas = self.options.policy.is_automatic and not (self.on_device or self.options.strict)
        with timing.stage("control flow"):
            split = split_statements(code)
            join_exits(split.blocks, split.typemap)
            finder = Finder(split, self.on_device, self.by_hand, keeps_blas)
        finder.run()
        return finder

    def _calls(self, finder: Finder) -> Iterator[Any]:
        """Those of helpers in the host code. One that takes a row or an index from its loop has too little to do."""
        code, flow, work = finder.code, finder.structure.flow, Workload(finder.code)
        offloaded = {label for found in finder.regions for label in found.piece.blocks}
        for label in (each for each in flow.order if each not in offloaded and not is_in_try(code.blocks[each])):
            around = set().union(*(loop for loop in flow.loops.values() if label in loop))
            for call in (each for each in code.blocks[label].body if op_of(each) == "call"):
                is_helper = code.typemap[call.value.func.name].__class__ is types.Dispatcher
                if not is_helper or call.value.vararg or work.of(call) is not Work.HEAVY:
                    continue
                if not around or not (code.context.auto_parallel.enabled or _goes_by_parts(call, around, code)):
                    yield call

    def _body(self, call: Any, caller: Code, depth: int) -> Code | None:
        """A copy of the helper's IR, if it has regions, and means the same under the options of its caller."""
        dispatcher, signature = caller.typemap[call.func.name].dispatcher, caller.calltypes[call]
        if any(each.kind is each.VAR_POSITIONAL for each in signature.pysig.parameters.values()):
            return None
        with suppress(Unsupported):
            code = helpers.code_of(Markers(caller.context, None, caller.exact, 0), dispatcher, signature)
            compiled = dispatcher.get_compile_result(signature)
            if (ours := Specialization.of(compiled)) and not (self.on_device and ours.options == self.options):
                return None
            if not _is_movable(code) or _meaning(code, compiled.target_context) != _meaning(caller, caller.context):
                return None
            body, finder = self.run(replace(detached(code), exact=caller.exact), depth + 1)
            return body if any(found.has_loops for found in finder.regions) else None
        return None


def _meaning(code: Code, compiled_with: Any) -> tuple[object, ...]:
    """The options that decide what statements do. The IR of a function with parfors is from a compilation without."""
    context, fastmath = code.context, set(code.context.fastmath.flags) if code.context.fastmath else set()
    return error_model_of(context), fastmath, bool(context.enable_boundscheck), compiled_with.auto_parallel.enabled


def _is_movable(code: Code) -> bool:
    """Not every version of numba renames the variables of a `raise`."""
    ends = (statement for block in code.blocks.values() for statement in block.body)
    is_recursive = any(isinstance(type, types.RecursiveCall) for type in code.typemap.values())
    return not is_recursive and not any(isinstance(each, ir.DynamicRaise | ir.DynamicTryRaise) for each in ends)


def _goes_by_parts(call: Any, loop: set[int], code: Code) -> bool:
    """Whether an argument is a view that the loop takes, or else an integer of the loop's, with no array returned."""
    inner = assignments({label: code.blocks[label] for label in loop})
    views = {each.target.name for each in inner if op_of(each) in (*SUBSCRIPTS, "pair_first")}
    varying = {each.target.name for each in inner if not isinstance(each.value, ir.Const | ir.Global | ir.FreeVar)}
    for each in inner:
        if isinstance(each.value, ir.Var) and each.value.name in views:
            views.add(each.target.name)
    given = {each.name: code.typemap[each.name] for each in call.value.list_vars()}
    counts = any(name in varying and isinstance(type, types.Integer) for name, type in given.items())
    has_view = any(name in views and isinstance(type, types.Array) for name, type in given.items())
    result = code.typemap[call.target.name]
    returned = result if isinstance(result, types.BaseTuple) else [result]
    return has_view or (counts and not any(isinstance(type, types.Array) for type in returned))


def detached(code: Code) -> Code:
    """A copy that shares no statement with `code`, for passes that edit those in place."""
    copies: dict[int, Any] = {}
    blocks = copy.deepcopy(code.blocks, copies)
    calltypes = {copies.get(id(call), call): signature for call, signature in code.calltypes.items()}
    return replace(code, blocks=blocks, typemap=dict(code.typemap), calltypes=calltypes)


def _splice(code: Code, call: Any, body: Code) -> None:
    """Put the blocks of `body` in the place of the statement `call`."""
    blocks, signature = code.blocks, code.calltypes[call.value]
    suffix = f".inlined{len(code.typemap) + len(body.typemap)}"
    block = next(each for each in blocks.values() if any(statement is call for statement in each.body))
    position = next(k for k, statement in enumerate(block.body) if statement is call)
    names = {name: name + suffix for name in body.typemap}
    ir_utils.replace_var_names(body.blocks, names)
    code.typemap.update({names[name]: type for name, type in body.typemap.items()})
    code.calltypes.update(body.calltypes)

    def define(statements: list[Any], value: Any, type: Any, name: str) -> Any:
        code.typemap[name + suffix] = type
        statements.append(ir.Assign(value, variable := ir.Var(block.scope, name + suffix, call.loc), call.loc))
        return variable

    result = ir.Var(block.scope, f"result.polyacc{suffix}", call.loc)
    code.typemap[result.name] = signature.return_type
    rest = add_block(blocks, ir.Assign(result, call.target, call.loc), *block.body[position + 1 :])
    block.body[position:] = [ir.Jump(rest, call.loc)]
    pending = pending_temporaries(liveness(blocks)[rest], code.typemap)
    block.body.pop()
    for number, name in enumerate(pending):
        variable = ir.Var(block.scope, name, call.loc)
        kept = define(block.body, variable, code.typemap[name], f"value.polyacc.{number}")
        blocks[rest].body.insert(0, ir.Assign(kept, variable, call.loc))
    arguments = []
    for (name, given), type in zip(_arguments(call.value, signature), signature.args, strict=True):
        if not isinstance(given, ir.Var):
            type = code.context.typing_context.resolve_value_type_prefer_literal(given)
            given = ir.Const(given, call.loc)
        arguments.append(define(block.body, given, type, f"{name}.argument"))
    labels = {label: rest + 1 + k for k, label in enumerate(sorted(body.blocks))}
    block.body.append(ir.Jump(labels[min(labels)], call.loc))
    for label, inner in body.blocks.items():
        retarget(inner, labels)
        blocks[labels[label]] = inner
        inner.body = [each for statement in inner.body for each in _bound(statement, arguments, result, rest)]


def _arguments(call: Any, signature: Any) -> Sequence[tuple[str, Any]]:
    """Each parameter's name with its variable or its default."""

    def named(position: int, parameter: Any, given: Any) -> tuple[str, Any]:
        return parameter.name, given

    return tuple(typing.fold_arguments(signature.pysig, list(call.args), dict(call.kws), named, named, named))


def _bound(statement: Any, arguments: Sequence[Any], result: Any, rest: int) -> list[Any]:
    """What a statement of the helper becomes."""
    if isinstance(statement, ir.Assign) and isinstance(statement.value, ir.Arg):
        return [ir.Assign(arguments[statement.value.index], statement.target, statement.loc)]
    if isinstance(statement, ir.Return):
        return [ir.Assign(statement.value, result, statement.loc), ir.Jump(rest, statement.loc)]
    return [] if isinstance(statement, ir.Del) else [statement]
