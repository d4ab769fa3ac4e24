"""One compiled signature: its regions, and the target that each is compiled for."""

from __future__ import annotations

import inspect
import secrets
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from ... import timing
from ...abi.chip import Chip
from ...abi.settings import Config
from ...abi.target import Target, TargetKind
from ...arrays.places import chosen_gpu
from ...runtime import cuda, nvtx
from ...runtime.program import Origin, Program, Words
from ...schedules.script import Script
from ...scop.interface import Assumption, Source
from ...scop.model import Scop
from ...scop.rejection import Rejection
from ..frontend.shape_eval import ShapeEvaluator, Sources
from ..frontend.touches import Touch
from ..options import Options
from ..store.folder import CacheNamespace, Folder
from . import glue
from .costs import Costs
from .timeline import Timeline
from .tuned_configs import TunedConfigs
from .variants import Inputs, Variants

if TYPE_CHECKING:
    from ..frontend.lowering.scalars import Code
    from .stats import CallStats


@dataclass(eq=False)
class FunctionState:
    """What the signatures of a function share."""

    function: Any
    options: Options
    warned: dict[str, object] = field(default_factory=dict)
    """The topics of the warnings so far."""
    ledgers: list[CallStats] = field(default_factory=list)

    def has_device(self) -> bool:
        """Whether host code is to provide for arrays that stay on a device."""
        if self.options.target != "auto":
            return self.options.target != "cpu"
        with timing.stage("driver's start"):
            return self.gpu() is not None

    def gpu(self) -> cuda.Cuda | None:
        return chosen_gpu(self.options.device)

    def warn(self, category: type[Warning], topic: str, line: int, message: str) -> None:
        """Once for each topic, however many threads come at once."""
        if self.warned.setdefault(topic, ours := object()) is ours:
            name, file = self.function.__name__, self.function.__code__.co_filename
            warnings.warn_explicit(f"`{name}`: {message}", category, file, line)


@dataclass(frozen=True)
class RegionOutline:
    source: Source
    assumptions: tuple[Assumption, ...]
    """Those of its first model."""
    has_loops: bool
    sources: Sources
    scope: tuple[int, ...]
    """The numbers of the regions, this one among them, between which its arrays may stay on the device."""
    repeats: bool
    """Whether it lies in one of numba's loops."""
    costs: Costs | None
    """Under `target="auto"`."""
    script: Script | None = None
    """The user's schedule for it."""


@dataclass(frozen=True)
class Outline:
    """What extraction found in a function. It is plain data, and all that calls and reports need of that stage."""

    regions: tuple[RegionOutline, ...]
    rejections: tuple[Rejection, ...]
    """The loops that are in no region."""
    shapes: ShapeEvaluator
    decides_early: bool = True
    """Whether a call that offloads nothing is known for one before it has changed anything."""
    error_model: str = "python"
    """numba's, which a helper inherits from its first caller."""
    touches: tuple[Touch, ...] = ()
    """If its arguments are on the GPU, where host code needs arrays."""
    touches_on_entry: bool = False
    """Whether the first of them comes before all of the function, and not at a step."""
    respects_read_only: bool = False
    """Whether it surely leaves read-only arguments unchanged."""
    identity: str = field(default_factory=partial(secrets.token_hex, 16))
    """What the cache files its regions' binaries under."""


@dataclass(eq=False)
class Region:
    outline: RegionOutline
    variants: Variants
    symbol: str
    """By which host code finds the slot."""
    scope: list[Region] = field(default_factory=list)
    slot: glue.Slot = field(default_factory=glue.Slot)
    refusal: Rejection | None = None
    """Why it is skipped in every call."""
    witness: Callable[[Words], None] | None = None
    """Is shown the next frame that comes through Python, with the arrays on the host."""

    @property
    def line(self) -> int:
        return self.variants.source.line


class Specialization:
    """An outline at work in this process, whether it has just been extracted or comes from the cache."""

    _by_symbol: ClassVar[dict[str, Specialization]] = {}

    def __init__(
        self, state: FunctionState, function: Any, outline: Outline, symbol: str, scops: Sequence[Scop] = ()
    ) -> None:
        """`function` has the globals that the outline was made with. Host code knows the record by `symbol`."""
        self.state, self.function, self.outline, self.symbol = state, function, outline, symbol
        self.options, self.rejections = state.options, outline.rejections
        self.name, self.filename = function.__name__, function.__code__.co_filename
        self.line = function.__code__.co_firstlineno
        self.code: Code | None = None
        """The function as numba typed it, before any region was cut out, if that was in this process."""
        self.record = glue.Record(name=self.name.encode(errors="replace"))
        self.record.push_range, self.record.pop_range = nvtx.range_functions()
        self.choices = TunedConfigs(self)
        self.timeline = Timeline(self.name)
        self.regions = [self._region(k, scops[k] if scops else None) for k in range(len(outline.regions))]
        for region in self.regions:
            region.scope = [self.regions[k] for k in region.outline.scope]
            glue.publish(region.slot, region.symbol)
        glue.publish(self.record, symbol)
        self._by_symbol[symbol] = self
        self._targets: dict[str, Target] = {}
        self._has_opened = False
        self._loaded: set[Program] = set()

    @classmethod
    def after_bug(cls, state: FunctionState, details: str) -> Specialization:
        """All of the function stays numba's, so it needs every argument on the host."""
        function, in_place = state.function, state.options.in_place
        line, count = function.__code__.co_firstlineno, len(inspect.signature(function).parameters)
        touches = (Touch(range(line, line + 1), frozenset(range(count))),) if in_place else ()
        outline = Outline(
            (), (Rejection.of_bug(line, details),), ShapeEvaluator(()), touches=touches, touches_on_entry=in_place
        )
        return cls(state, function, outline, glue.new_symbol())

    @property
    def has_steps(self) -> bool:
        """Whether its host code differs from numba's between its entry and its exit."""
        return bool(self.regions or self.outline.touches)

    def _region(self, number: int, scop: Scop | None) -> Region:
        outline, cache = self.outline.regions[number], CacheNamespace(f"{self.outline.identity} {number}")
        first_kernel = partial(self._first_kernel, number)
        origin, targets = Origin(self.name, self.filename, outline.source.line), partial(self._tuned_targets, number)
        source, exact, by_hand = outline.source, self.options.exact, self.options.script is not None
        variants = Variants(
            source,
            outline.assumptions,
            scop,
            exact,
            first_kernel,
            cache,
            self.timeline,
            origin,
            targets,
            outline.script,
            by_hand,
        )
        return Region(outline, variants, f"{self.symbol}.{number}")

    def _tuned_targets(self, number: int, target: Target, inputs: Inputs) -> Sequence[Target]:
        return self.choices.targets(number, target, inputs)

    @classmethod
    def linked_into(cls, symbols: Iterable[str]) -> list[Specialization]:
        """The signatures whose host code is in a module with these symbols."""
        return [cls._by_symbol[symbol] for symbol in symbols if symbol in cls._by_symbol]

    def keep_in(self, folder: Folder) -> None:
        """From now on, the regions look there before they build anything."""
        for region in self.regions:
            region.variants.cache.folder = folder

    def _first_kernel(self, number: int, target: Target) -> int:
        """Kernels are numbered through the whole function, so the regions before this one are compiled too."""
        return sum(region.variants.kernel_count(target) for region in self.regions[:number])

    def target(self, kind: str) -> Target:
        if kind not in self._targets:
            options, device = self.options, self.state.gpu() if kind == "cuda" else None
            chip = device.chip if device else Chip()
            source_file = self.filename if options.lineinfo else None
            config = Config.of(options.config)
            target = Target(
                TargetKind(kind), options.exact, chip, options.math, config, source_file, in_place=options.in_place
            )
            if kind == "cuda" and not device:  # a later call may still find one
                return target
            self._targets[kind] = target
        return self._targets[kind]

    def open_gpu(self) -> cuda.Cuda:
        """Raises `Fault` if there is no usable one. Under `auto`, the context waits for the first program."""
        find = cuda.open_device if self.options.target == "cuda" and self.regions else cuda.find_device
        if not self._has_opened:
            with self.timeline.stage("driver's start"):
                find(self.options.device or 0)
            self._has_opened = True
        return find(self.options.device or 0)

    def load_on_gpu(self, program: Program) -> None:
        """Have the driver compile the program's PTX, if it has not yet. Raises `Fault`."""
        if program not in self._loaded:
            device = self.open_gpu()
            with self.timeline.stage("driver's start"):
                device.open()
            with self.timeline.stage("driver's compiler"), device.current():
                device.load(program)
            self._loaded.add(program)
