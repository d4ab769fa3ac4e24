"""The flags of `polyacc profile`. Where the CUTLASS profiler has a flag of the same name, it means the same."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from ..jit.options import MATHS, TARGETS
from ..profiler.distributions import Distribution
from ..profiler.offloaded import SETTINGS
from ..profiler.operations.base import Operation
from ..profiler.reports.files import parse_tags
from ..profiler.reports.plot import FORMATS
from ..profiler.results import spelled
from ..profiler.selection import read_patterns
from ..profiler.sweeps import Parameter, integer, items, real
from ..usage import UsageError
from .flags import Parser, writable
from .stage_flags import INPUTS_OR_MAKER

MODES = ("profile", "dry_run", "enumerate", "trace")

_DESCRIPTION = """Sweep, verify, time and tune a loop function. A size or a scalar is a value, a list or an inclusive
range: --m=1024 --beta=0,1,2.5 --k=8:4096:8. With --operation or --function, --help lists that operation's flags.
Defaults are in parentheses."""
_count, _amount = partial(integer, least=0), partial(real, least=0)


def chooser() -> Parser:
    """The flags that decide which other flags there are."""
    parser = Parser("polyacc profile", _DESCRIPTION)
    parser.section("what to run")
    parser.flag("--operation", str, "NAME", "gemm (the default), conv2d, conv3d, spmm or a PolyBench kernel")
    parser.flag("--function", str, "FILE.py:NAME", "a loop function of your own")
    parser.flag("--inputs", str, "FILE", f"{INPUTS_OR_MAKER}, whose parameters become flags")
    return parser


def parser_for(operation: Operation) -> Parser:
    parser = chooser()
    parser.choice("--target", TARGETS, "the default is POLYACC_TARGET, or else cuda if there is a GPU, or else cpu")
    parser.choice("--mode", MODES, "verify and time, count, list the variants, or make one call", default="profile")
    parser.switch("--device-info", "describe the device and its limits, and run nothing")
    parser.choice("--math", MATHS, "let tensor cores multiply float32 at this precision")
    parser.switch("--exact", "keep the order of floating-point operations")

    parser.section("selection")
    adding = {"action": "extend", "default": []}
    parser.flag("--kernels", items, "PATTERNS", "run each variant that matches, with * and ? as wildcards", **adding)
    parser.flag("--kernels-file", read_patterns, "FILE", "more patterns, one a line", dest="kernels", **adding)
    parser.flag("--ignore-kernels", items, "PATTERNS", "leave out the variants that match", **adding)
    providers = "polyacc (the default), numba, numpy, cublas or FILE.py:NAME"
    parser.flag("--providers", items, "NAMES", providers, default=["polyacc"])

    parser.section("timing and inputs")
    parser.flag("--warmup-iterations", _count, "N", "calls before the timed ones (2)", default=2)
    parser.flag("--profiling-iterations", _count, "N", "timed calls; if not 0, it overrides the next two", default=0)
    parser.flag("--profiling-duration", _amount, "MS", "how long to go on timing (100)", default=100)
    parser.flag("--min-iterations", _count, "N", "the fewest timed calls, whatever the duration (3)", default=3)
    parser.switch("--use-cuda-graphs", "replay recurring launches as CUDA graphs (true)", default=True)
    kinds = "uniform,min:-4,max:4 (the default), gaussian,mean:0,stddev:4, sequential,start:0,delta:1 or identity"
    parser.flag("--dist", Distribution.parse, "KIND,KEY:VALUE", kinds)
    parser.flag("--seed", _count, "N", "of the random inputs (0)", default=0)

    parser.section("verification")
    parser.switch("--verification-enabled", "compare the results with a reference (true)", default=True)
    references = "numba (the default), numpy (that for narrow floats), cublas or FILE.py:NAME"
    parser.flag("--verification-providers", items, "NAMES", references)
    parser.flag("--epsilon", _amount, "E", "the relative error allowed; 0 asks for the same bits (default: by type)")
    parser.flag("--nonzero-floor", _amount, "F", "take smaller results for zero, and judge others by their own size")
    parser.choice("--save-workspace", ("never", "incorrect", "always"), "when to save the arrays", default="never")

    parser.section("files")
    parser.flag("--output", writable, "FILE.csv", "a row for each problem and provider")
    parser.flag("--tags", parse_tags, "NAME:VALUE,...", "leading columns", action="extend", default=[])
    parser.flag("--junit-output", writable, "FILE.xml", "a test case for each row")
    parser.flag("--plot", _picture, "FILE.png", "the sweep's curves and a roofline")

    parser.section("tuning")
    _add_sweeps(parser, SETTINGS)
    parser.switch("--enable-kernel-performance-search", "search the variants, report each, and save the best")
    parser.switch("--enable-best-kernel-for-fixed-shape", "the same, but report only the best of each problem")
    parser.flag("--search-budget", _amount, "SECONDS", "for the search of each problem (30)", default=30.0)
    parser.switch("--sort-results-flops-per-sec", "put the fastest first")

    parser.section(f"{operation.name} ({operation.summary.replace('%', '%%')})")
    for parameter in operation.parameters:
        if parser.has(f"--{parameter.name}") or parameter.name == "help":
            raise UsageError(
                f"the maker's parameter `{parameter.name}` has the name of a flag of the profiler: rename it"
            )
    _add_sweeps(parser, operation.parameters)
    return parser


def destination(parameter: Parameter) -> str:
    """Where its values are among the options."""
    return f"sweep {parameter.name}"


def _add_sweeps(parser: Parser, parameters: Iterable[Parameter]) -> None:
    for each in parameters:
        default = " (required)" if each.required else "" if each.default is None else f" ({spelled(each.default)})"
        parser.flag(f"--{each.name}", each.values, "VALUES", each.help + default, dest=destination(each))


def _picture(text: str) -> Path:
    if Path(text).suffix.lower() not in FORMATS:
        raise UsageError(f"{text!r} must end in one of {', '.join(FORMATS)}")
    if not importlib.util.find_spec("matplotlib"):
        raise UsageError("this needs matplotlib, which is not installed: pip install 'polyacc[plot]'")
    return writable(text)
