"""The parts of a loop with cursors, from which both targets put their kernels together."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ...scop.affine import loop_index
from ...scop.effects import Effect, Load, Store, Trap, map_accesses, rewrite
from ...scop.expr import ZERO, Expr, Substitution, all_of, conjuncts, dot
from ..analysis.loop_bounds import Range
from ..analysis.nesting import Instance, Part, map_instances
from ..plan.nodes import Let, Step, load, store, when
from ..scheduling.idioms.ranks import Ranking
from ..scheduling.idioms.verdicts import unwrapped
from .geometry import unflatten
from .launch import Launch
from .serial import Place, serial
from .storage import row_major


class Cursors:
    """For one kernel."""

    def __init__(self, launch: Launch, ranking: Ranking) -> None:
        self.launch, self.ranking, self.space = launch, ranking, launch.space
        self.type = self.space.type_of(ranking.cursors)

    def _effects(self, move: int) -> tuple[Instance, Sequence[Effect], Store]:
        """Of a move, in the kernel's coordinates."""
        own = self.ranking.moves[move]
        instance = next(each for each in self.launch.members if each.statement is own.statement)
        indices = Substitution({loop_index(depth): value for depth, value in enumerate(instance.indices)})
        *effects, last = rewrite(own.effects, indices)
        assert isinstance(last, Store)
        return instance, effects, last

    def with_key(self, move: int, place: Place, use: Callable[[Expr], list[Step]]) -> list[Step]:
        """At an iteration: `use` the key of a move, if that happens."""
        (instance, effects, last), ranking = self._effects(move), self.ranking
        key, is_inside = (
            dot((last.subscripts[k] for k in ranking.key_axes), row_major(ranking.key_extents)),
            all_of(last.in_bounds),
        )
        steps = [
            *effects,
            Trap(conjuncts(*last.guard, ~is_inside), last.line),
            *when(all_of(last.guard) & is_inside, use(key)),
        ]
        return when(place.scanner.guard([instance.points])[0], steps)

    def at(self, key: Expr, access: Callable[[tuple[Expr, ...]], Sequence[Step]]) -> list[Step]:
        """An `access` to the cursor of a key that occurs, given its subscripts."""
        axes = [Range.up_to(self.space.index(), extent) for extent in self.ranking.key_extents]
        own = dict(zip(self.ranking.key_axes, axes, strict=True))
        subscripts = tuple(own[k].index if k in own else each for k, each in enumerate(self._effects(0)[2].subscripts))
        binding: list[Let] = unflatten(key, axes[::-1])
        return [*binding, *access(subscripts)]

    def fetch(self, key: Expr, result: Expr) -> list[Step]:
        return self.at(key, lambda subscripts: [Load((), self.launch.line, self.ranking.cursors, subscripts, result)])

    def put(self, key: Expr, value: Expr) -> list[Step]:
        return self.at(key, lambda subscripts: [Store((), self.launch.line, self.ranking.cursors, subscripts, value)])

    def iteration(self, values: Sequence[Expr], place: Place, by_ranges: bool) -> list[Step]:
        """The body, given the value of its cursor before each move. It leaves the cursors alone.

        If stores are kept apart `by_ranges`, one that would count from the end traps.
        """
        ranking, cells = self.ranking, self.space.stack(self.type, 2 * len(values))
        steps: list[Step] = []
        for k, value in enumerate(values):
            steps += [store(cells, 2 * k, value), store(cells, 2 * k + 1, ranking.advanced(value, 1))]

        def redirected(access: Load | Store) -> Iterator[Effect]:
            if by_ranges and isinstance(access, Store) and ranking.slot_axes and access.array in ranking.slot_axes:
                slot = unwrapped(access.subscripts[ranking.slot_axes[access.array]])
                yield replace(access, in_bounds=conjuncts(*access.in_bounds, slot >= ZERO))
            elif access.array != ranking.cursors:
                yield access
            elif isinstance(access, Load):
                move, is_after = ranking.readings[access.result]
                yield load(cells, 2 * move + is_after, access.result)

        def without_cursors(instance: Instance) -> Instance:
            reductions = {r: moved for r, moved in instance.reductions.items() if r.updates[0].array != ranking.cursors}
            return replace(instance, body=map_accesses(instance.body, redirected), reductions=reductions)

        parts: list[Part] = [map_instances(part, without_cursors) for part in self.launch.body.parts]
        return [*steps, *serial(parts, place)]
