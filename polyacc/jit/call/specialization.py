"""One compiled signature: its regions, and the target that each is compiled for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any, ClassVar

from ...abi.chip import Chip
from ...abi.settings import Config
from ...abi.target import Target, TargetKind
from ...errors import DeviceError
from ...runtime import cuda, meter, nvtx
from ...runtime.device import Fault, NoRoom
from ...runtime.program import Program
from ...scop.model import Scop
from ...scop.rejection import Rejection
from ..store.folder import CacheNamespace, Folder
from . import glue
from .outline import Outline, RegionOutline
from .regions import Region
from .shape_eval import ShapeEvaluator
from .state import FunctionState
from .timeline import Timeline
from .tuned_configs import TunedConfigs
from .variants import Inputs, Variants


class Specialization:
    """The regions of an outline in this process, whether it has just been extracted or comes from the cache."""

    _by_symbol: ClassVar[dict[str, Specialization]] = {}

    def __init__(
        self, state: FunctionState, function: Any, outline: Outline, code: Any = None, scops: Sequence[Scop] = ()
    ) -> None:
        """`function` has the globals that the outline was made with."""
        self.state, self.function, self.outline, self.symbol = state, function, outline, outline.symbol
        self.options, self.rejections = state.options, outline.rejections
        self.name, self.filename = function.__name__, function.__code__.co_filename
        self.line = function.__code__.co_firstlineno
        self.code = code
        """The function as numba typed it, before any region was cut out, if that was in this process."""
        self.sizes: Sequence[Any] = ()
        """The integers and the shapes among the arguments of the call from Python that compiled it, if one did."""
        self.setbacks: Counter[Rejection] = Counter()
        """How often calls have left a region to numba, by cause."""
        self.record = glue.Record(name=self.name.encode(errors="replace"), function=id(state))
        self.record.asks = outline.asks and state.runs_in_place
        self.record.patience = 0 if self.options.policy.is_automatic else glue.PATIENCE
        self.record.push_range, self.record.pop_range = nvtx.range_functions()
        self.record.charge, self.record.count = meter.functions()
        self.timeline = Timeline(self.name)
        self.regions: list[Region] = []
        for region, scop in zip_longest(outline.regions, scops):
            self._add_region(region, scop)
        self.choices = TunedConfigs(state, self.regions)
        glue.publish(self.record, self.symbol)
        self._by_symbol[self.symbol] = self
        self._targets: dict[tuple[TargetKind, Chip | None], Target] = {}
        self._has_opened = False

    @staticmethod
    def of(result: Any) -> Specialization | None:
        """Behind one of numba's compile results, if the function is polyacc's."""
        return result.metadata.get("polyacc") if result.metadata else None

    @classmethod
    def after_bug(cls, state: FunctionState, details: str) -> Specialization:
        """All of the function stays numba's."""
        outline = Outline((), (Rejection.of_bug(state.function.__code__.co_firstlineno, details),), ShapeEvaluator(()))
        return cls(state, state.function, outline)

    def _add_region(self, outline: RegionOutline, scop: Scop | None) -> None:
        number, earlier = len(self.regions), [region.variants for region in self.regions]
        cache, targets = CacheNamespace(f"{self.outline.identity} {number}"), partial(self._tuned_targets, number)
        variants = Variants(self.state, outline, scop, earlier, cache, self.timeline, targets)
        region = Region(outline, variants, f"{self.symbol}.{number}")
        glue.publish(region.slot, region.symbol)
        self.regions.append(region)

    def _tuned_targets(self, number: int, target: Target, inputs: Inputs) -> Sequence[Target]:
        """Tuning replaces `choices` while it runs its trials."""
        return self.choices.targets(number, target, inputs)

    @classmethod
    def every(cls) -> list[Specialization]:
        """All that this process has compiled or loaded."""
        return list(cls._by_symbol.values())

    @classmethod
    def linked_into(cls, symbols: Iterable[str]) -> list[Specialization]:
        """The signatures whose host code is in a module with these symbols."""
        return [cls._by_symbol[symbol] for symbol in symbols if symbol in cls._by_symbol]

    def keep_in(self, folder: Folder) -> None:
        """From now on, the regions look there before they build anything."""
        for region in self.regions:
            region.variants.cache.folder = folder

    def target(self, kind: TargetKind) -> Target:
        options, device = self.options, self.state.gpu() if kind.is_gpu else None
        if (key := (kind, device.chip if device else None)) not in self._targets:
            chip, source_file = key[1] or Chip(), self.filename if options.lineinfo else None
            config = Config.of(options.config)
            self._targets[key] = Target(kind, options.exact, chip, options.math, config, source_file)
        return self._targets[key]

    def open_gpu(self) -> cuda.Cuda:
        """Raises `Fault` if there is no usable one. Under `auto`, the context waits for the first program."""
        find = cuda.open_device if self.options.policy.requires_gpu and self.regions else cuda.find_device
        if not self._has_opened:
            with self.timeline.stage("driver's start"):
                find(self.state.ordinal or 0)
            self._has_opened = True
        return find(self.state.ordinal or 0)

    def require_gpu(self) -> None:
        try:
            self.open_gpu()
        except Fault as fault:
            raise DeviceError(
                f'`{self.name}` has target="cuda", but there is no usable GPU: {fault}. '
                'target="cpu" runs on the processor, target="emulate" runs the GPU kernels on it, '
                'and target="auto" chooses by itself.'
            ) from None

    def load_on_gpu(self, program: Program) -> None:
        """Have the driver compile the program's PTX, if it has not yet. Raises `Fault`."""
        if (device := self.open_gpu()).ordinal not in program.kernels:
            try:
                with self.timeline.stage("driver's start"):
                    device.open()
                with self.timeline.stage("driver's compiler"), device.current():
                    device.load(program)
            except Fault as fault:
                raise NoRoom.if_so(fault) from None
