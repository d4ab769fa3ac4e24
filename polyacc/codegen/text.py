"""LLVM IR as text.

llvmlite's builder lacks what the emulator's coroutines need, and fixes a function's parameters before its body.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager


class Module:
    def __init__(self) -> None:
        self._entities: dict[str, None] = {}
        self._metadata = itertools.count()

    def add(self, entity: str) -> None:
        """A definition or a declaration. Adding the same text again does nothing."""
        self._entities[entity] = None

    def include(self, text: str) -> None:
        """Handwritten code, which may declare a function that generated code declares too."""
        for part in re.split(r"^(declare .*)$", text, flags=re.MULTILINE):
            self.add(part)

    def metadata(self, *fields: str, distinct: bool = False) -> str:
        name = f"!{next(self._metadata)}"
        self.add(f"{name} = {'distinct ' * distinct}!{{{', '.join([name] * distinct + [*fields])}}}")
        return name

    def __str__(self) -> str:
        return "\n".join(self._entities) + "\n"


class Function:
    """The body of a function. Its header is given last, as the parameters may be found on the way."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.block = "start"
        self._numbers = itertools.count()
        self._entry: list[str] = []
        self._lines: list[str] = []

    def name(self, prefix: str = "%t") -> str:
        return f"{prefix}{next(self._numbers)}"

    def do(self, instruction: str) -> None:
        self._lines.append("  " + instruction)

    def let(self, instruction: str) -> str:
        self.do(f"{(name := self.name())} = {instruction}")
        return name

    def at_entry(self, instruction: str) -> str:
        self._entry.append(f"  {(name := self.name())} = {instruction}")
        return name

    def call(self, result: str, callee: str, *args: str, attributes: str = "") -> str:
        """Declare and call a function. Each argument is a type and a value, as in `i64 %n`."""
        types = ", ".join(arg.rsplit(" ", 1)[0] for arg in args)
        self.module.add(f"declare {result} @{callee}({types}) {attributes}".rstrip())
        instruction = f"call {result} @{callee}({', '.join(args)})"
        if result != "void":
            return self.let(instruction)
        self.do(instruction)
        return ""

    def word(self, base: str, position: int | str) -> str:
        return self.let(f"getelementptr i64, ptr {base}, i64 {position}")

    def load_word(self, type: str, base: str, position: int | str) -> str:
        return self.let(f"load {type}, ptr {self.word(base, position)}")

    def store_word(self, value: str, base: str, position: int | str) -> None:
        self.do(f"store {value}, ptr {self.word(base, position)}")

    def begin(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self.block = label

    def jump(self, label: str) -> None:
        self.do(f"br label %{label}")

    def branch(self, condition: str, yes: str, no: str) -> None:
        self.do(f"br i1 {condition}, label %{yes}, label %{no}")

    def leave_if(self, condition: str, label: str) -> None:
        self.branch(condition, label, following := self.name("b"))
        self.begin(following)

    @contextmanager
    def when(self, condition: str, otherwise: Callable[[], None] | None = None) -> Iterator[None]:
        yes, no, after = (self.name("b") for _ in range(3))
        self.branch(condition, yes, no if otherwise else after)
        self.begin(yes)
        yield
        self.jump(after)
        if otherwise:
            self.begin(no)
            otherwise()
            self.jump(after)
        self.begin(after)

    @contextmanager
    def loop(
        self, start: str, stop: str, step: str = "1", hints: Sequence[str] = (), narrow: bool = False
    ) -> Iterator[str]:
        """The bounds and the index have 64 bits, even if the loop is `narrow` and counts in 32."""
        type = "i32" if narrow else "i64"
        if narrow:
            start, stop, step = (self.let(f"trunc i64 {value} to i32") for value in (start, stop, step))
        before, (test, body, latch, after) = self.block, (self.name("b") for _ in range(4))
        following = self.name()
        self.jump(test)
        self.begin(test)
        index = self.let(f"phi {type} [{start}, %{before}], [{following}, %{latch}]")
        self.branch(self.let(f"icmp slt {type} {index}, {stop}"), body, after)
        self.begin(body)
        yield self.let(f"sext i32 {index} to i64") if narrow else index
        self.jump(latch)
        self.begin(latch)
        self.do(f"{following} = add nsw {type} {index}, {step}")
        notes = [self.module.metadata(hint) for hint in hints]
        self.do(f"br label %{test}" + (f", !llvm.loop {self.module.metadata(*notes, distinct=True)}" if notes else ""))
        self.begin(after)

    def define(self, header: str) -> None:
        self.module.add(
            "\n".join([f"define {header} {{", "entry:", *self._entry, "  br label %start", "start:", *self._lines, "}"])
        )
