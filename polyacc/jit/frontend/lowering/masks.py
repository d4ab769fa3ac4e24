"""Reading and assigning through a mask, and NumPy's functions that find where one holds."""

from __future__ import annotations

from collections.abc import Sequence

from numba.core import types

from .arrays import LOWERINGS, ArrayCall, elementwise, lowers
from .markers import Int
from .scalars import ScalarLowering
from .selections import Selected, allocate_roomy, clamped, common_mask, compact, cut, select
from .values import TEMPORARY, Elements, Lazy, View, broadcast_to, flat_position
from .views import flattened


def _coordinate(mask: Elements, axis: int) -> Lazy:
    return Lazy(mask.markers, types.intp, mask.shape, lambda position: position[axis].value)


def _require_fit(mask: Elements, shape: Sequence[Int]) -> None:
    """numba does not compare the lengths."""
    for extent, other in zip(mask.shape, shape, strict=True):
        mask.markers.decline_if(~extent.equals(other), "a mask has another shape than its array")


def read_masked(array: Elements, axis: int, mask: Elements) -> Elements:
    """`array[:, ..., mask]`. For more than a vector the positions are found first, so that the copy is in any order."""
    markers, room = array.markers, array.shape[axis]
    if len(mask.shape) > 1:
        raise markers.unsupported("an array is read through a mask of several axes")
    _require_fit(mask, [room])
    if len(array.shape) == 1:
        return select(mask, [array])[0]
    (places,) = select(mask, [_coordinate(mask, 0)])
    out = allocate_roomy(array, TEMPORARY, array.dtype, array.shape)
    with markers.nest(array.shape) as position, markers.builder.if_then((position[axis] < places.shape[0]).value):
        place = clamped(markers.int(places.read([position[axis]])), room - 1)
        out.write(position, array.read([*position[:axis], place, *position[axis + 1 :]]))
    return cut(out, axis, places.shape[0])


def assign_masked(scalars: ScalarLowering, array: View, axis: int, mask: Elements, values: Elements) -> None:
    """`array[:, ..., mask] = values`. Only values that have an axis for the mask's need a count of those before."""
    markers, axes = array.markers, slice(axis, axis + len(mask.shape))
    _require_fit(mask, array.shape[axes])
    is_aligned = len(array.shape) == 1 and common_mask([values]) is mask
    if isinstance(mask, View):  # numba reads it as it goes
        markers.distinct.add(frozenset([array.name, mask.name]))
        if mask.name == array.name:
            raise markers.unsupported(f"`{array.name}` is its own mask")
    is_whole = len(mask.shape) == len(array.shape)
    mask = array.apart_from(mask if is_whole else _anywhere(mask))
    if is_aligned and isinstance(values, Selected):
        values = array.apart_from(values.items)
    else:
        values = array.apart_from(_anywhere(values))
        if len(values.shape) > len(array.shape) - axes.stop:
            return _deal(scalars, array, axis, mask, values)
        values = broadcast_to(values, array.shape)
    with markers.nest(array.shape) as position, markers.builder.if_then(mask.read(position[axes])):
        array.write(position, scalars.convert(values.read(position), values.dtype, array.dtype))


def _anywhere(array: Elements) -> Lazy:
    """The same elements, for a use that does not read each at the position that it writes."""
    return Lazy(array.markers, array.dtype, array.shape, array.read, [array])


def _deal(scalars: ScalarLowering, array: View, axis: int, mask: Elements, values: Elements) -> None:
    """The next of the values to each place where the mask holds."""
    markers = array.markers
    if axis or len(mask.shape) != 1 or len(values.shape) != len(array.shape):
        raise markers.unsupported(f"an array is assigned through a mask of `{array.name}` that is not its first axis")
    rows = broadcast_to(values, [values.shape[0], *array.shape[1:]])

    def take(position: Sequence[Int], slot: Int) -> None:
        with markers.nest(array.shape[1:]) as rest:
            array.write([*position, *rest], scalars.convert(rows.read([slot, *rest]), rows.dtype, array.dtype))

    count = compact(mask, values.shape[0], take)
    markers.decline_if(
        ~count.equals(values.shape[0]), f"a mask of `{array.name}` does not get one value for each place"
    )


def _truth(call: ArrayCall) -> Elements:
    if not (array := call.elements(0)).shape:
        raise call.refusal()
    if array.dtype == types.boolean:
        return array
    return elementwise(call.scalars, types.boolean, [array], lambda item: item)


@lowers("nonzero")
def _nonzero(call: ArrayCall) -> tuple[Elements, ...]:
    mask = _truth(call)
    return tuple(select(mask, [_coordinate(mask, axis) for axis in range(len(mask.shape))], call.target))


_choose = LOWERINGS["where"]


@lowers("where", required=None)
def _where(call: ArrayCall) -> object:
    return _nonzero(call) if len(call.args) == 1 else _choose(call)


@lowers("flatnonzero")
def _flatnonzero(call: ArrayCall) -> Elements:
    mask = _truth(call)
    places = Lazy(call.markers, types.intp, mask.shape, lambda position: flat_position(position, mask.shape).value)
    return select(mask, [places], call.target)[0]


@lowers("argwhere")
def _argwhere(call: ArrayCall) -> Elements:
    """numba's is the transpose of an array with a row for each axis."""
    markers, mask = call.markers, _truth(call)
    room = mask.size
    out = allocate_roomy(mask, call.target, types.intp, [markers.int(len(mask.shape)), room])

    def keep(position: Sequence[Int], slot: Int) -> None:
        for axis, offset in enumerate(position):
            out.write([markers.int(axis), slot], offset.value)

    return cut(out, 1, clamped(compact(mask, room, keep), room)).transposed()


@lowers("extract", required=2)
def _extract(call: ArrayCall) -> Elements:
    mask, array = _truth(call), call.elements(1)
    if not array.shape:
        raise call.refusal()
    call.markers.trap_if(array.size.equals(0))
    if len(mask.shape) != len(array.shape):
        mask, array = flattened(mask), flattened(array)
    _require_fit(mask, array.shape)
    return select(mask, [array], call.target)[0]
