"""Put a function's regions and scopes into its numba IR."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from numba.core import ir, types

from ..call.specialization import Region
from .cfg import Structure, new_label, retarget
from .finder import Candidate
from .lowering.scalars import Code
from .residency import Scope
from .touches import Site

TEMPORARY = "$polyacc."
"""How the names of our own variables begin."""
_numbers = itertools.count()


def is_step(value: object) -> bool:
    """Whether the value of an assignment is one of the expressions that are added here."""
    return isinstance(value, ir.Expr) and value.op.startswith("polyacc.")


class Rewriter:
    def __init__(self, code: Code, structure: Structure, scopes: Sequence[Scope]) -> None:
        self._code, self._blocks, self._live = code, code.blocks, structure.live
        first = self._blocks[min(self._blocks)]
        self._scope, self._loc = first.scope, first.loc
        self._scopes = {scope: (set(scope.blocks), self._new_block()) for scope in scopes}
        """The blocks of each scope, and the one that restarts it."""
        self._exits: dict[int, int] = {}
        """The guard that has taken the place of each region's first block."""
        self._entries = {scope: scope.entry for scope in scopes}

    def _new_block(self, *statements: Any) -> int:
        label = new_label(self._blocks)
        self._blocks[label] = ir.Block(self._scope, self._loc)
        self._blocks[label].body = [*statements] or [ir.Jump(label, self._loc)]
        return label

    def _variable(self, name: str) -> Any:
        return ir.Var(self._scope, name, self._loc)

    def _temporary(self, type: Any) -> Any:
        self._code.typemap[name := f"{TEMPORARY}{next(_numbers)}"] = type
        return self._variable(name)

    def _assign(self, target: Any, value: Any) -> Any:
        return ir.Assign(value, target, self._loc)

    def _item(self, target: Any, result: Any, position: int) -> Any:
        return self._assign(target, ir.Expr.static_getitem(result, position, None, self._loc))

    def _redirect(self, old: int, new: int, sources: Iterable[int]) -> None:
        for label in sources:
            retarget(self._blocks[label], old, new)

    def guard(self, found: Candidate, region: Region) -> None:
        """
        loops   ->   if run_region(inputs): take its outputs
                     else: loops
        """
        typemap, piece = self._code.typemap, found.piece
        self._loc = self._blocks[piece.entry].body[0].loc
        others = set(self._blocks) - piece.blocks
        constants = [(self._temporary(type), value) for value, type in found.lowered.constants]
        arguments = [*map(self._variable, found.lowered.inputs), *(variable for variable, _ in constants)]
        result = self._temporary(
            types.Tuple([types.boolean, types.boolean, *(typemap[name] for name in found.outputs)])
        )
        ran, replay = self._temporary(types.boolean), self._temporary(types.boolean)
        taken = self._new_block(
            *(self._item(self._variable(name), result, k) for k, name in enumerate(found.outputs, 2)),
            *self._copies(found.aliases),
            ir.Jump(self._exits.get(piece.exit, piece.exit), self._loc),
        )
        scope = next((scope for scope in self._scopes if piece.entry in scope.blocks), None)
        declined = piece.entry
        if scope:
            members, restart = self._scopes[scope]
            declined = self._new_block(
                self._item(replay, result, 1), ir.Branch(replay, restart, piece.entry, self._loc)
            )
        guard = self._new_block(
            *(self._assign(variable, ir.Global("constant", value, self._loc)) for variable, value in constants),
            self._assign(result, ir.Expr("polyacc.region", self._loc, args=arguments, region=Opaque(region))),
            self._item(ran, result, 0),
            ir.Branch(ran, taken, declined, self._loc),
        )
        self._redirect(piece.entry, guard, others)
        self._exits[piece.entry] = guard
        if scope:
            members.update((taken, declined, guard))
            self._entries[scope] = guard if self._entries[scope] == piece.entry else self._entries[scope]

    def _copies(self, sources: dict[str, str]) -> list[Any]:
        """Assign all the variables at once."""
        kept = {source: self._temporary(self._code.typemap[source]) for source in sources.values()}
        saving = [self._assign(copy, self._variable(source)) for source, copy in kept.items()]
        return saving + [self._assign(self._variable(name), kept[source]) for name, source in sources.items()]

    def defer(self, scope: Scope) -> None:
        """
        scope   ->   save variables; defer
                     again: scope; if not commit(): restore variables; goto again
        """
        (members, restart), entry = self._scopes[scope], self._entries[scope]
        assigned = {s.target.name for label in scope.blocks for s in self._blocks[label].find_insts(ir.Assign)}
        saved = {name: self._temporary(self._code.typemap[name]) for name in sorted(self._live[scope.entry] & assigned)}
        others = set(self._blocks) - members
        start = self._new_block(
            *(self._assign(copy, self._variable(name)) for name, copy in saved.items()),
            self._assign(self._temporary(types.boolean), ir.Expr("polyacc.defer", self._loc)),
            ir.Jump(entry, self._loc),
        )
        self._redirect(entry, start, others)
        restoring = [self._assign(self._variable(name), copy) for name, copy in saved.items()]
        self._blocks[restart].body = [*restoring, ir.Jump(entry, self._loc)]
        exits = {target for label in members for target in self._blocks[label].terminator.get_targets()}
        for target in sorted(exits - members - {restart}):
            done = self._temporary(types.boolean)
            commit = self._new_block(
                self._assign(done, ir.Expr("polyacc.commit", self._loc)), ir.Branch(done, target, restart, self._loc)
            )
            self._redirect(target, commit, members)

    def touch(self, site: Site, number: int) -> None:
        """
        host code   ->   touch(number); host code
        """
        body = self._blocks[site.entry].body
        self._loc = body[0].loc
        touch = self._assign(self._temporary(types.boolean), ir.Expr("polyacc.touch", self._loc, number=number))
        if site.entry == min(self._blocks):
            body.insert(0, touch)
        else:
            others = set(self._blocks) - site.blocks
            self._redirect(site.entry, self._new_block(touch, ir.Jump(site.entry, self._loc)), others)


class Opaque:
    """Keeps numba from looking inside an attribute of an expression, or copying it."""

    def __init__(self, region: Region) -> None:
        self.region = region

    def __deepcopy__(self, memo: object) -> Opaque:
        return self
