"""Which configuration each region of a signature runs with: the function's own, or one that tuning has saved."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import llvmlite.binding as llvm

from ...abi.settings import Config
from ...abi.target import Target, TargetKind
from ...errors import TuningWarning
from ...runtime.program import Program
from ...scop.expr import Expr
from ...scop.interface import Source
from ..store import tuning_db
from ..store.tuning_db import Winner
from .cores import thread_count
from .regions import Region
from .size_dispatch import SizeDispatch
from .state import FunctionState
from .variants import Inputs

_INCIDENTAL = re.compile(r"call void @polyacc\.line\(.*|;.*|\b[\w.$]+:$|(?<= )(?:reassoc|contract|afn) ", re.MULTILINE)
_LOCAL = re.compile(r'%(?:"[^"]*"|[\w.$-]+)')


class TunedConfigs:
    """A function that has no file of winners pays for one attempt to open it."""

    def __init__(self, state: FunctionState, regions: Sequence[Region]) -> None:
        self._state, self._regions = state, regions
        self.file = tuning_db.file_for(state.function.__name__)
        self._dispatches: dict[tuple[Region, bool], SizeDispatch] = {}

    @cached_property
    def body(self) -> str:
        """A digest of the regions as numba lowered them, with their helpers, constants and types, but no lines.

        A schedule of the user's makes it another function.
        """
        texts = [_essence(region.variants.source) for region in self._regions]
        if script := self._state.options.script:
            texts.append(script.text())
        return hashlib.sha256(repr(texts).encode()).hexdigest()[:16]

    @property
    def options(self) -> dict[str, Any]:
        options = self._state.options
        return {"exact": options.exact, "math": options.math, "config": options.config}

    def device(self, kind: TargetKind) -> str:
        if not kind.has_device:
            threads = thread_count()
            return f"{llvm.get_host_cpu_name()} CPU, {threads} thread{'s' * (threads != 1)}"
        if kind.is_gpu and (device := self._state.gpu()):
            return device.name
        return kind

    @cached_property
    def _winners(self) -> list[Winner]:
        try:
            everything = tuning_db.read(self.file)
        except tuning_db.Unreadable as why:
            self.warn(f"{self.file} {why}, so the compiler's own choices are used.")
            return []
        regions = len(self._regions)
        return [e for e in everything if (e.options, e.body, len(e.sizes)) == (self.options, self.body, regions)]

    def warn(self, message: str) -> None:
        self._state.warn(TuningWarning, message, self._state.function.__code__.co_firstlineno, message)

    def adopt(self, winner: Winner) -> None:
        """Use it from the next call on."""
        self._winners = [winner, *(each for each in self._winners if each.key != winner.key)]
        self.empty_slots()

    def reload(self) -> None:
        """Read the file again at the next call."""
        vars(self).pop("_winners", None)
        self.empty_slots()

    def empty_slots(self) -> None:
        self._dispatches = {}
        for region in self._regions:
            region.slot.run = region.slot.enter = None

    def _cases(self, region: Region, kind: TargetKind) -> Iterator[tuple[Winner, dict[Expr, int]]]:
        number = self._regions.index(region)
        inputs = {name.value: name for name in region.variants.source.interface.inputs}
        for winner in self._winners:
            sizes = winner.sizes[number]
            if sizes is not None and winner.device == self.device(kind) and sizes.keys() <= inputs.keys():
                yield winner, {inputs[name]: size for name, size in sizes.items()}

    def winner(self, region: Region, kind: TargetKind, known: Mapping[Expr, Expr]) -> Winner | None:
        """A size that is not known yet, as in `explain`, is taken to fit."""
        for winner, sizes in self._cases(region, kind):
            if all(known[name].value == size for name, size in sizes.items() if name in known):
                return winner
        return None

    def targets(self, number: int, target: Target, inputs: Inputs) -> list[Target]:
        """What to compile a region for. The first that works is used."""
        if self._winners and (winner := self.winner(self._regions[number], target.kind, inputs.values())):
            return [replace(target, config=Config.of(winner.config)), target]
        return [target]

    def fill_slot(self, region: Region, program: Program) -> None:
        """Let later calls like this one run the program without coming through Python."""
        if region.outline.needs_python:
            return
        target = program.binary.target
        key, field = (region, target.kind.has_device), "enter" if target.kind.has_device else "run"
        entry = program.code.address(field)
        if key not in self._dispatches and (cases := list(self._cases(region, target.kind))):
            configs = [*(winner.config for winner, _ in cases), self._state.options.config]
            sizes = [*(sizes for _, sizes in cases), {}]
            self._dispatches[key] = SizeDispatch(region.outline.source.interface, sizes, list(map(Config.of, configs)))
        if dispatch := self._dispatches.get(key):
            dispatch.add(target.config, entry)
            setattr(region.slot, field, dispatch.address)
        elif not getattr(region.slot, field):
            setattr(region.slot, field, entry)


def _essence(source: Source) -> str:
    numbers: dict[str, str] = {}
    text = _LOCAL.sub(lambda name: numbers.setdefault(name[0], f"%{len(numbers)}"), _INCIDENTAL.sub("", source.llvm))
    return repr((source.interface.buffers, source.locals, text.split()))
