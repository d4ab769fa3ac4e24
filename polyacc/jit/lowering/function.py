"""Lower blocks of typed numba IR: those of a region, or those of a helper that it calls."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
from numba.core import cgutils, ir, types, typing

from ...scop.flow import Flow
from . import arrays, iteration
from .iteration import Counted, Typed
from .markers import Int, Markers
from .scalars import Code, ScalarLowering, is_phantom, is_plain
from .values import TEMPORARY, Elements, Lazy, Slice, View

_MOST_NESTED_CALLS = 32
_NUMPY = {getattr(np, name): name for name in arrays.FUNCTIONS if hasattr(np, name)}


@dataclass(frozen=True)
class _Method:
    name: str
    receiver: Typed


@dataclass(frozen=True)
class _Iterator:
    over: Counted
    counter: Any


def user_name(variable: str) -> str | None:
    """A variable's name in the source, or None for one that numba made up."""
    return None if variable.startswith("$") else variable.split(".")[0]


def raising_blocks(blocks: dict[int, Any]) -> set[int]:
    """The blocks from which only a `raise` can follow."""
    raising = {
        label for label, block in blocks.items() if isinstance(block.terminator, ir.StaticRaise | ir.DynamicRaise)
    }
    while more := {
        label
        for label, block in blocks.items()
        if label not in raising and raising.issuperset(block.terminator.get_targets() or [None])
    }:
        raising |= more
    return raising


class FunctionLowering(ScalarLowering):
    def __init__(
        self, markers: Markers, code: Code, constant_array: Callable[[str, Any, Any], View], depth: int = 0
    ) -> None:
        super().__init__(markers, code)
        self.code = code
        self._constant_array = constant_array
        self._depth = depth
        self._slots: dict[str, Any] = {}
        self._arguments: Sequence[Typed] = ()
        self._result_type: Any = None
        self._target = TEMPORARY
        self._subscripted: dict[View, tuple[Any, str]] = {}
        self._definitions = Counter(
            statement.target.name for block in code.blocks.values() for statement in block.find_insts(ir.Assign)
        )

    def loadvar(self, name: str) -> Any:
        type = self.typeof(name)
        if name in self.bound:
            return self.bound[name]
        if is_phantom(type):
            return self.context.get_dummy_value()
        if not is_plain(type):
            raise self._unsupported_value(name, type)
        if isinstance(type, types.Literal):
            return self.context.get_constant_generic(self.builder, type.literal_type, type.literal_value)
        return self.builder.load(self._slot(name))

    def storevar(self, value: Any, name: str) -> None:
        if is_plain(self.typeof(name)):
            self.builder.store(value, self._slot(name))
        elif not is_phantom(self.typeof(name)):
            if label := user_name(name):
                value = self._keep(value, label, self.typeof(name))
            if self.bound.setdefault(name, value) is not value:
                raise self.markers.unsupported(f"`{label or 'a value'}` is not always the same array")

    def _keep(self, value: Any, label: str, type: Any) -> Any:
        """A value that may be used any number of times, at any later time."""
        if isinstance(type, types.IteratorType):
            raise self.markers.unsupported(f"the iterator `{label}` is kept in a variable")
        if isinstance(value, tuple):
            items = tuple(self._keep(item, label, kind) for item, kind in zip(value, type, strict=True))
            return value if all(map(operator.is_, items, value)) else items
        return value.view(label) if isinstance(value, Lazy) else value

    def _slot(self, name: str) -> Any:
        if name not in self._slots:
            self._slots[name] = cgutils.alloca_once(self.builder, self.context.get_value_type(self.typeof(name)))
            with self.builder.goto_entry_block():
                self.builder.store(self._slots[name].type.pointee(None), self._slots[name])
        return self._slots[name]

    def _typed(self, variable: Any) -> Typed:
        return self.loadvar(variable.name), self.typeof(variable.name)

    def _unsupported_value(self, name: str, type: Any) -> Exception:
        what = f"`{label}` is" if (label := user_name(name)) else "this uses"
        return self.markers.unsupported(f"{what} a value of type {type}, which a kernel cannot hold")

    def lower_blocks(self, entry: int, labels: set[int]) -> None:
        """Lower the blocks `labels`. Afterwards the builder stands where they jump out or return."""
        raising = raising_blocks(self.code.blocks)
        inside = labels - raising
        end, trap = self.builder.append_basic_block(), self.builder.append_basic_block()
        targets = dict.fromkeys(self.code.blocks, end) | dict.fromkeys(raising, trap)
        targets |= {label: self.builder.append_basic_block() for label in sorted(inside)}
        self.builder.branch(targets[entry])
        self.builder.position_at_end(trap)
        self.markers.trap()
        successors = {label: self.code.blocks[label].terminator.get_targets() for label in inside}
        flow = Flow(entry, {label: [t for t in found if t in inside] for label, found in successors.items()})
        for label in flow.order:
            self.builder.position_at_end(targets[label])
            self._lower_block(self.code.blocks[label], targets, end)
        for label in inside - set(flow.order):
            self.builder.position_at_end(targets[label])
            self.builder.unreachable()
        self.builder.position_at_end(end)

    def _lower_block(self, block: Any, targets: dict[int, Any], end: Any) -> None:
        *statements, terminator = (
            s for s in block.body if not isinstance(s, ir.Del) and type(s).__name__ != "PopBlock"
        )
        self._locate(statements[0] if statements else terminator, always=True)
        if any(block.find_exprs("iternext")):
            self._lower_loop_header(statements, terminator, targets)
            return
        for statement in statements:
            self._lower_statement(statement)
        if isinstance(terminator, ir.Jump):
            self.builder.branch(targets[terminator.target])
        elif isinstance(terminator, ir.Branch):
            value, type_ = self._typed(terminator.cond)
            if not is_plain(type_):
                raise self._unsupported_value(terminator.cond.name, type_)
            condition = self.convert(value, type_, types.boolean)
            self.builder.cbranch(condition, targets[terminator.truebr], targets[terminator.falsebr])
        elif isinstance(terminator, ir.Return):
            self.storevar(self.cast(self._typed(terminator.value), self.typeof("$result")), "$result")
            self.builder.branch(end)
        else:
            raise self.markers.unsupported("this kind of statement is not offloaded")

    def _lower_loop_header(self, statements: list[Any], branch: Any, targets: dict[int, Any]) -> None:
        """The item is fetched only once the test has passed, because fetching may read memory."""
        fetching: list[Any] = []
        for statement in statements:
            op = getattr(getattr(statement, "value", None), "op", None)
            if op == "iternext":
                iterator = self.loadvar(statement.value.value.name)
            elif op == "pair_first" or any(v.name == s.target.name for s in fetching for v in statement.list_vars()):
                fetching.append(statement)
            elif op != "pair_second":
                self._lower_statement(statement)
        names = (user_name(s.target.name) for s in self.code.blocks[branch.truebr].find_insts(ir.Assign))
        position, running = self.markers.advance(iterator.counter, iterator.over.stop, next(filter(None, names), "_"))
        body = self.builder.append_basic_block()
        self.builder.cbranch(running, body, targets[branch.falsebr])
        self.builder.position_at_end(body)
        for statement in fetching[:1]:
            name = statement.target.name
            self.storevar(self.cast(iterator.over.item(position), self.typeof(name)), name)
        for statement in fetching[1:]:
            self._lower_statement(statement)
        self.builder.branch(targets[branch.truebr])

    def _locate(self, statement: Any, always: bool = False) -> None:
        """Lines are those of the decorated function: all of a helper counts as the line of its call."""
        self.loc = statement.loc
        if self._depth == 0 and (always or statement.loc.line != self.markers.line):
            self.markers.mark_line(statement.loc.line)

    def _lower_statement(self, statement: Any) -> None:
        if isinstance(statement, ir.Assign):
            name, type = statement.target.name, self.typeof(statement.target.name)
            if not isinstance(statement.value, ir.Var):
                self._locate(statement)
            self._target = user_name(name) or TEMPORARY
            self.storevar(self._evaluate(statement.value, name, type), name)
        elif isinstance(statement, ir.SetItem | ir.StaticSetItem):
            self._locate(statement)
            self._set_item(statement)
        else:
            self._locate(statement)
            what = "`print`" if isinstance(statement, ir.Print) else "this kind of statement"
            raise self.markers.unsupported(f"{what} has to run on the host")

    def _evaluate(self, value: Any, name: str, type: Any) -> Any:
        if isinstance(value, ir.Expr):
            return self._expression(value, name, type)
        if is_phantom(type):
            return None
        if isinstance(value, ir.Var):
            if isinstance(type, types.Optional):
                raise self._unsupported_value(name, type)
            return self.cast(self._typed(value), type)
        if isinstance(value, ir.Arg) and self._depth:
            given = self._arguments[value.index]
            return self.cast(
                (self._constant(given[1].value, name) if isinstance(given[1], types.Omitted) else given), type
            )
        if isinstance(value, ir.Const | ir.Global | ir.FreeVar):
            if is_plain(type):
                return self.context.get_constant_generic(self.builder, type, value.value)
            return self._constant(value.value, getattr(value, "name", name))[0]
        raise self.markers.unsupported("this kind of statement is not offloaded")

    def _constant(self, value: Any, name: str) -> Typed:
        type = self.context.typing_context.resolve_value_type(value)
        if is_plain(type):
            return self.context.get_constant_generic(self.builder, type, value), type
        if isinstance(value, tuple):
            return tuple(self._constant(item, name)[0] for item in value), type
        if isinstance(value, slice):
            parts = (value.start, value.stop, value.step)
            return Slice(*(None if part is None else self.markers.int(int(part)) for part in parts)), type
        if isinstance(value, np.ndarray):
            return self._constant_array(name, value, type), type
        if not is_phantom(type):
            raise self._unsupported_value(name, type)
        return None, type

    def _expression(self, expr: Any, name: str, type: Any) -> Any:
        if expr.op == "call":
            return self._call(expr, name, type)
        if expr.op == "getiter":
            over = self._iterable(*self._typed(expr.value))
            return _Iterator(over, self.markers.counter(over.start))
        if expr.op == "getattr" and isinstance(type, types.BoundFunction):
            receiver = self._typed(expr.value)
            return self.cast(receiver, type.this) if is_plain(receiver[1]) else _Method(expr.attr, receiver)
        if is_phantom(type) and expr.op in ("getattr", "cast", "null", "undef"):
            return None
        if (
            expr.op == "getattr"
            and isinstance(module := self.typeof(expr.value.name), types.Module)
            and not is_plain(type)
        ):
            return self._constant(getattr(module.pymod, expr.attr), expr.attr)[0]
        operands = [self._typed(variable) for variable in expr.list_vars()]
        if is_plain(type) and all(is_plain(kind) or is_phantom(kind) for _, kind in operands):
            return self.lower_expr(type, expr)
        match expr.op:
            case "arrayexpr":
                return arrays.expression(self, expr)
            case "inplace_binop" if (
                isinstance(self.loadvar(expr.lhs.name), Elements) and expr.fn is not operator.imatmul
            ):
                return arrays.update(self, expr.fn, self._typed(expr.lhs), self._typed(expr.rhs))
            case "binop" if expr.fn is operator.matmul:
                return self._numpy("dot", [self._typed(expr.lhs), self._typed(expr.rhs)], {}, type)
            case "getitem" | "static_getitem":
                return self._get_item(expr, type)
            case "getattr" if isinstance(operands[0][0], Elements):
                return self._attribute(operands[0][0], expr.attr, type)
            case "build_tuple":
                return tuple(self.cast(self._typed(item), kind) for item, kind in zip(expr.items, type, strict=True))
            case "cast" | "exhaust_iter" if isinstance(operands[0][0], tuple | Elements) and (
                isinstance(type, types.BaseTuple) == isinstance(operands[0][0], tuple)
            ):
                return self.cast(operands[0], type)
        raise self._unsupported_value(name, next((kind for _, kind in operands if not is_plain(kind)), type))

    def _attribute(self, array: Elements, attribute: str, type: Any) -> Any:
        match attribute:
            case "shape":
                return self.context.make_tuple(self.builder, type, [extent.value for extent in array.shape])
            case "size":
                return array.size.value
            case "ndim":
                return self.markers.int(len(array.shape)).value
            case "T":
                return array.view().transposed()
        raise self.markers.unsupported(f"the attribute `{attribute}` of an array is not offloaded")

    def _subscripts(self, node: Any) -> list[Any]:
        """The subscripts of a `getitem` or a `setitem`, as `View.subscript` takes them."""
        variable = node.index if isinstance(node.index, ir.Var) else node.index_var
        value, type = self._typed(variable) if variable else self._constant(node.index, "")
        if not isinstance(type, types.BaseTuple):
            value, type = (value,), [type]
        items = value if isinstance(value, tuple) else cgutils.unpack_tuple(self.builder, value, len(type))
        subscripts: list[Any] = []
        for item, kind in zip(items, type, strict=True):
            if isinstance(kind, types.Integer):
                subscripts.append(self.as_int(item, kind))
            elif isinstance(kind, types.SliceType | types.NoneType | types.EllipsisType):
                subscripts.append(item if isinstance(item, Slice) else None if kind == types.none else ...)
            else:
                raise self.markers.unsupported("indexing with an array or a truth value is not offloaded")
        return subscripts

    def _get_item(self, expr: Any, type: Any) -> Any:
        value, kind = self._typed(expr.value)
        if isinstance(value, tuple) and isinstance(expr.index, int):
            return self.convert(value[expr.index], kind[expr.index], type)
        if not isinstance(value, Elements):
            raise self._unsupported_value(expr.value.name, kind)
        part = value.view().subscript(self._subscripts(expr), self.context.enable_boundscheck)
        self._subscripted[part] = (value, str(expr.index))
        return part if isinstance(type, types.Array) else self.convert(part.read([]), part.dtype, type)

    def _set_item(self, statement: Any) -> None:
        (array, kind), (value, type) = self._typed(statement.target), self._typed(statement.value)
        if not isinstance(array, Elements):
            raise self._unsupported_value(statement.target.name, kind)
        is_temporary_view = isinstance(value, View) and not user_name(statement.value.name)
        if is_temporary_view and self._subscripted.get(value) == (array, str(statement.index)):
            return  # the second half of `a[i] += x`, whose first half has updated the view in place
        part = array.view().subscript(self._subscripts(statement), self.context.enable_boundscheck)
        if part.axes or not is_plain(type) or isinstance(type, types.BaseTuple):
            part.assign(arrays.as_elements(self, (value, type)))
        else:
            assigned = self.fndesc.calltypes[statement].args[2]
            part.write([], self.convert(self.convert(value, type, assigned), assigned, part.dtype))

    def _iterable(self, value: Any, type: Any) -> Counted:
        if isinstance(value, Counted):
            return value
        if isinstance(value, Elements):
            return iteration.over_array(value.view(), type)
        if isinstance(type, types.BaseTuple) and is_plain(type) and len(kinds := set(map(types.unliteral, type))) == 1:
            return iteration.over_items(self.markers, cgutils.unpack_tuple(self.builder, value, len(type)), *kinds)
        raise self.markers.unsupported(f"a loop over a value of type {type} is not offloaded")

    def _call(self, expr: Any, name: str, type: Any) -> Any:
        callee = self.typeof(expr.func.name)
        if expr.vararg or not isinstance(
            callee, types.Function | types.BoundFunction | types.NumberClass | types.Dispatcher | types.NamedTupleClass
        ):
            raise self.markers.unsupported("this kind of call is not offloaded")
        args = [self._typed(arg) for arg in expr.args]
        keywords = {keyword: self._typed(arg) for keyword, arg in expr.kws}
        if isinstance(callee, types.Dispatcher):
            return self._inline(callee, self.fndesc.calltypes[expr], args, keywords, type)
        if isinstance(method := self.bound.get(expr.func.name), _Method):
            return self._numpy(method.name, [method.receiver, *args], keywords, type)
        function = getattr(callee, "typing_key", None)
        if "random" in str(getattr(function, "__qualname__", function)).lower() or "Random" in repr(function):
            raise self.markers.unsupported("random numbers have to be drawn in order")
        if all(is_plain(kind) or is_phantom(kind) for _, kind in (*args, *keywords.values())):
            if isinstance(function, np.ufunc) and (function.nin, function.nout) == (len(args), 1):
                return self.cast(self.apply(function, args), type)
            if is_plain(type):
                return self.lower_call(type, expr)
            if is_phantom(type) and isinstance(
                self.fndesc.calltypes[expr].return_type, types.Phantom | types.DTypeSpec
            ):
                return None
        if function in _NUMPY:
            return self._numpy(_NUMPY[function], args, keywords, type)
        return self._builtin(function, args, keywords, type)

    def _numpy(self, name: str, args: list[Typed], keywords: dict[str, Typed], type: Any) -> Any:
        if name not in arrays.FUNCTIONS:
            raise self.markers.unsupported(f"the array method `{name}` is not offloaded")
        return arrays.FUNCTIONS[name](arrays.Call(self, name, args, keywords, type, self._target))

    def _builtin(self, function: Any, args: list[Typed], keywords: dict[str, Typed], type: Any) -> Any:
        zero, one = self.markers.int(0), self.markers.int(1)
        if function in (range, numba.prange):
            bounds = [
                self.as_int(self.cast(arg, type.dtype), type.dtype)
                if not isinstance(arg[1], types.Literal)
                else self.as_int(*arg)
                for arg in args
            ]
            start, stop, step = [zero, *bounds, one] if len(bounds) == 1 else [*bounds, one][:3]
            return iteration.over_range(start, stop, step, type.dtype)
        if function is slice:
            parts: list[Int | None] = [None if is_phantom(kind) else self.as_int(value, kind) for value, kind in args]
            return Slice(*([None, *parts, None] if len(parts) == 1 else [*parts, None][:3]))
        if function is enumerate and not keywords:
            return iteration.enumerated(self._iterable(*args[0]), self.as_int(*args[1]) if args[1:] else zero)
        if function is zip and args and not keywords:
            return iteration.zipped([self._iterable(*arg) for arg in args])
        if function is len and isinstance(args[0][0], Elements):
            return args[0][0].shape[0].value
        if function is abs and isinstance(args[0][0], Elements):
            return arrays.elementwise(self, type.dtype, [args[0][0]], lambda item: self.apply(np.absolute, [item]))
        raise self.markers.unsupported(
            f"`{getattr(function, '__name__', function)}` with these arguments is not offloaded"
        )

    def _inline(self, callee: Any, signature: Any, args: list[Typed], keywords: dict[str, Typed], type: Any) -> Any:
        """Lower an `njit` helper again, from the typed IR that numba kept when it compiled it."""
        if self._depth == _MOST_NESTED_CALLS:
            raise self.markers.unsupported(f"calls are nested more than {_MOST_NESTED_CALLS} deep")
        compiled = callee.dispatcher.get_compile_result(signature)
        if isinstance(compiled.type_annotation, str):  # it came from numba's disk cache, without its IR
            original = callee.dispatcher
            again = numba.jit(original.py_func, locals=original.locals, **original.targetoptions)
            compiled = again.get_compile_result(compiled.signature)
        typed = compiled.type_annotation
        code = Code(typed.blocks, typed.typemap, typed.calltypes, compiled.target_context)
        if ours := compiled.metadata.get("polyacc"):
            if ours.options.exact and not self.markers.exact:
                raise self.markers.unsupported(f"`{ours.name}` is exact, and its caller is not")
            code = ours.code
        helper = FunctionLowering(self.markers, code, self._constant_array, self._depth + 1)

        def gathered(position: int, parameter: Any, items: Sequence[Typed]) -> Typed:
            return tuple(value for value, _ in items), types.Tuple([kind for _, kind in items])

        folded = typing.fold_arguments(
            signature.pysig,
            args,
            keywords,
            lambda k, p, item: item,
            lambda k, p, default: (None, types.Omitted(default)),
            gathered,
        )
        helper._arguments = [
            item if isinstance(item[1], types.Omitted) else (self.cast(item, wanted), wanted)
            for item, wanted in zip(folded, signature.args, strict=True)
        ]
        helper.fndesc.typemap["$result"] = signature.return_type
        with code.context.push_code_library(self.context.active_code_library):
            helper.lower_blocks(min(code.blocks), set(code.blocks))
        return self.convert(helper.loadvar("$result"), signature.return_type, type)
