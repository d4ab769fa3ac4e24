"""Decide which loops are affine, and settle what can be settled before the region runs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from . import limits
from .affine import loop_index
from .assumptions import Assumer, Context
from .counted import KEPT_OPAQUE, as_while
from .effects import Allocate, Effect, For, Guard, Load, Store, Trap, While, rewrite_carried, rewrite_one, written
from .expr import FALSE, TRUE, ZERO, Expr, Substitution, all_of, conjuncts, maximum, var
from .intervals import Intervals
from .model import Array
from .names import SourceIndex
from .ragged.lengths import cancelled, with_fixed_length
from .ragged.normal_forms import unrolled
from .rejection import SizedByData, Unsupported

_MOST_REACH = 16
_MOST_CONSTANT_ROOM = 4096
"""Elements. A larger bound comes from a type, as of `uint16`, and says nothing of the real sizes."""

_UNCOUNTED = "how often this loop runs is not known before it starts. If it only counts, write a `for` over a `range`"


class _Resolve(Substitution):
    """Replace each `usually` by true if it can be assumed in a context, and else by its condition."""

    def __init__(self, names: dict[Expr, Expr], assumer: Assumer, context: Context, line: int) -> None:
        super().__init__(names)
        self._assumer, self._context, self._line = assumer, context, line

    def rewrite(self, node: Expr) -> Expr:
        if node.op == "sub" and node.free and self._assumer.may_assume(KEPT_OPAQUE):
            return cancelled(node)
        if node.op != "usually":
            return node
        condition = node.args[0]
        if self._assumer.assume(condition, self._context, node.value, self._line):
            return TRUE
        return FALSE if self._assumer.proves(~condition, self._context) else condition


class Control:
    """One pass from the outermost loop inwards. Afterwards:

    - every `For` has affine bounds and the index `loop_index(depth)`, and its guard is also on its body;
    - a loop that is not affine, and all that is in it, is a `While`;
    - no `usually` and no `Allocate` is left, and local arrays have the loop indices as first subscripts;
    - each trap and bounds check that only the inputs decide has become an assumption.
    """

    def __init__(self, assumer: Assumer, arrays: dict[str, Array]) -> None:
        self._assumer = assumer
        self._affine = assumer.affine
        self._arrays = arrays
        self._extents = {name: array.extents for name, array in arrays.items()}
        self._names: dict[Expr, Expr] = {}
        self._reach = [1.0]

    def resolver(self, context: Context, line: int) -> Substitution:
        return _Resolve(self._names, self._assumer, context, line)

    def settle(
        self, effects: Sequence[Effect], context: Context, outer: Guard = (), opaque: bool = False
    ) -> Iterator[Effect]:
        for position, effect in enumerate(effects):
            guard: Guard = ()
            for term in effect.guard:
                guard += conjuncts(self.resolver(context.within(guard, self._affine), effect.line)(term))
            if isinstance(effect, Trap):
                yield from self._trap(replace(effect, guard=conjuncts(*outer, *guard)), guard, context)
                continue
            here = context.within(guard, self._affine)
            resolve = self.resolver(here, effect.line)
            effect = replace(effect, guard=conjuncts(*outer, *guard))
            if isinstance(effect, For | While):
                yield from self._loop(effect, here, resolve, opaque)
                continue
            if isinstance(effect, Allocate) and effect.extents and (room := effect.extents[0]).op == "room":
                self._names[room] = self._most_rows(effect.array, effects[position:], here)
                resolve = self.resolver(here, effect.line)
            effect = replace(rewrite_one(replace(effect, guard=()), resolve), guard=effect.guard)
            if isinstance(effect, Allocate):
                self._allocate(effect, here)
            else:
                yield self._check_bounds(effect, here)

    def _trap(self, trap: Trap, own: Guard, context: Context) -> Iterator[Trap]:
        decided = [term for term in own if not term.free or self._affine.condition(term)]
        context = replace(context, certain=context.certain and len(decided) == len(own))
        affine = tuple(term for term in decided if self._affine.condition(term))
        rest = all_of(term for term in decided if term not in affine)
        if rest is TRUE:
            rest, affine = all_of(affine), ()
        reason = trap.reason
        safe = decided or not own
        if not (
            safe and self._assumer.assume(~rest, context.within(affine, self._affine), reason, trap.line, fatal=True)
        ):
            yield trap

    def _allocate(self, allocation: Allocate, context: Context) -> None:
        array = self._arrays[allocation.array]
        bounds = [self._assumer.bounds(extent, context) for extent in allocation.extents]
        largest = tuple(
            ends[1] if ends else self._most(extent, allocation, context)
            for extent, ends in zip(allocation.extents, bounds, strict=True)
        )
        self._extents[allocation.array] = allocation.extents + array.extents
        self._arrays[allocation.array] = replace(array, extents=largest + array.extents, scope=context.depth)

    def _most(self, extent: Expr, allocation: Allocate, context: Context) -> Expr:
        """In a loop, a length that comes from data may have a bound, as that of `row[mask]` has."""
        intervals = Intervals(lambda value: self._assumer.bounds(value, context))
        high = intervals.of(extent, allocation.guard).high if context.depth else None
        name = self._arrays[allocation.array].name
        if not high or (high.op == "const" and high.value > _MOST_CONSTANT_ROOM):
            raise SizedByData(name, allocation.line)
        self._assumer.require(intervals.unsound, f"the size of `{name}` has no bound", allocation.line)
        return high

    def _most_rows(self, array: str, effects: Sequence[Effect], context: Context) -> Expr:
        """How often the effects can store the first element of a row."""
        total = ZERO
        for effect in (each for each in effects if array in written([each])):
            if isinstance(effect, Store):
                total += int(effect.subscripts[1:2] in ((), (ZERO,)))
                continue
            trips = None
            if isinstance(effect, For):
                start, stop = map(self.resolver(context, effect.line), (effect.start, effect.stop))
                trips = self._affine.value(start) and self._assumer.bounds(stop - start, context)
            if not isinstance(effect, For) or not trips:
                raise Unsupported("a list that is made in a loop grows in one that the data ends", effect.line)
            number = self._names[effect.index] = loop_index(context.depth)
            inner = replace(context, depth=context.depth + 1).within((number >= start, number < stop), self._affine)
            total += maximum(trips[1], 0) * self._most_rows(array, effect.body, inner)
        return total

    def _check_bounds(self, access: Load | Store, context: Context) -> Load | Store:
        array = self._arrays[access.array]
        reason = f"a subscript of `{array.name}` is out of bounds"
        checks = [
            check
            for subscript, extent in zip(access.subscripts, self._extents[access.array], strict=True)
            for check, limit in ((subscript >= 0, None), (subscript < extent, extent))
            if not (limit and self._is_cut_off(subscript, limit, access, context))
            if not self._assumer.assume(check, context, reason, access.line, fatal=True)
            if extent.free or not self._assumer.assume_in_range(subscript, limit, access.guard, context, access.line)
        ]
        # An array that a flag leaves unused may be empty or None. In the guard, its bounds keep the model within it.
        idle = [
            each for each in checks if self._assumer.assume_if_enabled(each, access.guard, context, reason, access.line)
        ]
        scope, left = tuple(map(loop_index, range(array.scope))), tuple(each for each in checks if each not in idle)
        return replace(
            access,
            guard=(*access.guard, *idle),
            subscripts=scope + access.subscripts,
            in_bounds=access.in_bounds + left,
        )

    def _is_cut_off(self, subscript: Expr, extent: Expr, access: Load | Store, context: Context) -> bool:
        """In a last block that is not full, only the guard keeps the subscript in bounds."""
        is_guarded = any(
            term.op == "slt" and term.args[0] is subscript and not term.args[1].free for term in access.guard
        )
        if not is_guarded or not subscript.varies_only_with(SourceIndex) or self._affine.value(subscript):
            return False
        return self._assumer.assume_in_range(subscript, extent, access.guard, context, access.line)

    def _loop(self, loop: For | While, context: Context, resolve: Substitution, opaque: bool) -> Iterator[Effect]:
        if isinstance(loop, For):
            loop = replace(loop, start=resolve(loop.start), stop=resolve(loop.stop))
            if not opaque and self._affine.value(loop.start) and self._affine.value(loop.stop):
                yield self._affine_loop(loop, context, resolve)
                return
            if not opaque and (fixed := self._with_fixed_length(loop, context)):
                yield self._affine_loop(fixed, context, resolve)
                return
            if opaque and self._assumer.may_assume(KEPT_OPAQUE) and (copies := unrolled(loop)):
                yield from self.settle(copies[0], context, loop.guard, opaque)
                self._names |= {final: resolve(value) for final, value in copies[1].items()}
                return
            counter = self._names[loop.index] = var(f"{loop.index.value}.counter", "i64")
            loop = as_while(loop, counter)
        if context.depth == 0:
            raise Unsupported(_UNCOUNTED, loop.line)
        inner = replace(context, certain=False)
        body = tuple(self.settle(loop.body, inner, opaque=True))
        inside = self.resolver(inner, loop.line)
        yield replace(loop, again=inside(loop.again), carried=rewrite_carried(loop.carried, resolve, inside), body=body)

    def _with_fixed_length(self, loop: For, context: Context) -> For | None:
        def is_natural(start: Expr) -> bool:
            return self._assumer.assume(start >= 0, context, "a loop starts below zero", loop.line)

        fixed = with_fixed_length(loop, is_natural) if self._assumer.may_assume(KEPT_OPAQUE) else None
        return fixed if fixed and self._affine.value(fixed.stop) else None

    def _affine_loop(self, loop: For, context: Context, resolve: Substitution) -> For:
        if context.depth == limits.NEST_DEPTH:
            raise Unsupported(f"loops are nested more than {limits.NEST_DEPTH} deep", loop.line)
        number = self._names[loop.index] = loop_index(context.depth)
        inner = replace(context, depth=context.depth + 1)
        inner = inner.within((number >= loop.start, number < loop.stop), self._affine)
        if inner.certain != context.certain:
            raise Unsupported("the bounds of this loop are too intricate", loop.line)
        forms = filter(None, map(self._affine.value, (loop.start, loop.stop)))
        reach = self._reach[-1] * max(1, *(form.weight for form in forms))
        if reach > _MOST_REACH:
            small = (number < limits.PARAMETER_MAGNITUDE) & (number > -limits.PARAMETER_MAGNITUDE)
            self._assumer.assume(
                small, replace(inner, certain=True), "a loop index is too large", loop.line, fatal=True
            )
        self._reach.append(max(self._reach[-1], reach if reach <= _MOST_REACH else 1))
        body = tuple(self.settle(loop.body, inner, loop.guard))
        self._reach.pop()
        carried = rewrite_carried(loop.carried, resolve, self.resolver(inner, loop.line))
        return replace(loop, index=number, carried=carried, body=body)
