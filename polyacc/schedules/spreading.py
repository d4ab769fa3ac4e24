"""Parallel loops that lie directly inside one another, as one range for threads to share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ..ppcg.mapping.geometry import count_of, unflatten
from ..ppcg.plan.nodes import Loop, Step
from ..scop.expr import ONE, Expr
from .tree import For, points
from .writer import Place, Writer


class Spread:
    def __init__(self, writer: Writer, root: For, joins: Callable[[For], bool]) -> None:
        self._writer, self.loops = writer, [root]
        while len((last := self.loops[-1]).body) == 1 and not last.caches:
            if not isinstance(inner := last.body[0], For) or not joins(inner):
                break
            self.loops.append(inner)
        self._ranges = [writer.host.range(loop.variable, points(root)) for loop in reversed(self.loops)]
        self.count = count_of(bounds for bounds, _ in self._ranges)

    def steps(self, place: Place, start: Expr, stop: Expr, step: Expr = ONE) -> list[Step]:
        """Some of the points of the box around the loops, of which the innermost runs fastest."""
        writer, scanner = self._writer, place.scanner
        for bounds, inside in self._ranges:
            scanner = scanner.knowing(bounds.index, given=inside.context)

        def build(summing: Place) -> list[Step]:
            flat, inside = writer.index(), replace(summing, scanner=scanner, uniform=scanner)
            body = (*unflatten(flat, [bounds for bounds, _ in self._ranges]), *writer.body(self.loops[-1], inside))
            return [Loop(flat, start, stop, body, step, "" if step is ONE else "rolled")]

        return writer.accumulating(self.loops[0], place, build)
