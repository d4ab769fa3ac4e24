"""The search: first which kernels there are, and then the settings of each."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from ..abi.settings import Value
from ..errors import pass_on_interrupt
from ..jit.call.variants import Lock
from ..jit.dispatcher import Function
from ..jit.report.tuning import Trial, Tuning, Variant
from ..jit.store import tuning_db
from .space import BuiltKernel, Change, restructurings, settings_of
from .trials import MARGIN, Measured, Trials
from .workbench import Workbench

_STEP_GAIN = 1.03
"""A smaller speed-up counts as noise."""
_TIE = 1.01
"""Of winners that are this close, the simplest is taken."""
_LEAST_SHARE = 0.03
"""A kernel with a smaller share of the time is not tuned."""
_SEARCHING = Lock()
"""Two searches at once would spoil each other's times."""


def search(
    function: Function,
    args: Iterable[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    budget: float = 30.0,
    variants: Iterable[Variant] | None = None,
    save: bool = True,
    tolerance: float | None = None,
    on_trial: Callable[[Trial], object] | None = None,
) -> Tuning:
    """Find the fastest configuration for these arguments, which stay unchanged.

    budget     In seconds. No candidate is begun after it.
    variants   The only candidates besides the default. Without them the search finds its own way.
    save       Whether later calls with these sizes use the winner, in this process and in others.
    tolerance  The error that a float may have, relative to the largest in its array.
    on_trial   Hears of each candidate when it has been tried.
    """
    if isinstance(budget, bool) or not isinstance(budget, numbers.Real) or not float(budget) >= 0:
        raise ValueError(f"the budget is a number of seconds, and cannot be {budget!r}")
    try:
        with _SEARCHING.held:
            return _search(Trials(Workbench(function, args, kwargs), budget, tolerance, on_trial), variants, save)
    except SystemError as error:
        pass_on_interrupt(error)
        raise


def _search(trials: Trials, variants: Iterable[Variant] | None, save: bool) -> Tuning:
    if variants is not None:
        for variant in variants:
            if trials.seconds_left > 0:
                trials.measure(variant.config)
    elif trials.default.times:
        _climb(trials, _restructured(trials))
    default, *winners = trials.final()
    least = min((trial.seconds or 0 for trial in winners), default=0)
    tied = (trial for trial in winners if (trial.seconds or 0) <= _TIE * least)
    best = min(tied, key=lambda trial: len(trial.variant.name), default=default)
    device = trials.bench.original.choices.device(trials.bench.kind)
    file = _save(trials, device, best, default) if save and best.status == "passed" else None
    return Tuning(default, best, [each.trial for each in trials.measured.values()], device, file)


def _restructured(trials: Trials) -> Measured:
    """Try the switches in turn. Most have no effect, which one compilation with all the remaining ones off shows."""
    best, until = trials.default, max(trials.seconds_left * 2 / 3, 0)
    changes = [change for change in restructurings() if not change.keys() & trials.bench.fixed.keys()]
    may_be_done = True
    for k, change in enumerate(changes):
        config = best.trial.variant.config
        all_off = {name: on for each in changes[k:] for name, on in each.items() if not on}
        if trials.seconds_left <= until or (may_be_done and trials.kernels_with(config | all_off) == best.kernels):
            break
        found = trials.measure(config | change)
        may_be_done = found.trial.status != "duplicate"
        best = found if found.seconds * MARGIN < best.seconds else best
    return best


class _Climber:
    """Hill climbing over one kernel's settings. A direction that has gained is tried again first."""

    def __init__(self, trials: Trials, kernel: BuiltKernel, seconds: float) -> None:
        self._space, self._fixed = trials.bench.space, settings_of(trials.bench.fixed, kernel.name)
        self.kernel, self.seconds = kernel, seconds
        self.settings: Change = {}
        self._tried = [dict(kernel.settings)]
        self._futile: set[tuple[str, Value]] = set()
        """Values that the compiler has replaced, and switches that have been tried."""
        self._change: Change = {}
        self._direction = self._last_good = ""

    def propose(self) -> Change | None:
        moves = sorted(self._space.moves(self.kernel), key=lambda move: move[0] != self._last_good)
        for direction, change in moves:
            wanted = {**dict(self.kernel.settings), **change}
            is_open = self._futile.isdisjoint(change.items()) and self._fixed.keys().isdisjoint(change)
            if is_open and wanted not in self._tried and not change.items() <= self.settings.items():
                self._tried.append(wanted)
                self._futile.update(item for item in change.items() if item[1] is False)
                self._direction, self._change = direction, change
                return self.settings | change
        return None

    def consider(self, settings: Change, found: Measured, others_before: float | None) -> None:
        """With `others_before`, only this kernel has changed, so the others' gain or loss counts as its own."""
        kernel = next((each for each in found.kernels if each.name == self.kernel.name), self.kernel)
        own = found.times.get(kernel.name, math.inf if others_before is None else 0)
        cost = own if others_before is None else found.seconds - others_before
        if kernel == self.kernel:
            self._futile.update(self._change.items() if len(self._change) == 1 else ())
        elif cost * _STEP_GAIN < self.seconds:
            self.kernel, self.seconds, self.settings, self._last_good = kernel, own, settings, self._direction
            self._tried.append(dict(kernel.settings))


def _climb(trials: Trials, start: Measured) -> None:
    """Each candidate moves all the kernels at once, and each kernel is judged by its own time.

    That is not sound for time tiles, which take work over from other kernels. Those move alone, judged by the total.
    """
    climbers = [_Climber(trials, kernel, start.times.get(kernel.name, 0)) for kernel in start.kernels]

    def config(moved: Mapping[_Climber, Change]) -> dict[str, Any]:
        own = {each.kernel.name: moved.get(each, each.settings) for each in climbers}
        return _joined(start.trial.variant.config, own)

    while trials.seconds_left > 0:
        whole = sum(each.seconds for each in climbers)
        active = [each for each in climbers if each.seconds >= _LEAST_SHARE * whole]
        if not (moves := {each: move for each in active if (move := each.propose())}):
            break
        alone = [each for each, move in moves.items() if move.get("time_steps") != each.settings.get("time_steps")]
        if together := {each: move for each, move in moves.items() if each not in alone}:
            found = trials.measure(config(together))
            for each, move in together.items():
                each.consider(move, found, None)
        for each in alone:
            before, found = each.kernel, trials.measure(config({each: moves[each]}))
            each.consider(moves[each], found, sum(other.seconds for other in climbers if other is not each))
            for other in climbers if each.kernel != before else ():
                other.seconds = found.times.get(other.kernel.name, 0)
    trials.prefer(config({}))  # to one that also has moves without any effect


def _joined(config: Mapping[str, Any], own: Mapping[str, Change]) -> dict[str, Any]:
    """A single kernel's settings become the function's, so that the variant has a name that `variants` lists."""
    return {**config, **(next(iter(own.values())) if len(own) == 1 else own)}


def _save(trials: Trials, device: str, best: Trial, default: Trial) -> Path | None:
    """The default is saved too, as it may replace an earlier winner."""
    choices, variant = trials.bench.original.choices, best.variant
    times = (float(f"{trial.seconds or 0:.4g}") for trial in (best, default))
    winner = tuning_db.Winner(choices.body, device, choices.options, trials.sizes, variant.name, variant.config, *times)
    choices.adopt(winner)
    try:
        tuning_db.write(choices.file, winner)
    except (OSError, tuning_db.OutOfReach) as error:
        why = f"cannot be written ({error.strerror})" if isinstance(error, OSError) else error
        choices.warn(f"{choices.file} {why}, so only this process uses the result of tuning.")
        return None
    return choices.file
