"""The `.plan` format: a scop, a device, and a schedule."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ..abi.settings import Config
from ..abi.target import Target, TargetKind
from ..files import Malformed
from ..scop.counted import KEPT_OPAQUE
from ..scop.normal import AS_SPELLED, LATER_FORMS
from .device import Device
from .function import Function
from .schedule import Entry, HostLoop, KernelEntry, Place
from .scop import Sections, format_code, format_options, read_function
from .syntax import arguments, callee, count, document, fault, literal, parse_document, version_of

_SINCE = {4: KEPT_OPAQUE, 5: AS_SPELLED, 7: LATER_FORMS}
"""The schedule of an earlier version is for a model that drops this key."""
_MOST_CHARACTERS = 1 << 17
_MOST_DEPTH = 200
_MOST_ITEMS = 1000
_MARKS = re.compile(r"[()\[\]{},;?!]|(?<![a-z_])(?:exists\b(?!\s*+\()|not\b)|(?<=-)\s*+-", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Planned:
    function: Function
    device: Device
    schedule: tuple[Entry, ...]
    """Empty if the options have a schedule of the user's."""
    inlines: bool = True
    """Whether the schedule is for the statements that are left when temporaries have been inlined."""

    def target(self, kind: TargetKind) -> Target:
        options = self.function.options
        config = Config.of(options.config)
        return Target(kind, options.exact, self.device.chip, options.math, config, options.source_file)


def plan_text(planned: Planned) -> str:
    device = ", ".join(f"{key}={value!r}" for key, value in planned.device.fields.items())
    head = f"{format_options(planned.function)}\ndevice({device})"
    if planned.inlines and not planned.function.options.script:
        head += "\ninline_temporaries()"
    schedule = "\n".join(["def schedule():", *_format_entries(planned.schedule, "    ")])
    return document("plan", head, "" if planned.function.options.script else schedule, *format_code(planned.function))


def _format_entries(entries: Sequence[Entry], indent: str) -> Iterator[str]:
    if not entries:
        yield f"{indent}pass"
    for entry in entries:
        if isinstance(entry, HostLoop):
            yield f"{indent}with host_loop():"
            yield from _format_entries(entry.body, indent + "    ")
            continue
        yield f"{indent}with kernel(outer_loops={entry.outer_loops}):"
        for place in entry.places:
            maps = {"launch": place.launch, "point": place.point, "where": place.where}
            yield f"{indent}    place({place.statement!r},  # {place.remark}"
            yield ",\n".join(f"{indent}          {key}={text!r}" for key, text in maps.items() if text) + ")"


def parse_plan(text: str) -> Planned:
    sections = Sections(parse_document(text, "plan"))
    device, schedule = _read_device(sections.call("device")), sections.definition("schedule")
    if inlining := sections.take("inline_temporaries"):
        arguments(inlining)
    function = read_function(sections)
    lacking = {key for version, key in _SINCE.items() if version_of(text) < version and schedule}
    function = replace(function, variant=replace(function.variant, dropped=function.variant.dropped | lacking))
    if bool(schedule) == bool(function.options.script):
        raise Malformed("a plan has either `def schedule` or `steps(...)`")
    return Planned(function, device, _read_entries(schedule.body if schedule else []), bool(inlining))


def _read_device(node: ast.stmt) -> Device:
    given = arguments(node, optional=("name", "architecture", "multiprocessors", "shared_bytes"))
    try:
        return Device.of({key: literal(value) for key, value in given.items()})
    except Malformed as error:
        raise Malformed(error.cause, node.lineno) from None


def _read_entries(body: Sequence[ast.stmt]) -> tuple[Entry, ...]:
    return tuple(_read_entry(node) for node in body if not isinstance(node, ast.Pass))


def _read_entry(node: ast.stmt) -> Entry:
    match node:
        case ast.With([ast.withitem(call, None)], body) if callee(call) == "host_loop":
            arguments(call)
            if entries := _read_entries(body):
                return HostLoop(entries)
            raise fault(node, "this host loop is empty")
        case ast.With([ast.withitem(call, None)], body) if callee(call) == "kernel":
            outer = arguments(call, optional=("outer_loops",)).get("outer_loops", ast.Constant(0))
            return KernelEntry(tuple(map(_read_place, body)), count(outer))
    raise fault(node, "{} is neither `with kernel():` nor `with host_loop():`")


def _read_place(node: ast.stmt) -> Place:
    if callee(node) != "place":
        raise fault(node, "{} is not `place(...)`, which is all that a kernel has")
    given = arguments(node, "statement", "launch", "point", optional=("where",))
    texts = {key: literal(value, str) for key, value in given.items()}
    for key, text in texts.items():
        if excess := excess_in(text):
            raise fault(given[key], f"`{key}` {excess}")
    return Place(**texts, line=node.lineno)


def excess_in(text: str) -> str | None:
    """Which limit a set or a map is past, as the end of a sentence about it.

    isl's parser recurses on the C stack and keeps dense matrices, so it must not see such a text.
    """
    if "^" in text:
        return "has a power, which could be too large. Write the number out"
    outer: list[tuple[int, int]] = []
    depth = items = 0
    for mark in (found[0] for found in _MARKS.finditer(text, 0, _MOST_CHARACTERS)):
        if mark in "([{":
            outer.append((depth, items))
            depth, items = depth + 1, 0
        elif mark in ")]}":
            depth, items = outer.pop() if outer else (depth, items)
        elif mark == ";":
            depth, items = outer[-1][0] + 1 if outer else depth, 0
        elif mark == ",":
            items += 1
        else:  # a prefix operator, whose operand may reach to the end of the bracket
            depth += 1
        if depth > _MOST_DEPTH:
            return f"is nested too deeply: the limit is {_MOST_DEPTH} levels"
        if items >= _MOST_ITEMS:
            return f"has too long a list: the limit is {_MOST_ITEMS:,} items"
    if len(text) > _MOST_CHARACTERS:
        return f"is too long: the limit is {_MOST_CHARACTERS:,} characters"
    return None
