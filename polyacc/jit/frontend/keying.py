"""Give the draws of a `prange` a counter-based generator.

    for i in prange(n):              key = <64 bits from numba's generator>
        x = np.random.normal()  ->   for i in prange(n):
                                         draw = 0
                                         draw += 1; x = normal(key, i, draw, 0.0, 1.0)

This comes before the search for regions, so kernels and numba's threads run the same pure functions, and get the same
numbers. Helpers that draw are inlined first, and so are numba's samplers, down to those that `routines/samplers` has.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from numba.core import ir, ir_utils, types

from ...scop.rejection import Unsupported
from ..call.generators import NUMPYS, PYTHONS
from .cfg import add_block, merge_blocks, pending_temporaries, retarget
from .lowering import helpers
from .lowering.blocks import assignments, control_flow, is_in_try, liveness, op_of
from .lowering.draws import failure
from .lowering.markers import Markers
from .lowering.pranges import pranges
from .lowering.sampling import distribution, generator_of, is_sampler
from .lowering.scalars import Code
from .recompiling import error_model_of
from .routines import samplers
from .typed_ir import Statements, detached, is_movable, meaning, named_arguments, splice, with_defaults_settled

_KEYS = {NUMPYS: samplers.numpys_key, PYTHONS: samplers.pythons_key}
_HALF_BLOCKS = ("unit", "uniform", "exponential")
_MOST_DEPTH = 32


def key_pranges(state: Any, exact: bool) -> None:
    """Changes the typed IR in the state of numba's pipeline. A loop that calls `seed` keeps numba's generator."""
    function = state.func_ir
    if function.is_generator:
        return
    blocks = merge_blocks({label: block.copy() for label, block in function.blocks.items()})
    code = Code(function.func_id.func_name, blocks, state.typemap, state.calltypes, state.targetctx, exact)
    if not (headers := list(_drawing_loops(code))):
        return
    for header in headers:
        _inline_samplers(code, header)
    code = replace(code, blocks=merge_blocks(code.blocks))  # only draws within a block share their bits
    for header in list(_drawing_loops(code)):
        _key(code, header)
    function.blocks = code.blocks
    function._reset_analysis_variables()
    function._definitions = ir_utils.build_definitions(function.blocks)


def _drawing_loops(code: Code) -> Iterator[int]:
    threaded = pranges(code)
    loops = control_flow(code.blocks).loops if threaded else {}
    for header in sorted(threaded):
        is_outermost = not any(loops[header] < loops[other] for other in threaded)
        if is_outermost and isinstance(code.typemap[_index(code, header).target.name], types.Integer):
            found = set(_distributions(code, _calls(code, loops[header])))
            if found and "seed" not in found:
                yield header


def _calls(code: Code, labels: Iterable[int]) -> list[Any]:
    statements = assignments({label: code.blocks[label] for label in labels if not is_in_try(code.blocks[label])})
    return [each for each in statements if op_of(each) == "call" and not each.value.vararg]


def _distribution(code: Code, call: Any) -> str | None:
    return distribution(code.typemap[call.value.func.name], code.calltypes[call.value])


def _generator(code: Code, call: Any) -> str:
    return str(generator_of(code.typemap[call.value.func.name]))


def _distributions(code: Code, calls: Iterable[Any], depth: int = 0) -> Iterator[str]:
    """Also within the helpers that can be inlined."""
    for call in calls:
        if name := _distribution(code, call):
            yield name
        elif depth < _MOST_DEPTH and (body := _body(code, call)):
            yield from _distributions(body, _calls(body, body.blocks), depth + 1)


def _parameters(code: Code, call: Any) -> list[Any]:
    return [each for _, each in named_arguments(call.value, code.calltypes[call.value])]


def _typed_body(code: Code, call: Any) -> Code | None:
    callee, signature = code.typemap[call.value.func.name], code.calltypes[call.value]
    if dispatcher := helpers.dispatcher_of(callee, signature, within_library=False):
        with suppress(Unsupported):
            return helpers.code_of(Markers(code.context, None, True, 0), dispatcher, signature)
    return None


def _body(code: Code, call: Any) -> Code | None:
    """That of a helper that can be inlined."""
    if not (body := _typed_body(code, call)) or not is_movable(body):
        return None
    callee = code.typemap[call.value.func.name]
    is_key = getattr(callee, "dispatcher", None) in _KEYS.values()  # that of a helper's own `prange`
    return body if is_key or is_sampler(callee) or meaning(body) == meaning(code) else None


def _inline_samplers(code: Code, header: int) -> None:
    """With a check before each of their divisions, since numba's threads have none."""
    todo, raising = _calls(code, control_flow(code.blocks).loops[header]), list[Any]()
    while todo:
        call = todo.pop()
        is_users = op_of(call) == "call" and not is_sampler(code.typemap[call.value.func.name])
        if check := _put_check_before(code, call):
            call, body = check, _typed_body(code, check)
        elif _distribution(code, call) or (is_users and not any(_distributions(code, [call]))):
            continue
        else:
            body = _body(code, call)
        if body:
            body = with_defaults_settled(detached(body), code.calltypes[call.value])
            todo += _calls(body, body.blocks)
            if not is_users and error_model_of(body.context) == "python":
                todo += filter(_is_division, assignments(body.blocks))
            for statement in (each for block in body.blocks.values() for each in block.body if not is_users):
                statement.loc = call.loc
            splice(code, call, body)
            raising += (block for block in body.blocks.values() if isinstance(block.terminator, ir.StaticRaise))
    for block in raising:
        _raise_afterwards(code, block, header)


def _is_division(statement: Any) -> bool:
    return op_of(statement) == "binop" and statement.value.fn is operator.truediv


def _put_check_before(code: Code, statement: Any) -> Any | None:
    """Returns the call of the check, if the division or the draw needs one."""
    new = Statements(code, statement.loc)
    if _is_division(statement):
        new.call(samplers.check_divisor, statement.value.rhs)
    elif (name := _distribution(code, statement)) in samplers.CHECKS:
        new.call(samplers.CHECKS[name], *_parameters(code, statement))
    else:
        return None
    for block in code.blocks.values():
        block.body = [each for old in block.body for each in ([*new.body, old] if old is statement else [old])]
    return new.body[-1]


def _raise_afterwards(code: Code, block: Any, header: int) -> None:
    """numba gives no threads to a loop that it sees a `raise` in, and its threads lose those that it does not see.

    for i in prange(n): raise error   ->   for i in prange(n): failures += failure(); continue
                                           if failures: raise error
    """
    error, done = block.terminator, code.blocks[header].terminator.falsebr
    before, counting, after = (Statements(code, error.loc) for _ in range(3))
    failures = before.assign(before.variable(types.int64, "failures"), before.constant(0))
    _put_before_loop(code, header, before.body)
    counting.increase(failures, counting.call(failure))
    kept = (each for each in block.body[:-1] if not _makes_exception(code, each))
    block.body = [*kept, *counting.body, ir.Jump(header, error.loc)]
    test = ir.Branch(after.call(bool, failures), add_block(code.blocks, error), done, error.loc)
    retarget(code.blocks[header], {done: add_block(code.blocks, *after.body, test)})


def _makes_exception(code: Code, statement: Any) -> bool:
    """A `StaticRaise` has no use for the instance."""
    return any(isinstance(code.typemap[each.name], types.ExceptionInstance) for each in statement.list_vars())


def _index(code: Code, header: int) -> Any:
    """The statement of the body that gives the loop's variable its value."""
    names: set[str] = set()
    for each in code.blocks[header].find_insts(ir.Assign):
        if op_of(each) == "pair_first" or (isinstance(each.value, ir.Var) and each.value.name in names):
            names.add(each.target.name)
    body = code.blocks[code.blocks[header].terminator.truebr].find_insts(ir.Assign)
    return next(each for each in body if not names.isdisjoint(variable.name for variable in each.list_vars()))


def _key(code: Code, header: int) -> None:
    loop, index = control_flow(code.blocks).loops[header], _index(code, header)
    first = code.blocks[code.blocks[header].terminator.truebr]
    draws = [each for each in _calls(code, loop) if _distribution(code, each)]
    before, start, keys = Statements(code, index.loc), Statements(code, index.loc), {}
    for name in sorted({_generator(code, each) for each in draws}):
        keys[name] = before.assign(before.variable(types.int64, "key"), before.call(_KEYS[name]))
    _put_before_loop(code, header, before.body)
    iteration = start.assign(start.variable(types.int64, "iteration"), start.call(int, index.target))
    number = start.assign(start.variable(types.int64, "draw"), start.constant(0))
    position = next(k for k, each in enumerate(first.body) if each is index) + 1
    first.body[position:position] = start.body
    for block in (code.blocks[label] for label in sorted(loop)):
        body, spare = [], None
        for statement in block.body:
            if not any(statement is each for each in draws):
                body.append(statement)
                continue
            name, key = str(_distribution(code, statement)), keys[_generator(code, statement)]
            new, is_second = Statements(code, statement.loc), spare is key and name in _HALF_BLOCKS
            if not is_second:
                new.assign(number, new.call(operator.add, number, new.constant(1)))
            half = [new.constant(is_second)] if name in _HALF_BLOCKS else []
            parameters = _parameters(code, statement)
            new.assign(statement.target, new.call(getattr(samplers, name), key, iteration, number, *half, *parameters))
            body += new.body
            spare = key if half and not is_second else None
        block.body = body


def _put_before_loop(code: Code, header: int, statements: list[Any]) -> None:
    """Before all of the `for` statement, so that a region can begin there."""
    flow = control_flow(code.blocks)
    (entry,) = set(flow.predecessors[header]) - flow.loops[header]
    position = _last_statement(code, entry)
    code.blocks[entry].body[position:position] = statements


def _last_statement(code: Code, label: int) -> int:
    """The position in a block where its last source statement begins."""
    body = code.blocks[label].body
    live = set().union(*(liveness(code.blocks)[target] for target in body[-1].get_targets()))
    is_inside = False
    for position, statement in reversed(list(enumerate(body))):
        live |= {variable.name for variable in statement.list_vars()}
        live -= {statement.target.name} if isinstance(statement, ir.Assign) else set()
        is_inside |= op_of(statement) == "getiter"
        if is_inside and not pending_temporaries(live, code.typemap):
            return int(position)
    return 0
