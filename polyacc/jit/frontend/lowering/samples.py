"""Tell which integers are constant or equal while the function that computes them is still being built.

An integer is evaluated at an arbitrary point, with exact division and with each `usually` taken as true.
So `n // 2 * 2` has the sample of `n`, and `(i + k) - i` that of `k`. This is a guess, which its users guard.
"""

from __future__ import annotations

import operator
from fractions import Fraction
from random import Random
from typing import Any

from llvmlite import ir

from .markers import Int, Markers

_OPERATORS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_LARGEST_CONSTANT = 2**31
_FINEST_RATIO = 16


class Samples:
    def __init__(self, markers: Markers) -> None:
        self._meanings = markers.meanings
        self._random = Random(0)
        self._known: dict[int, Fraction] = {}

    def of(self, number: Int) -> Fraction:
        return self._sample(number.value)

    def settled(self, number: Int, only: int | None = None) -> Int:
        """As a constant if it is one, or if it is that one. A sample of anything unknown is no small integer."""
        sample = self.of(number)
        if sample.denominator != 1 or abs(sample) >= _LARGEST_CONSTANT or only not in (None, sample):
            return number
        number.markers.trap_if(~number.equals(int(sample)))
        return number.markers.int(int(sample))

    def is_resized(self, old: Int, new: Int) -> bool:
        """Whether the `new` extent is another one that follows from the `old`, such as `n + 1` or `n // 2`."""
        ratio = self.of(new) / (self.of(old) or 1)
        return ratio != 1 and (near := ratio.limit_denominator(_FINEST_RATIO)) > 0 and abs(ratio - near) < 1e-9

    def is_fixed(self, value: Any) -> bool:
        """Whether an integer is known to follow from the region's inputs alone."""
        value = self._behind(value)
        if getattr(value, "opname", "") in (*_OPERATORS, "sext", "zext"):
            return all(map(self.is_fixed, value.operands))
        return isinstance(value, ir.Constant) or _is_marker(value, "input")

    def _sample(self, value: Any) -> Fraction:
        value = self._behind(value)
        if isinstance(value, ir.Constant) and isinstance(value.constant, int):
            return Fraction(value.constant)
        if id(value) not in self._known:
            self._known[id(value)] = self._evaluate(value)
        return self._known[id(value)]

    def _evaluate(self, value: Any) -> Fraction:
        if operation := _OPERATORS.get(getattr(value, "opname", "")):
            return Fraction(operation(*map(self._sample, value.operands)))
        if (is_quotient := _is_marker(value, "floordiv")) or _is_marker(value, "floormod"):
            dividend, divisor = map(self._sample, value.args)
            if divisor and max(abs(dividend), abs(divisor)) < _LARGEST_CONSTANT:
                return Fraction(dividend // divisor) if is_quotient else dividend % divisor
            if divisor and is_quotient:
                return dividend / divisor
        return Fraction(self._random.getrandbits(64))

    def _behind(self, value: Any) -> Any:
        """The same value, before it went through variables, tuples and usual cases."""
        if isinstance(value, ir.LoadInstr) and value.operands[0] in self._meanings:
            return self._behind(self._meanings[value.operands[0]])
        if isinstance(value, ir.SelectInstr) and _is_usual(value.cond):
            return self._behind(value.lhs)
        if isinstance(value, ir.SelectInstr) and isinstance(value.cond, ir.Constant):
            return self._behind(value.lhs if value.cond.constant else value.rhs)
        if isinstance(value, ir.ExtractValue):
            whole = self._behind(value.aggregate)
            while isinstance(whole, ir.InsertValue) and whole.indices != value.indices:
                whole = whole.aggregate
            if isinstance(whole, ir.InsertValue):
                return self._behind(whole.value)
            if isinstance(whole, ir.Constant) and isinstance(whole.constant, list | tuple):
                return whole.constant[value.indices[0]]
        return value


def _is_marker(value: Any, name: str) -> bool:
    return isinstance(value, ir.CallInstr) and value.callee.name.startswith(f"polyacc.{name}.")


def _is_usual(condition: Any) -> bool:
    return _is_marker(condition, "usually") or (
        getattr(condition, "opname", "") == "or" and any(map(_is_usual, condition.operands))
    )
