"""A parser for the scalar subset of LLVM IR that a lowered region may contain.

llvmlite's `ValueRef` hides predicates, indices and constants, so we read the printed function.
Any other instruction is parsed as `other`, for the reader to refuse with its source line.
"""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass

from .expr import BYTES, CASTS, FLOATS, Expr, const, float_from_bits

BINARY = frozenset(
    [
        "add",
        "sub",
        "mul",
        "sdiv",
        "udiv",
        "srem",
        "urem",
        "and",
        "or",
        "xor",
        "shl",
        "lshr",
        "ashr",
        "fadd",
        "fsub",
        "fmul",
        "fdiv",
        "frem",
    ]
)

Type = str | tuple["Type", ...]
Operand = str | Expr | tuple["Operand", ...]
"""The name of a value, a constant, or an aggregate of constants."""

_TOKEN = re.compile(r'[%@]"[^"]*"|[%@!#]?[-+\w.$]+|\S')
# Hints, and choices among pointers to exceptions. Whatever else uses a pointer is an `other`.
_IGNORED = re.compile(r"call void @llvm\.(assume|lifetime|experimental\.noalias|dbg)|= phi ptr |= select i1 \S+ ptr ")
_LABEL = re.compile(r'("[^"]*"|[-\w.$]+):')


@dataclass(frozen=True)
class Instruction:
    result: str | None
    opcode: str
    type: Type = "void"
    operands: tuple[Operand, ...] = ()
    labels: tuple[str, ...] = ()
    detail: str = ""
    """The predicate of a comparison, the callee, or the text of an `other`."""
    indices: tuple[int, ...] = ()
    keywords: frozenset[str] = frozenset()
    """The flags and attributes before its type."""


class _Foreign(Exception):
    """A pointer, a vector or anything else outside the subset."""


class _Line:
    def __init__(self, text: str) -> None:
        self._tokens = _TOKEN.findall(text)[::-1]

    def peek(self) -> str:
        return self._tokens[-1] if self._tokens else ""

    def take(self) -> str:
        if not self._tokens:
            raise _Foreign
        return str(self._tokens.pop())

    def accept(self, token: str) -> bool:
        return self.peek() == token and bool(self.take())

    def _skip_attributes(self) -> None:
        """Flags and attributes, as in `nsw`, `noundef` and `range(i64 0, 9)`, say nothing that we rely on."""
        literals = ("true", "false", "undef", "poison", "zeroinitializer", "void", "ptr", "label")
        while re.fullmatch("[a-z_]+", token := self.peek()) and token not in BYTES and token not in literals:
            self.take()
            if self.accept("("):
                while self.take() != ")":
                    pass

    def keywords(self) -> frozenset[str]:
        """The plain words that come next. They stay in the line."""
        return frozenset(itertools.takewhile(str.isalpha, reversed(self._tokens)))

    def type(self) -> Type:
        self._skip_attributes()
        token = self.take()
        if token == "{":
            fields = []
            while not self.accept("}"):
                fields.append(self.type())
                self.accept(",")
            return tuple(fields)
        if token == "[":
            count, _, element, _ = int(self.take()), self.take(), self.type(), self.take()
            return (element,) * count
        if token not in BYTES and token != "void":
            raise _Foreign
        return token

    def value(self, type: Type) -> Operand:
        self._skip_attributes()
        token = self.take()
        if token.startswith("%"):
            return token
        if token in ("undef", "poison", "zeroinitializer"):
            return _zero(type)
        if isinstance(type, tuple):
            return self.operands("}" if token == "{" else "]")
        if type in FLOATS:
            return float_from_bits(int(token, 16), type) if token.startswith("0x") else const(float(token), type)
        if not re.fullmatch(r"true|false|-?\d+", token):
            raise _Foreign
        return const({"true": 1, "false": 0}[token] if token.isalpha() else int(token), type)

    def operand(self) -> Operand:
        operand = self.value(self.type())
        self.accept(",")
        return operand

    def operands(self, closing: str) -> tuple[Operand, ...]:
        found = []
        while not self.accept(closing):
            found.append(self.operand())
        return tuple(found)

    def pair(self) -> tuple[Type, tuple[Operand, Operand]]:
        type = self.type()
        first, _ = self.value(type), self.take()
        return type, (first, self.value(type))

    def label(self) -> str:
        self.accept("label")
        label = self.take()[1:]
        self.accept(",")
        return label

    def indices(self) -> tuple[int, ...]:
        found = []
        while self.peek().isdigit():
            found.append(int(self.take()))
            self.accept(",")
        return tuple(found)


def _zero(type: Type) -> Operand:
    return tuple(map(_zero, type)) if isinstance(type, tuple) else const(0, type)


def _instruction(line: _Line, result: str | None) -> Instruction:
    while (opcode := line.take()) in ("tail", "notail"):
        pass
    keywords = line.keywords()
    if opcode in BINARY:
        return Instruction(result, opcode, *line.pair(), keywords=keywords)
    if opcode in CASTS:
        operand = line.operand()
        return Instruction(result, opcode, line.type(), (operand,))
    match opcode:
        case "icmp" | "fcmp":
            while not re.fullmatch("[osu]?(eq|ne|lt|le|gt|ge)|ord|uno", predicate := line.take()):
                pass
            return Instruction(result, opcode, "i1", line.pair()[1], detail=predicate)
        case "fneg" | "freeze":
            type = line.type()
            return Instruction(result, opcode, type, (line.value(type),))
        case "select":
            return Instruction(result, opcode, operands=(line.operand(), line.operand(), line.operand()))
        case "extractvalue":
            return Instruction(result, opcode, operands=(line.operand(),), indices=line.indices())
        case "insertvalue":
            return Instruction(result, opcode, operands=(line.operand(), line.operand()), indices=line.indices())
        case "call":
            type, callee = line.type(), line.take()
            if not callee.startswith("@") or not line.accept("("):
                raise _Foreign
            return Instruction(
                result, opcode, type, line.operands(")"), detail=callee[1:].strip('"'), keywords=keywords
            )
        case "phi":
            type, values, labels = line.type(), [], []
            while line.accept("["):
                values.append(line.value(type))
                line.take()
                labels.append(line.label())
                line.take()
                line.accept(",")
            return Instruction(result, opcode, type, tuple(values), tuple(labels))
        case "br" if line.peek() == "label":
            return Instruction(result, opcode, labels=(line.label(),))
        case "br":
            return Instruction(result, opcode, operands=(line.operand(),), labels=(line.label(), line.label()))
        case "switch":
            values, labels, _ = [line.operand()], [line.label()], line.take()
            while not line.accept("]"):
                values.append(line.operand())
                labels.append(line.label())
            return Instruction(result, opcode, operands=tuple(values), labels=tuple(labels))
        case "ret" | "unreachable":
            return Instruction(result, opcode)
    raise _Foreign


def parse_function(text: str) -> dict[str, list[Instruction]]:
    """The blocks of one function definition by label, the entry first."""
    body = text[text.index("{\n", text.index("define ")) + 2 : text.rindex("\n}")]
    body = re.sub(r"\[\n[^\]]*\]", lambda cases: cases[0].replace("\n", " "), body)
    blocks: dict[str, list[Instruction]] = {}
    block: list[Instruction] = []
    for row in filter(str.strip, body.splitlines()):
        if label := _LABEL.match(row):
            block = blocks[label[1]] = []
            continue
        if _IGNORED.search(row):
            continue
        line = _Line(row)
        result = line.take() if line.peek().startswith("%") else None
        line.accept("=")
        try:
            block.append(_instruction(line, result))
        except _Foreign:
            block.append(Instruction(result, "other", detail=row.strip()))
    return blocks
