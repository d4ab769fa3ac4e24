"""A private copy of a decorated function, which runs any configuration without being typed and extracted again."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

from ..abi.binary import Binary, KernelInfo
from ..abi.settings import Config
from ..abi.target import Target, TargetKind
from ..jit.call.regions import Region
from ..jit.call.specialization import Specialization
from ..jit.call.tuned_configs import TunedConfigs
from ..jit.call.variants import Inputs
from ..jit.dispatcher import Function
from ..jit.options import checked_config
from ..jit.report.dry_run import DryRun
from ..jit.report.explain import chosen_settings
from ..jit.report.tuning import Variant
from ..jit.store.tuning_db import Sizes
from ..runtime.program import Program
from ..scop.expr import Expr, Substitution, postorder
from ..scop.rejection import Rejection
from .space import BuiltKernel, Space, overruled, settings_of


class _TrialConfigs(TunedConfigs):
    """Supplies the configuration on trial in place of the saved ones."""

    def __init__(self, compiled: Specialization, function_copy: _TrialFunction) -> None:
        super().__init__(compiled.state, compiled.regions)
        self._trial_copy, self._winners = function_copy, []

    def targets(self, number: int, target: Target, inputs: Inputs) -> list[Target]:
        if (steady := self._trial_copy.steady) is not None:
            values = inputs.values()
            steady[number] = {name: v for name, v in steady.get(number, values).items() if values.get(name) is v}
        return [replace(target, config=self._trial_copy.config) if target.kind == self._trial_copy.kind else target]

    def fill_slot(self, region: Region, program: Program) -> None:
        if self._trial_copy.steady is None:
            super().fill_slot(region, program)


class _TrialFunction(Function):
    kind = ""
    """The target that is being tuned."""
    config = Config()
    steady: dict[int, dict[Expr, Expr]] | None = None
    """While a call is observed, the inputs that were the same in all runs of each region."""

    def compile(self, signature: Any) -> Any:
        entry_point = super().compile(signature)
        for compiled in self.compiled:
            if not isinstance(compiled.choices, _TrialConfigs):
                compiled.choices = _TrialConfigs(compiled, self)
        return entry_point

    @property
    def compiled(self) -> list[Specialization]:
        return [result.metadata["polyacc"] for result in self.overloads.values()]


@cache
def _trial_copy(function: Function, original: Specialization) -> _TrialFunction:
    """It has the globals that the original was compiled with."""
    function_copy = _TrialFunction(original.function, replace(original.options, strict=False, cache=False))
    if function._declared is not None:
        function_copy._declare(function._declared)
    return function_copy


class Workbench:
    """The user's function keeps its statistics, and other threads can go on calling it.

    The workbenches of one signature share their copy and all that it has compiled, so use one at a time.
    """

    def __init__(self, function: Function, args: Iterable[Any], kwargs: Mapping[str, Any] | None = None) -> None:
        if not isinstance(function, Function):
            raise TypeError(f"only a function with @polyacc.jit can be tuned, not {function!r}")
        self.args, self.kwargs, self.fixed = tuple(args), dict(kwargs or {}), function._options.config
        self.original, regions = function._dry_run(self.args, self.kwargs)
        self.kind = next((region.kind for region in regions if region.kind.has_device), TargetKind.CPU)
        self.space = Space(self.original.target(self.kind).chip if self.kind.has_device else None)
        self.function = _trial_copy(function, self.original)
        self.function.kind = self.kind
        self.use({})

    def variant(self, config: Mapping[str, Any]) -> Variant:
        return Variant.of(self.original.name, overruled(checked_config(config), self.fixed))

    def use(self, config: Mapping[str, Any]) -> None:
        """From now on, `function` runs this configuration. It is compiled when it is first needed."""
        self.function.config = Config.of(self.variant(config).config)
        self._empty_slots()

    def _empty_slots(self) -> None:
        for compiled in self.function.compiled:
            compiled.choices.empty_slots()

    def _dry_run(self) -> list[DryRun]:
        _, regions = self.function._dry_run(self.args, self.kwargs)
        return [region for region in regions if region.kind == self.kind]

    def resolved(self) -> tuple[BuiltKernel, ...]:
        """The kernels of the configuration in use."""
        built = [(each.program.binary, each.known) for each in self._dry_run() if isinstance(each.program, Program)]
        return tuple(_built(kernel, binary, known) for binary, known in built for kernel in binary.kernels)

    def refusals(self) -> list[Rejection]:
        return [each.program for each in self._dry_run() if isinstance(each.program, Rejection)]

    def variants(self) -> list[Variant]:
        """The default, and those that make one listed change to all kernels. Only the default is compiled."""
        self.use({})
        found = [self.variant({})]
        for kernel in self.resolved():
            fixed = settings_of(self.fixed, kernel.name)
            changes = (change for change in self.space.listed(kernel) if self.space.fits(kernel, change | fixed))
            found += map(self.variant, changes)
        return list({variant.name: variant for variant in found}.values())

    @contextmanager
    def without_kernels(self) -> Iterator[None]:
        """The calls within run the loops that the regions fall back on."""
        slots = [(region.slot, region.slot.skip) for compiled in self.function.compiled for region in compiled.regions]
        for slot, _ in slots:
            slot.skip = True
        try:
            yield
        finally:
            for slot, skip in slots:
                slot.skip = skip

    @contextmanager
    def observing(self) -> Iterator[list[Sizes | None]]:
        """Afterwards the list has the sizes of each region in the calls within."""
        sizes: list[Sizes | None] = []
        steady = self.function.steady = {}
        self._empty_slots()
        try:
            yield sizes
        finally:
            self.function.steady = None
        regions = self.function._compiled_for(self.args, self.kwargs)[0].regions
        sizes += (_sizes(region, steady[k]) if k in steady else None for k, region in enumerate(regions))


def chosen(function: Function, args: Iterable[Any]) -> Variant:
    """What a call with these arguments runs: a saved choice, or else the default."""
    compiled, regions = function._dry_run(tuple(args), {})
    winners = (compiled.choices.winner(each.region, each.kind, each.known) for each in regions)
    return Variant.of(compiled.name, next((each.config for each in winners if each), compiled.options.config))


def _sizes(region: Region, inputs: Mapping[Expr, Expr]) -> Sizes:
    """The shapes of its arrays, and the integers that its bounds and subscripts use."""
    interface, used = region.variants.source.interface, set(postorder(region.variants.scop.parameters.values()))
    scalars = [name for name in interface.inputs[: len(interface.scalars)] if name in used]
    shapes = [extent for buffer in interface.buffers for extent in buffer.shape]
    return {name.value: int(inputs[name].value) for name in (*shapes, *scalars) if name in inputs}


def _built(kernel: KernelInfo, binary: Binary, known: Mapping[Expr, Expr]) -> BuiltKernel:
    extents, values = map(Substitution(known), (*kernel.grid, *kernel.block)), chosen_settings(kernel, known)
    return BuiltKernel(
        kernel.name,
        kernel.summary,
        tuple(extent.value if extent.op == "const" else None for extent in extents),
        tuple((name, values.get(name)) for name in kernel.choices),
        min((buffer.itemsize for buffer in binary.interface.buffers), default=8),
    )
