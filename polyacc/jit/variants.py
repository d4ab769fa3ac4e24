"""The models and binaries of one region: the first, and those for calls that break its assumptions."""

from __future__ import annotations

import os
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ..binary import Binary, Target
from ..pipeline import model
from ..ppcg.mapping import work
from ..runtime.program import Program
from ..scop import limits
from ..scop.expr import TRUE, Expr, Substitution, float_value
from ..scop.interface import Assumption, Source, Variant
from ..scop.model import Scop
from ..scop.rejection import Rejection, Unsupported
from ..worker import Worker

WORKER = Worker()


class _Lock:
    """Guards isl's context and the worker. A forked child starts with it free."""

    def __init__(self) -> None:
        self._renew()
        os.register_at_fork(after_in_child=self._renew)

    def _renew(self) -> None:
        self.held = threading.RLock()


COMPILING = _Lock()


@dataclass(frozen=True)
class Inputs:
    """What is known of a call."""

    values: Callable[[], Mapping[Expr, Expr]]
    broken: Callable[[Program], Sequence[Assumption]] | None = None
    """A faster and complete check, for a call that is really being made."""


class Variants:
    def __init__(self, source: Source, scop: Scop, exact: bool, previous: Variants | None) -> None:
        self.source = source
        self.scop = scop
        self._exact = exact
        self._previous = previous
        self._models: dict[Variant, Scop | Rejection] = {Variant(): scop}
        self._programs: dict[tuple[Variant, Target], Program | Rejection] = {}
        self._kernel_counts: dict[bool, int] = {}
        self._work: Expr | None = None

    def work(self, inputs: Inputs) -> float:
        if self._work is None:
            with COMPILING.held:
                self._work = work(self.scop)
        estimate = Substitution(inputs.values())(self._work)
        return float_value(estimate) if estimate.op == "const" else float("inf")

    def refuses_all(self, target: Target) -> bool:
        return isinstance(self._programs.get((Variant(), target)), Rejection)

    def choose(self, target: Target, inputs: Inputs) -> Program | Rejection:
        """The program for a call, compiled now if need be, or why there is none."""
        variant = Variant()
        while True:
            program = self._programs.get((variant, target))
            if isinstance(program, Program) and inputs.broken:
                broken = inputs.broken(program)
            else:
                if isinstance(scop := self._model(variant), Rejection):
                    return scop
                known = Substitution(inputs.values())
                broken = [assumption for assumption in scop.assumptions if known(assumption.broken) is TRUE]
                if not broken and not program:
                    self._compile(variant, scop, target)
                    continue
            if not broken:
                assert program
                return program
            if (remedy := self._remedy(variant, broken, inputs)) == variant:
                return Rejection(broken[0].line, broken[0].reason).about(self.source.line)
            variant = remedy

    def _remedy(self, variant: Variant, broken: Sequence[Assumption], inputs: Inputs) -> Variant:
        """A variant without the broken assumptions, or the same one if there is none."""
        aliases = dict(pair[::-1] for pair in variant.aliases)
        for pair in (assumption.overlap for assumption in broken if assumption.overlap):
            first, second = (aliases.get(name, name) for name in pair)
            joined = {name: first if root == second else root for name, root in {**aliases, second: first}.items()}
            separate = all(len({joined.get(name, name) for name in pair}) == len(pair) for pair in self.source.distinct)
            if first != second and separate and self._are_one_array(first, second, inputs):
                aliases = joined
        doubts = variant.doubts | {assumption.doubt for assumption in broken if assumption.doubt}
        remedy = Variant(doubts, tuple(sorted((root, name) for name, root in aliases.items())))
        return remedy if remedy in self._models or len(self._models) < limits.VARIANTS_PER_REGION else variant

    def _are_one_array(self, first: str, second: str, inputs: Inputs) -> bool:
        values = inputs.values()
        a, b = (
            next(buffer for buffer in self.source.interface.buffers if buffer.name == name) for name in (first, second)
        )
        return (a.type, a.parts, a.rank) == (b.type, b.parts, b.rank) and all(
            values.get(mine, mine) is values.get(theirs) for mine, theirs in zip(a.placement, b.placement, strict=True)
        )

    def _model(self, variant: Variant) -> Scop | Rejection:
        if variant not in self._models:
            with COMPILING.held:
                try:
                    self._models[variant] = model(self.source, variant, self._exact)
                except Unsupported as refusal:
                    self._models[variant] = Rejection(refusal.line, refusal.reason).about(self.source.line)
                except Exception:
                    self._models[variant] = Rejection.of_bug(self.source.line, traceback.format_exc())
        return self._models[variant]

    def _compile(self, variant: Variant, scop: Scop, target: Target) -> None:
        with COMPILING.held:
            if (variant, target) not in self._programs:
                built = WORKER.build(scop, target, self._first_kernel(target))
                self._kernel_counts.setdefault(
                    target.kind == "cpu", len(built.kernels) if isinstance(built, Binary) else 0
                )
                self._programs[variant, target] = (
                    Program(built) if isinstance(built, Binary) else built.about(built.line or self.source.line)
                )

    def _first_kernel(self, target: Target) -> int:
        """Kernels are numbered through the whole function, so the regions before this one are compiled too."""
        count, earlier = 0, []
        region = self._previous
        while region:
            earlier.append(region)
            region = region._previous
        for region in reversed(earlier):
            if (target.kind == "cpu") not in region._kernel_counts:
                region._compile(Variant(), region.scop, target)
            count += region._kernel_counts[target.kind == "cpu"]
        return count
