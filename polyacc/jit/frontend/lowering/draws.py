"""Calls of the primitive samplers, and of any sampler with a `size`. The others are inlined from numba's own code."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numba
from numba.core import types

from ..routines.routine import Routine
from . import helpers
from .arrays import ArrayCall
from .generators import Generator
from .sampling import generator_of, primitive
from .selections import clamped
from .values import Elements, Method, Typed, View


@numba.njit
def stretch(start: int, stop: int) -> int:
    """The end of the next part of a range. numba's loops take all the rest."""
    return stop


@numba.njit
def failure() -> int:
    """One more iteration of a `prange` that has raised. In a region it is a trap."""
    return 1


@Routine
def _between(low: float, high: float, unit: float) -> float:
    return low + (high - low) * unit


@Routine
def _scaled(mean: float, deviation: float, normal: float) -> float:
    return mean + deviation * normal


def is_draw(callee: Any, signature: Any) -> bool:
    if isinstance(getattr(callee, "this", None), types.NumPyRandomGeneratorType):
        return True
    is_marker = isinstance(callee, types.Dispatcher) and callee.dispatcher in (stretch, failure)
    return is_marker or bool(primitive(callee, signature)) or _is_sized(callee, signature)


def _is_sized(callee: Any, signature: Any) -> bool:
    size = signature.pysig.parameters.get("size") if generator_of(callee) and signature.pysig else None
    return bool(size and size.kind is not size.VAR_POSITIONAL and isinstance(signature.return_type, types.Array))


def lower(call: ArrayCall, callee: Any, signature: Any, value: Any) -> Any:
    """`value` is the callee's."""
    scalars = call.scalars
    if isinstance(value, Method):
        return _method(replace(call, name=value.name), value.receiver[0])
    if not generator_of(callee) and callee.dispatcher is failure:
        call.markers.trap_if(call.markers.int(1) > 0)
        return call.markers.int(0).value
    if not generator_of(callee):
        return call.markers.generators.stretch(*(scalars.as_int(*each) for each in call.args)).value
    given = dict(zip(signature.pysig.parameters, helpers.by_position(signature, call.args, call.keywords), strict=True))
    if not _is_sized(callee, signature):
        return _single(call, callee, list(given.values()), call.result)
    size, (_, replaces) = given.pop("size"), given.pop("replace", (None, types.Omitted(True)))
    if replaces not in (types.Omitted(True), types.literal(True)):
        raise call.markers.unsupported("`choice` is offloaded only with replacement")
    args = [(each.view() if isinstance(each, Elements) else each, type) for each, type in given.values()]
    return _filled(call, size, lambda: _single(call, callee, args, call.result.dtype))


def _filled(call: ArrayCall, size: Typed, draw: Any) -> View:
    markers, was_in_loop = call.markers, call.markers.in_loop
    if not (shape := replace(call, args=[size]).new_shape()) or len(shape) != call.result.ndim:
        raise call.refusal()
    array, markers.in_loop = View.allocate(markers, call.target, call.result.dtype, shape), True
    with markers.nest(shape) as position:
        array.write(position, draw())
    markers.in_loop = was_in_loop
    return array


def _single(call: ArrayCall, callee: Any, args: list[Typed], type: Any) -> Any:
    scalars, generators = call.scalars, call.markers.generators
    signature = callee.get_call_type(scalars.context.typing_context, tuple(types.unliteral(t) for _, t in args), {})
    name, generator = primitive(callee, signature), generator_of(callee)
    if not name:
        dispatcher, folded = helpers.dispatcher_of(callee, signature, True), helpers.by_position(signature, args, {})
        return scalars.inline(call.name, dispatcher, signature, folded, type)
    if name == "seed":
        return generators.seed(scalars, generator, args[0])
    if name == "integer":
        return scalars.convert(_integer(call, str(generator), args, signature.return_type), signature.return_type, type)
    value = generators.draw(scalars, generator, "normal" if name == "normal" else "unit"), types.float64
    if args:
        parameters = ((scalars.cast(each, types.float64), types.float64) for each in args)
        value = helpers.run(scalars, _scaled if name == "normal" else _between, *parameters, value)
    return scalars.cast(value, type)


def _integer(call: ArrayCall, generator: str, args: list[Typed], type: Any) -> Any:
    """numba counts the values of the range in the signed type of the result's width."""
    scalars, markers, signed = call.scalars, call.markers, types.Integer.from_bitwidth(type.bitwidth)
    start, stop, *steps = (scalars.as_int(scalars.cast(each, type), signed) for each in args)
    step = steps[0] if steps else markers.int(1)
    count = (step < 0).choose(start - stop, stop - start)
    stride = (step < 0).choose(step * -1, step.equals(0).choose(1, step))
    count = (count + stride - 1) // stride if steps else count
    markers.trap_if((count <= 0) | (count > signed.maxval))
    position = clamped(markers.int(markers.generators.draw(scalars, generator, "integer", count)), count - 1)
    return scalars.convert((start + position * step).value, types.int64, type)


def _method(call: ArrayCall, generator: Generator) -> Any:
    scalars, dtype = call.scalars, getattr(call.result, "dtype", call.result)
    if call.name not in ("random", "uniform") or dtype != types.float64:
        raise call.markers.unsupported(f"`{generator.name}` is offloaded only for `random` and `uniform` in float64")

    def draw() -> Any:
        unit = call.markers.generators.draw(scalars, generator, "unit"), types.float64
        if call.name == "random":
            return unit[0]
        ends = (call.optional(k, name) or scalars.constant(float(k), name) for k, name in enumerate(("low", "high")))
        return helpers.run(scalars, _between, *ends, unit)[0]

    size = call.optional(0 if call.name == "random" else 2, "size")
    return _filled(call, size, draw) if size else draw()
