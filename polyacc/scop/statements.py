"""Cut the bodies of affine loops into statements, and give each its domain and accesses."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import islpy as isl

from . import reductions, strided
from .affine import Affine
from .assumptions import Assumer, Context
from .counted import KEPT_OPAQUE
from .effects import Effect, For, Load, Store, Trap, While, results, uses, written
from .expr import ZERO, Expr, maximum
from .model import Access, Array, Loop, Scop, Statement

_MOST_PER_RUN = 12
"""Straight-line code is cut into at most this many statements, as isl's time grows with their square."""


def with_body(scop: Scop, statement: Statement, body: Iterable[Effect]) -> Statement:
    """The statement with another body, from which its accesses and its reductions follow. No access has digits."""
    affine, body = Affine(parameters=scop.parameters, closed=True), tuple(body)
    found = (_access(statement.name, *each, affine) for each in _placed(body, Context(statement.depth), affine))
    accesses = tuple(replace(each, relation=each.relation.intersect_domain(statement.domain)) for each in found)
    changed = replace(statement, body=body, accesses=accesses)
    return _with_reductions(changed, scop.arrays, KEPT_OPAQUE not in scop.dropped)


def _with_reductions(statement: Statement, arrays: Mapping[str, Array], in_loops: bool) -> Statement:
    found = tuple(r for r in reductions.find(statement.body, in_loops) if arrays[r.updates[0].array].is_aligned)
    roles = {effect: reduction for reduction in found for effect in reduction.replaces}
    accesses = tuple(replace(access, reduction=roles.get(access.effect)) for access in statement.accesses)
    return replace(statement, accesses=accesses, reductions=found)


def _placed(effects: Sequence[Effect], context: Context, affine: Affine) -> Iterator[tuple[Load | Store, Context]]:
    for effect in effects:
        where = context.within(effect.guard, affine)
        if isinstance(effect, Load | Store):
            yield effect, where
        elif isinstance(effect, While):
            yield from _placed(effect.body, replace(where, certain=False), affine)


def _access(statement: str, effect: Load | Store, context: Context, affine: Affine) -> Access:
    relation = affine.map(statement, context.depth, effect.array, effect.subscripts, context.constraints)
    return Access(effect, relation, context.certain and all(map(affine.value, effect.subscripts)))


class StatementBuilder:
    def __init__(self, assumer: Assumer, arrays: dict[str, Array], written_arrays: set[str]) -> None:
        self.statements: list[Statement] = []
        self._assumer = assumer
        self._affine = assumer.affine
        self._arrays = arrays
        self._written = written_arrays
        self._definitions: dict[str, Effect] = {}
        self._order: dict[Effect, int] = {}
        self._written_here = written_arrays
        """By the current nest."""
        self._stored_with: dict[str, set[object]] = {}
        """The run-time strides of the stores so far."""

    def add_body(
        self, effects: Sequence[Effect], context: Context, loops: tuple[Loop, ...] = (), position: tuple[int, ...] = ()
    ) -> None:
        run: list[Effect] = []
        for effect in (*effects, None):
            if effect and not isinstance(effect, For):
                self._meet(effect)
                run.append(effect)
                continue
            # Any rising numbers serve as positions, and the count of statements so far is one.
            for group in self._groups(run):
                self._add_statement(group, context, loops, (*position, len(self.statements)))
            run = []
            if isinstance(effect, For):
                self._written_here = self._written_here if loops else written([effect])
                inner = replace(context, depth=context.depth + 1)
                inner = inner.within((effect.index >= effect.start, effect.index < effect.stop), self._affine)
                loop = Loop(effect.name, effect.line, effect.is_promised, effect.owns, effect.joins, effect.until)
                self.add_body(effect.body, inner, (*loops, loop), (*position, len(self.statements)))

    def add_whole(
        self, body: Sequence[Effect], context: Context, loops: tuple[Loop, ...], position: tuple[int, ...]
    ) -> None:
        """One statement, from the body of an earlier one whose expressions have been rewritten."""
        for effect in body:
            self._meet(effect)
        if anchors := [effect for effect in body if not isinstance(effect, Load)]:
            self._add_statement(list(anchors), context, loops, position)

    def _meet(self, effect: Effect) -> None:
        self._order[effect] = len(self._order)
        self._definitions.update((result.value, effect) for result in results(effect))

    def _sources(self, effects: Sequence[Effect]) -> set[Effect]:
        """The loads and opaque loops whose results `effects` need."""
        found: set[Effect] = set()
        todo = list(uses(effects))
        while todo:
            if (source := self._definitions.get(todo.pop())) and source not in found:
                found.add(source)
                todo += uses([source])
        return found

    def _groups(self, run: list[Effect]) -> list[list[Effect]]:
        """One group for each store, trap or opaque loop, except where two have to or had better stay together."""
        groups: list[list[Effect]] = []
        for anchor in (effect for effect in run if not isinstance(effect, Load)):
            sources = self._sources([anchor]) - {anchor}
            tied = (k for k, group in enumerate(groups) if any(self._ties(earlier, sources) for earlier in group))
            first = next(tied, len(groups))
            if first == len(groups) and groups and self._belong_together(groups[-1][-1], anchor, sources):
                first -= 1
            groups[first:] = [[*(effect for group in groups[first:] for effect in group), anchor]]
        size = math.ceil(len(groups) / _MOST_PER_RUN) or 1
        return [[effect for group in groups[k : k + size] for effect in group] for k in range(0, len(groups), size)]

    def _ties(self, earlier: Effect, sources: set[Effect]) -> bool:
        """Whether `earlier` is one of `sources`, or overwrites what one of them has read."""
        changed = written([earlier])
        return earlier in sources or any(
            isinstance(source, Load) and source.array in changed and self._order[source] < self._order[earlier]
            for source in sources
        )

    def _belong_together(self, earlier: Effect, anchor: Effect, sources: set[Effect]) -> bool:
        if isinstance(earlier, Store) and isinstance(anchor, Store):
            first, second = self._arrays[earlier.array], self._arrays[anchor.array]
            parts_of_one = first is second and earlier.subscripts[:-1] == anchor.subscripts[:-1]
            scalars = not first.extents and not second.extents and first.scope == second.scope
            if not (scalars or (parts_of_one and earlier.line == anchor.line)):
                return False
        elif not isinstance(earlier, Trap):
            return False
        return not sources.isdisjoint(self._sources([earlier]))

    def _add_statement(
        self, anchors: list[Effect], context: Context, loops: tuple[Loop, ...], position: tuple[int, ...]
    ) -> None:
        effects = sorted({*anchors, *self._sources(anchors)}, key=self._order.__getitem__)
        common = tuple(
            term for term in anchors[0].guard if self._is_convex(term) and all(term in a.guard for a in anchors)
        )
        context = context.within(common, self._affine)
        name = f"S{len(self.statements)}"
        domain = self._affine.set(context.depth, context.constraints, name).coalesce()
        if domain.is_empty():
            return
        body = tuple(replace(e, guard=tuple(term for term in e.guard if term not in common)) for e in effects)
        accesses = tuple(self._access(name, effect, where) for effect, where in _placed(body, context, self._affine))
        line = next((anchor.line for anchor in anchors if isinstance(anchor, Store)), anchors[0].line)
        statement = Statement(name, line, loops, position, domain, body, accesses)
        self.statements.append(_with_reductions(statement, self._arrays, self._assumer.may_assume(KEPT_OPAQUE)))

    def _is_convex(self, term: Expr) -> bool:
        """Other affine conditions stay in the body, where they cost a test instead of a copy of the loops."""
        text = self._affine.condition(term)
        return bool(text) and not any(word in str(text) for word in (" or ", "!=", " mod ", "floor("))

    def _access(self, statement: str, effect: Load | Store, context: Context) -> Access:
        access = _access(statement, effect, context, self._affine)
        if effect.array not in self._written or all(map(self._affine.value, effect.subscripts)):
            return access
        return replace(access, digits=self._digits(statement, effect, context))

    def _digits(self, statement: str, effect: Load | Store, context: Context) -> isl.Map | None:
        """Read `A[i * n + j]` as `A[i, j]`, assuming that `0 <= j < n`.

        That tells nothing about a nest that only reads what has been stored with other strides.
        """
        forms = [strided.split(subscript) for subscript in effect.subscripts]
        strides = tuple(form and form.strides for form in forms)
        if isinstance(effect, Store):
            self._stored_with.setdefault(effect.array, set()).add(strides)
        elif effect.array not in self._written_here and strides not in self._stored_with.get(effect.array, {strides}):
            return None
        reason = f"the rows of the flattened `{self._arrays[effect.array].name}` overlap"
        layout: list[object] = [effect.array]
        values: list[Expr] = []
        for subscript, form in zip(effect.subscripts, forms, strict=True):
            if form and (radices := form.radices()) and all(map(self._affine.value, form.digits)):
                for digit, radix in zip(form.digits, radices, strict=False):
                    in_range = (digit >= 0) & (digit < maximum(radix, ZERO - radix))
                    if not self._assumer.assume(in_range, context, reason, effect.line):
                        return None
                layout.append((form.base, form.strides))
                values += form.digits
            else:
                layout.append(None)
                values.append(subscript)
        if len(values) == len(effect.subscripts):
            return None
        space = self._affine.identifier(tuple(layout), f"{effect.array}_digits")
        return self._affine.map(statement, context.depth, space, values, context.constraints)
