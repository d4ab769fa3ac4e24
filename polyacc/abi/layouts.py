"""Handwritten LLVM IR that names the fields of ctypes structures, so that each layout has one definition.

`expand(text, ring=Ring, SIZE=128)` says that values called `%ring` or `@ring` point at a `Ring`. The text is
LLVM's, with these additions:

    %left = sub i64 %ring->ended, 1       a load, with the field's type; not in a `phi`
    %ring->read = add i64 %read, 1        a store of an instruction's result, or of a plain value
    atomicrmw add ptr &%ring->read, ...   an address, for atomic and volatile accesses and for calls
    %lap = &%ring->laps[%slot]            an element of an array field; any load or address can be named so
    alloca %Ring                          a type with the structure's size and alignment
    $SIZE                                 a constant

An instruction is indented by two spaces, and its further lines by more.
"""

from __future__ import annotations

import ctypes
import itertools
import re
from functools import cache
from importlib.resources import files
from string import Template
from typing import Any

Structure = type[ctypes.Structure]

_INSTRUCTION = re.compile(r"^  ([^\s;].*(?:\n {3,}.*)*)", re.MULTILINE)
_FIELD = re.compile(r"(?P<address>&)?(?P<base>[%@][\w.]+)->(?P<field>\w+)(?:\[(?P<index>[%\w.]+)\])?")
_NOT_INTEGERS = {"P": "ptr", "z": "ptr", "O": "ptr", "f": "float", "d": "double"}
"""By ctypes' type codes."""


def word(structure: Structure, field: str) -> int:
    """A field's position in 64-bit words, for generated code."""
    return int(getattr(structure, field).offset) // 8


@cache
def read(package: str, /, *parts: str, **names: Structure | int) -> str:
    """The `.ll` files of the package that make one module, expanded."""
    return expand("\n".join(files(package).joinpath(part).read_text() for part in parts), **names)


def expand(text: str, /, **names: Structure | int) -> str:
    structures = {name: value for name, value in names.items() if not isinstance(value, int)}
    types = "".join(map(_definition, dict.fromkeys(structures.values())))
    return types + _INSTRUCTION.sub(_Expander(structures).instruction, Template(text).substitute(names))


def _definition(structure: Structure) -> str:
    unit = ctypes.alignment(structure)
    return f"%{structure.__name__} = type {{ [{ctypes.sizeof(structure) // unit} x i{8 * unit}] }}\n"


def _scalar(ctype: Any) -> str:
    if not issubclass(ctype, ctypes._SimpleCData):
        raise TypeError(f"a {ctype.__name__} is no scalar: take its address with &")
    return _NOT_INTEGERS.get(ctype._type_, f"i{8 * ctypes.sizeof(ctype)}")


class _Expander:
    def __init__(self, structures: dict[str, Structure]) -> None:
        self._structures = structures
        self._numbers = itertools.count()
        self._lines: list[str] = []

    def instruction(self, match: re.Match[str]) -> str:
        self._lines = []
        result, _, value = match[1].partition(" = ")
        if stored := _FIELD.fullmatch(result):
            value = _FIELD.sub(self._operand, value)
            value = self._let(stored, value) if " " in value else value
            address, ctype = self._address(stored)
            self._lines.append(f"store {_scalar(ctype)} {value}, ptr {self._let(stored, address)}")
        elif named := _FIELD.fullmatch(value):
            self._lines.append(f"{result} = {self._access(named)}")
        else:
            self._lines.append(_FIELD.sub(self._operand, match[1]))
        return "\n".join(f"  {line}" for line in self._lines)

    def _let(self, field: re.Match[str], instruction: str) -> str:
        name = f"%{field['field']}.{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def _operand(self, field: re.Match[str]) -> str:
        return self._let(field, self._access(field))

    def _access(self, field: re.Match[str]) -> str:
        address, ctype = self._address(field)
        return address if field["address"] else f"load {_scalar(ctype)}, ptr {self._let(field, address)}"

    def _address(self, field: re.Match[str]) -> tuple[str, Any]:
        """The instruction that computes it, and the ctypes type of what is there."""
        structure = self._structures[field["base"][1:]]
        address = f"getelementptr i8, ptr {field['base']}, i64 {getattr(structure, field['field']).offset}"
        ctype = dict(each for owner in structure.__mro__ for each in vars(owner).get("_fields_", ()))[field["field"]]
        if not field["index"]:
            return address, ctype
        array, element = self._let(field, address), ctype._type_
        return f"getelementptr [{ctypes.sizeof(element)} x i8], ptr {array}, i64 {field['index']}", element
