"""`polyacc profile`: from the flags to a job, and from its results to the reports."""

from __future__ import annotations

import os
import signal
import sys
import threading
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import polyacc

from ..jit.options import TARGETS, checked_config
from ..measurement.stopwatch import Repeats
from ..profiler import operations
from ..profiler.distributions import Inputs
from ..profiler.job import Job, Search
from ..profiler.offloaded import SETTINGS, Polyacc
from ..profiler.operations.base import Operation
from ..profiler.operations.user import UserFunction, load
from ..profiler.providers import Cublas, Custom, Numba, NumPy, Provider
from ..profiler.reports import Report
from ..profiler.reports.files import Csv, JUnit, checked_tags
from ..profiler.reports.plot import Plot
from ..profiler.reports.terminal import Blocks, Progress, Table
from ..profiler.results import Result, as_flags, fastest_first
from ..profiler.runner import Run, described
from ..profiler.selection import Selection
from ..profiler.sweeps import problems
from ..profiler.tensors import has_narrow_floats
from ..tuning.devices import describe
from ..usage import UsageError, look_up
from .profile_flags import chooser, destination, parser_for


def profile(words: Sequence[str]) -> int:
    operation = _operation(chooser().read(words, partly=True))
    parser = parser_for(operation)
    if not words or "--help" in words or "-h" in words:
        parser.print_help()
        return 0
    options = parser.read(words)
    if options.device_info:
        print(describe(_target(options)))
        return 0
    _check_combinations(options)
    job = _job(operation, options)
    tags = checked_tags(options.tags, job.problems[0])
    with warnings.catch_warnings(), _remembered_interrupts() as check_interrupt:
        warnings.simplefilter("ignore", polyacc.OffloadWarning)  # A result's notes say it.
        if job.mode in ("profile", "trace"):
            job.check_sizes()
        if job.selection:
            job.check_selection()
        if job.mode == "enumerate":
            return _enumerate(job, all_operations=not (options.operation or options.function))
        return _run(job, _reports(job, options, tags), check_interrupt, sorts=options.sort_results_flops_per_sec)


def _operation(options: Namespace) -> Operation:
    if options.function is None and options.inputs is None:
        return operations.find("gemm" if options.operation is None else options.operation)
    if options.operation:
        raise UsageError("give either --operation, or --function with --inputs")
    if not options.function or not options.inputs:
        raise UsageError("--function=FILE.py:NAME and --inputs go together: the second gives the arguments")
    return UserFunction(options.function, options.inputs)


def _target(options: Namespace) -> str:
    if not options.target and (named := os.environ.get("POLYACC_TARGET", "").strip()):
        return look_up(named, TARGETS, "POLYACC_TARGET")
    return options.target or ("cuda" if polyacc.device_name() else "cpu")


def _searches(options: Namespace) -> bool:
    return bool(options.enable_kernel_performance_search or options.enable_best_kernel_for_fixed_shape)


def _check_combinations(options: Namespace) -> None:
    if options.math and options.exact:
        raise UsageError(f"--math={options.math} rounds the factors of products, so it cannot go with --exact")
    if options.mode == "trace" and _searches(options):
        raise UsageError("--mode=trace makes one call, so it cannot go with a search")
    if options.mode != "profile" and options.plot:
        raise UsageError(f"--mode={options.mode} measures nothing, so there is nothing to --plot")
    if options.mode == "enumerate" and (options.output or options.junit_output):
        raise UsageError("--mode=enumerate has no results to save. --mode=dry_run has a row for each problem")
    paths = [path.resolve() for path in (options.output, options.junit_output, options.plot) if path]
    if len(set(paths)) < len(paths):
        raise UsageError("--output, --junit-output and --plot need files of their own")


def _job(operation: Operation, options: Namespace) -> Job:
    settings = {each.name: values for each in SETTINGS if (values := getattr(options, destination(each)))}
    try:
        for name, values in settings.items():
            for value in values:
                checked_config({name: value})
    except ValueError as error:
        raise UsageError(str(error)) from None
    sweep = [operation.completed(each) for each in problems(_sweep(operation, options) | settings)]
    ours = Polyacc(_target(options), options.exact, options.math, options.use_cuda_graphs, tuple(settings))
    references: dict[str, Provider] = {each.name: each for each in (Numba(), NumPy(), Cublas())}
    usual = "numpy" if any(map(has_narrow_floats, sweep)) else "numba"
    verifiers = _providers(options.verification_providers or [usual], references)
    providers = _providers(options.providers, {ours.name: ours, **references})
    selection = Selection(options.kernels, options.ignore_kernels)
    if ours not in providers and (selection or settings or _searches(options)):
        raise UsageError("kernel variants, tuning flags and searches are polyacc's, which is not among the --providers")
    if ours in providers and ours.target == "cuda" and options.mode in ("profile", "trace"):
        describe("cuda")  # Without a GPU it raises now, and not for each problem.
    return Job(
        mode=options.mode,
        operation=operation,
        problems=sweep,
        inputs=Inputs(options.dist, options.seed),
        polyacc=ours,
        providers=providers,
        selection=selection,
        search=Search(options.search_budget, options.enable_kernel_performance_search) if _searches(options) else None,
        repeats=_repeats(options),
        verifiers=verifiers if options.verification_enabled else [],
        epsilon=options.epsilon,
        floor=options.nonzero_floor,
        save_workspace=options.save_workspace,
    )


def _sweep(operation: Operation, options: Namespace) -> dict[str, list[Any]]:
    sweep = {}
    for parameter in operation.parameters:
        values = getattr(options, destination(parameter))
        if parameter.required and not values:
            raise UsageError(f"the maker's parameter `{parameter.name}` has no default: give --{parameter.name}")
        sweep[parameter.name] = values or [parameter.default]
    return sweep


def _providers(names: Sequence[str], known: dict[str, Provider]) -> list[Provider]:
    """Those from files are added to `known`."""
    known |= {name: Custom(name, load(name)) for name in names if ":" in name and name not in known}
    return [known[name] for name in dict.fromkeys(look_up(name, known, "provider") for name in names)]


def _repeats(options: Namespace) -> Repeats:
    if options.profiling_iterations:
        return Repeats(options.warmup_iterations, options.profiling_iterations)
    return Repeats(options.warmup_iterations, max(options.min_iterations, 1), options.profiling_duration / 1e3)


def _reports(job: Job, options: Namespace, tags: dict[str, str]) -> list[Report]:
    sorts, reports = options.sort_results_flops_per_sec, list[Report]()
    if options.output:
        reports.append(Csv(options.output, tags, job.problems[0], sorts=sorts))
    if options.junit_output:
        reports.append(JUnit(options.junit_output, tags, job.operation.name))
    if options.plot:
        reports.append(Plot(options.plot, job))
    has_many = len(job.problems) > 1 or job.selection or (job.search and job.search.reports_all)
    return [*reports, Table(job, sorts=sorts) if has_many else Blocks(sorts=sorts)]


def _run(job: Job, reports: Sequence[Report], check_interrupt: Callable[[], None], *, sorts: bool) -> int:
    """Whatever ends the loop, each report is finished with what there is."""
    results: list[Result] = []
    progress = Progress(len(job.problems))

    def announce(activity: str) -> None:
        check_interrupt()
        progress.show(activity)

    with ExitStack() as ending:
        for report in reversed(reports):
            ending.callback(lambda each: each.finish(fastest_first(results) if sorts else results), report)
        ending.callback(progress.clear)
        for _ in job.problems:
            progress.next()
            for result in Run(job, progress.number, announce).results():
                check_interrupt()
                progress.clear()
                results.append(result)
                for report in reports:
                    report.add(result)
    return int(any(result.disposition.is_bad for result in results))


@contextmanager
def _remembered_interrupts() -> Iterator[Callable[[], None]]:
    """Gives a function that raises `KeyboardInterrupt` if one was raised before.

    Python drops an exception in a finaliser or a callback, and compiling runs many of those.
    """
    heard = False

    def hear(*_: object) -> None:
        nonlocal heard
        heard = True
        check()

    def check() -> None:
        if heard:
            raise KeyboardInterrupt

    usual = signal.getsignal(signal.SIGINT)
    if usual is not signal.default_int_handler or threading.current_thread() is not threading.main_thread():
        yield check
        return
    signal.signal(signal.SIGINT, hear)
    try:
        yield check
    finally:
        signal.signal(signal.SIGINT, usual)


def _enumerate(job: Job, *, all_operations: bool) -> int:
    print("Operations:")
    for operation in operations.every() if all_operations else [job.operation]:
        print(f"  {operation.name:16} {operation.summary}")
    status = 0
    for problem in job.problems:
        print(f"\nKernel variants of {job.operation.name} on {job.polyacc.target} for", *as_flags(problem), flush=True)
        try:
            variants = job.polyacc.variants(job.sketch(problem) or job.case(problem), job.selection)
        except Exception as error:
            print(described(error), file=sys.stderr)
            status = 1
        else:
            print(*(f"  {variant.name}" for variant in variants), sep="\n")
    return status
