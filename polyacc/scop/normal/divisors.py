"""Leave out the test of a divisor that cannot be zero, so that nothing has to be saved for it or waited for.

    1 / sqrt(sum of squares / n + eps)      is safe if sqrt(0.0 / n + eps) > 0, which each call checks
    exp(x[j] - largest) / their sum         is safe, since one of the terms is 1

A *floor* of a value is an expression of the inputs that it is not less than, unless it is NaN. Rounding is monotonic,
so the same operations on the floors of its operands give one, with any underflow in it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..counted import defined_in
from ..effects import Carried, Effect, For, Guard, Load, Store, Trap, While, accesses, walk, written
from ..expr import FALSE, FLOATS, TRUE, Expr, Substitution, all_of, conjuncts, const, float_value, make, select, var
from ..logic import is_impossible

_REASON = "a divisor that usually has a positive term could be zero"
_DTYPES: dict[str, Any] = {"float": np.float32, "double": np.float64}
_FOLD = {"fadd": np.add, "fmul": np.multiply, "fdiv": np.divide, "sqrt": np.sqrt, "fpext": np.positive}
_FOLD |= {"fptrunc": np.positive, "foge": np.greater_equal, "fogt": np.greater}
_CASTS = ("fpext", "fptrunc")
_MOST_DEPTH = 24


def drop_safe_tests(effects: Sequence[Effect]) -> list[Effect]:
    return list(_dropped(effects, (), _Definitions.of(effects)))


def _dropped(effects: Sequence[Effect], around: Guard, definitions: _Definitions) -> Iterator[Effect]:
    for effect in effects:
        guard = (*around, *effect.guard)
        if isinstance(effect, For | While):
            yield replace(effect, body=tuple(_dropped(effect.body, guard, definitions)))
        elif isinstance(effect, Trap) and is_impossible(definitions.first_loads(all_of(guard))):
            continue  # the source has made the test itself
        elif isinstance(effect, Trap) and (divisor := _divisor(effect)):
            floors = _Floors(definitions, guard)
            floors.require("fogt", floors.of(divisor), const(0, divisor.type))
            usual = all_of(make("usually", "i1", each, value=_REASON) for each in floors.conditions)
            if usual is not TRUE:
                yield replace(effect, guard=conjuncts(~usual, *effect.guard)) if usual is not FALSE else effect
        else:
            yield effect


def _divisor(trap: Trap) -> Expr | None:
    """The float that it compares with zero, if that comes from the data."""
    test = trap.guard[-1] if trap.guard else FALSE
    is_test = test.op == "foeq" and test.free and test.args[1] is const(0, test.args[1].type)
    return test.args[0] if is_test and test.args[0].type in FLOATS else None


@dataclass(frozen=True)
class _Definitions:
    scalars: Mapping[Expr, tuple[For | While, Carried]]
    """By their values within their loops and after them."""
    stored: Mapping[Expr, Expr]
    """The loads of what the same iteration has just stored, with that value."""
    first_loads: Substitution
    """Replaces a load by an earlier one of the same element, so that `x[i] * x[i]` is a square."""
    siblings: Mapping[Effect, Sequence[Effect]]

    @staticmethod
    def of(effects: Sequence[Effect]) -> _Definitions:
        loops = [each for each in walk(effects) if isinstance(each, For | While)]
        bodies, stored, repeated = [effects, *(loop.body for loop in loops)], {}, dict[Expr, Expr]()
        for body in bodies:
            known: dict[tuple[str, tuple[Expr, ...]], Load | Store] = {}
            for effect in body:
                if changed := written([effect]):
                    known = {cell: each for cell, each in known.items() if each.array not in changed}
                if isinstance(effect, Load | Store):
                    first = known.setdefault((effect.array, effect.subscripts), effect)
                    if isinstance(effect, Load) and first is not effect and set(first.guard) <= set(effect.guard):
                        if isinstance(first, Store):
                            stored[effect.result] = first.value
                        else:
                            repeated[effect.result] = first.result
        scalars = {value: (loop, c) for loop in loops for c in loop.carried for value in (c.var, c.final)}
        return _Definitions(scalars, stored, Substitution(repeated), {each: body for body in bodies for each in body})

    def behind(self, value: Expr) -> Expr:
        """Before it was converted, or stored and loaded again. That keeps 0, 1 and infinity."""
        while value in self.stored or value.op in _CASTS:
            value = self.stored.get(value) or value.args[0]
        return value


class _Floors:
    """For one place, where the `guard` holds. They are right only if all the `conditions` do."""

    def __init__(self, definitions: _Definitions, guard: Guard | None, depth: int = 0) -> None:
        """Without a `guard`, they are for any iteration of a loop."""
        self._definitions, self._guard, self._depth = definitions, guard, depth
        self._known: dict[Expr, Expr | None] = {}
        self.conditions: list[Expr] = []

    def require(self, comparison: str, floor: Expr | None, least: Expr | None) -> None:
        self.conditions.append(_folded(comparison, "i1", floor, least) or FALSE)

    def of(self, value: Expr) -> Expr | None:
        if not value.free:
            return value
        if (value := self._definitions.first_loads(value)) not in self._known and self._depth < _MOST_DEPTH:
            self._depth += 1
            self._known[value] = self._tested(value) or self._derived(value)
            self._depth -= 1
        return self._known.get(value)

    def _not_negative(self, value: Expr) -> Expr | None:
        self.require("foge", floor := self.of(value), const(0, value.type))
        return floor

    def _tested(self, value: Expr) -> Expr | None:
        """As after `if value > 0:`."""
        tests = (self._definitions.first_loads(each) for each in self._guard or () if each.op in ("fogt", "fugt"))
        least = next((each.args[1] for each in tests if each.args[0] is value and not each.args[1].free), None)
        tiny = const(float(np.finfo(_DTYPES[value.type]).smallest_subnormal), value.type)
        return _folded("fadd", value.type, least, tiny)

    def _derived(self, value: Expr) -> Expr | None:
        args, type, zero = value.args, value.type, const(0, value.type)
        match value.value if value.op == "call" else value.op:
            case "fmul" if args[0] is args[1]:
                return zero
            case "fabs" if args[0].value == "sqrt":  # as in `x ** 0.5`
                return self.of(args[0])
            case "fabs" | "exp" | "exp2" | "hypot" | "uitofp":
                return zero
            case "fadd" | "fpext" | "fptrunc":
                return _folded(value.op, type, *map(self.of, args))
            case "fmul" | "sqrt":
                return _folded(value.value or value.op, type, *map(self._not_negative, args))
            case "fdiv":
                self.require("fogt", self.of(args[1]), zero)
                return self._not_negative(args[0]) and zero
            case "select":
                return self._chosen(*args)
            case "var" if value in self._definitions.stored:
                return self.of(self._definitions.stored[value])
            case "var" if value in self._definitions.scalars:
                return self._carried(value, *self._definitions.scalars[value])
        return None

    def _chosen(self, test: Expr, yes: Expr, no: Expr) -> Expr | None:
        is_greater = test.args == (yes, no) and test.op in ("fogt", "foge", "fugt", "fuge")
        is_less = test.args == (no, yes) and test.op in ("folt", "fole", "fult", "fule")
        if (is_greater or is_less) and (fixed := [each for each in (yes, no) if not each.free]):
            return fixed[0]  # as in `max(norm, 1e-12)`
        first, second = self.of(yes), self.of(no)
        is_first = _folded("foge", "i1", second, first)
        self.require("foge", first, first)  # a NaN would hide the other
        return select(is_first, first, second) if is_first and first and second else None

    def _carried(self, value: Expr, loop: For | While, scalar: Carried) -> Expr | None:
        """By induction, it never falls below its first value."""
        inside = _Floors(self._definitions, None, self._depth)
        inside.conditions, inside._known = self.conditions, {} if self._guard is not None else dict(self._known)
        first = inside._known[scalar.var] = inside.of(scalar.initial)
        self.require("foge", inside.of(scalar.next), first)
        terms = [each for each in scalar.next.args if each is not scalar.var]
        is_sum = value is scalar.final and scalar.next.op == "fadd" and len(terms) == 1
        if not is_sum or not isinstance(loop, For) or not self._has_run(loop) or not self._reaches_one(loop, terms[0]):
            return first
        self.conditions.append(loop.start < loop.stop)
        self.require("foge", first, const(0, value.type))
        return const(1, value.type)

    def _has_run(self, loop: For) -> bool:
        return self._guard is not None and set(loop.guard) <= set(self._guard)

    def _reaches_one(self, loop: For, term: Expr) -> bool:
        """Whether it is `exp(x[j] - m)`, where an earlier loop has picked `m` from the same `x`, or left it -inf."""
        behind, definitions = self._definitions.behind, self._definitions
        if (power := behind(term)).op != "call" or power.value not in ("exp", "exp2"):
            return False
        shifted, factors = behind(power.args[0]), list[Expr]()
        while shifted.op in ("fmul", "fdiv"):
            scaled, factor = shifted.args[:: -1 if shifted.op == "fmul" and shifted.args[1].free else 1]
            shifted, factors = behind(scaled), [*factors, factor]
        if shifted.op != "fsub" or (largest := _widened(shifted.args[1])) not in definitions.scalars:
            return False
        search, choice = definitions.scalars[largest]
        if largest is not choice.final or not isinstance(search, For) or not self._has_run(search):
            return False
        for factor in factors:
            self.require("fogt", self.of(factor), const(0, factor.type))
        return _is_among(definitions, search, choice, loop, _widened(shifted.args[0]))


def _is_among(definitions: _Definitions, search: For, choice: Carried, loop: For, element: Expr) -> bool:
    """Whether what the `search` leaves is -inf or is the `element` of an iteration of the later `loop`."""
    body = definitions.siblings[loop]
    if search not in body or search.stop is not loop.stop or search.start not in (loop.start, loop.start + 1):
        return False
    earlier, between = body[: body.index(search)], body[body.index(search) + 1 : body.index(loop)]
    reads = [each for each in loop.body if isinstance(each, Load) and each.result.value in element.free]
    sources = {each.array for each in reads}
    if sources & written(between) or not all(_is_read_first(each, loop) for each in reads):
        return False
    ours = _by_elements(loop.body)(element)
    if ours.free & (defined_in(loop) - {loop.index.value}):
        return False
    stores = [each for each in search.body if isinstance(each, Store) and not each.guard]
    kept = {each.value: _element(each) for each in stores if _is_read_first(each, search)}  # `x[j] = s; m = max(m, s)`
    if sources & written(each for each in search.body if each not in stores or each.value not in kept):
        return False
    theirs = _by_elements([] if sources & written(search.body) else search.body, kept)
    picked = (_widened(theirs(definitions.stored.get(each, each))) for each in map(_widened, _arms(choice.next)))
    if not all(each in (choice.var, Substitution({loop.index: search.index})(ours)) for each in picked):
        return False
    if (first := _widened(choice.initial)).op == "const":
        return float_value(first) == -np.inf
    fresh = earlier[max((k + 1 for k, each in enumerate(earlier) if sources & written([each])), default=0) :]
    at_start = Substitution({loop.index: loop.start})(ours)
    return not sources & written(search.body) and _by_elements(fresh)(first) is at_start


def _by_elements(body: Sequence[Effect], kept: Mapping[Expr, Expr] | None = None) -> Substitution:
    """Replaces the result of each load by a term for its element, so that two loads of one element are equal."""
    return Substitution({**{each.result: _element(each) for each in body if isinstance(each, Load)}, **(kept or {})})


def _element(access: Load | Store) -> Expr:
    type = access.result.type if isinstance(access, Load) else access.value.type
    return make("call", type, var(f"element.{access.array}", "i64"), *access.subscripts, value="element")


def _is_read_first(access: Load | Store, loop: For) -> bool:
    """Whether nothing else in the loop stores to its element, except later in the same iteration if it is a load."""
    others = [each for each in accesses(loop.body) if isinstance(each, Store) and each.array == access.array]
    others = [each for each in others if each is not access]
    if not others and isinstance(access, Load):
        return True
    natural = (loop.index >= 0,)  # within a `usually`, which says that a subscript does not count from the end
    unwrapped = (s.args[1] if s.op == "select" and s.args[0].args == natural else s for s in access.subscripts)
    is_own = loop.index in unwrapped and (loop.start >= 0) is TRUE
    later = loop.body[loop.body.index(access) :] if isinstance(access, Load) else ()
    return is_own and all(each in later and each.subscripts == access.subscripts for each in others)


def _arms(value: Expr) -> Iterator[Expr]:
    if value.op == "select":
        yield from (arm for each in value.args[1:] for arm in _arms(each))
    else:
        yield value


def _widened(value: Expr) -> Expr:
    return value.args[0] if value.op == "fpext" else value


def _folded(op: str, type: str, *args: Expr | None) -> Expr | None:
    """The operation on floors, worked out if they are constants. None if one is."""
    known = [each for each in args if each]
    if len(known) < len(args):
        return None
    if any(each.op != "const" for each in known):
        return make("call", type, *known, value=op) if op == "sqrt" else make(op, type, *known)
    with np.errstate(all="ignore"):
        result = _FOLD[op](*(_DTYPES[each.type](float_value(each)) for each in known))
        return const(float(_DTYPES[type](result)) if type in FLOATS else bool(result), type)
