"""Compile a helper again as it was compiled the first time: with the same flags and the same globals."""

from __future__ import annotations

import re
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numba
from numba.core import compiler, registry
from numba.np.ufunc.ufuncbuilder import UFuncDispatcher

from ..call.specialization import Specialization
from .frozen_globals import SNAPSHOTS, Snapshot
from .narrow.passes import Compiler

Compiling = registry.CPUDispatcher | UFuncDispatcher
"""What holds the compile results of a helper, or those of the body of a `vectorize` or `guvectorize` function."""

_AGAIN: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
"""What `compiled_again` gave, by the library of the first compilation."""
_DIFFERENT: WeakSet[Any] = WeakSet()
"""The libraries that have other code than their functions give now."""

_COMMENT_OR_GROUP = re.compile(r";[^\n\"]*$| #\d+|,? ![\w.]+ !\d+", re.MULTILINE)
_NAME = re.compile(r'c"[^"]*"|([@%])("[^"]*"|[-\w$.]+)|^("[^"]*"|[-\w$.]+): *$', re.MULTILINE)
"""A string, which is skipped; a symbol or a value; or a label."""
_MESSAGES = (".const.pickle", ".const.missing Environment")
"""The texts of exceptions differ between compilations. No kernel uses them."""


def snapshot_of(dispatcher: Any, compiled: Any) -> Snapshot | None:
    """None if the values that it was compiled with are not known.

    There is no snapshot of a ufunc, of what came from numba's cache, or of what was compiled before polyacc was
    imported. The values that the globals have now will do if they give the same code.
    """
    library = compiled.library
    if library not in SNAPSHOTS and library not in _DIFFERENT:
        snapshot = Snapshot(dispatcher.py_func, with_helpers=True)
        if not snapshot.has_data or _gives_the_same_code(dispatcher, compiled):
            SNAPSHOTS[library] = snapshot
        else:
            _DIFFERENT.add(library)
    return SNAPSHOTS.get(library)


def _gives_the_same_code(dispatcher: Any, compiled: Any) -> bool:
    try:
        again = _compile(dispatcher.py_func, dispatcher, compiled)
    except numba.NumbaError:  # a global has been deleted, or has another type
        return False
    if not again.target_context.auto_parallel.enabled:
        _AGAIN[compiled.library] = again
    return _code(again) == _code(compiled)


def compiled_again(dispatcher: Any, compiled: Any, snapshot: Snapshot | None) -> Any:
    """With its IR, and with loops in place of parfors. Without a `snapshot`, it gets the globals as they are now."""
    earlier = _AGAIN.get(compiled.library)
    if not earlier or (earlier.library in SNAPSHOTS and SNAPSHOTS[earlier.library].spoils_ir()):
        function = snapshot.restored() if snapshot else dispatcher.py_func
        _AGAIN[compiled.library] = _compile(function, dispatcher, compiled, parallel=False)
    return _AGAIN[compiled.library]


def _compile(function: Any, dispatcher: Any, compiled: Any, **changes: Any) -> Any:
    options = {**dispatcher.targetoptions, **inherited_options(compiled), **changes}
    declared = {} if isinstance(dispatcher, UFuncDispatcher) else dispatcher.locals  # numba ignores a ufunc's
    again = numba.jit(function, locals=declared, pipeline_class=Compiler, **options)
    return again.get_compile_result(compiled.signature)


def error_model_of(context: Any) -> str:
    return "python" if context.error_model.raise_on_fp_zero_division else "numpy"


def inherited_options(compiled: Any) -> dict[str, Any]:
    """The options that it may have from another caller, even in another process. numba keeps the flags in a tag."""
    if not isinstance(compiled.type_annotation, str):
        context = compiled.target_context
        return {"error_model": error_model_of(context), "fastmath": context.fastmath}
    if ours := Specialization.of(compiled):  # our cache renames the tags
        return {"error_model": ours.outline.error_model}
    flags = compiler.Flags.demangle(compiled.fndesc.abi_tags[0])
    fastmath = re.search(r"fastmath=FastMathOptions\(\{(.*?)\}\)", flags)
    return {
        "error_model": "numpy" if "error_model=numpy" in flags else "python",
        "fastmath": set(re.findall(r"\w+", fastmath[1] if fastmath else "")),
    }


def _code(compiled: Any) -> list[str]:
    """The optimised LLVM IR of a function and of all that it refers to, with numbers in place of their names."""
    module = compiled.library._get_module_for_linking()
    defined = {each.name: each for each in (*module.functions, *module.global_variables) if not each.is_declaration}
    symbols, texts = [compiled.fndesc.mangled_name], []
    values: dict[str, int] = {}

    def numbered(match: re.Match[str]) -> str:
        name = (match[2] or match[3] or "").strip('"')
        if match[1] != "@":
            return f"%{values.setdefault(name, len(values))}" if name else match[0]
        if name.startswith(_MESSAGES):
            return "@message"
        if name in defined and name not in symbols:
            symbols.append(name)
        return f"@{symbols.index(name)}" if name in defined else match[0]

    for symbol in symbols:  # it grows meanwhile
        values.clear()
        texts.append(" ".join(_NAME.sub(numbered, _COMMENT_OR_GROUP.sub("", str(defined[symbol]))).split()))
    return texts
