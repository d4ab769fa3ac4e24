"""Add to numba's IR after it has been typed: new statements, and the bodies of helpers."""

from __future__ import annotations

import copy
import operator
from collections.abc import Sequence
from dataclasses import replace
from inspect import Parameter
from typing import Any

from numba.core import ir, ir_utils, types, typing

from .cfg import add_block, merge_blocks, pending_temporaries, retarget
from .lowering.blocks import liveness, op_of
from .lowering.scalars import Code
from .recompiling import error_model_of


class Statements:
    """A growing list of them. The type maps of the code grow with it."""

    def __init__(self, code: Code, loc: Any) -> None:
        self._code, self._loc, self._typing = code, loc, code.context.typing_context
        self.body: list[Any] = []

    def variable(self, type: Any, label: str = "") -> Any:
        """Without a `label` it is a temporary, which keeps the statements around it in one piece."""
        typemap, scope = self._code.typemap, self._code.blocks[min(self._code.blocks)].scope
        typemap[name := f"{label or '$value'}.polyacc.{len(typemap)}"] = type
        return scope.define(name, self._loc)

    def assign(self, target: Any, value: Any) -> Any:
        self.body.append(ir.Assign(value, target, self._loc))
        return target

    def constant(self, value: Any) -> Any:
        return self.assign(self.variable(self._typing.resolve_value_type(value)), ir.Const(value, self._loc))

    def increase(self, total: Any, term: Any) -> None:
        """`total += term`, in the form that numba knows as a reduction."""
        type = self._code.typemap[total.name]
        update = ir.Expr.inplace_binop(operator.iadd, operator.add, total, term, self._loc)
        self._code.calltypes[update] = type(type, type)
        self.assign(total, self.assign(self.variable(type), update))

    def call(self, function: Any, *args: Any) -> Any:
        """The temporary that gets the result."""
        kind, typemap = self._typing.resolve_value_type(function), self._code.typemap
        callee = self.assign(self.variable(kind), ir.Global(function.__name__, function, self._loc))
        kinds = tuple(types.unliteral(typemap[each.name]) for each in args)
        call = ir.Expr.call(callee, list(args), (), self._loc)
        self._code.calltypes[call] = signature = self._typing.resolve_function_type(kind, kinds, {})
        return self.assign(self.variable(signature.return_type), call)


def meaning(code: Code) -> tuple[object, ...]:
    """The options that decide what statements do."""
    context, fastmath = code.context, set(code.context.fastmath.flags) if code.context.fastmath else set()
    return error_model_of(context), fastmath, bool(context.enable_boundscheck)


def is_movable(code: Code) -> bool:
    """Not every version of numba renames the variables of a `raise`."""
    ends = (statement for block in code.blocks.values() for statement in block.body)
    is_recursive = any(isinstance(type, types.RecursiveCall) for type in code.typemap.values())
    return not is_recursive and not any(isinstance(each, ir.DynamicRaise | ir.DynamicTryRaise) for each in ends)


def detached(code: Code) -> Code:
    """A copy that shares no statement with `code`, for passes that edit those in place."""
    copies: dict[int, Any] = {}
    blocks = copy.deepcopy(code.blocks, copies)
    calltypes = {copies.get(id(call), call): signature for call, signature in code.calltypes.items()}
    return replace(code, blocks=blocks, typemap=dict(code.typemap), calltypes=calltypes)


def with_defaults_settled(code: Code, signature: Any) -> Code:
    """Without the arms that a parameter rules out by its default, as in `if replace:`. Changes the blocks."""
    definitions = ir_utils.build_definitions(code.blocks)
    for block in (each for each in code.blocks.values() if isinstance(each.terminator, ir.Branch)):
        end = block.terminator
        test = definitions[end.cond.name][0]
        is_truth = op_of(test) == "call" and getattr(code.typemap[test.func.name], "typing_key", None) is bool
        first, *others = definitions[test.args[0].name] if is_truth and test.args else [None]
        if not others and isinstance(first, ir.Arg) and isinstance(type := signature.args[first.index], types.Omitted):
            block.body[-1] = ir.Jump(end.truebr if type.value else end.falsebr, end.loc)
    return replace(code, blocks=merge_blocks(code.blocks))


def splice(code: Code, call: Any, body: Code) -> None:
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
    for (name, given), type in zip(named_arguments(call.value, signature), signature.args, strict=True):
        if signature.pysig.parameters[name].kind is Parameter.VAR_POSITIONAL:
            given = ir.Expr.build_tuple(list(given), call.loc)
        elif not isinstance(given, ir.Var):
            type = code.context.typing_context.resolve_value_type_prefer_literal(given)
            given = ir.Const(given, call.loc)
        arguments.append(define(block.body, given, type, f"{name}.argument"))
    labels = {label: rest + 1 + k for k, label in enumerate(sorted(body.blocks))}
    block.body.append(ir.Jump(labels[min(labels)], call.loc))
    for label, inner in body.blocks.items():
        retarget(inner, labels)
        blocks[labels[label]] = inner
        inner.body = [each for statement in inner.body for each in _bound(statement, arguments, result, rest)]


def named_arguments(call: Any, signature: Any) -> Sequence[tuple[str, Any]]:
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
