"""NVTX ranges, for NVIDIA's tools.

NVTX is only a set of C headers. A tool names its own library in an environment variable, and that library writes
its functions into tables that the program provides. This module provides the tables, so it needs no package.
"""

import ctypes
import os
from functools import cache
from typing import Any

from .program import keep_for_ever

_VERSION = 3
_CALLBACKS, _VERSION_INFO = 1, 3
_CORE, _PUSH, _POP = 1, 9, 11
_SIZES = {_CORE: 16, 2: 9, 3: 15, 4: 7, 5: 16, 6: 7}
"""Of each module's table. A tool may expect them all, although only the core's is used."""

_pointer = ctypes.c_void_p
_GetTable = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.POINTER(_pointer), ctypes.POINTER(ctypes.c_uint))
_SetVersion = ctypes.CFUNCTYPE(None, ctypes.c_uint32)
_GetExport = ctypes.CFUNCTYPE(_pointer, ctypes.c_uint32)


class _Callbacks(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("get_table", _GetTable))


class _VersionInfo(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        ("version", ctypes.c_uint32),
        ("reserved", ctypes.c_uint32),
        ("set_version", _SetVersion),
    )


class _Tables:
    """A table has the address of each function's pointer, between two nulls."""

    def __init__(self) -> None:
        self.functions = {module: [_pointer() for _ in range(size)] for module, size in _SIZES.items()}
        self._tables = {
            module: (_pointer * (len(functions) + 1))(None, *map(ctypes.addressof, functions[1:]))
            for module, functions in self.functions.items()
        }
        self._exports = {
            _CALLBACKS: _Callbacks(ctypes.sizeof(_Callbacks), _GetTable(self._get_table)),
            _VERSION_INFO: _VersionInfo(ctypes.sizeof(_VersionInfo), _VERSION, 0, _SetVersion(lambda version: None)),
        }
        self.get_export = _GetExport(lambda key: ctypes.addressof(self._exports[key]) if key in self._exports else 0)
        keep_for_ever(self)

    def _get_table(self, module: int, table: Any, size: Any) -> bool:
        if module not in _SIZES:
            return False
        if table:
            table[0] = ctypes.addressof(self._tables[module])
        if size:
            size[0] = _SIZES[module]
        return True


@cache
def range_functions() -> tuple[int, int]:
    """The addresses of `nvtxRangePushA` and `nvtxRangePop` in the tool that listens, or zeros."""
    if not (path := os.environ.get("NVTX_INJECTION64_PATH")):
        return 0, 0
    try:
        initialise = ctypes.CDLL(path).InitializeInjectionNvtx2
    except (OSError, AttributeError):  # as NVTX has it, a tool that cannot be loaded is no tool
        return 0, 0
    tables = _Tables()
    attached = initialise(tables.get_export)
    push, pop = (tables.functions[_CORE][number].value for number in (_PUSH, _POP))
    return (push, pop) if attached and push and pop else (0, 0)
