"""Scatters: stores into cells that the data picks, of which each cell keeps the last, the first or the best.

One iteration decides what a cell ends with, and which one can be found without the cells. That is the cell's owner.
If each iteration touches only the cells that it owns, they may all run at once:

    for i: if z[i] < depth[k[i]]:              for i: bid for k[i] with z[i]
               depth[k[i]] = z[i]        ->    for i: if i owns k[i] and z[i] < depth[k[i]]:
               colour[k[i]] = c[i]                        depth[k[i]] = z[i]; colour[k[i]] = c[i]
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import islpy as isl

from ....scop.affine import Affine
from ....scop.effects import Effect, Load, Simple, Store, Trap, While, accesses, map_simple, prune, uses, walk, written
from ....scop.expr import FALSE, TRUE, Expr, conjuncts
from ....scop.floats import Double, exceeds
from ....scop.model import Statement, accesses_to
from ....scop.names import SourceIndex
from .idiom import Candidate, Idiom
from .keys import Key, find_key
from .verdicts import Body, Verdict, companions, parts_ways, seen_by_losers, spoils, verdicts_on

_LAST_CACHE_BYTES = 64 << 20
"""Twice the third level of an EPYC's die, so that most stores to so many cells go to memory."""


@dataclass(frozen=True)
class Contest:
    """For the cells of one array. The best rank wins, then the last bid that overtakes its equals, then the first."""

    array: str
    verdicts: tuple[Verdict, ...] = ()
    """Without any, each bid overtakes."""

    @property
    def is_claimed(self) -> bool:
        """Whether a bid that does not overtake ends the contest instead."""
        return any(each.is_claim for each in self.verdicts)

    @property
    def is_ranked(self) -> bool:
        return bool(self.verdicts) and not self.is_claimed

    @property
    def ranks(self) -> str:
        return f"{self.array}.ranks"


@dataclass(frozen=True, eq=False)
class Scatter(Idiom):
    contests: tuple[Contest, ...]
    bidding: Mapping[Statement, tuple[Effect, ...]]
    """What the statements need for their bids. A bid stores its rank to `Contest.ranks` if there are any, and then
    whether it overtakes to `Contest.array`."""
    views: Mapping[Expr, Expr]
    """What the tests of a cell give in the iterations that do not own it."""
    key: Key | None

    @property
    def host_cost(self) -> tuple[Expr | float, Expr | float]:
        """Each task goes through all the keys, which only stores that miss the cache repay. Measured on an EPYC.

        A single task checks bounds instead, and notes what to take back.
        """
        gains = self.key.pays & exceeds(self.key.size, _LAST_CACHE_BYTES) if self.key else FALSE
        shared, alone = (Double.of(a).provided(gains, b).node for a, b in ((1, 0), (0.4, 1.5)))
        return shared, alone


def recognise_scatter(loop: Candidate) -> Scatter | None:
    scop, first = loop.scop, loop.statements[0]
    arrays = list(dict.fromkeys(d.first.array for d in loop.binding if d.level == loop.depth))
    read = [name for name in arrays if not all(access.writes for access in accesses_to(loop.statements, name))]
    judged = {name: found for name in read if (found := verdicts_on(name, loop.statements))}
    unknown = [name for name in read if name not in judged]
    if not _is_worthwhile(loop, [name for name in arrays if name not in unknown], read):
        return None
    others = (s for s in scop.statements if s not in loop.statements and s.shared_loops(first) > loop.depth)
    body = Body(scop, tuple(sorted((*loop.statements, *others), key=lambda s: s.position)), loop.depth)
    contests = [Contest(name, tuple(found)) for name, found in judged.items()]
    views, settled, repeated = dict[Expr, Expr](), set(judged), list[Verdict]()
    for verdicts in judged.values():
        if all(exact := [seen_by_losers(each, body) for each in verdicts]):
            views |= {term: seen for each in exact for term, seen in (each or {}).items()}
            settled |= spoils(verdicts, views, body)
        elif all(each.test for each in verdicts):
            views |= {term: FALSE for each in verdicts for term in each.test}
            settled |= companions(verdicts, body)
            repeated += verdicts
        else:
            return None
    if not settled.issuperset(unknown):
        return None
    contests += (Contest(name) for name in arrays if name not in settled and not _is_marked(name, loop))
    rank = _rank(loop, arrays)
    if not all(_is_in_memory(each, loop.depth + rank) for found in judged.values() for each in found):
        return None
    if (bidding := _bidding(loop, body, contests, repeated, settled)) is None:
        return None
    kept = tuple(d for d in loop.dependences if d.first.array in arrays and d.level < loop.depth + rank)
    return Scatter(loop.members(rank), loop.depth, kept, tuple(contests), bidding, views, find_key(loop, arrays, rank))


def _is_worthwhile(loop: Candidate, arrays: Sequence[str], read: Collection[str]) -> bool:
    """Cells that the loops pick in a known way are better left to the scheduler, unless there is only one."""
    affine, outer = Affine(parameters=loop.scop.parameters), set(SourceIndex.first(loop.depth))
    for name in arrays:
        stores = [access for access in accesses_to(loop.statements, name) if access.writes]
        is_picked = any(not a.digits and not all(map(affine.value, a.effect.subscripts)) for a in stores)
        is_single = all(each.free <= outer for a in stores for each in a.effect.subscripts) and any(read)
        if not is_picked and not is_single:
            return False
    inner = range(loop.depth + 1, loop.shared_depth)
    return loop.policy.elects_writers or all(any(d.level == k for d in loop.binding) for k in inner)


def _is_marked(array: str, loop: Candidate) -> bool:
    """Whether all the stores have one value, so that it makes no difference which is the last."""
    value, *others = {
        e.value for s in loop.statements for e in walk(s.body) if isinstance(e, Store) and e.array == array
    }
    return not others and value.free <= set(SourceIndex.first(loop.depth))


def _rank(loop: Candidate, arrays: Collection[str]) -> int:
    """How many loops can be the points: they carry nothing else, and none of them fixes the index of an outer one."""
    stop = min((d.level for d in loop.binding if d.first.array not in arrays), default=loop.shared_depth)
    scopes = (loop.scop.arrays[a.array].scope for s in loop.statements for a in s.stores)
    stop = min([stop, *(scope for scope in scopes if scope > loop.depth)])
    first, kind = loop.statements[0], isl.dim_type.set
    points = isl.Map.from_domain(first.domain.project_out(kind, stop, first.depth - stop))
    outer = (points.move_dims(isl.dim_type.out, 0, isl.dim_type.in_, k, 1) for k in range(loop.depth, stop - 1))
    return 1 if any(each.is_single_valued() for each in outer) else stop - loop.depth


def _is_in_memory(verdict: Verdict, depth: int) -> bool:
    """Not for a cell that stays the same through a loop of the point's own, since that may go into a register."""
    is_picked = not all(each.varies_only_with(SourceIndex) for each in verdict.store.subscripts)
    return is_picked or verdict.statement.depth == depth


def _bidding(
    loop: Candidate, body: Body, contests: Sequence[Contest], repeated: Sequence[Verdict], followers: Collection[str]
) -> dict[Statement, tuple[Effect, ...]] | None:
    """The backward slice from the bids. None if it reads what the loop has written.

    The tests of the cells are taken to pass. So the slice also has the traps of the winners that later ones would undo.
    """
    verdicts = {each.store: (contest, each) for contest in contests for each in contest.verdicts}
    last = {contest.array for contest in contests if not contest.verdicts}
    tests = {term for _, each in verdicts.values() for term in each.test}
    undone = {term for each in repeated for term in each.test}
    changing, scratch = written(e for s in loop.statements for e in s.body), set[str]()
    if any(isinstance(e, Trap) and undone & body.guard(e) and s not in loop.statements for s, e in body.effects):
        return None

    has_opaque_loops = any(isinstance(effect, While) for _, effect in body.effects)

    def bids(effect: Simple) -> Iterator[Effect]:
        passing = tuple(term for term in effect.guard if body.resolved(term) not in tests)
        if isinstance(effect, Load) or (isinstance(effect, Trap) and undone & body.guard(effect)):
            yield replace(effect, guard=passing)
        elif isinstance(effect, Store) and effect in verdicts:
            contest, verdict = verdicts[effect]
            if (parting := parts_ways(verdict, followers, body)) is not FALSE:
                yield Trap((*verdict.others, parting), effect.line)
            bid = replace(effect, guard=conjuncts(*verdict.others, ~parting))  # or two owners could share a place
            if contest.is_ranked and verdict.ranking:
                bid = replace(bid, guard=conjuncts(*bid.guard, verdict.ranking[0]))
                yield replace(bid, array=contest.ranks, value=verdict.ranking[1])
            yield replace(bid, value=verdict.overtakes)
        elif isinstance(effect, Store) and effect.array in last | scratch:
            yield replace(effect, value=TRUE) if effect.array in last else effect
        elif isinstance(effect, Trap) and has_opaque_loops and passing == effect.guard:
            yield effect  # without it, such a loop might never end

    while True:
        slices = {statement: sliced(map_simple(statement.body, bids)) for statement in loop.statements}
        loads = [(s, e) for s, each in slices.items() for e in accesses(each) if isinstance(e, Load)]
        if not (more := {e.array for _, e in loads if e.array in changing and body.is_private(e.array)} - scratch):
            break
        scratch |= more
    if any(store.array in scratch for s in body.statements if s not in loop.statements for store in s.stores):
        return None
    is_stale = (e.array in changing - scratch and not _is_read_first(e, s, loop) for s, e in loads)
    return None if any(is_stale) else {statement: each for statement, each in slices.items() if each}


def sliced(effects: Sequence[Effect]) -> tuple[Effect, ...]:
    """Without the loads and the opaque loops that no store or trap needs."""
    kept = prune(effects, set())
    for loop in (e for e in kept if isinstance(e, While) and all(isinstance(e, Load | While) for e in walk([e]))):
        if uses(kept).isdisjoint(carried.final.value for carried in loop.carried):
            return sliced([effect for effect in kept if effect is not loop])
    return kept


def _is_read_first(load: Load, statement: Statement, loop: Candidate) -> bool:
    """Whether the load gets what the element held before the loop."""
    if any(d.sink is statement and d.first.writes and d.first.array == load.array for d in loop.dependences):
        return False
    for effect in statement.body:
        if load.array in written([effect]):
            return False
        if any(isinstance(each, Load) and each.result is load.result for each in walk([effect])):
            return True
    return False
