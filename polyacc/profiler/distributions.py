"""The values that inputs are filled with: `--dist` and `--seed`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..runtime.dtypes import format_of
from ..usage import UsageError, look_up
from .sweeps import integer, items, real
from .tensors import Array

_DEFAULTS: dict[str, dict[str, float]] = {
    "uniform": {"min": -4, "max": 4},
    "gaussian": {"mean": 0, "stddev": 4},
    "sequential": {"start": 0, "delta": 1},
    "identity": {},
}
_CHUNK = 1 << 20


@dataclass(frozen=True)
class Distribution:
    kind: str
    numbers: Mapping[str, float]
    scale: int = -1
    """The binary digits to keep after the point, or -1 for all."""

    @staticmethod
    def parse(text: str) -> Distribution:
        """From the form `uniform,min:0,max:3`."""
        name, *pairs = items(text)
        kind = look_up(name, _DEFAULTS, "distribution")
        numbers, scale = dict(_DEFAULTS[kind]), -1
        for key, _, value in (pair.partition(":") for pair in pairs):
            key = look_up(key, [*numbers, "scale"], f"parameter of {kind}")
            if not value:
                raise UsageError(f"`{key}` needs a value, as in {key}:1")
            if key == "scale":
                scale = min(integer(value, least=-1), 64)
            else:
                numbers[key] = real(value, least=0 if key == "stddev" else None)
        if kind == "uniform" and numbers["min"] > numbers["max"]:
            raise UsageError(f"min ({numbers['min']:g}) is greater than max ({numbers['max']:g})")
        return Distribution(kind, numbers, scale)

    def fill(self, array: Array, random: np.random.Generator) -> Array:
        """In the order of the subscripts, so that the layout does not change the values. Returns the array."""
        for start in range(0, array.size, _CHUNK):
            positions = np.arange(start, min(start + _CHUNK, array.size))
            values = self._draw(positions, array.shape, random)
            if array.dtype.kind == "c" and self.kind in ("uniform", "gaussian"):
                values = values + 1j * self._draw(positions, array.shape, random)
            elif array.dtype.kind in "iu":
                values = np.clip(np.rint(values), np.iinfo(array.dtype).min, min(np.iinfo(array.dtype).max, 1 << 62))
            array.flat[start : start + _CHUNK] = values
        return array

    def _draw(self, positions: Array, shape: tuple[int, ...], random: np.random.Generator) -> Array:
        values: Array
        if self.kind == "uniform":
            values = random.uniform(self.numbers["min"], self.numbers["max"], len(positions))
        elif self.kind == "gaussian":
            values = random.normal(self.numbers["mean"], self.numbers["stddev"], len(positions))
        elif self.kind == "sequential":
            values = self.numbers["start"] + self.numbers["delta"] * positions.astype(float)
        else:
            rows, columns = (1, 1, *shape)[-2:]
            values = 1.0 * (positions // columns % rows == positions % columns)
        return values if self.scale < 0 else np.rint(values * 2.0**self.scale) / 2.0**self.scale


@dataclass(frozen=True)
class Inputs:
    """How to fill a problem's arrays. Without a distribution, an operation uses its own values."""

    distribution: Distribution | None = None
    seed: int = 0

    def random(self) -> np.random.Generator:
        """A new generator for each problem, whose inputs then do not depend on the rest of the sweep."""
        return np.random.default_rng(self.seed)

    def fill(self, array: Array, random: np.random.Generator) -> Array:
        return (self.distribution or Distribution.parse("uniform")).fill(array, random)

    def refill(self, arguments: tuple[object, ...]) -> None:
        """Replace the values that a maker gave. Integers stay, as they may be subscripts."""
        random = self.random()
        for array in arguments if self.distribution else ():
            if (
                isinstance(array, np.ndarray)
                and array.flags.writeable
                and (array.dtype.kind in "fc" or format_of(array.dtype))
            ):
                self.fill(array, random)
