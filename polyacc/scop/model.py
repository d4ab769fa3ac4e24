"""The polyhedral model of a region."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import islpy as isl

from .affine import Affine, both, dimensions, loop_index
from .effects import Effect, Load, Rewrite, Store, accesses, map_accesses, rewrite_one
from .expr import Expr
from .from_isl import FromIsl
from .interface import Assumption, Buffer, Interface
from .reductions import Reduction

Move = Callable[[Any], Any]
"""From a load to a load, and from a store to a store."""


@dataclass(frozen=True)
class Array:
    """A buffer of the caller, an output scalar, or else a temporary that ends with the region."""

    name: str
    """What the user calls it."""
    type: str
    extents: tuple[Expr, ...] = ()
    """With a last one of 2 for the parts of a complex element."""
    scope: int = 0
    """A temporary is private to an iteration of this many loops. Their indices are its first subscripts."""
    buffer: Buffer | None = None
    output: int | None = None
    aliases: tuple[str, ...] = ()
    """The other arguments that this variant takes for the same array."""
    written_as: tuple[tuple[int, str], ...] = ()
    """The lines that write to it by one of those names."""

    @property
    def temporary(self) -> bool:
        return self.buffer is None and self.output is None

    @property
    def is_aligned(self) -> bool:
        """If not, no update of it can be atomic."""
        return not (self.buffer and self.buffer.alignment)

    @property
    def contiguous_axis(self) -> int:
        if self.buffer and self.buffer.layout == "F":
            return 0
        return (self.buffer.rank if self.buffer else self.scope + len(self.extents)) - 1


@dataclass(frozen=True)
class Loop:
    """A loop as the user wrote it. One that stands for a slice has no name."""

    name: str
    line: int
    is_promised: bool = False
    owns: frozenset[str] = frozenset()
    joins: int = 0
    until: str = ""
    """These four as in `For`."""


@dataclass(frozen=True, eq=False)
class Access:
    effect: Load | Store
    relation: isl.Map
    """From instances to the elements that they may touch."""
    exact: bool
    """Whether they touch all of those elements, whatever the data."""
    reduction: Reduction | None = None
    digits: isl.Map | None = None
    """For a subscript with run-time strides, the relation to its digits. Two accesses whose digits
    lie in one space touch the same element exactly if their digits are the same."""

    @property
    def array(self) -> str:
        return self.effect.array

    @property
    def writes(self) -> bool:
        return isinstance(self.effect, Store)


@dataclass(frozen=True, eq=False)
class Statement:
    name: str
    line: int
    loops: tuple[Loop, ...]
    position: tuple[int, ...]
    """Its place in the source: among the outermost statements, then in the body of each loop."""
    domain: isl.Set
    body: tuple[Effect, ...]
    accesses: tuple[Access, ...]
    reductions: tuple[Reduction, ...] = ()

    @property
    def depth(self) -> int:
        return len(self.loops)

    @property
    def until(self) -> str:
        """The flag of the convergence loop around it, if there is one. Any of its instances may then be left out."""
        return self.loops[0].until if self.loops else ""

    @property
    def stores(self) -> list[Access]:
        return [access for access in self.accesses if access.writes]

    def accesses_to(self, array: str) -> list[Access]:
        return [access for access in self.accesses if access.array == array]

    @staticmethod
    def copying(
        domain: isl.Set, loops: tuple[Loop, ...], position: tuple[int, ...], load: Load, target: str, rank: int
    ) -> Statement:
        """`target[the last rank indices] = load`, whose subscripts are all the indices."""
        name, depth = domain.get_tuple_name(), len(loops)
        store = Store((), load.line, target, load.subscripts[depth - rank :], load.result)

        def access(effect: Load | Store) -> Access:
            cell = f"{effect.array}[{', '.join(map(str, effect.subscripts))}]"
            return Access(
                effect, isl.Map(f"{{ {name}[{dimensions(depth)}] -> {cell} }}").intersect_domain(domain), True
            )

        return Statement(name, load.line, loops, position, domain, (load, store), (access(load), access(store)))

    def line_of(self, access: Access) -> int:
        """The load of a carried scalar has the line of its loop, which would mislead."""
        is_loops = not access.writes and any(loop.line == access.effect.line for loop in self.loops)
        return self.line if is_loops else access.effect.line

    def restricted(self, domain: isl.Set, name: str) -> Statement:
        """Some of the instances, as a statement of their own."""

        def part(relation: isl.Map) -> isl.Map:
            return relation.intersect_domain(domain).set_tuple_name(isl.dim_type.in_, name)

        accesses = (replace(a, relation=part(a.relation), digits=a.digits and part(a.digits)) for a in self.accesses)
        return replace(self, name=name, domain=domain.set_tuple_name(name), accesses=tuple(accesses))

    def rewritten(self, change: Rewrite) -> Statement:
        """With `change` applied to every expression. The domain and the relations stay as they are."""
        return self._mapped(lambda effect: rewrite_one(effect, change), (rewrite_one(e, change) for e in self.body))

    def redirected(self, move: Move, relation: Callable[[Access], isl.Map]) -> Statement:
        """With some loads and stores moved to other arrays. `relation` is asked for the accesses of those."""
        moved = self._mapped(move, map_accesses(self.body, lambda effect: [move(effect)]))
        accesses = (
            new if new.array == old.array else replace(new, relation=relation(old), digits=None)
            for old, new in zip(self.accesses, moved.accesses, strict=True)
        )
        return replace(moved, accesses=tuple(accesses))

    def _mapped(self, change: Move, effects: Iterable[Effect]) -> Statement:
        """`effects` are the body after `change`. The accesses and the reductions follow them."""
        body = tuple(effects)
        new = dict(zip(accesses(self.body), accesses(body), strict=True))
        reductions = {
            r: replace(r, updates=tuple(map(change, r.updates)), replaces=tuple(new[e] for e in r.replaces))
            for r in self.reductions
        }
        moved = (
            replace(a, effect=new[a.effect], reduction=a.reduction and reductions[a.reduction]) for a in self.accesses
        )
        return replace(self, body=body, accesses=tuple(moved), reductions=tuple(reductions.values()))

    def shared_loops(self, other: Statement) -> int:
        differing = (k for k, (a, b) in enumerate(zip(self.position, other.position, strict=False)) if a != b)
        return next(differing, self.depth)


def arrays_of(statements: Iterable[Statement]) -> list[str]:
    """In the order of their first use."""
    return list(dict.fromkeys(access.array for statement in statements for access in statement.accesses))


def accesses_to(statements: Iterable[Statement], array: str) -> list[Access]:
    return [access for statement in statements for access in statement.accesses_to(array)]


def users_of(statements: Iterable[Statement], array: str) -> list[Statement]:
    return [statement for statement in statements if statement.accesses_to(array)]


@dataclass(frozen=True, eq=False)
class Scop:
    function: str
    interface: Interface
    parameters: Mapping[str, Expr]
    arrays: Mapping[str, Array]
    statements: tuple[Statement, ...]
    """In program order."""
    assumptions: tuple[Assumption, ...]
    outputs: tuple[Expr | None, ...]
    """The value of each output that follows from the inputs alone. The others are arrays."""
    dropped: frozenset[str]
    """Those of the variant that this is the model of."""
    context: isl.Set | None = None
    """Parameter values outside this set break an assumption, so their dependences do not count."""

    @cached_property
    def written(self) -> frozenset[str]:
        return frozenset(access.array for s in self.statements for access in s.accesses if access.writes)

    def elements(self, name: str) -> isl.Set:
        """All those of an array, in any iteration of the loops to which it is private."""
        affine, array = Affine(parameters=self.parameters), self.arrays[name]
        axes = enumerate(array.extents, array.scope)
        box = (affine.constraints([loop_index(k) >= 0, loop_index(k) < extent]) for k, extent in axes)
        return affine.set(array.scope + len(array.extents), both(*box), name)

    def assuming(self, excluded: isl.Set, reason: str, line: int, key: str) -> Scop:
        """Without the dependences that only some sizes have. A call with those needs a variant that drops the key."""
        context = excluded.complement().intersect(self.context) if self.context else excluded.complement()
        assumption = Assumption(self.from_isl.condition(excluded), reason, line, key)
        return replace(self, assumptions=(*self.assumptions, assumption), context=context.coalesce())

    def with_statements(self, statements: Iterable[Statement]) -> Scop:
        """Without the temporaries that these no longer use."""
        kept = tuple(sorted(statements, key=lambda statement: statement.position))
        used = arrays_of(kept)
        arrays = {name: array for name, array in self.arrays.items() if name in used or not array.temporary}
        return replace(self, arrays=arrays, statements=kept)

    @property
    def from_isl(self) -> FromIsl:
        return FromIsl(self.parameters)
