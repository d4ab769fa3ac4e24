"""Iterations that write to ragged rows are independent, under a check that the rows follow one another.

    for i:                                    for i: if start[i] > start[i + 1]: trap
        k = start[i]                    ->    for i:
        while ...: out[k] = x; k += 1             k = start[i]
                                                  while ...: check start[i] <= k < start[i + 1]; out[k] = x; k += 1

Where a row begins is a guess, made from the subscripts. The checks make any guess safe: this is the inspector and the
executor of sparse compilers, with an inspector that looks at one number for each row.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ..counted import as_counted, defined_in
from ..effects import Carried, Effect, For, Load, Store, Trap, While, accesses, map_accesses, walk, written
from ..expr import TRUE, Expr, Substitution, all_of, conjuncts, const, make, postorder, select
from ..names import DataName, SourceIndex
from ..polynomials import Polynomial
from ..reductions import updates_in
from ..scalars import Cells
from .checks import unwrapped

_FAR = 2**62
_ELEMENT = "element"
"""An operation of this module alone: the element of an array that the loop does not write."""


@dataclass(frozen=True)
class _Rows:
    axis: int
    edge: Expr
    """Where an iteration's row begins, or else where it ends."""
    is_start: bool
    abuts: bool
    """Whether the source itself says that a row ends where the next begins."""


class RowFinder:
    def __init__(self, cells: Cells) -> None:
        self._cells = cells
        self.verdicts: set[Expr] = set()
        """The vars that say whether the rows of a loop follow one another. Where they do not, there has been a trap."""

    def claim_rows(
        self, effects: Sequence[Effect], depth: int = 0, apart: frozenset[str] = frozenset()
    ) -> list[Effect]:
        """The arrays `apart` hinder no loop that is worth having, since one further out is parallel for them."""
        claimed: list[Effect] = []
        for loop in effects:
            if not isinstance(loop, For):
                claimed.append(loop)
                continue
            names = sorted(
                name for name in written(loop.body) - apart - loop.owns if self._cells.arrays[name].scope <= depth
            )
            separate = {name for name in names if _has_own_axis(loop, name)}
            buffers = (name for name in names if (buffer := self._cells.arrays[name].buffer) and buffer.is_new)
            origins = _Origins(loop, blank=set() if depth else set(buffers) - written(claimed))
            found = {name: rows for name in names if name not in separate and (rows := origins.rows_of(name))}
            if loop.is_promised:
                separate |= found.keys()
                found = {name: rows for name, rows in found.items() if rows.abuts}
            for rows in dict.fromkeys(() if loop.is_promised else found.values()):
                inspector, loop = self._checked(loop, depth, rows, [name for name in found if found[name] == rows])
                claimed += inspector
            owns = loop.owns.union(found)
            body = self.claim_rows(loop.body, depth + 1, apart | separate | owns)
            claimed.append(replace(loop, body=tuple(body), owns=owns))
        return claimed

    def _checked(self, loop: For, depth: int, rows: _Rows, names: Sequence[str]) -> tuple[list[Effect], For]:
        """The inspector, and the loop with its accesses to the arrays `names` confined to their rows."""
        cells, place = self._cells, (loop.guard, loop.line)
        cell, so_far, verdict = cells.new("i1", depth), cells.fresh("i1"), cells.fresh("i1")
        self.verdicts.add(verdict)
        loads, low, high = self._ends(loop, rows)
        trap = Trap((*loop.guard, low > high), loop.line)
        noting = cells.load(cell, so_far, *place), cells.store(cell, so_far & (low <= high), *place)
        inspector = For(loop.guard, loop.line, "", loop.index, loop.start, loop.stop, (), (*loads, trap, *noting))
        loads, low, high = self._ends(loop, rows)

        def confined(access: Load | Store) -> list[Effect]:
            if access.array not in names:
                return [access]
            plain = unwrapped(subscript := access.subscripts[rows.axis])
            checks = (plain >= 0, plain >= low, plain < high, verdict)
            unwrap = Substitution({subscript: plain})
            subscripts, in_bounds = tuple(map(unwrap, access.subscripts)), map(unwrap, access.in_bounds)
            return [replace(access, subscripts=subscripts, in_bounds=conjuncts(*in_bounds, *checks))]

        body = (cells.load(cell, verdict, *place), *loads, *map_accesses(loop.body, confined))
        return [cells.store(cell, TRUE, *place), inspector], replace(loop, body=body)

    def _ends(self, loop: For, rows: _Rows) -> tuple[list[Load], Expr, Expr]:
        """Those of an iteration's row. The row at the far end has no neighbour to stop it."""
        neighbour = loop.index + (1 if rows.is_start != _descends(rows.edge, loop.index) else -1)
        exists = (neighbour >= loop.start) & (neighbour < loop.stop)
        loading = _Loading(self._cells, loop)
        own, other = loading(rows.edge), loading(Substitution({loop.index: neighbour})(rows.edge))
        other = select(exists, other, _FAR if rows.is_start else -_FAR)
        return loading.loads, *((own, other) if rows.is_start else (other, own))


class _Loading(Substitution):
    """Loads each element that exists, and takes the others for zero. So an edge is a function of the index alone."""

    def __init__(self, cells: Cells, loop: For) -> None:
        super().__init__()
        self._cells, self._loop = cells, loop
        self.loads: list[Load] = []

    def rewrite(self, node: Expr) -> Expr:
        if node.op != _ELEMENT:
            return node
        array, result = self._cells.arrays[node.value], self._cells.fresh(node.type)
        axes = zip(node.args[array.scope :], array.extents, strict=True)
        exists = conjuncts(*((subscript >= 0) & (subscript < extent) for subscript, extent in axes))
        self.loads.append(Load((*self._loop.guard, *exists), self._loop.line, node.value, node.args, result))
        return select(all_of(exists), result, const(0, node.type))


def _has_own_axis(loop: For, name: str) -> bool:
    """As in `out[i, count]`, where the subscripts show that the iterations do not meet."""
    columns = zip(*(access.subscripts for access in accesses(loop.body) if access.array == name), strict=True)
    inner = defined_in(loop) - {loop.index.value}
    return any(
        len(set(column)) == 1 and loop.index.value in column[0].free and inner.isdisjoint(column[0].free)
        for column in columns
        if column[0].varies_only_with(SourceIndex)
    )


def _descends(edge: Expr, position: Expr) -> bool:
    """Whether the loop goes through the rows from the last to the first."""
    subscripts = [subscript for node in postorder([edge]) if node.op == _ELEMENT for subscript in node.args]
    terms = (term for value in (*subscripts, edge) for term in Polynomial.of(value).terms.items())
    return next((factor for monomial, factor in terms if position in monomial), 1) < 0


class _EitherStart(Substitution):
    """Of two values that differ by a constant, either will do as a guess."""

    def rewrite(self, node: Expr) -> Expr:
        if node.op != "select" or node.type != "i64":
            return node
        difference = Polynomial.of(node.args[1] - node.args[2])
        return node.args[1 if difference.constant >= 0 else 2] if difference.terms.keys() <= {()} else node


class _Origins:
    """The subscripts in a loop's body, as they are before its inner loops have moved them."""

    def __init__(self, loop: For, blank: set[str]) -> None:
        """The arrays `blank` are new, and have no values yet."""
        self._loop, self._inner, self._blank = loop, defined_in(loop) - {loop.index.value}, blank
        self._values: dict[Expr, Expr] = {}
        self._steps: dict[Expr, set[int]] = {}
        """The inner indices, and the integers that only count, with what an iteration may add to them."""
        self._stops: list[Expr] = []
        self._visit(loop.body, written(loop.body))

    def _origin(self, value: Expr) -> Expr:
        return _EitherStart(self._values)(value)

    def _visit(self, effects: Sequence[Effect], changing: set[str]) -> None:
        for effect in effects:
            if isinstance(effect, Load) and effect.array not in changing and effect.result.type[0] == "i":
                if not any(
                    name.op == "var" for name in self._steps if any(name.value in s.free for s in effect.subscripts)
                ):
                    subscripts = map(self._origin, effect.subscripts)
                    self._values[effect.result] = make(_ELEMENT, effect.result.type, *subscripts, value=effect.array)
            elif isinstance(effect, For | While):
                if counted := effect if isinstance(effect, For) else as_counted(effect):
                    self._values[counted.index], self._steps[counted.index] = self._origin(counted.start), {1}
                    self._stops.append(self._origin(counted.stop))
                for carried in (each for each in effect.carried if each.var.type == "i64"):
                    for name in (carried.var, carried.final) if (steps := _steps(carried, effect)) else ():
                        self._values[name], self._steps[name] = self._origin(carried.initial), steps or set()
                self._visit(effect.body, changing)
                for leaving in (each for each in effect.carried if each.final not in self._values):
                    self._values[leaving.final] = self._origin(leaving.next)

    def rows_of(self, name: str) -> _Rows | None:
        own = [access for access in accesses(self._loop.body) if access.array == name]
        for axis in range(len(own[0].subscripts)):
            subscripts = [unwrapped(access.subscripts[axis]) for access in own]
            if (rows := self._along(axis, subscripts)) and self._is_needed(own, rows):
                return rows
        return None

    def _along(self, axis: int, subscripts: Sequence[Expr]) -> _Rows | None:
        """All the subscripts have to set out from the edge of a row, or from that of the next."""
        position = self._loop.index
        origins = [Polynomial.of(self._origin(subscript)) for subscript in subscripts]
        if not (moves := {move for subscript in subscripts for move in self._moves(subscript)}):
            return None
        for base in (origin - Polynomial.of(const(origin.constant)) for origin in origins):
            edge = base.value
            step = -1 if _descends(edge, position) else 1
            following = Polynomial.of(Substitution({position: position + step})(edge))
            near = [each.constant for each in origins if (each - base).terms.keys() <= {()}]
            far = [each for each in origins if (each - following).terms.keys() <= {()}]
            width = following - base
            is_narrow = width.terms.keys() <= {()} and width.constant <= 1
            if is_narrow or not self._inner.isdisjoint(edge.free) or len(near) + len(far) < len(origins):
                continue
            is_start = len(near) < len(origins) or max(moves) > 0
            stops = (Polynomial.of(stop) for stop in self._stops)
            abuts = any(stop == following or _same_elements(stop.value, width.value) for stop in stops)
            offsets = near if is_start else [each + 1 for each in near]
            return _Rows(axis, edge + (0 if 0 in offsets else (min if is_start else max)(offsets)), is_start, abuts)
        return None

    def _moves(self, subscript: Expr) -> Iterator[int]:
        """What the inner loops add to it."""
        for monomial, factor in Polynomial.of(subscript).terms.items():
            if len(monomial) == 1:
                yield from (factor * step for step in self._steps.get(monomial[0], ()) if step)

    def _is_needed(self, own: Sequence[Load | Store], rows: _Rows) -> bool:
        """A histogram or a scatter is right whether the rows overlap or not, and affine subscripts are understood."""
        if rows.abuts:
            return True
        levels = [self._loop, *(each for each in walk(self._loop.body) if isinstance(each, For | While))]
        updates = (update for level in levels for update in updates_in(level.body))
        if {effect for update in updates for effect in update.replaces}.issuperset(own) or self._competes(own):
            return False
        if own[0].array not in self._blank and self._paints(own):
            return False
        subscripts = [access.subscripts[rows.axis] for access in own]
        if any(name.op == "var" and name.value in subscript.free for name in self._steps for subscript in subscripts):
            return True
        return any(isinstance(each, Load) for each in own) and all(each.varies_with(DataName) for each in subscripts)

    def _paints(self, own: Sequence[Load | Store]) -> bool:
        """As in `covered[first[i] : last[i]] = True`, whose spans are likely to overlap."""
        loops = [each for each in walk(self._loop.body) if isinstance(each, For | While)]
        counters = {loop.index.value for each in loops if (loop := as_counted(each))}
        moving = set[str]().union(*map(defined_in, loops))
        return all(
            isinstance(each, Store)
            and moving.isdisjoint(each.value.free)
            and all(subscript.free & moving <= counters for subscript in each.subscripts)
            for each in own
        )

    def _competes(self, own: Sequence[Load | Store]) -> bool:
        """As in `if z < depth[k]: depth[k] = z; colour[k] = c`, which expects other iterations to come to `k` too."""
        changing = written(self._loop.body)
        loads = [each for each in accesses(self._loop.body) if isinstance(each, Load) and each.array in changing]

        def is_tested(store: Store) -> bool:
            place = {*map(unwrapped, store.subscripts)}
            olds = {load.result.value for load in loads if place.issuperset(map(unwrapped, load.subscripts))}
            return olds.isdisjoint(store.value.free) and any(olds & term.free for term in store.guard)

        return all(is_tested(each) for each in own if isinstance(each, Store))


def _same_elements(length: Expr, width: Expr) -> bool:
    """Whether a loop's length is worked out from the two edges, as that of a slice is."""
    first, second = ({node for node in postorder([each]) if node.op == _ELEMENT} for each in (length, width))
    return len(first) > 1 and first == second


def _steps(carried: Carried, loop: For | While) -> set[int] | None:
    """What an iteration may add to a scalar, if that is one of some constants."""
    inner = {
        name: each
        for nested in walk(loop.body)
        if isinstance(nested, For | While)
        for each in nested.carried
        for name in (each.var, each.final)
    }
    steps, seen, todo = {0}, set(), [carried.next]
    while todo:
        if (value := todo.pop()) in seen or value is carried.var:
            continue
        seen.add(value)
        if value.op == "select":
            todo += value.args[1:]
        elif value.op == "add" and (value.args[1].op == "const" or value.args[1].op == "zext"):
            steps.add(value.args[1].value if value.args[1].op == "const" else 1)
            todo.append(value.args[0])
        elif value in inner:
            todo += inner[value].initial, inner[value].next
        else:
            return None
    return steps
