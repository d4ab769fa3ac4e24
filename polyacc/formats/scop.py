"""The `.scop` format."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from ..errors import ScheduleError
from ..files import Malformed, shortened
from ..jit.options import Options as Decorator
from ..schedules.script import Script
from ..scop.interface import Variant
from ..scop.model import Scop
from ..scop.printing import format_scop
from .constants import format_constant, read_constant
from .function import Function, Options, Parameter, Returned, Routine, Wrapper
from .kinds import Array, Kind, format_kind, format_tuple, read_number
from .routine_reader import read_parameters, read_routine
from .routine_writer import format_header, format_routine
from .syntax import arguments, callee, count, document, fault, literal, parse_document


def scop_text(function: Function, model: Scop | None = None) -> str:
    """With the `model` as a comment, for people."""
    return document("scop", format_options(function), *format_code(function), _commented(model) if model else "")


def format_options(function: Function) -> str:
    options, variant = function.options, function.variant
    located = f", source_file={options.source_file!r}" if options.source_file else ""
    lines = [
        f"function({function.name!r}, first_kernel={function.first_kernel})",
        f"options(exact={options.exact}, math={options.math!r}, config={dict(options.config)!r}{located})",
        *(f"doubt({key!r})" for key in sorted(variant.dropped)),
        *(f"same({first!r}, {second!r})" for first, second in variant.aliases),
    ]
    if options.script:
        lines += ["steps(", *(f"    {line!r}," for line in options.script.text().splitlines()), ")"]
    return "\n".join(lines)


def format_code(function: Function) -> Iterator[str]:
    if call := function.call:
        header = format_header("call", (_format_parameter(*pair) for pair in call.parameters.items()))
        yield f"{header}\n    return {_format_returned(call.returned)}"
    yield from (format_constant(name, array) for name, array in function.constants.items())
    yield from (format_routine(name, routine) for name, routine in function.routines.items())


def _format_parameter(name: str, parameter: Parameter) -> str:
    declared = f"{name}: {format_kind(parameter.kind)}"
    if not parameter.default:
        return declared
    default = repr(parameter.default[0]).replace("inf", "1e999")
    return f"{declared} = fixed({default})" if parameter.fixed else f"{declared} = {default}"


def _format_returned(returned: Returned) -> str:
    return format_tuple(map(_format_returned, returned)) if isinstance(returned, tuple) else str(returned)


def _commented(model: Scop) -> str:
    lines = [line for line in format_scop(model).splitlines() if not line.startswith("    ")]
    return "\n".join(f"# {line}" for line in ["The model, which is derived again whenever this file is read:", *lines])


def parse_scop(text: str) -> Function:
    """A plan will do too, as it holds its scop."""
    sections = Sections(parse_document(text, "scop", "plan"))
    for name in ("device", "inline_temporaries", "schedule"):
        sections.take(name)
    return read_function(sections)


class Sections:
    """The outermost statements of a file, by the name that each calls or defines."""

    def __init__(self, statements: Sequence[ast.stmt]) -> None:
        self._rest = list(statements)

    def take_all(self, name: str) -> list[ast.stmt]:
        taken = [node for node in self._rest if _title(node) == name]
        self._rest = [node for node in self._rest if _title(node) != name]
        return taken

    def take(self, name: str) -> ast.stmt | None:
        found = self.take_all(name)
        if len(found) > 1:
            raise fault(found[1], f"this is the second `{name}`")
        return found[0] if found else None

    def call(self, name: str) -> ast.stmt:
        if not isinstance(node := self.take(name), ast.Expr):
            raise Malformed(f"the line `{name}(...)` is missing")
        return node

    def definition(self, name: str) -> ast.FunctionDef | None:
        if (node := self.take(name)) is None or isinstance(node, ast.FunctionDef):
            return node
        raise fault(node, f"`{name}` has to be a `def`")

    def finish(self) -> None:
        for node in self._rest:
            raise fault(node, "{} does not belong in this file")


def _title(node: ast.stmt) -> str:
    if isinstance(node, ast.FunctionDef):
        return node.name
    return "constant" if isinstance(node, ast.Assign) else callee(node)


def read_function(sections: Sections) -> Function:
    """From all the sections that are left."""
    given = arguments(sections.call("function"), "name", optional=("first_kernel",))
    name, first_kernel = literal(given["name"], str), count(given.get("first_kernel", ast.Constant(0)))
    if not name.isprintable():
        raise fault(given["name"], "{} is no name")
    options = replace(_read_options(sections.call("options"), name), script=_read_steps(sections.take("steps")))
    dropped, aliases = sections.take_all("doubt"), sections.take_all("same")
    constants = dict(map(read_constant, sections.take_all("constant")))
    call, region, finish = map(sections.definition, ("call", "region", "finish"))
    sections.finish()
    if not region or (finish and not call):
        raise Malformed(f"`def {'call' if region else 'region'}` is missing")
    routine = read_routine(name, region)
    known: dict[str, Kind] = {key: _kind_of(array) for key, array in constants.items()}
    whole = _read_call(name, call, known, (region, routine), finish) if call else None
    if not whole:
        _check_inputs(region, routine, {**routine.parameters, **known}, known)
    return Function(name, first_kernel, options, _read_variant(dropped, aliases, routine), constants, routine, whole)


def _read_options(node: ast.stmt, function: str) -> Options:
    given = arguments(node, optional=("exact", "math", "config", "source_file"))
    values = {name: literal(value, str) if name == "source_file" else literal(value) for name, value in given.items()}
    try:
        return checked_options(Options(**values), function)
    except (TypeError, ValueError) as error:
        raise fault(node, shortened(error, 400)) from None


def checked_options(options: Options, function: str) -> Options:
    """Raises what the decorator would."""
    checked = Decorator.checked(target="cuda", exact=options.exact, math=options.math, config=options.config)
    checked.check_kernels(function)
    return replace(options, config=checked.config)


def _read_steps(node: ast.stmt | None) -> Script | None:
    match node:
        case None:
            return None
        case ast.Expr(ast.Call(_, lines, [])):
            try:
                return Script.parse("\n".join(literal(line, str) for line in lines), "`steps`")
            except ScheduleError as error:
                raise Malformed(str(error), node.lineno) from None
    raise Malformed("`steps` takes the lines of a saved schedule", getattr(node, "lineno", 0))


def _read_variant(dropped: Sequence[ast.stmt], aliases: Sequence[ast.stmt], region: Routine) -> Variant:
    buffers = {buffer.name: (buffer.type, buffer.parts, buffer.rank) for buffer in region.source.interface.buffers}
    pairs: list[tuple[str, str]] = []
    for node in aliases:
        first, second = (literal(name, str) for name in arguments(node, "first", "second").values())
        group = {first, *(other for root, other in pairs if root == first)}
        is_apart = any(frozenset((name, second)) in region.source.distinct for name in group)
        is_chained = any(second in pair or first == pair[1] for pair in pairs)
        if first == second or buffers.get(first, 0) != buffers.get(second, 1) or is_apart or is_chained:
            raise fault(node, "these cannot be one array")
        pairs.append((first, second))
    return Variant(frozenset(literal(arguments(node, "text")["text"], str) for node in dropped), tuple(pairs))


def _kind_of(constant: NDArray[Any]) -> Array:
    return Array(read_number(ast.Name(constant.dtype.name)), constant.ndim, "C")


def _check_inputs(
    node: ast.FunctionDef, routine: Routine, known: Mapping[str, Kind], constants: Mapping[str, Kind]
) -> None:
    for name, kind in routine.parameters.items():
        if name not in known:
            raise fault(node, f"`{node.name}` takes `{name}`, which nothing provides")
        given = known[name]
        if name in constants and isinstance(given, Array) and isinstance(kind, Array):
            given = Array(given.element, given.rank, kind.layout)
        if given != kind:
            raise fault(node, f"`{node.name}` takes `{name}` as {format_kind(kind)}, but it is {format_kind(given)}")


def _read_call(
    function: str,
    node: ast.FunctionDef,
    constants: Mapping[str, Kind],
    region: tuple[ast.FunctionDef, Routine],
    finish: ast.FunctionDef | None,
) -> Wrapper:
    kinds, defaults = read_parameters(node), node.args.defaults
    given = [None] * (len(kinds) - len(defaults)) + [*defaults]
    parameters = {name: _read_parameter(kinds[name], default) for name, default in zip(kinds, given, strict=True)}
    known = {**constants, **kinds}
    rest = (finish, read_routine(function, finish)) if finish else None
    for definition, routine in filter(None, (region, rest)):
        _check_inputs(definition, routine, known, {key: constants[key] for key in constants.keys() - kinds.keys()})
        known |= routine.results
    match node.body:
        case [ast.Return(value)]:
            return Wrapper(parameters, rest[1] if rest else None, _read_returned(value, known))
    raise fault(node.body[0], "`call` consists of one `return`")


def _read_parameter(kind: Kind, default: ast.expr | None) -> Parameter:
    if default is None:
        return Parameter(kind)
    is_fixed = callee(default) == "fixed"
    return Parameter(kind, (literal(arguments(default, "value")["value"] if is_fixed else default),), is_fixed)


def _read_returned(node: ast.expr | None, known: Mapping[str, Kind]) -> Returned:
    match node:
        case None | ast.Constant(None):
            return None
        case ast.Tuple(items):
            return tuple(_read_returned(item, known) for item in items)
        case ast.Name(name) if name in known:
            return name
    assert node
    raise fault(node, "{} is neither a parameter nor a result")
