"""polyacc as a provider: its variants, its search, and its kernels' times."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields
from typing import Any

import polyacc

from .. import tuning
from ..abi.settings import Settings
from ..measurement.stopwatch import Sample, clocked
from .operations.base import Arguments, Work
from .providers import Candidate, Case, Provider
from .selection import Selection
from .sweeps import Parameter, Problem, integers, names

_HELP = {each.name: each.metadata["help"] for each in fields(Settings)}
_SIZES = ("cta_m", "cta_n", "cta_k", "stages", "split_k_slices")
SETTINGS = (
    *(Parameter(name, integers(), None, _HELP[name]) for name in _SIZES),
    Parameter("op_class", names(("simt", "tensorop"), "class"), None, _HELP["op_class"]),
)


@dataclass
class Polyacc(Provider):
    target: str
    exact: bool = False
    math: str | None = None
    graphs: bool = True
    settings: tuple[str, ...] = ()
    """The parameters of a problem that go into `config`."""
    name = "polyacc"
    _functions: dict[object, Any] = field(default_factory=dict)

    def work(self, case: Case) -> Work:
        if stated := case.operation.work(case.problem):
            return stated
        report = self._jitted(case).explain(*case.arguments)
        return Work(report.flops, report.bytes)

    def variants(self, case: Case, selection: Selection) -> list[tuning.Variant]:
        variants = {each.name: each for each in self._bench(case).variants()}
        return [variants[name] for name in selection.among(list(variants))]

    def search(
        self, case: Case, selection: Selection, budget: float, epsilon: float, on_trial: Callable[[tuning.Trial], None]
    ) -> tuning.Tuning:
        variants = self.variants(case, selection) if selection else None
        return tuning.search(
            self._jitted(case), case.arguments, budget=budget, variants=variants, tolerance=epsilon, on_trial=on_trial
        )

    def kernel(self, case: Case) -> str:
        """The name of the variant that a plain call runs."""
        return tuning.chosen(self._jitted(case), case.arguments).name

    def function(self, case: Case, variant: tuning.Variant | None) -> Any:
        """Without a variant, as under the plain decorator, which takes a saved choice if there is one."""
        if variant is None:
            return self._jitted(case)
        bench = self._bench(case)
        bench.use(variant.config)
        return bench.function

    def candidate(self, case: Case, variant: tuning.Variant | None = None) -> Candidate:
        function = self.function(case, variant)
        start, before = time.perf_counter(), Counter(function.stats.fallbacks)
        whole = function.timings(*case.arguments).total
        compile_seconds = time.perf_counter() - start if variant else whole  # Variants share one function.

        def notes() -> list[str]:
            causes = Counter(function.stats.fallbacks) - before
            found = [f"A loop ran as numba's own: {cause}." for cause in causes]
            return found + list(_replaced(self._config(case.problem), self.math, function, case.arguments))

        kernel = variant.name if variant else self.kernel(case)
        return Candidate(lambda: self._call(function, case.arguments), compile_seconds, kernel, notes)

    def _call(self, function: Any, arguments: Arguments) -> Sample:
        with polyacc.profile(per_kernel=False, graphs=self.graphs) as profile:
            sample = clocked(function, arguments)
        place = next((row.target for row in profile.rows if row.kind != "copy"), "numba")
        if place in ("cpu", "numba"):
            return sample._replace(place=place)
        return sample._replace(place=place, runtime=profile.kernel_seconds, copies=profile.copy_seconds)

    def _config(self, problem: Problem) -> dict[str, Any]:
        return {name: problem[name] for name in self.settings}

    def _jitted(self, case: Case) -> Any:
        config = self._config(case.problem)
        if (key := (case.function, *config.values())) not in self._functions:
            options: dict[str, Any] = {"target": self.target, "exact": self.exact, "math": self.math}
            options |= case.operation.numba_options(self.exact)
            self._functions[key] = polyacc.jit(case.function, config=config, **options)
        return self._functions[key]

    def _bench(self, case: Case) -> tuning.Workbench:
        return tuning.Workbench(self._jitted(case), case.arguments)


def _replaced(config: dict[str, Any], math: str | None, function: Any, arguments: Arguments) -> Iterator[str]:
    """The compiler replaces a setting that does not fit, which a table of times must not hide."""
    kernels = function.explain(*arguments).kernels if config else []
    for name, value in config.items():
        used = sorted({kernel.config[name] for kernel in kernels if name in kernel.config})
        if not used:
            yield f"--{name} applies to no kernel here."
        elif value not in used:
            advice = " Tensor cores take float32 only with --math." if value == "tensorop" and not math else ""
            yield f"--{name}={value} does not fit, and {', '.join(map(str, used))} was used.{advice}"
