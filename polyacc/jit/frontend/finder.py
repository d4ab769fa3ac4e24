"""Find the regions of a function: the longest runs of statements that can be modelled."""

from __future__ import annotations

import operator
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import combinations, dropwhile, groupby
from typing import Any

from numba.core import ir, ir_utils, types

from ... import timing
from ...pipeline import model
from ...ppcg.passes.early_reject import reject_ordered_reads
from ...ppcg.scheduling.reorder_policy import ReorderPolicy
from ...scop.convergence import as_expected
from ...scop.expr import Expr
from ...scop.interface import Buffer, Variant
from ...scop.model import Scop
from ...scop.reader import new_shapes
from ...scop.rejection import BeginsAnew, Rejection, Unsupported
from ..call.shape_eval import Sources
from .cfg import Piece, Structure, pending_temporaries
from .draw_patterns import Revelations
from .lowering.blocks import (
    FITS,
    STORES,
    SUBSCRIPTS,
    assignments_behind,
    copied_variable,
    is_in_try,
    is_own,
    loop_line,
    loops_without,
    op_of,
)
from .lowering.escapes import can_leave
from .lowering.lists import is_growable
from .lowering.pranges import threaded_loops
from .lowering.region import Lowered, lower_region
from .lowering.scalars import Code, is_phantom, is_plain
from .lowering.variables import describe, user_name
from .room import first_room
from .stretching import in_stretches
from .workload import Work, Workload

_IN_TRY = "it is in a `try`. Move it into a function of its own, and call that in the `try`"
_ENDS_FUNCTION = "it is in an expression that branches on its way to a `return`. Assign it to a variable first"


@dataclass(frozen=True, eq=False)
class Candidate:
    piece: Piece
    lowered: Lowered
    scop: Scop
    outputs: tuple[str, ...]
    """The variables that it defines for later code."""
    aliases: dict[str, str]
    """Those others that are only new names for its inputs."""
    yields: dict[str, tuple[Expr, ...]]
    """The shapes of its new buffers."""
    only_makes: bool
    """Whether it does no more than `np.zeros` does, which counts as no loop, and is done only to save a copy."""
    own_scop: Scop | None = None
    """The model to estimate by: without the making of random numbers, and with the usual steps until convergence."""
    is_stretch: bool = False
    """Whether it is a part of a loop, with a loop of the host around it."""

    @property
    def has_loops(self) -> bool:
        return not self.only_makes and any(statement.loops for statement in self.scop.statements)

    @property
    def lists(self) -> list[Buffer]:
        """The elements of the lists of arrays that it uses."""
        return [buffer for buffer in self.scop.interface.buffers if buffer.rows]

    @property
    def sources(self) -> Sources:
        constants = tuple(value.shape for value, _ in self.lowered.constants)
        lowered = self.lowered
        return Sources(lowered.inputs, constants, lowered.members, self.yields, lowered.wholes, lowered.derived)


@dataclass
class Finder:
    code: Code
    keep_scalar_code: bool
    """Whether to model loop-free code that touches arrays, which lets the arrays stay on a device around it."""
    by_hand: bool = False
    """Whether the user gives a schedule. That is for the loops as written, sequential ones too, so none yields."""
    keeps_blas: bool = False
    """Whether a product of matrices is a region by itself, so that BLAS can have it while the rest gets threads."""
    regions: list[Candidate] = field(default_factory=list)
    rejections: list[Rejection] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._read_blocks()
        _relocate_inlined(self.code.blocks, self.structure.flow.order)
        self.refused: dict[int, Rejection] = {}
        """Why each line that is in no loop's way is in no region."""
        self._refusals: dict[int, Unsupported] = {}
        self._work = Workload(self.code)

    def run(self) -> None:
        self._search(frozenset(self.code.blocks), min(self.code.blocks), None)
        if self.code.context.auto_parallel.prange:
            self._keep_pranges()
        self.regions.sort(key=lambda found: found.lowered.source.line)

    def add_generators(self) -> None:
        """Model the regions that draw from a stream again, with the code that makes their numbers."""
        for k, found in enumerate(self.regions):
            if any(each.is_stream for each in found.lowered.drawings):
                own = self._stretch(found.piece) or found
                complete = self._model([own.piece], generates=True)
                self.regions[k] = replace(complete, own_scop=own.scop, is_stretch=own is not found)

    def _stretch(self, whole: Piece) -> Candidate | None:
        """A stretch may have any range. If the loop is a region only thanks to its own, it is left whole."""
        blocks = self.code.blocks
        before = {label: block.copy() for label, block in blocks.items()}
        if not (piece := in_stretches(self.code, self.structure, whole)):
            return None
        self._read_blocks()
        with suppress(Unsupported):
            return self._model([piece])
        blocks.clear()
        blocks.update(before)
        self._read_blocks()
        return None

    def _read_blocks(self) -> None:
        self.structure = Structure(self.code.blocks, self.code.typemap)
        self._definitions = ir_utils.build_definitions(self.code.blocks)

    def host_statements(self) -> Iterator[Any]:
        offloaded = {label for found in self.regions for label in found.piece.blocks}
        return self.structure.statements(set(self.structure.flow.order) - offloaded)

    def left_to_host(self, regions: Sequence[Candidate]) -> list[Rejection]:
        """The loops that are in none of these regions, and the other statements that work on whole arrays."""
        flow, offloaded = self.structure.flow, {label for found in regions for label in found.piece.blocks}
        explained = offloaded.union(self.structure.raising, *loops_without(flow, offloaded).values())
        reasons = {
            statement.loc.line or 0: _IN_TRY if is_in_try(self.code.blocks[label]) else _ENDS_FUNCTION
            for label in set(flow.order) - explained
            for statement in self.code.blocks[label].body
            if self._work.of(statement) is Work.HEAVY
        }
        known = {rejection.line for rejection in self.rejections}
        statements = (self.refused.get(line) or Rejection(line, reasons[line]) for line in reasons.keys() - known)
        found = [*self.rejections, *(replace(each, is_loop=False) for each in statements)]
        return sorted(found, key=lambda rejection: rejection.line)

    def _keep_pranges(self) -> None:
        """A `prange` that is in no region gets numba's threads, and all that is inside it goes with it."""
        offloaded = {label for found in self.regions for label in found.piece.blocks}
        threaded = threaded_loops(self.code)
        for header, loop in self.structure.flow.loops.items():
            if header not in offloaded and header in threaded:
                self.regions = [found for found in self.regions if found.piece.entry not in loop]
                line = self._loop_line(header)
                self.rejections = [
                    replace(each, is_threaded=each.is_threaded or each.line == line) for each in self.rejections
                ]

    def _search(self, within: frozenset[int], first: int, explained: int | None) -> None:
        """Look among the blocks `within`. The loop with the header `explained` already has its rejection."""
        covered: set[int] = set()
        for chain in self.structure.chains(within, first):
            covered.update(*(piece.blocks for piece in chain))
            for _, part in groupby(dropwhile(self._takes_argument, chain), self._is_for_blas):
                for is_choice, run in groupby(part, self._chooses_trim):
                    if not is_choice:
                        self._take(list(run), explained)
                    for piece in run if is_choice else ():
                        self._search(piece.blocks, piece.entry, None)
        for header in self.structure.flow.loops:
            if header in within and header not in covered and header != explained:
                self.rejections.append(Rejection(self._loop_line(header), self._why_in_no_piece(header)))

    def _why_in_no_piece(self, header: int) -> str:
        if any(is_in_try(self.code.blocks[label]) for label in self.structure.flow.loops[header]):
            return _IN_TRY
        if pending_temporaries(self.structure.live[header], self.code.typemap):
            return "it is part of an expression, as in a comprehension. Give that a statement of its own"
        return "it has several ways out, by `return` or `break`. Leave it by one `break`, and decide afterwards"

    def _loop_line(self, header: int) -> int:
        return loop_line(self.code.blocks, self.structure.flow, header)

    def _chooses_trim(self, piece: Piece) -> bool:
        return any(self.code.blocks[piece.entry].find_exprs(FITS))

    def _take(self, chain: list[Piece], explained: int | None) -> None:
        """Make one region of `chain`. Failing that, try before, at and after the piece that is in the way."""
        todo = [chain]
        while todo:
            chain = todo.pop()
            while chain and not self._touches_arrays(chain[-1]) and not self._weight(chain[-1]):
                chain = chain[:-1]
            if not chain or not self._is_worth_trying(chain):
                continue
            try:
                found = self._model_once(chain)
                self.regions += [found] if found.scop.statements or not found.lowered.escapes else []
                if found.lists and not self.by_hand:
                    self._search_within(found.piece)
                continue
            except Unsupported as refusal:
                rejection, begins_anew = Rejection(refusal.line, refusal.reason), isinstance(refusal, BeginsAnew)
            except Exception:
                rejection = Rejection.of_bug(self._line(chain[-1].blocks), traceback.format_exc())
                begins_anew = False
            if len(chain) == 1:
                self._descend(chain[0], rejection, explained)
            else:
                lines = [self._lines(piece.blocks, only_own=True) for piece in chain]
                k = next((k for k, found in enumerate(lines) if rejection.line in found), len(chain) // 2)
                todo += [chain[k:], chain[:k]] if begins_anew and k else [chain[k + 1 :], chain[k : k + 1], chain[:k]]

    def _model_once(self, chain: list[Piece]) -> Candidate:
        """Python repeats the test of a `while` before the loop, so the search meets that loop up to three times."""
        whole = reduce(operator.add, chain)
        header, lines = next(iter(self.structure.loops(whole)), None), self._lines(whole.blocks, only_own=True)
        if header is None or any(self.code.blocks[header].find_exprs("iternext")):
            return self._model(chain)
        if len(lines) == 1 or lines != self._lines(self.structure.flow.loops[header], only_own=True):
            return self._model(chain)
        self._variables(whole)  # a refusal here is of this piece, and a smaller one around the loop may do
        if header not in self._refusals:
            try:
                return self._model(chain)
            except Unsupported as refusal:
                self._refusals[header] = refusal
        raise self._refusals[header]

    def _search_within(self, piece: Piece) -> None:
        """A loop over a few large arrays is better left to the host, with regions for each array. The call decides."""
        rejections, loops = list(self.rejections), self.structure.loops(piece)
        self._search(piece.blocks, piece.entry, loops[0] if loops else None)
        self.rejections = rejections

    def _descend(self, piece: Piece, rejection: Rejection, explained: int | None) -> None:
        """An `if` around loops is refused as a statement, since those loops may yet be regions."""
        header = self._own_loop(piece)
        if header is None:
            self.refused |= {line: rejection.about(line) for line in self._lines(piece.blocks)}
        if len(piece.blocks) > 1:
            self._search(piece.blocks, piece.entry, header)
        is_taken = any(header in found.piece.blocks for found in self.regions)  # as a `while` without its first test
        if (header not in (None, explained) and not is_taken) or rejection.bug:
            line = self._line(piece.blocks) if header is None else self._loop_line(header)
            self.rejections.append(rejection.about(line))

    def _own_loop(self, piece: Piece) -> int | None:
        """The header of the loop that begins in the first line of the piece."""
        loops, line = self.structure.flow.loops, self._line(piece.blocks)
        first = next(iter(self.structure.loops(piece)), None)
        return (
            first if first is not None and (piece.entry == first or line in self._lines(loops[first], True)) else None
        )

    def _lines(self, labels: Iterable[int], only_own: bool = False) -> set[int]:
        return {each.loc.line or 0 for each in self.structure.statements(labels) if is_own(each) or not only_own}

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

    def _is_for_blas(self, piece: Piece) -> bool:
        statements = self.structure.statements(piece.blocks) if self.keeps_blas else ()
        return any(map(self._work.multiplies_matrices, statements)) and not self.structure.loops(piece)

    def _weight(self, piece: Piece) -> Work:
        if self.structure.loops(piece):
            return Work.HEAVY
        weight = max(map(self._work.of, self.structure.statements(piece.blocks)))
        return Work.NONE if weight is Work.MAKING and self.by_hand else weight

    def _is_worth_trying(self, chain: list[Piece]) -> bool:
        weight, loops = max(map(self._weight, chain)), self.structure.flow.loops.values()
        if weight is Work.HEAVY or not self.keep_scalar_code:
            return weight is Work.HEAVY
        return weight is Work.MAKING or any(chain[0].entry in loop for loop in loops)

    def _variables(self, piece: Piece) -> tuple[list[str], dict[str, str | None]]:
        """Its inputs, and the variables that it defines for later code, each with its `_origin`."""
        statements = list(self.structure.statements(piece.blocks))
        defined = {s.target.name for s in statements if isinstance(s, ir.Assign)}
        mentioned = {variable.name for s in statements for variable in s.list_vars()}
        inputs = sorted(self.structure.live[piece.entry] & mentioned)
        escaping = sorted(n for n in self.structure.live[piece.exit] & defined if not is_phantom(self.code.typemap[n]))
        return inputs, {name: self._origin(name, statements, inputs) for name in escaping}

    def _model(self, chain: list[Piece], generates: bool = False) -> Candidate:
        whole = reduce(operator.add, chain)
        inputs, origins = self._variables(whole)
        aliases = {name: origin for name, origin in origins.items() if origin}
        outputs = tuple(name for name in origins if name not in aliases)
        constants = {name: value for name in inputs if (value := self._constant(name)) is not None}
        line = self._line(max(chain, key=self._weight).blocks)
        lists = None if self.by_hand else self._lists([name for name in inputs if name not in constants], line)
        with timing.stage(f"region at line {line}"):
            with timing.stage("lowering"):
                lower = partial(lower_region, self.code, line, whole.entry, whole.blocks, inputs, outputs, constants)
                draws = Revelations(lower(lists=lists, generates=generates))
                if draws.mixed:
                    draws = Revelations(lower(lists=lists, generates=generates, mixed=draws.mixed))
                lowered = draws.completed()
            if len(chain) > 1 and any(buffer.rows for buffer in lowered.source.interface.buffers):
                raise Unsupported("a statement that uses a list of arrays is a region by itself", line)
            if len(chain) > 1 and lowered.drawings:
                raise Unsupported(
                    "a statement that draws random numbers is a region by itself", lowered.drawings[0].line
                )
            scop = model(lowered.source, Variant(), self.code.exact, by_hand=self.by_hand)
            for drawing in (each for each in lowered.drawings if each.is_stream and not generates):
                reject_ordered_reads(scop, ReorderPolicy(self.code.exact), drawing.array, drawing.line)
            yields = new_shapes(lowered.source) if any(each.is_new for each in scop.interface.buffers) else {}
            yields |= {name: (first_room(scop, name), *yields[name][1:]) for name in lowered.needs}
        if lists and not any(statement.loops for statement in scop.statements):
            raise Unsupported(f"`{user_name(lists[0])}` is a list, and nothing else here is worth a kernel", line)
        found = Candidate(whole, lowered, scop, outputs, aliases, yields, max(map(self._weight, chain)) is Work.MAKING)
        if not (steps := next((each.loops[0] for each in scop.statements if each.until), None)):
            return found
        if lowered.drawings or lowered.needs or found.lists:
            raise Unsupported("how often this loop runs is not known before it starts", steps.line)
        return replace(found, own_scop=as_expected(scop))

    def _lists(self, inputs: Sequence[str], line: int) -> list[str]:
        """Those that a region could append to. The host extends one after another, so no two may be one list."""
        lists = [name for name in inputs if is_growable(self.code.typemap[name])]
        for pair in combinations(lists, 2):
            origins = {self._list_origin(name) for name in pair}
            if len({self.code.typemap[name] for name in pair}) == 1 and ("new" not in origins or "unknown" in origins):
                first, second = map(user_name, pair)
                raise Unsupported(f"`{first}` and `{second}` could be the same list", line)
        return lists

    def _list_origin(self, name: str) -> str:
        value, *others = self._definitions[name] or [None]
        callee = self.code.typemap[value.func.name] if op_of(value) == "call" else None
        is_typed = isinstance(callee, types.TypeRef) or "empty_list" in str(getattr(callee, "typing_key", ""))
        if not others and (op_of(value) == "build_list" or is_typed):
            return "new"
        return "argument" if not others and isinstance(value, ir.Arg) else "unknown"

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

    def _origin(self, name: str, statements: list[Any], inputs: list[str]) -> str | None:
        """The input that the variable `name` is a new name for, if it is no number and no array from the region."""
        behind, label, type = list(assignments_behind(name, statements)), user_name(name), self.code.typemap[name]
        if is_plain(type):
            return None
        if made := next((each for each in behind if not copied_variable(each)), None):
            is_view = op_of(made) in (*SUBSCRIPTS, "getattr") and self._work.of(made) is Work.NONE
            if not can_leave(type, with_records=not is_view):
                raise Unsupported(
                    f"`{label}` is {describe(type)}, which a kernel cannot return. Fill an array of numbers instead",
                    made.loc.line,
                )
            if self.by_hand:
                raise Unsupported(f"`{label or 'value'}` is made here and used afterwards", made.loc.line)
            return None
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
