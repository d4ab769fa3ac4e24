"""The models and binaries of one region: the first, and those for calls that break its assumptions."""

from __future__ import annotations

import os
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from ... import timing
from ...abi.binary import Binary
from ...abi.settings import Config
from ...abi.target import Target
from ...codegen.sequential import build_sequential
from ...errors import ScheduleError, pass_on_interrupt
from ...pipeline import model
from ...runtime.device import Fault
from ...runtime.program import Origin, Program, SequentialProgram, words_at
from ...scop import limits
from ...scop.expr import TRUE, Expr, Substitution
from ...scop.interface import Assumption, Variant, find_variant
from ...scop.model import Scop
from ...scop.rejection import Rejection, Unsupported
from ...worker import Worker
from ..store.folder import CacheNamespace
from .guards import Guards
from .outline import RegionOutline
from .state import FunctionState
from .timeline import Timeline, holding

WORKER = Worker()


class Lock:
    """A forked child starts with it free."""

    def __init__(self) -> None:
        self._renew()
        os.register_at_fork(after_in_child=self._renew)

    def _renew(self) -> None:
        self.held = threading.RLock()


COMPILING = Lock()
"""Guards isl's context and the worker."""


@dataclass(frozen=True)
class Inputs:
    """What is known of a call."""

    values: Callable[[], Mapping[Expr, Expr]]
    broken: Callable[[Program], Sequence[Assumption]] | None = None
    """A faster and complete check, for a call that is really being made."""
    frame: int = 0
    """The address of that call's frame."""

    def broken_among(self, assumptions: Sequence[Assumption]) -> list[Assumption]:
        known = Substitution(self.values())
        return [each for each in assumptions if known(each.broken) is TRUE]


def _is_lasting(outcome: object) -> bool:
    return not isinstance(outcome, Rejection) or outcome.lasting


def _numbering(target: Target) -> tuple[bool, Config]:
    """What the number of kernels depends on."""
    return target.kind.has_device, target.config


def _label(variant: Variant) -> str:
    return repr((sorted(variant.dropped), variant.aliases))


class Variants:
    """Everything is made when it is first needed, and only if the `cache` does not have it."""

    def __init__(
        self,
        state: FunctionState,
        outline: RegionOutline,
        scop: Scop | None,
        earlier: Sequence[Variants],
        cache: CacheNamespace,
        timeline: Timeline,
        targets: Callable[[Target, Inputs], Sequence[Target]],
    ) -> None:
        """Kernels are numbered through the whole function, so the `earlier` regions are compiled before this one."""
        self.source, self.script, self.cache = outline.source, outline.script, cache
        self._exact, self._by_hand = state.options.exact, state.options.script is not None
        self._origin = Origin(self.source.function, state.function.__code__.co_filename, self.source.line)
        self._earlier, self._timeline, self._targets = earlier, timeline, targets
        self._assumptions: dict[Variant, Sequence[Assumption] | Rejection] = {Variant(): outline.assumptions}
        self._models: dict[Variant, Scop | Rejection] = {Variant(): scop} if scop else {}
        self._programs: dict[tuple[Variant, Target], Program | Rejection] = {}
        self._guards: dict[Variant, Guards | None] = {}
        self._sequential: SequentialProgram | None = None
        self._kernel_counts: dict[tuple[bool, Config], int] = {}

    @contextmanager
    def _compiling(self, stage: str, suffix: str = "") -> Iterator[None]:
        name = f"region at line {self.source.line}{suffix}"
        with self._timeline.stage(stage), timing.stage(name), holding(COMPILING.held):
            yield

    @property
    def scop(self) -> Scop:
        """The first model."""
        if Variant() not in self._models:
            with self._compiling("modelling"):
                self._models[Variant()] = model(self.source, Variant(), self._exact, by_hand=self._by_hand)
        scop = self._models[Variant()]
        assert isinstance(scop, Scop)
        return scop

    @property
    def programs(self) -> list[Program]:
        """Those that have been compiled."""
        return [each for each in list(self._programs.values()) if isinstance(each, Program)]

    @property
    def sequential(self) -> SequentialProgram | Rejection:
        if not self._sequential:
            with self._compiling("kernels", ", for one thread"):
                if isinstance(built := WORKER.run(partial(build_sequential, self.source)), Rejection):
                    return built
                self._sequential = SequentialProgram(built)
        return self._sequential

    def refuses_all(self, target: Target) -> bool:
        return isinstance(self._programs.get((Variant(), target)), Rejection)

    def choose(self, target: Target, inputs: Inputs) -> Program | Rejection:
        """The program for a call, compiled now if need be, or why there is none. Tuning may overrule `target`."""
        try:
            for each in self._targets(target, inputs):
                if isinstance(program := self._choose(each, inputs), Program):
                    break
        except (Warning, Fault, MemoryError, ScheduleError):
            raise
        except Exception as error:
            pass_on_interrupt(error)
            return Rejection.of_bug(self.source.line, traceback.format_exc())
        return program

    def _choose(self, target: Target, inputs: Inputs) -> Program | Rejection:
        variant, broken = find_variant(partial(self._broken_in_program, target, inputs), partial(self._relax, inputs))
        if broken:
            return Rejection(broken[0].line, broken[0].reason).about(self.source.line)
        return refusal if isinstance(refusal := self._assumed(variant), Rejection) else self._programs[variant, target]

    def variant_for(self, inputs: Inputs) -> Variant:
        """The model that a call needs, or the first if none will do. No kernel is compiled."""
        variant, broken = find_variant(partial(self._broken_in_model, inputs), partial(self._relax, inputs))
        return Variant() if broken or isinstance(self._assumed(variant), Rejection) else variant

    def _broken_in_model(self, inputs: Inputs, variant: Variant) -> Sequence[Assumption]:
        """Most models are asked once, and then have a program. Any other gets native code at the second time."""
        if isinstance(assumptions := self._assumed(variant), Rejection):
            return []
        if not inputs.frame:
            return inputs.broken_among(assumptions)
        if variant not in self._guards:
            self._guards[variant] = None
            return inputs.broken_among(assumptions)
        if not (guards := self._guards[variant]):
            with self._compiling("modelling"):
                guards = self._guards[variant] = Guards(self.source.interface, assumptions)
        return guards.broken(inputs.frame)

    def _broken_in_program(self, target: Target, inputs: Inputs, variant: Variant) -> Sequence[Assumption]:
        """A variant is compiled only if its model holds. The mapping then adds assumptions of its own."""
        if (variant, target) not in self._programs:
            if (broken := self._broken_in_model(inputs, variant)) or isinstance(self._assumed(variant), Rejection):
                return broken
            self._compile(variant, target)
        if isinstance(program := self._programs[variant, target], Rejection):
            return self._broken_in_model(inputs, variant)
        return inputs.broken(program) if inputs.broken else inputs.broken_among(program.binary.assumptions)

    def _relax(self, inputs: Inputs, variant: Variant, broken: Sequence[Assumption]) -> Variant:
        """A variant without the broken assumptions, or the same one if there is none."""
        relaxed = variant.without(broken).joining(broken, self.source, partial(self._are_one_array, inputs))
        has_room = len(self._assumptions) < limits.VARIANTS_PER_REGION
        return relaxed if has_room or relaxed in self._assumptions else variant

    def _are_one_array(self, inputs: Inputs, first: str, second: str) -> bool:
        a, b = (
            next(buffer for buffer in self.source.interface.buffers if buffer.name == name) for name in (first, second)
        )
        if (a.type, a.parts, a.rank) != (b.type, b.parts, b.rank):
            return False
        pairs, interface = zip(a.placement, b.placement, strict=True), self.source.interface
        if inputs.frame:
            words = words_at(inputs.frame, interface.words)
            return all(words[interface.word[mine]] == words[interface.word[theirs]] for mine, theirs in pairs)
        values = inputs.values()
        return all(values.get(mine, mine) is values.get(theirs) for mine, theirs in pairs)

    def _assumed(self, variant: Variant) -> Sequence[Assumption] | Rejection:
        def assume() -> Sequence[Assumption] | Rejection:
            return scop.assumptions if isinstance(scop := self._model(variant), Scop) else scop

        if variant not in self._assumptions:
            with self._compiling("modelling"):
                self._assumptions[variant] = self.cache.fetch(f"assumptions {_label(variant)}", assume, _is_lasting)
        return self._assumptions[variant]

    def _model(self, variant: Variant) -> Scop | Rejection:
        if variant not in self._models:
            try:
                self._models[variant] = model(self.source, variant, self._exact, by_hand=self._by_hand)
            except Unsupported as refusal:
                self._models[variant] = Rejection(refusal.line, refusal.reason).about(self.source.line)
            except Exception:
                return Rejection.of_bug(self.source.line, traceback.format_exc())
        return self._models[variant]

    def build_ahead(self, target: Target, inputs: Inputs) -> None:
        """Let the worker build the first model, if a call is going to need it, while numba compiles the host code."""
        if not self._earlier and not self.script and not self._broken_in_model(inputs, Variant()):
            with holding(COMPILING.held):
                WORKER.build_ahead(self.scop, self._targets(target, inputs)[0])

    def kernel_count(self, target: Target) -> int:
        """Of the variant that was compiled first."""
        if _numbering(target) not in self._kernel_counts:
            self._compile(Variant(), target)
        return self._kernel_counts[_numbering(target)]

    def _compile(self, variant: Variant, target: Target) -> None:
        first_kernel = sum(each.kernel_count(target) for each in self._earlier)

        def build() -> Binary | Rejection:
            scop = self._model(variant)
            return WORKER.build(scop, target, first_kernel, self.script) if isinstance(scop, Scop) else scop

        with self._compiling("kernels", f", for {target.kind}"):
            if (variant, target) in self._programs:
                return
            built = self.cache.fetch(f"binary {_label(variant)} {target} {first_kernel}", build, _is_lasting)
            self._kernel_counts.setdefault(_numbering(target), len(built.kernels) if isinstance(built, Binary) else 0)
            with timing.stage("link"):
                self._programs[variant, target] = (
                    Program(built, self._origin)
                    if isinstance(built, Binary)
                    else built.about(built.line or self.source.line)
                )
