"""Find the regions of a function: the longest runs of statements that can be modelled."""

from __future__ import annotations

import operator
import traceback
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import dropwhile
from typing import Any

from numba import pndindex, prange
from numba.core import ir, ir_utils, types
from numba.parfors.parfor import internal_prange

from ... import timing
from ...pipeline import model
from ...scop.interface import Variant
from ...scop.model import Scop
from ...scop.rejection import Rejection, Unsupported
from ..call.shape_eval import Sources
from .cfg import Piece, Structure
from .lowering.blocks import STORES, SUBSCRIPTS, assignments_behind, copied_variable, op_of
from .lowering.region import Lowered, is_passable, lower_region
from .lowering.scalars import Code, is_phantom, is_plain
from .lowering.variables import describe, user_name


@dataclass(frozen=True, eq=False)
class Candidate:
    piece: Piece
    lowered: Lowered
    scop: Scop
    outputs: tuple[str, ...]
    """The plain variables that it defines for later code."""
    aliases: dict[str, str]
    """The array variables that it defines for later code, each as another name for one of its inputs."""

    @property
    def has_loops(self) -> bool:
        return any(statement.loops for statement in self.scop.statements)

    @property
    def sources(self) -> Sources:
        variables = tuple((name, user_name(name) or "") for name in self.lowered.inputs)
        return Sources(variables, tuple(value.shape for value, _ in self.lowered.constants))


@dataclass
class Finder:
    code: Code
    keep_scalar_code: bool
    """Whether to model loop-free code that touches arrays, which lets the arrays stay on a device around it."""
    by_hand: bool = False
    """Whether the user gives a schedule, so that sequential loops are of interest too."""
    regions: list[Candidate] = field(default_factory=list)
    rejections: list[Rejection] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.structure = Structure(self.code.blocks, self.code.typemap)
        _relocate_inlined(self.code.blocks, self.structure.flow.order)
        self._refused_statements: list[Rejection] = []
        self._definitions = ir_utils.build_definitions(self.code.blocks)

    def run(self) -> None:
        self._search(frozenset(self.code.blocks), min(self.code.blocks), None)
        if self.code.context.auto_parallel.prange:
            self._keep_pranges()
        self.regions.sort(key=lambda found: found.lowered.source.line)
        if not self.regions and not self.rejections:  # beside loops, these are only set-up that nobody asks about
            self.rejections = self._refused_statements

    def _keep_pranges(self) -> None:
        """A `prange` that is in no region gets numba's threads, and all that is inside it goes with it."""
        offloaded = {label for found in self.regions for label in found.piece.blocks}
        for header, loop in self.structure.flow.loops.items():
            exits = {target for label in loop for target in self.structure.flow.successors[label]} - loop
            if header not in offloaded and len(exits) == 1 and self._is_prange(header):
                self.regions = [found for found in self.regions if found.piece.entry not in loop]
                line = next(self.code.blocks[header].find_exprs("iternext")).loc.line
                self.rejections = [
                    replace(each, reason=f"{each.reason}; as a `prange`, it is left to numba's threads")
                    if each.line == line
                    else each
                    for each in self.rejections
                ]

    def _is_prange(self, header: int) -> bool:
        value: Any = next(self.code.blocks[header].find_exprs("iternext"), None)
        while isinstance(value, ir.Var) or op_of(value) in ("iternext", "getiter"):
            definitions = self._definitions[(value if isinstance(value, ir.Var) else value.value).name]
            value = definitions[0] if len(definitions) == 1 else None
        callee = self.code.typemap[value.func.name] if op_of(value) == "call" else None
        return getattr(callee, "typing_key", None) in (prange, internal_prange, pndindex)

    def _search(self, within: frozenset[int], first: int, explained: int | None) -> None:
        """Look among the blocks `within`. The loop with the header `explained` already has its rejection."""
        covered: set[int] = set()
        for chain in self.structure.chains(within, first):
            covered.update(*(piece.blocks for piece in chain))
            self._take(list(dropwhile(self._takes_argument, chain)), explained)
        for header in self.structure.flow.loops:
            if header in within and header not in covered and header != explained:
                line = self._line([header])
                self.rejections.append(Rejection(line, "the loop can end early, by `return` or `break`"))

    def _take(self, chain: list[Piece], explained: int | None) -> None:
        """Make one region of `chain`. Failing that, try before, at and after the piece that is in the way."""
        todo = [chain]
        while todo:
            chain = todo.pop()
            while chain and not self._touches_arrays(chain[-1]) and not self._has_work(chain[-1]):
                chain = chain[:-1]
            if not any(map(self._has_work, chain)) and not (chain and self._is_worth_keeping(chain)):
                continue
            try:
                self.regions.append(self._model(chain))
                continue
            except Unsupported as refusal:
                rejection = Rejection(refusal.line, refusal.reason)
            except Exception:
                rejection = Rejection.of_bug(self._line(chain[-1].blocks), traceback.format_exc())
            if len(chain) == 1:
                self._descend(chain[0], rejection, explained)
            else:
                lines = [
                    {statement.loc.line for statement in self.structure.statements(piece.blocks) if is_own(statement)}
                    for piece in chain
                ]
                k = next((k for k, found in enumerate(lines) if rejection.line in found), len(chain) // 2)
                todo += [chain[k + 1 :], chain[k : k + 1], chain[:k]]

    def _descend(self, piece: Piece, rejection: Rejection, explained: int | None) -> None:
        loops = self.structure.loops(piece)
        if (loops and loops[0] != explained) or rejection.bug:
            self.rejections.append(rejection.about(self._line(piece.blocks)))
        elif not loops:
            self._refused_statements.append(rejection.about(self._line(piece.blocks)))
        if len(piece.blocks) > 1:
            self._search(piece.blocks, piece.entry, loops[0] if loops else None)

    def _line(self, labels: Iterable[int]) -> int:
        statements = list(self.structure.statements(labels))
        return int(next(filter(is_own, statements), statements[0]).loc.line or 0)

    def _types(self, piece: Piece) -> Iterator[tuple[Any, list[Any]]]:
        for statement in self.structure.statements(piece.blocks):
            yield statement, [self.code.typemap[variable.name] for variable in statement.list_vars()]

    def _takes_argument(self, piece: Piece) -> bool:
        """Whether it only gives a parameter its value, which no region can do."""
        statements = [each for each in self.structure.statements(piece.blocks) if not isinstance(each, ir.Jump)]
        return bool(statements) and all(isinstance(getattr(each, "value", None), ir.Arg) for each in statements)

    def _touches_arrays(self, piece: Piece) -> bool:
        return any(
            isinstance(statement, STORES) or op_of(statement) in SUBSCRIPTS
            for statement, kinds in self._types(piece)
            if any(isinstance(kind, types.Array) for kind in kinds)
        )

    def _has_work(self, piece: Piece) -> bool:
        """Whether it has a loop, or something that may stand for one."""
        for statement, kinds in self._types(piece):
            arrays = sum(isinstance(kind, types.Array) for kind in kinds)
            if isinstance(statement, STORES):
                target, index = self.code.typemap[statement.target.name], self.code.calltypes[statement].args[1]
                subscripts = index if isinstance(index, types.BaseTuple) else [index]
                fixed = sum(isinstance(subscript, types.Integer) for subscript in subscripts)
                if isinstance(target, types.Array) and fixed < target.ndim:
                    return True
            elif op_of(statement) in ("arrayexpr", "inplace_binop", "binop") and arrays:
                return True
            elif op_of(statement) == "call":
                callee = self.code.typemap[statement.value.func.name]
                given = [self.code.typemap[arg.name] for arg in statement.value.args] + [getattr(callee, "this", None)]
                name = getattr(getattr(callee, "typing_key", None), "__name__", "")
                uses_only_shape = name == "len" or name.endswith("_like")
                if not uses_only_shape and any(isinstance(kind, types.Array) for kind in given):
                    return True
        return bool(self.structure.loops(piece))

    def _is_worth_keeping(self, chain: list[Piece]) -> bool:
        return self.keep_scalar_code and any(chain[0].entry in loop for loop in self.structure.flow.loops.values())

    def _model(self, chain: list[Piece]) -> Candidate:
        whole = reduce(operator.add, chain)
        statements = list(self.structure.statements(whole.blocks))
        defined = {s.target.name for s in statements if isinstance(s, ir.Assign)}
        mentioned = {variable.name for s in statements for variable in s.list_vars()}
        inputs = sorted(self.structure.live[whole.entry] & mentioned)
        escaping = sorted(n for n in self.structure.live[whole.exit] & defined if not is_phantom(self.code.typemap[n]))
        outputs = tuple(name for name in escaping if is_plain(self.code.typemap[name]))
        aliases = {name: self._origin(name, statements, inputs) for name in escaping if name not in outputs}
        constants = {name: value for name in inputs if (value := self._constant(name)) is not None}
        line = self._line(next(filter(self._has_work, chain), chain[0]).blocks)
        with timing.stage(f"region at line {line}"):
            with timing.stage("lowering"):
                lowered = lower_region(self.code, line, whole.entry, whole.blocks, inputs, outputs, constants)
            scop = model(lowered.source, Variant(), self.code.exact, by_hand=self.by_hand)
        return Candidate(whole, lowered, scop, outputs, aliases)

    def _constant(self, name: str) -> Any:
        """The value that a variable always has, if it is plain or a list that is only ever read. Else None."""
        (first, *others), type = self._definitions[name] or [None], self.code.typemap[name]
        if others:
            return None
        if is_plain(type):
            return first.value if isinstance(first, ir.Const | ir.Global | ir.FreeVar) else None
        if not isinstance(type, types.List) or op_of(first) != "build_list" or not self._is_only_read(name):
            return None
        items = [self._constant(item.name) for item in first.items]
        return items if items and None not in items and is_plain(type.dtype) else None

    def _is_only_read(self, name: str) -> bool:
        return all(
            op_of(statement) in ("build_list", "getitem", "static_getitem", "getiter")
            and (op_of(statement) != "build_list" or statement.target.name == name)
            for block in self.code.blocks.values()
            for statement in block.body
            if any(variable.name == name for variable in statement.list_vars())
        )

    def _origin(self, name: str, statements: list[Any], inputs: list[str]) -> str:
        """The input that the array variable `name` is a new name for. No other array can leave a region."""
        behind, label, type = list(assignments_behind(name, statements)), user_name(name), self.code.typemap[name]
        if made := next((each for each in behind if not copied_variable(each)), None):
            if not is_passable(type):
                raise Unsupported(f"`{label}` is {describe(type)}, which a kernel cannot return", made.loc.line)
            raise Unsupported(f"`{label or 'a value'}` is made here and used afterwards", made.loc.line)
        origins = set(inputs) & {name, *map(copied_variable, behind)}
        if len(origins) != 1:
            line = next((each.loc.line for each in behind if is_own(each)), 0)
            raise Unsupported(f"`{label}` is not always the same array", line)
        return origins.pop()


def _relocate_inlined(blocks: dict[int, Any], order: Sequence[int]) -> None:
    """Lines are those of one file. What numba has inlined from another gets the line of its call."""
    here = blocks[order[0]].loc
    for statement in (statement for label in order for statement in blocks[label].body):
        if statement.loc.filename != here.filename:
            statement.loc = here
        elif is_own(statement):
            here = statement.loc


def is_own(statement: Any) -> bool:
    """Whether its line can be trusted. Jumps and the copies that replace phis borrow theirs."""
    return not isinstance(statement, ir.Jump) and not (
        isinstance(statement, ir.Assign) and isinstance(statement.value, ir.Var) and not statement.value.is_temp
    )
