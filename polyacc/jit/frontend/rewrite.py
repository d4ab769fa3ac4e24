"""Put a function's regions into its numba IR."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

from numba.core import ir, types

from ..call.regions import Region
from .cfg import new_label, retarget
from .finder import Candidate
from .lowering.scalars import Code

TEMPORARY = "$polyacc."
"""How the names of our own variables begin."""
_numbers = itertools.count()


def is_step(value: object) -> bool:
    """Whether the value of an assignment is the run of a region."""
    return isinstance(value, ir.Expr) and value.op == "polyacc.region"


class Rewriter:
    def __init__(self, code: Code) -> None:
        self._code, self._blocks = code, code.blocks
        first = self._blocks[min(self._blocks)]
        self._scope, self._loc = first.scope, first.loc
        self._exits: dict[int, int] = {}
        """The guard that has taken the place of each region's first block."""

    def _new_block(self, *statements: Any) -> int:
        label = new_label(self._blocks)
        self._blocks[label] = ir.Block(self._scope, self._loc)
        self._blocks[label].body = [*statements]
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
        result = self._temporary(types.Tuple([types.boolean, *(typemap[name] for name in found.outputs)]))
        ran = self._temporary(types.boolean)
        taken = self._new_block(
            *(self._item(self._variable(name), result, k) for k, name in enumerate(found.outputs, 1)),
            *self._copies(found.aliases),
            ir.Jump(self._exits.get(piece.exit, piece.exit), self._loc),
        )
        guard = self._new_block(
            *(self._assign(variable, ir.Global("constant", value, self._loc)) for variable, value in constants),
            self._assign(result, ir.Expr("polyacc.region", self._loc, args=arguments, region=Opaque(region))),
            self._item(ran, result, 0),
            ir.Branch(ran, taken, piece.entry, self._loc),
        )
        self._redirect(piece.entry, guard, others)
        self._exits[piece.entry] = guard

    def _copies(self, sources: dict[str, str]) -> list[Any]:
        """Assign all the variables at once."""
        kept = {source: self._temporary(self._code.typemap[source]) for source in sources.values()}
        saving = [self._assign(copy, self._variable(source)) for source, copy in kept.items()]
        return saving + [self._assign(self._variable(name), kept[source]) for name, source in sources.items()]


class Opaque:
    """Keeps numba from looking inside an attribute of an expression, or copying it."""

    def __init__(self, region: Region) -> None:
        self.region = region

    def __deepcopy__(self, memo: object) -> Opaque:
        return self
