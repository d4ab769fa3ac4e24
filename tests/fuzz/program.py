"""A generated program, and the arguments that it is called with."""

import math
import random
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from .helpers import NAMES
from .narrow import FORMATS, explicit_source, rounder
from .sums import may_reduce

SIZES = ("n", "m", "p")
SCALARS = {"d": (0, 1, 2, 3), "step": (1, 1, 2, 3), "q": (-3, -1, 0, 1, 2, 2, 3, 5), "alpha": (-2.0, 0.0, 1.0, 3.0)}
"""The other scalar arguments, and their values."""

_MOST_POINTS = 400_000
_SPECIAL = (math.nan, math.nan, math.inf, -math.inf, -0.0)


@dataclass(frozen=True)
class Array:
    name: str
    dtype: str
    axes: tuple[str, ...]
    """The size that each axis goes with."""
    pad: int = 0
    """How much longer than its size each axis is."""
    layout: str = "C"
    """numba's `C`, `F` or `A`, or `flat` for one axis that holds all of them."""
    indexes: str | None = None
    """The size that its elements are subscripts for."""
    cuts: str | None = None
    """The size that its elements cut into ragged rows."""

    def shape(self, sizes):
        extents = [sizes[axis] + self.pad for axis in self.axes]
        return (math.prod(extents),) if self.layout == "flat" else tuple(extents)

    def may_alias(self, other):
        same = (self.dtype, self.axes, self.pad, self.layout) == (other.dtype, other.axes, other.pad, other.layout)
        return same and "int" not in self.dtype


@dataclass(frozen=True)
class Call:
    sizes: dict[str, int]
    seed: int
    special: bool = False
    """Whether the data has NaNs, infinities and negative zeros."""
    overlap: int | None = None
    """If set, two arrays share their memory, this many elements apart."""
    threaded: bool = False
    """Whether it is large enough for the CPU's threads, and so too slow for a simulated GPU."""
    fault: int | None = None
    """If set, the emulator fails at that many allocations, copies and waits."""


@dataclass(frozen=True)
class Program:
    source: str
    """Defines `f`, which takes the scalars and then the arrays."""
    scalars: tuple[str, ...]
    arrays: tuple[Array, ...]
    calls: tuple[Call, ...]
    exact: bool
    config: dict | None = None

    @property
    def parallel(self):
        return "prange" in self.source

    @cached_property
    def may_round(self):
        """Whether every bit has to be numba's, whatever the data."""
        return self.exact or not may_reduce(self.source, {array.name for array in self.arrays if "int" in array.dtype})

    def function(self, for_numba=False):
        source = explicit_source(self.source, self.arrays) if for_numba else self.source
        formats = {name: rounder(name) if for_numba else FORMATS[name] for name in FORMATS if name in source}
        namespace = {"np": np, "math": math, **NAMES, **formats, "__name__": "fuzzed"}
        exec(compile(source, "<fuzzed>", "exec"), namespace)
        return namespace["f"]

    def signature(self, for_numba=False):
        arrays = (replace(each, dtype=_held_as(each.dtype, for_numba)) for each in self.arrays)
        scalars = ("float64" if name == "alpha" else "int64" for name in self.scalars)
        return "(" + "".join(f"{each}, " for each in (*scalars, *map(_array_type, arrays))) + ")"

    def arguments(self, call, for_numba=False):
        """The arguments, and by name the memory behind each array, with its gaps and margins."""
        rng = np.random.default_rng(call.seed)
        scalars = {name: rng.choice(values).item() for name, values in SCALARS.items()} | call.sizes
        pairs = [(a, b) for k, a in enumerate(self.arrays) for b in self.arrays[k + 1 :] if a.may_alias(b)]
        first, second = pairs[call.seed % len(pairs)] if pairs and call.overlap is not None else (None, None)
        memories, arrays = {}, []
        for array in self.arrays:
            shape = array.shape(call.sizes)
            if array is second:
                arrays.append(_view(memories[first.name][4 + call.overlap :], shape, first, call))
            else:
                count = math.prod(shape) * (2 ** len(shape) if array.layout == "A" else 1) + 8
                data = _data(array, count, call, self.may_round, rng)
                memories[array.name] = data.astype(_held_as(array.dtype, for_numba), copy=False)
                arrays.append(_view(memories[array.name][4:], shape, array, call))
            if array.cuts:
                arrays[-1][:] = _cuts(len(arrays[-1]) - 1, call.sizes[array.cuts], call.seed, self.parallel, rng)
        return [*(scalars[name] for name in self.scalars), *arrays], memories


def _held_as(dtype, for_numba):
    return "float32" if for_numba and dtype in FORMATS else dtype


def _array_type(array):
    rank = 1 if array.layout == "flat" else len(array.axes)
    axes = [":"] * rank
    if array.layout != "A":
        axes[0 if array.layout == "F" else -1] = "::1"
    return f"{array.dtype.replace('bool', 'boolean')}[{', '.join(axes)}]"


def _data(array, count, call, rounds, rng):
    """Few different values, so that there are ties. Unless the program may round, they are small integers."""
    if array.indexes:
        size = call.sizes[array.indexes]
        return rng.integers(-size * (call.seed % 2), max(size, 1), count).astype(array.dtype)
    values = rng.integers(0 if array.dtype in ("uint8", "bool") else -3, 4, count)
    if "int" in array.dtype or array.dtype == "bool":
        return (np.where(values, values, 4) if call.seed % 3 and array.dtype != "bool" else values).astype(array.dtype)
    values = values + (rng.random(count) * (rng.random(count) < 0.7) if rounds else 0.0)
    if call.special:
        values = np.where(rng.random(count) < rng.choice([0.01, 0.2]), rng.choice(_SPECIAL, count), values)
    return values.astype(array.dtype)


def _cuts(rows, elements, seed, are_promised, rng):
    """Some rows are empty, and a few are about as long as a team or a warp takes. Now and then they overlap."""
    lengths = rng.integers(0, 7, rows) * (rng.random(rows) < 0.8)
    lengths[rng.integers(0, rows, min(rows, 3))] = rng.choice((32, 33, 65, 256, 257, 2048, 2049, 2600), min(rows, 3))
    starts = np.minimum(np.concatenate(([0], np.cumsum(lengths))) + seed % 2, elements)
    if seed % 5 == 0 and rows > 2 and not are_promised:
        starts[rows // 2] = starts[0]
    return starts


def _view(memory, shape, array, call):
    if array.layout != "A":
        return memory[: math.prod(shape)].reshape(shape, order="F" if array.layout == "F" else "C")
    rng = random.Random(f"{call.seed} {array.name}")
    steps = [rng.choice((1, 2, -1, -2)) for _ in shape]
    whole = [extent * abs(step) for extent, step in zip(shape, steps, strict=True)]
    return memory[: math.prod(whole)].reshape(whole, order=rng.choice("CF"))[tuple(slice(None, None, s) for s in steps)]


def choose_calls(rng, volumes):
    """Calls that are small, empty, single, thin, past a warp and a tile, and worth threads.

    `volumes` has the sizes that each loop nest and each array multiplies, which keeps the work bounded.
    """

    def call(*choices, most=_MOST_POINTS, **options):
        sizes = dict(zip(SIZES, (rng.choice(each) for each in rng.sample(choices, 3)), strict=True))
        while any(math.prod(sizes[size] + 2 for size in volume) > most for volume in volumes):
            widest = max(volumes, key=lambda volume: (math.prod(sizes[size] + 2 for size in volume), volume))
            sizes[max(widest, key=sizes.get)] //= 2
        return Call(sizes, rng.randrange(10**6), **options)

    small, large = range(2, 10), (31, 33, 64, 65, 70)
    calls = [
        call(small, small, small),
        call([0], range(3), small),
        call([1], range(1, 3), range(1, 4)),
        call([1, 2], [3, 17], [129, 257, 1030, 5000], special=rng.random() < 0.3),
        call(large, large, large),
        call(small, small, large, special=True),
        call(*[(150_001, 300_000)] * 3, most=3 * _MOST_POINTS, threaded=True),
    ]
    if rng.random() < 0.2:
        calls.append(call(small, small, large, overlap=rng.choice((0, 0, 0, 1, -2))))
    return tuple(calls)
