"""Whether a tree computes what the source does, and can be run. Every step is followed by all of this."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ..abi.chip import Chip
from ..errors import ScheduleError
from ..ppcg.scheduling.reorder_policy import ReorderPolicy, is_fixed
from ..scop.dependences import Dependence
from ..scop.reductions import Reduction
from .caches import cached_box, stale_reads
from .nesting import Nesting, Pairs
from .tree import BLOCK_AXES, Cache, For, Path, Tree, blocks, known_in, loops, most_values, points
from .witness import witness

MOST_UNROLLED = 2048
"""Copies of a statement."""
MOST_LOCAL_BYTES = {"gpu": 16 << 10, "cpu": 512 << 10}


class Checked(Nesting):
    """Raises `ScheduleError` if the tree is not legal."""

    def __init__(self, tree: Tree) -> None:
        super().__init__(tree)
        self.atomic: set[Reduction] = set()
        """Those to whose cells several threads contribute at once."""
        self.in_lanes: set[Reduction] = set()
        """Those that a vectorised loop carries."""
        for loop in loops(*self.body):
            self._check_mode(loop)
        for dependence, pairs in self.pairs.items():
            self._check_order(dependence, pairs)
        for loop in loops(*self.body):
            for cache in loop.caches:
                self._check_cache(loop, cache)
        for root in filter(lambda loop: self.kernel_of(loop) is loop, loops(*self.body)):
            self._check_memory(root)

    def kernel_of(self, loop: For) -> For | None:
        """The outermost loop of the kernel, or None for a loop on the host, which has kernels inside."""
        path = (*self.paths[loop], loop)
        return next((each for each in path if each.is_spread or not any(k.is_spread for k in loops(each))), None)

    def _check_mode(self, loop: For) -> None:
        for outer in self.paths[loop]:
            if outer.mode == "vectorize":
                raise ScheduleError(
                    f"`{outer.name}` cannot be vectorised with loop `{loop.name}` inside it. Make it the innermost"
                )
            if loop.is_bound and outer.mode == loop.mode:
                raise ScheduleError(f"`{outer.name}` and `{loop.name}` in it cannot both be bound to {loop.mode}")
            if outer.is_spread and loop.is_spread and outer.is_bound != loop.is_bound:
                raise ScheduleError(
                    f"of `{outer.name}` and `{loop.name}` in it, one is parallel and one bound. "
                    "A parallel loop takes the whole grid, so bind both or neither"
                )
        if loop.mode == "vectorize" and loop.caches:
            raise ScheduleError(f"`{loop.name}` cannot both be vectorised and have a cache. Cache further out")
        if loop.mode == "unroll":
            copies = math.prod(self._length(each) for each in (*self.paths[loop], loop) if each.mode == "unroll")
            if copies > MOST_UNROLLED:
                raise ScheduleError(
                    f"unrolling makes {copies} copies in `{loop.name}`, and the limit is {MOST_UNROLLED}"
                )

    def _length(self, loop: For) -> int:
        if (length := most_values(points(loop), loop.variable, known_in(self.paths[loop]))) is None:
            raise ScheduleError(
                f"`{loop.name}` cannot be unrolled, as its length depends on the arguments. "
                "Split it, and unroll the inner loop"
            )
        return length

    def _check_order(self, dependence: Dependence, pairs: Pairs) -> None:
        is_relaxed, shared = self.is_relaxed(dependence), self.shared(pairs.source, pairs.sink)
        if is_relaxed and not any(loop.is_spread or loop.mode == "vectorize" for loop in shared):
            return
        root = next((loop for loop in shared if loop.is_bound), None)
        for loop in shared:
            if not is_relaxed and (swapped := pairs.where(loop.variable, ">")):
                raise self._swap(dependence, swapped)
            if (loop.is_spread or loop.mode == "vectorize") and (apart := pairs.where(loop.variable, "!=")):
                self._allow_at_once(dependence, apart, loop)
            if loop is root:
                for other, apart in self._in_different_blocks(pairs):
                    self._allow_at_once(dependence, apart, other)
            pairs = pairs.where(loop.variable, "=")
        if not is_relaxed and self.comes_before(pairs.sink, pairs.source) and pairs:
            raise self._swap(dependence, pairs)

    def _in_different_blocks(self, pairs: Pairs) -> Iterator[tuple[For, Pairs]]:
        """Nothing orders the blocks of a launch. What is in no loop along an axis runs in the first block there."""
        for axis in BLOCK_AXES:
            first, second = (_bound_to(axis, self.paths[block]) for block in (pairs.source, pairs.sink))
            apart = pairs.where(first.variable, "!=", second.variable) if first and second else pairs
            if (loop := first or second) and apart:
                yield loop, apart

    def _swap(self, dependence: Dependence, pairs: Pairs) -> ScheduleError:
        return ScheduleError(f"{witness(self.tree, dependence, pairs)}. These two would swap")

    def _allow_at_once(self, dependence: Dependence, pairs: Pairs, loop: For) -> None:
        """Only contributions to a reduction may be made at the same time."""
        reductions = [each for each in (dependence.first.reduction, dependence.second.reduction) if each]
        where = {"vectorize": "lanes", **dict.fromkeys(BLOCK_AXES, "blocks")}.get(loop.mode, "threads")
        advice = ""
        if self.is_relaxed(dependence):
            advice = ". Only `rfactor` can share out a reduction of this kind"
            if loop.is_spread and all(map(ReorderPolicy(self.tree.exact).may_be_atomic, reductions)):
                self.atomic.update(reductions)
                return
            if not loop.is_spread and self.may_accumulate(loop, reductions):
                self.in_lanes.update(reductions)
                return
        raise ScheduleError(
            f"{witness(self.tree, dependence, pairs)}. Loop `{loop.name}` would run these two in different {where}, "
            f"so they could swap{advice}"
        )

    def may_accumulate(self, loop: For, reductions: list[Reduction]) -> bool:
        """Whether each has one cell all through a loop, which can wait for its contributions until the loop ends."""
        known = known_in(self.paths[loop])
        moved = (own for block in blocks(loop) for r, own in block.reductions.items() if r in reductions)
        has_one_cell = all(not own.updates[0].in_bounds and is_fixed(own.updates[0], known) for own in moved)
        return has_one_cell and not self.intrusion(loop, reductions)

    def _check_cache(self, loop: For, cache: Cache) -> None:
        name = self.tree.array_name(cache.array)
        for inner in loops(*loop.body):
            if inner.is_spread and (cache.memory == "local" or not inner.mode.startswith("thread")):
                owner = "thread" if cache.memory == "local" else "block"
                raise ScheduleError(
                    f"the {cache.memory} cache of `{name}` in `{loop.name}` belongs to one {owner}, "
                    f"but loop `{inner.name}` inside it runs in many. Cache it further in"
                )
        outer = [each for around in self.paths[loop] for each in around.caches if each.array == cache.array]
        if any(each.memory == "local" for each in outer) and cache.memory == "shared":
            raise ScheduleError(f"a shared cache of `{name}` cannot lie inside a local one")
        if cache.writes and not all(each.writes for each in outer):
            raise ScheduleError(f"a cache that writes `{name}` cannot lie inside one that only reads it")
        if not (kernel := self.kernel_of(loop)):
            raise ScheduleError(
                f"`{loop.name}` runs on the host, and a shared cache ends with its kernel. "
                "First bind it, or a loop around it, to an axis of `blockIdx`"
            )
        accesses = (access for block in blocks(kernel) for access in block.statement.accesses)
        if any(access.array == cache.array and access.reduction in self.atomic for access in accesses):
            raise ScheduleError(
                f"several threads add to the same elements of `{name}`, so none can keep a copy. Use `rfactor` first"
            )
        if not cache.writes and (why := next(stale_reads(self, loop, cache.array), None)):
            raise ScheduleError(
                f"{why}. The copy is made before both, so the write and the read would swap. "
                "`cache_write` caches reads and writes together"
            )

    def _check_memory(self, root: For) -> None:
        is_bound = any(loop.is_bound for loop in loops(root))
        sizes = {"local": 0, "shared": 0}
        for loop in loops(root):
            for cache in loop.caches:
                sizes[cache.memory] += cached_box(self, loop, cache, cache.memory == "shared").bytes
        limits = {"local": MOST_LOCAL_BYTES["gpu" if is_bound else "cpu"], "shared": Chip().shared_bytes}
        for memory, size in sizes.items():
            if size > limits[memory]:
                raise ScheduleError(
                    f"the {memory} caches in `{root.name}` take {size:,} bytes, and the limit is {limits[memory]:,}"
                )


def _bound_to(axis: str, path: Path) -> For | None:
    return next((loop for loop in path if loop.mode == axis), None)
