"""Reading and assigning `x[...]`, for an array, a tuple or a list."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from numba.core import ir, types

from .arrays import ArrayCall, as_elements, listed, lowers
from .blocks import op_of
from .compounds import Compound, Subscript
from .lists import Growing
from .markers import Int, Markers, is_element
from .masks import assign_masked, read_masked
from .samples import Samples
from .scalars import Code, ScalarLowering, is_phantom, is_plain
from .values import TEMPORARY, Awaited, Elements, Flat, Lazy, Listed, Slice, Typed, View, broadcast_to
from .variables import ConstantArray, Variables, user_name


@lowers(slice, required=None)
def _slice(call: ArrayCall) -> Slice:
    parts: list[Int | None] = [None if is_phantom(arg[1]) else call.scalars.as_int(*arg) for arg in call.args]
    return Slice(*([None, *parts, None] if len(parts) == 1 else [*parts, None][:3]))


def basic_subscripts(scalars: ScalarLowering, name: str, index: Sequence[Typed]) -> list[Any]:
    """As `View.subscript` takes them."""
    items: list[Any] = []
    for item, kind in index:
        if isinstance(kind, types.Integer):
            items.append(scalars.as_int(item, kind))
        elif isinstance(kind, types.SliceType | types.NoneType | types.EllipsisType):
            items.append(item if isinstance(item, Slice) else None if kind == types.none else ...)
        else:
            raise scalars.markers.unsupported(f"`{name}` is indexed with an array. A loop would be offloaded")
    return items


class Subscripting(Variables):
    def __init__(self, markers: Markers, code: Code, constant_array: ConstantArray) -> None:
        super().__init__(markers, code, constant_array)
        self._taken: dict[View, tuple[Elements | Compound, str]] = {}
        """For each view that a subscript made, the array and the subscript."""

    @cached_property
    def _slices(self) -> dict[str, str]:
        """The bounds of each variable that is a new slice."""
        calls = (
            each for block in self.code.blocks.values() for each in block.find_insts(ir.Assign) if op_of(each) == "call"
        )
        made = (each for each in calls if getattr(self.code.typemap[each.value.func.name], "typing_key", None) is slice)
        return {each.target.name: str([arg.name for arg in each.value.args]) for each in made if not each.value.vararg}

    def _spelling(self, index: Any) -> str:
        """From Python 3.12 on, `a[i:j] += x` makes one slice to read and another to write."""
        return self._slices.get(str(index), str(index))

    def get_item(self, expr: Any, type: Any) -> Any:
        value, kind = self.typed(expr.value)
        if isinstance(kind, types.BaseTuple) and isinstance(expr.index, int | slice):
            chosen = self.unpack((value, kind))[expr.index]
            return self.pack(chosen, type) if isinstance(chosen, list) else self.cast(chosen, type)
        if isinstance(kind, types.BaseTuple):
            return self.cast(self._pick(self.unpack((value, kind)), self._integer(self._index(expr))), type)
        if isinstance(value, Growing):
            return value.numbers(self).subscript([self._integer(self._index(expr))], check_bounds=True).read([])
        if isinstance(value, Compound):
            key = self._key(expr)
            if not isinstance(key, str) and len(key) == 1 and isinstance(key[0][0], Elements):
                return value.selected(lambda array: self._selected(array, key))
            if isinstance(item := value.item(self, key, type), View):
                self._taken[item] = (value, self._spelling(expr.index))
            return item
        if not isinstance(value, Elements | Flat | Listed):
            raise self.unsupported_value(expr.value.name, kind)
        index = self._index(expr)
        if isinstance(value, Listed):
            return value.item(self._integer(index))
        if isinstance(value, Flat):
            return value.array.read(value.position(self._integer(index)))
        if isinstance(value, Awaited):
            if len(index) == 1 and (found := value.part(index[0])) is not None:
                return found if isinstance(type, types.Array) else self.convert(found, value.dtype, type)
            value = value.view()
        if any(isinstance(item, Elements) for item, _ in index):
            return self._selected(value, index)
        part = self._part(value.view(), index)
        self._taken[part] = (value, self._spelling(expr.index))
        return part if isinstance(type, types.Array) else self.convert(part.read([]), part.dtype, type)

    def _selected(self, array: Elements, index: Sequence[Typed]) -> Elements:
        """One of the subscripts is an array."""
        if not any(map(_is_mask, index)):
            return self._gather(array.view(), index)
        if len(index) == len(array.shape) == 1:  # an expression need not be stored
            return read_masked(array, 0, index[0][0])
        return read_masked(*self._masked(array.view(), index))

    def set_item(self, statement: Any) -> None:
        (array, kind), (value, type) = self.typed(statement.target), self.typed(statement.value)
        if not isinstance(array, Elements | Flat | Compound):
            raise self.unsupported_value(statement.target.name, kind)
        is_temporary_view = isinstance(value, View) and not user_name(statement.value.name)
        if is_temporary_view and self._taken.get(value) == (array, self._spelling(statement.index)):
            return  # the second half of `a[i] += x`, whose first half has updated the view in place
        if is_element(type):
            wanted = self.fndesc.calltypes[statement].args[2]
            value, type = self.convert(value, type, wanted), wanted
        if isinstance(array, Compound):
            return array.set_item(self, self._key(statement), (value, type))
        index = self._index(statement)
        if isinstance(array, Flat):
            place = array.position(self._integer(index))
            array.array.write(place, self.convert(value, type, array.array.dtype))
        elif any(map(_is_mask, index)):
            assign_masked(self, *self._masked(array.view(), index), as_elements(self, (value, type)))
        elif index and isinstance(index[0][0], Elements):
            self._scatter(array.view(), index, as_elements(self, (value, type)))
        elif isinstance(type, types.BaseTuple | types.List):
            row, items = self._part(array.view(), index), listed(self, (value, type))
            if len(row.shape) != 1:
                raise self.markers.unsupported("a sequence is assigned to more than a row")
            self.markers.trap_if(~row.shape[0].equals(len(items.values)))
            for k, item in enumerate(items.values):
                row.write([self.markers.int(k)], self.convert(item, items.dtype, row.dtype))
        else:
            self._part(array.view(), index).assign(as_elements(self, (value, type)))

    def set_attribute(self, statement: Any) -> None:
        (owner, kind), wanted = self.typed(statement.target), self.fndesc.calltypes[statement].args[1]
        if not isinstance(owner, Compound):
            raise self.unsupported_value(statement.target.name, kind)
        value = self.typed(statement.value)
        owner.set_attribute(self, statement.attr, (self.cast(value, wanted), wanted) if is_plain(wanted) else value)

    def _pick(self, items: Sequence[Typed], index: Int) -> Typed:
        """The index is constant in each copy of an unrolled loop."""
        if (known := Samples(self.markers).settled(index).constant) is None:
            raise self.markers.unsupported(
                "an array is picked from a tuple by something other than the index of a short loop. "
                "Pick it before the nest"
            )
        self.markers.trap_if(self.markers.int(int(not -len(items) <= known < len(items))) > 0)
        return items[known % len(items)]

    def _index(self, node: Any) -> list[Typed]:
        variable = node.index if isinstance(node.index, ir.Var) else node.index_var
        index = self.typed(variable) if variable else self.constant(node.index, "")
        return self.unpack(index) if isinstance(index[1], types.BaseTuple) else [index]

    def _key(self, node: Any) -> Subscript:
        return node.index if isinstance(node.index, str) else self._index(node)

    def _integer(self, index: Sequence[Typed]) -> Int:
        if len(index) != 1 or not isinstance(index[0][1], types.Integer):
            raise self.markers.unsupported("only an integer subscript is offloaded here")
        return self.as_int(*index[0])

    def _part(self, array: View, index: Sequence[Typed]) -> View:
        return array.subscript(basic_subscripts(self, array.name, index), self.context.enable_boundscheck)

    def _gather(self, array: View, index: Sequence[Typed]) -> Lazy:
        """`array[rows]` and `array[rows, ...]`, for one vector of integers."""
        (rows, _), *rest = index
        if not isinstance(rows, Elements) or len(rows.shape) != 1 or not isinstance(rows.dtype, types.Integer):
            raise self.markers.unsupported(
                f"`{array.name}` is indexed with a matrix or several arrays. A loop would be offloaded"
            )
        columns = self._part(array, [(Slice(None, None, None), types.slice2_type), *rest])

        def element(position: Sequence[Int]) -> Any:
            return self._part(columns, [(rows.read(position[:1]), rows.dtype)]).read(position[1:])

        if self.context.enable_boundscheck:
            with self.markers.nest(rows.shape) as position:  # also the rows that nothing goes on to read
                self._part(columns, [(rows.read(position), rows.dtype)])
        return Lazy(self.markers, array.dtype, [*rows.shape, *columns.shape[1:]], element, [array, rows])

    def _scatter(self, array: View, index: Sequence[Typed], source: Elements) -> None:
        """`array[rows] = source` and `array[rows, ...] = source`, in which a later row overwrites an earlier one."""
        (rows, _), *rest = index
        if len(rows.shape) != 1 or not isinstance(rows.dtype, types.Integer):
            raise self.markers.unsupported(
                f"`{array.name}` is indexed with a matrix or several arrays. A loop would be offloaded"
            )
        if array.name in rows.sources:
            raise self.markers.unsupported(f"`{array.name}` is its own index")
        columns = self._part(array, [(Slice(None, None, None), types.slice2_type), *rest])
        shape = [*rows.shape, *columns.shape[1:]]
        source = broadcast_to(source.copy(TEMPORARY) if array.name in source.sources else source, shape)
        self.markers.distinct.update(frozenset([array.name, name]) for name in rows.sources | source.sources)
        with self.markers.nest(shape) as position:
            value = self.convert(source.read(position), source.dtype, array.dtype)
            self._part(columns, [(rows.read(position[:1]), rows.dtype)]).write(position[1:], value)

    def _masked(self, array: View, index: Sequence[Typed]) -> tuple[View, int, Elements]:
        """The part of an array that the other subscripts take, the axis of that where the mask begins, and the mask."""
        at = next(k for k, each in enumerate(index) if _is_mask(each))
        before, mask, after = index[:at], index[at][0], index[at + 1 :]
        if any(isinstance(kind, types.EllipsisType) for _, kind in before):
            raise self.markers.unsupported(f"a mask of `{array.name}` comes after `...`")
        wholes = [(Slice(None, None, None), types.slice2_type)] * len(mask.shape)
        axis = sum(not isinstance(kind, types.Integer) for _, kind in before)
        return self._part(array, [*before, *wholes, *after]), axis, mask


def _is_mask(subscript: Typed) -> bool:
    return isinstance(item := subscript[0], Elements) and item.dtype == types.boolean and len(item.shape) > 0
