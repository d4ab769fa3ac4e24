"""Lower one region to the LLVM function that its SCoP is read from."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import types

from ....scop.expr import Expr
from ....scop.interface import Buffer, Interface, Scalar, Source
from ....scop.rejection import BeginsAnew
from ...call.generators import Drawing
from ...call.members import Member, Update
from .array_lists import ArrayList, is_array_list
from .blocks import ROOMY
from .builder import Builder
from .compounds import Compound
from .escapes import Escape, escape, hand_over, leaves
from .function import FunctionLowering
from .generators import Generator, Generators
from .instances import Instance
from .lists import Growing
from .markers import I64, VOID, Markers, is_element
from .powers import define_complex_powers
from .records import NewRecords, Records, has_records
from .scalars import Code, is_plain
from .selections import drop_unread
from .settings import Settings
from .values import Elements, Listed, Maybe, View
from .variables import ConstantArray, describe, user_name

_NAME = "region"
_DEFINITION = re.compile(r'^define [^@]*@"?([^"(]+).*\)(?: \w*unnamed_addr)?', re.MULTILINE)
"""A function's header up to where its attributes go, with its name."""


@dataclass(frozen=True)
class Lowered:
    source: Source
    inputs: tuple[str, ...]
    """The variables that the frame holds, in order."""
    constants: tuple[tuple[Any, Any], ...]
    """The global arrays that follow them, with their types."""
    escapes: tuple[Escape, ...]
    """One for each array among its outputs, and then for each column of what it appends to the lists of the host."""
    needs: Mapping[str, int]
    """The buffers whose length the host chooses, with the output that tells how long each should have been."""
    columns: tuple[Buffer, ...]
    """Those among them whose items go into lists of the host."""
    wholes: Mapping[str, str]
    """The outputs that are all of an array, with its name."""
    blas_lines: frozenset[int]
    routine_lines: frozenset[int]
    dtypes: Mapping[str, Any]
    """Of the arrays that it allocates."""
    members: tuple[tuple[str, Member], ...]
    """What the frame holds, by name and in order. The arguments are the `inputs` and then the `constants`."""
    updates: tuple[Update, ...]
    drawings: tuple[Drawing, ...]
    derived: Mapping[Expr, Expr]
    """The inputs that host code computes from the others."""


def is_passable(type: Any) -> bool:
    """Whether a frame can hold a value: numbers, ranges, arrays, compounds, and tuples of these, or None instead."""
    if isinstance(type, types.Optional):  # an empty array stands for None
        return is_plain(type.type) or (_is_buffer(type.type) and type.type.ndim > 0)
    if isinstance(type, types.BaseTuple):
        return all(map(is_passable, type))
    return is_scalars(type) or _is_buffer(type) or is_compound(type)


def _is_buffer(type: Any) -> bool:
    return type.__class__ is types.Array and is_element(type.dtype)


def is_compound(type: Any) -> bool:
    """Whether a frame holds only those members of a value that the region uses."""
    is_object = isinstance(type, types.ClassInstanceType | types.NumPyRandomGeneratorType)
    return is_object or has_records(type) or is_array_list(type)


def is_scalars(type: Any) -> bool:
    """Whether a frame holds a value as the scalars within its LLVM type."""
    return is_plain(type) or isinstance(type, types.RangeType)


def fields(type: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    """The scalars within an LLVM type, each with the indices that lead to it."""
    if isinstance(type, ir.Aggregate):
        for k, element in enumerate(type.elements):
            yield from fields(element, (*path, k))
    else:
        yield path, type


def lower_region(
    code: Code,
    line: int,
    entry: int,
    labels: Set[int],
    inputs: Sequence[str],
    outputs: Sequence[str],
    constants: dict[str, Any],
    new_lowering: Callable[[Markers, Code, ConstantArray], FunctionLowering] = FunctionLowering,
    lists: Sequence[str] | None = None,
    generates: bool = False,
    mixed: Set[str] = frozenset(),
    with_settings: bool = True,
) -> Lowered:
    """`inputs` are read from the frame, except those with a value in `constants`. Raises `Unsupported`.

    It may append to the inputs that are named in `lists`. With None, host code can provide room for no list at all,
    and no generator. Unless it `generates` them, its random numbers have no values, and it serves only as a model.
    The generators in `mixed` give it numbers of several kinds.
    """
    context = code.context
    library = context.codegen().create_library(_NAME)
    module = library.create_ir_module(_NAME)
    definition = ir.Function(module, context.call_conv.get_function_type(types.none, ()), _NAME)
    builder = Builder(definition.append_basic_block("entry"))
    markers = Markers(context, builder, code.exact, line)
    passed = tuple(
        name for name in inputs if name not in constants and (is_passable(code.typemap[name]) or name in (lists or ()))
    )
    parameters = {Member(k) for k, name in enumerate(passed) if with_settings and f"arg.{name}" in code.typemap}
    frame = _Frame(markers, len(passed), parameters)
    markers.generators = Generators(frame, lists is not None, mixed)
    lowering = new_lowering(markers, code, frame.constant_array)
    for k, name in enumerate(passed):
        lowering.storevar(frame.fetch(Member(k), user_name(name) or "value", code.typemap[name]), name)
    for name, value in constants.items():
        if isinstance(type := code.typemap[name], types.List):
            items = [context.get_constant_generic(builder, type.dtype, item) for item in value]
            lowering.storevar(Listed(markers, type.dtype, items), name)
        else:
            lowering.storevar(context.get_constant_generic(builder, type, value), name)
    with context.push_code_library(library), builder.within(context):
        lowering.lower_blocks(entry, labels)
        values = ((user_name(name) or "value", (lowering.loadvar(name), code.typemap[name])) for name in outputs)
        results = [(label, *leaf) for label, typed in values for leaf in leaves(typed, lowering.unpack)]
        _refuse_roomy(lowering, [name for name in outputs if ROOMY not in name])
        columns = [each for name in lists or () for each in lowering.loadvar(name).columns(user_name(name) or "list")]
        results += [(each.name, each, types.Array(each.dtype, 1, "C")) for each in columns]
        for label, value, type in results:
            if is_plain(type):
                frame.write(label, value)
        escapes = tuple(escape(markers, *each, frame.buffers, frame.write) for each in results if not is_plain(each[2]))
        if markers.needs and lists is None:
            raise markers.unsupported("a list grows, and only host code can make room for it")
        needs, drawings = frame.report_needs(), markers.generators.finish(lowering, generates)
        drop_unread(markers)
        frame.refuse_shared_writes()
        if not frame.protect_settings():
            return lower_region(
                code, line, entry, labels, inputs, outputs, constants, new_lowering, lists, generates, mixed, False
            )
        Instance.hand_back(frame.instances)
        define_complex_powers(module, code, frame.constant_array)
    _turn_returns_into_traps(definition, markers)

    interface = Interface(tuple(frame.scalars), tuple(frame.buffers), tuple(frame.outputs))
    text = _simplified(module, library._linking_libraries)
    source = Source(
        code.name, line, text, interface, tuple(markers.locals), tuple(markers.notes), frozenset(markers.distinct)
    )
    wholes = {name: view.name for name in outputs if isinstance(view := lowering.loadvar(name), View) and view.is_whole}
    dtypes = {name: dtype for name, (dtype, _) in markers.allocations.items()}
    lines = frozenset(markers.blas_lines), frozenset(markers.routine_lines)
    members, updates = tuple(frame.members), tuple(frame.updates)
    globals_, listed = tuple(frame.constants), tuple(each.storage.buffer for each in columns)
    return Lowered(
        source, passed, globals_, escapes, needs, listed, wholes, *lines, dtypes, members, updates, drawings, {}
    )


def _refuse_roomy(lowering: FunctionLowering, outputs: Sequence[str]) -> None:
    """A view of a larger buffer is not yet what numba would make."""
    for name in outputs:
        for value, _ in leaves((lowering.loadvar(name), lowering.typeof(name)), lowering.unpack):
            value = value.words if isinstance(value, NewRecords) else value
            if isinstance(value, Elements) and value.stored and value.stored.name in lowering.markers.roomy:
                raise lowering.markers.unsupported(f"the size of `{user_name(name) or 'value'}` depends on data")


class _Frame:
    """Emits the markers that read and write the frame, and records what they mean."""

    def __init__(self, markers: Markers, variables: int, parameters: Set[Member]) -> None:
        self.markers, self._variables, self._parameters = markers, variables, parameters
        self._sharing: list[tuple[str, str, int]] = []
        self._settings: dict[int, Settings] = {}
        self.scalars: list[Scalar] = []
        self.buffers: list[Buffer] = []
        self.outputs: list[Scalar] = []
        self.constants: list[tuple[Any, Any]] = []
        self.members: list[tuple[str, Member]] = []
        self.updates: list[Update] = []
        self.instances: list[Instance] = []
        self._fetched: dict[Member, Any] = {}
        self._constant_members: dict[int, Member] = {}

    def _input(self, name: str, type: Any) -> Any:
        return self.markers.call("input", type, self.markers.note(name))

    def fetch(self, member: Member, name: str, type: Any, rows: str = "") -> Any:
        if member not in self._fetched:
            if member.path and not is_passable(type):
                raise self.markers.unsupported(f"`{name}` is {describe(type)}, which a kernel cannot take")
            with self.markers.builder.goto_entry_block():
                self._fetched[member] = self._member(member, name, type, rows)
        return self._fetched[member]

    def _member(self, member: Member, name: str, type: Any, rows: str) -> Any:
        if isinstance(type, types.BaseTuple) and not is_plain(type):
            return tuple(self.fetch(member.then(k), f"{name}[{k}]", item) for k, item in enumerate(type))
        if is_compound(type):
            return self._compound(member, name, type)
        value = self._read(name, type, rows)
        self.members.append((value.name if isinstance(value, View) else name, member))
        return value

    def _compound(self, member: Member, name: str, type: Any) -> Compound:
        if is_array_list(type):
            return ArrayList(self, member, name, type)
        name = self.markers.unique(name)  # no buffer may have it too, or `name.shape[0]` would be two inputs
        if isinstance(type, types.NumPyRandomGeneratorType):
            return Generator(self, member, name)
        if isinstance(type, types.ClassInstanceType):
            self.instances.append(Instance(self, member, name, type))
            return self.instances[-1]
        if member in self._parameters and isinstance(type, types.Record):
            self._settings[member.argument] = Settings(self, member, name, type.size)
        return Records.given(self, member, name, type, self._settings.get(member.argument))

    def note_sharing(self, first: str, second: str) -> None:
        self._sharing.append((first, second, self.markers.line))

    def refuse_shared_writes(self) -> None:
        for first, second, line in self._sharing:
            if self.markers.writes[first] or self.markers.writes[second]:
                raise BeginsAnew(f"`{second}` shares its bytes with `{first}`", line)

    def protect_settings(self) -> bool:
        """False if the region writes to one of them, or to a list, whose memory only the call finds out."""
        written = [each for each in self.buffers if self.markers.writes[each.name] and not each.is_new]
        names = {each.name for each in written}
        owners = {member.argument for name, member in self.members if name in names}
        for argument, settings in self._settings.items():
            if settings.is_used:
                if argument in owners or any(each.rows for each in written):
                    return False
                settings.require_apart(written)
        return True

    def _read(self, name: str, type: Any, rows: str = "") -> Any:
        markers = self.markers
        if isinstance(type, types.Array):
            storage = markers.describe(name, type)
            storage = replace(storage, buffer=replace(storage.buffer, rows=rows))
            self.buffers.append(storage.buffer)
            return View.whole(markers, storage, [markers.int(self._input(e.value, I64)) for e in storage.buffer.shape])
        if isinstance(type, types.List | types.ListType):
            return Growing(markers, type.dtype, markers.int(self._read(f"len({name})", types.intp)))
        if isinstance(type, types.Optional):
            return Maybe(markers.int(self._read(f"{name} is not None", types.boolean)), self._read(name, type.type))
        value = markers.context.get_value_type(type)(None)
        for path, field in fields(value.type):
            self.scalars.append(Scalar(markers.unique(name + "".join(f"[{k}]" for k in path)), str(field)))
            part = self._input(self.scalars[-1].name, field)
            value = markers.builder.insert_value(value, part, path) if path else part
        return value

    def constant_array(self, name: str, value: Any, type: Any) -> Any:
        if id(value) not in self._constant_members:
            if not is_passable(type):
                raise self.markers.unsupported(f"the elements of `{name}` are of type {type.dtype}")
            self._constant_members[id(value)] = Member(self._variables + len(self.constants))
            self.constants.append((value, type))
        return self.fetch(self._constant_members[id(value)], name, type)

    def update(self, member: Member, name: str, value: Any) -> None:
        self.updates.append(Update(member, self.write(name, value)))

    def report_needs(self) -> dict[str, int]:
        """A region that has changed one of the caller's arrays cannot run again with more room, so it traps instead."""
        markers, needs = self.markers, {}
        is_repeatable = not any(markers.writes[each.name] for each in self.buffers if not each.is_new)
        for buffer in [each for each in markers.locals if each.name in markers.needs]:
            hand_over(markers, buffer, self.buffers)
        for name, counter in markers.needs.items():
            need = markers.int(markers.builder.load(counter))
            needs[name] = self.write(f"{name}.need", need.value)
            if not is_repeatable:
                room, *_ = markers.allocations[name][1]
                markers.decline_if(need > room, "a loop that also writes arrays appends far more items than they have")
        return needs

    def write(self, name: str, value: Any) -> int:
        """Returns the position of the first output that it takes."""
        first = len(self.outputs)
        for path, field in fields(value.type):
            part = self.markers.builder.extract_value(value, path) if path else value
            self.markers.call("output", VOID, I64(len(self.outputs)), part)
            self.outputs.append(Scalar(name + "".join(f"[{k}]" for k in path), str(field)))
        return first


def _turn_returns_into_traps(definition: Any, markers: Markers) -> None:
    """numba's implementations raise by returning early. The only other return is the one made here."""
    builder = markers.builder
    last = builder.block
    for block in definition.blocks:
        if isinstance(block.terminator, ir.Ret):
            block.instructions.clear()
            block.terminator = None
            builder.position_at_end(block)
            markers.trap()
    builder.position_at_end(last)
    builder.ret(definition.return_value.type(0))


def _marked_for_inlining(module: Any) -> Any:
    """By way of the text, because llvmlite 0.45 attaches a function's new attribute to its result."""
    marked = set()
    for function in module.functions:
        if function.name != _NAME and not function.is_declaration:
            function.linkage = "internal"
            if not any(b"noinline" in attribute for attribute in function.attributes):
                marked.add(function.name)
    if not marked:
        return module

    def mark(header: re.Match[str]) -> str:
        return f"{header[0]} alwaysinline" if header[1] in marked else header[0]

    return llvm.parse_assembly(_DEFINITION.sub(mark, str(module)))


def _simplified(module: Any, libraries: Sequence[Any]) -> str:
    """Inline everything and promote variables to registers. `instcombine` would obscure the subscripts."""
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    for library in dict.fromkeys(libraries):
        parsed.link_in(library._get_module_for_linking(), preserve=True)
    parsed = _marked_for_inlining(parsed)
    passes = llvm.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    for _ in range(2):
        passes.add_sroa_pass()
        passes.add_sccp_pass()
        passes.add_simplify_cfg_pass()
    passes.add_aggressive_dce_pass()
    machine = llvm.Target.from_default_triple().create_target_machine()
    passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return str(parsed.get_function(_NAME))
