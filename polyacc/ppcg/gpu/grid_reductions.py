"""The reductions to which the threads of a whole launch contribute."""

from collections.abc import Sequence

from ...scop.expr import Expr, product
from ..mapping.accumulators import cleared, gather_grid
from ..mapping.geometry import flattened
from ..mapping.launch import Launch
from ..mapping.serial import Place
from ..plan.nodes import BLOCK, THREAD, Step
from .histograms import Histogram, has_fixed_size


class GridReductions:
    """Those into one cell go to a thread's accumulators, and those into cells that the data picks to atomics."""

    def __init__(self, launch: Launch) -> None:
        space, body = launch.space, launch.body
        self._scattered = scattered = {r: moved for r, moved in body.reductions.items() if r not in body.gathered}
        private = [r for r in scattered if space.settings.shared_histograms and has_fixed_size(launch, r)]
        self._histograms = {r: Histogram.new(launch, scattered[r], len(private)) for r in private}
        outermost = Place(space, launch.scanner, {**dict.fromkeys(scattered), **self._histograms})
        self._accumulators, self.place = outermost.accumulating(body.parts, body.gathered)

    @property
    def remarks(self) -> list[str]:
        remarks = ["reduced across the grid"] if self._accumulators else []
        if self._scattered:
            remarks.append(
                "with atomics (in shared memory if the bins are few)" if self._histograms else "with atomics"
            )
        return remarks

    def around(
        self,
        steps: list[Step],
        block: Sequence[Expr],
        levels: Expr,
        grid: Sequence[Expr],
        most_threads: int,
        most_blocks: int,
    ) -> list[Step]:
        """A whole kernel, given the steps that contribute. Its blocks have `2 ** levels` threads."""
        thread, number = flattened(THREAD, block), flattened(BLOCK, grid)
        for histogram in self._histograms.values():
            steps = [*histogram.clear(thread, product(block)), *steps, *histogram.flush(thread, product(block))]
        if not self._accumulators:
            return steps
        gathering = gather_grid(self._accumulators, thread, levels, number, product(grid), most_threads, most_blocks)
        return [*cleared(self._accumulators), *steps, *gathering]
