"""What can be expected of a function's arrays around its regions, for the cost model, the table and `explain`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

from numba.core import ir, types

from .cfg import Structure
from .finder import Candidate
from .host_uses import HostUses, Uses
from .lowering.blocks import loops_without, views_among
from .lowering.scalars import Code
from .lowering.variables import user_name


class Residency:
    def __init__(self, code: Code, structure: Structure, candidates: Sequence[Candidate]) -> None:
        self._blocks, self._typemap, self._flow = code.blocks, code.typemap, structure.flow
        self._analysis = HostUses(code.typemap, code.calltypes, code.blocks)
        launching = [found.piece.entry for found in candidates if found.has_loops]
        self.regions = [
            found
            for found in candidates
            if found.has_loops or all(not loop.isdisjoint(launching) for loop in self.loops_around(found))
        ]
        """Without the scalar code in a loop that has no real kernels, where it would be a launch for each step."""
        self.regions = [found for found in self.regions if not found.only_makes or not self._is_for_host(found)]
        vars(self).pop("_whole_uses", None)

    def _is_for_host(self, found: Candidate) -> bool:
        """Whether host code goes through an array that it makes."""
        names = _names(found.outputs)
        return any(uses.beyond or names & _names(uses.variables) for uses in self._whole_uses.values())

    def feeds_host(self, found: Candidate, whole: bool) -> bool:
        """Whether the loop around it waits for an array that it yields: for the `whole`, or else for any of it."""
        offloaded = {label for each in self.regions for label in each.piece.blocks}
        around = set[int]().union(*self.loops_around(found)) - offloaded if found.yields else set()
        uses = [each for label, each in self._whole_uses.items() if label in around]
        if not whole and (some := self._analysis.of(list(self._statements(around)))):
            uses.append(some)
        return any(_names(found.outputs) & _names(each.variables) or each.beyond for each in uses)

    def gets_views(self, found: Candidate) -> bool:
        """Whether the loops around it take parts of arrays for it, such as rows."""
        around = set[int]().union(*self.loops_around(found)) - found.piece.blocks
        views = views_among([each for each in self._statements(around) if isinstance(each, ir.Assign)])
        return any(isinstance(self._typemap[name], types.Array) for name in views.intersection(found.lowered.inputs))

    def loops_around(self, found: Candidate) -> list[set[int]]:
        return [loop for loop in self._flow.loops.values() if found.piece.entry in loop and found.piece.exit in loop]

    def _statements(self, labels: Iterable[int]) -> Iterator[Any]:
        return (statement for label in sorted(labels) for statement in self._blocks[label].body)

    @cached_property
    def _whole_uses(self) -> dict[int, Uses]:
        """Of more than single elements, outside the regions. They are by block, or by loop if that has no region."""
        offloaded = {label for found in self.regions for label in found.piece.blocks}
        loops = loops_without(self._flow, offloaded).values()
        found = {min(loop): self._analysis.of(list(self._statements(loop))) for loop in loops}
        for label in sorted(set(self._flow.order).difference(offloaded, *loops)):
            whole = [each for each in self._blocks[label].body if not self._analysis.element(each)]
            found[label] = self._analysis.of(whole)
        return {label: uses for label, uses in found.items() if uses}

    def host_uses(self) -> tuple[tuple[int, tuple[str, ...]], ...]:
        named = (uses for uses in self._whole_uses.values() if uses.variables)
        return tuple((uses.lines[0], tuple(sorted(_names(uses.variables)))) for uses in named)

    def group(self, found: Candidate) -> tuple[int, ...]:
        """The regions that share their copies with this one, itself included, or none if it runs alone."""
        is_shared = len(self._staying) > 1 or self.loops_around(found)
        return self._staying if is_shared and self.regions.index(found) in self._staying else ()

    @cached_property
    def _staying(self) -> tuple[int, ...]:
        return tuple(k for k, each in enumerate(self.regions) if self._stays(each) and not each.lists)

    def _stays(self, found: Candidate) -> bool:
        """Whether the loops around it leave its arrays on the device."""
        around, names = set().union(*self.loops_around(found)), _names(found.lowered.inputs)
        uses = (uses for label, uses in self._whole_uses.items() if label in around)
        return not any(each.beyond or names & _names(each.variables) for each in uses)

    def rewritten(self) -> frozenset[str]:
        """The buffers that a repeated region writes, or whose variables get other arrays in the loop."""
        repeated = [found for found in self.regions if self.loops_around(found)]
        around = set().union(*(loop for found in repeated for loop in self.loops_around(found)))
        rebound = _names(each.target.name for each in self._statements(around) if isinstance(each, ir.Assign))
        buffers = (buffer.name for found in self.regions for buffer in found.scop.interface.buffers)
        written = (found.scop.arrays[name].name for found in repeated for name in found.scop.written)
        return frozenset([*written, *(name for name in buffers if name.partition("[")[0] in rebound)])

    def comes_first(self, found: Candidate) -> bool:
        """Whether it runs at most once, and before anything else that could change an argument."""
        before = self._flow.reaching([found.piece.entry]) - found.piece.blocks
        repeats = any(found.piece.exit in loop for loop in self._flow.loops.values())
        return not repeats and all(map(self._analysis.is_pure, self._statements(before)))


def _names(variables: Iterable[str]) -> set[str]:
    return set(filter(None, map(user_name, variables)))
