"""What a call with given arguments would do, found without making it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ...abi.target import TargetKind, TargetPolicy
from ...runtime.program import Program
from ...scop import limits, work
from ...scop.budget import TooIntricate, operation_limit
from ...scop.expr import FALSE, TRUE, Expr, Substitution, const, postorder
from ...scop.model import Scop
from ...scop.rejection import Rejection
from ..call.cores import thread_count
from ..call.costs import MAY_BE_LONG, THREADS
from ..call.glue import PATIENCE
from ..call.handover import is_offered
from ..call.regions import Region
from ..call.shape_eval import sizes_in
from ..call.specialization import Specialization
from ..call.variants import COMPILING, Inputs
from ..frontend.whole_function import find_regions


@dataclass(frozen=True)
class Choice:
    """What `target="auto"` makes of one region."""

    kind: str | None
    """None if that depends on a size that only the call will tell."""
    seconds: Mapping[str, float]
    is_guess: bool
    """Whether those take the loops that the data ends for long ones."""


@dataclass(frozen=True)
class DryRun:
    """Of one region."""

    compiled: Specialization
    region: Region
    known: dict[Expr, Expr]
    kind: TargetKind
    """Where its kernels run, or would if the work were enough for any."""
    choice: Choice | None

    @property
    def runs_kernels(self) -> bool:
        return not self.choice or self.choice.kind != "numba"

    @property
    def follows_arrays(self) -> bool:
        """Whether it has no loops, and so runs on a device only to spare a copy of arrays that are there."""
        outline = self.region.outline
        return not outline.has_loops and not (outline.yields and outline.group)

    def as_called(self) -> DryRun:
        """Under `target="auto"`, a region that has no program for the GPU goes to the CPU."""
        if self.choice and self.kind.is_gpu and isinstance(self.program, Rejection) and not self.program.bug:
            return replace(self, kind=TargetKind.CPU, choice=replace(self.choice, kind="cpu"))
        return self

    @property
    def is_too_small(self) -> bool:
        """Whether host code passes it by at these sizes, whatever the target."""
        return Substitution(self.known)(self.region.outline.is_worthwhile) is FALSE

    @property
    def most_launches(self) -> int | None:
        """In a row, if its runs are tiny ones of which a call grows tired."""
        toll = self._value(self.region.outline.smallness.toll)
        return -(-PATIENCE // toll.value) if self.runs_kernels and toll.op == "const" and toll.value else None

    @property
    def is_serial(self) -> bool:
        """Whether the host runs it although a GPU has its arrays."""
        costs = self.region.outline.costs
        return bool(costs and self.kind.is_gpu and self._value(costs.is_serial) is TRUE)

    def _value(self, value: Expr) -> Expr:
        return Substitution({**self.known, THREADS: const(thread_count(), "double"), MAY_BE_LONG: TRUE})(value)

    @cached_property
    def program(self) -> Program | Rejection:
        """Compiled now, if need be."""
        return self.region.variants.choose(self.compiled.target(self.kind), Inputs(self.known.copy))


def dry_run(compiled: Specialization, arguments: Sequence[Any], policy: TargetPolicy) -> Iterator[DryRun]:
    values = compiled.outline.shapes.first_values(arguments)
    on_device: set[tuple[int, ...]] = set()
    """The groups that have gone to the GPU."""
    for region in compiled.regions:
        outline = region.outline
        known = outline.sources.known_inputs(outline.source.interface, values)
        if made := outline.sources.known_results(outline.source.interface, known):
            values = compiled.outline.shapes.first_values(arguments, made | values)
        if not policy.is_automatic or not outline.costs:
            yield DryRun(compiled, region, known, policy.kind, None)
            continue
        chosen, seconds = outline.costs.at(outline.source.interface, known, thread_count())
        chosen = "cuda" if outline.group in on_device else chosen
        on_gpu = chosen in ("cuda", None) and "cuda" in outline.costs.seconds and compiled.state.gpu() is not None
        if outline.group and on_gpu:
            on_device.add(outline.group)
        chosen = "cpu" if chosen == "cuda" and not on_gpu else chosen
        choice = Choice(chosen, seconds, MAY_BE_LONG in postorder(outline.costs.seconds.values()))
        yield DryRun(compiled, region, known, TargetKind.CUDA if on_gpu else TargetKind.CPU, choice)


def build_ahead(arguments: Sequence[Any], compiled: Specialization) -> None:
    """Start on the kernels that a call will need first. A later region needs the first one's too, for their numbers."""
    in_place = compiled.record.asks and is_offered(compiled.state)
    runs = list(dry_run(compiled, arguments, TargetPolicy.CUDA if in_place else compiled.options.policy))
    for run in runs:
        if (
            (not run.choice or run.choice.kind in ("cpu", "cuda"))
            and run.region.outline.has_loops
            and not run.is_too_small
        ):
            runs[0].region.variants.build_ahead(compiled.target(run.kind), Inputs(runs[0].known.copy))
            break


class Totals:
    """The work of a whole call. It is counted on demand, and is None if the model does not cover all of it."""

    def __init__(self, compiled: Specialization, arguments: Sequence[Any]) -> None:
        values = compiled.outline.shapes.first_values(arguments)
        self._compiled, self._values = compiled, {name: sizes_in(value) for name, value in values.items()}

    @cached_property
    def _models(self) -> list[tuple[Scop, Mapping[Expr, Expr]]] | None:
        """Of regions that cover all the loops, sequential ones too, and run once each. None if there are no such."""
        compiled = self._compiled
        if not compiled.rejections and not any(region.outline.repeats for region in compiled.regions):
            found = [(region.variants.scop, region.outline.sources) for region in compiled.regions]
        elif compiled.rejections and compiled.code:
            finder = find_regions(compiled, with_sequential_loops=True)
            if finder.rejections or not finder.regions:
                return None
            found = [(each.scop, each.sources) for each in finder.regions]
        else:
            return None
        return [(scop, sources.known_inputs(scop.interface, self._values)) for scop, sources in found]

    @cached_property
    def flops(self) -> int | None:
        return self._sum(work.flops)

    @cached_property
    def bytes(self) -> int | None:
        return self._sum(work.traffic)

    def _sum(self, measure: Callable[[Scop, Mapping[Expr, Expr]], int | None]) -> int | None:
        if self._models is None:
            return None
        try:
            with COMPILING.held, operation_limit(limits.MODELLING_OPERATIONS):
                parts = [measure(*pair) for pair in self._models]
        except TooIntricate:
            return None
        return None if None in parts else sum(filter(None, parts))

    def __getstate__(self) -> dict[str, int | None]:
        return {"flops": self.flops, "bytes": self.bytes}
