"""The part of a key that is not the function: versions, the processor, and numba's settings."""

from __future__ import annotations

import sys
from typing import Any

import islpy
import llvmlite
import llvmlite.binding as llvm
import numba
import numpy as np
from numba.core import compiler, config

from ...files import source_digest
from ...scop import limits

_NUMBA_SETTINGS = """
    BOUNDSCHECK CPU_FEATURES CPU_NAME DEBUGINFO_DEFAULT DEBUG_ARRAY_OPT_RUNTIME DEBUG_JIT DEBUG_NRT ENABLE_AVX
    ENABLE_PROFILING ENABLE_SYS_MONITORING EXTEND_VARIABLE_LIFETIMES FULL_TRACEBACKS JIT_COVERAGE LLVM_REFPRUNE_FLAGS
    LLVM_REFPRUNE_PASS LOOP_VECTORIZE OPT PARFOR_MAX_TUPLE_SIZE SLP_VECTORIZE USING_SVML
"""


def circumstances(dispatcher: Any) -> str:
    config.reload_config()
    flags = compiler.Flags()  # a function inherits some from a caller that is being compiled, such as fastmath
    dispatcher.targetdescr.options.parse_as_flags(flags, dispatcher.targetoptions)
    settings = [getattr(config, name, None) for name in _NUMBA_SETTINGS.split()]
    bounds = [value for name, value in vars(limits).items() if name.isupper()]
    return repr((installation(), dispatcher.targetctx.codegen().magic_tuple(), flags.summary(), settings, bounds))


def installation() -> str:
    versions = sys.version, numba.__version__, llvmlite.__version__, llvm.llvm_version_info, np.__version__
    processor = llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    return repr((source_digest("**/*"), islpy.__version__, versions, processor))
