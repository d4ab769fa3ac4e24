"""The frame of a region as host code fills it in and reads it, and the arrays that it allocates for the region."""

from __future__ import annotations

import mmap
from collections.abc import Iterator, Mapping, Sequence, Set
from itertools import accumulate, count, zip_longest
from typing import Any

from llvmlite import ir as llvm
from numba.core import cgutils, types
from numba.np.arrayobj import populate_array

from ...abi.table import UNOWNED
from ...codegen.host import FrameValues
from ...codegen.text import Function, Module
from ...scop.expr import Expr, Substitution, all_of, const, input_, maximum, select
from ...scop.floats import exceeds, volume
from ...scop.interface import Buffer, Interface
from ..call.costs import MAY_BE_LONG, THREADS
from ..call.members import Member
from ..call.offsets import load_spans
from ..call.outline import RegionOutline
from .entries import stack_words
from .lowering.escapes import Escape
from .lowering.lists import is_growable
from .lowering.markers import I1, I64
from .lowering.region import fields, is_scalars
from .lowering.scalars import is_phantom, is_plain
from .lowering.values import Typed
from .members import Members
from .room import length
from .splicing import spliced

_BYTE = llvm.IntType(8)
_MOST_BYTES = 2**56
"""No allocation can meet it."""
_LEAST_HUGE_BYTES, _HUGE_PAGES = 4 << 20, getattr(mmap, "MADV_HUGEPAGE", None)
"""As in NumPy. With small pages, the first write to an array takes several times as long as the later ones."""


def _worked_out(outline: RegionOutline) -> dict[Expr, Expr]:
    """The derived inputs, and the shapes and strides of the new buffers, with the bytes of each for its address.

    A length that is a guess is at least what the frame has.
    """
    words = dict(outline.sources.derived)
    for buffer in (each for each in outline.source.interface.buffers if each.is_new):
        shape = outline.yields[buffer.name]
        if buffer.name in outline.needs:
            shape = maximum(shape[0], buffer.shape[0]), *shape[1:]
        size, *strides = [*accumulate(reversed(shape), lambda a, b: a * b, initial=const(buffer.itemsize))][::-1]
        words |= zip(buffer.placement, (size, *shape, *strides), strict=True)
    return words


def sizer(name: str, outline: RegionOutline) -> str:
    """The LLVM function `name(frame)`, which fills in the words that follow from the others.

    It returns 0 if numba's code is to run instead, and raise if a shape is wrong.
    """
    interface, function = outline.source.interface, Function(module := Module())
    words = _worked_out(outline)
    possible = [Substitution(words)(outline.is_worthwhile)]
    for buffer in (each for each in interface.buffers if each.is_new):
        shape = [words[extent] for extent in buffer.shape]
        spanned = volume([*(maximum(extent, 1) for extent in shape), const(buffer.itemsize)])  # also if it is empty
        possible += [*(extent >= 0 for extent in shape), exceeds(_MOST_BYTES, spanned)]
    values = FrameValues(function, interface)
    for word, value in words.items():
        function.store_word(values.typed(value), "%frame", interface.word[word])
    function.do(f"ret {values.typed(select(all_of(possible), 1, 0))}")
    function.define(f'i64 @"{name}"(ptr %frame) noinline')
    return str(module)


def chooser(name: str, interface: Interface, choice: Expr) -> str:
    """A `Costs.choice` as the LLVM function `name(frame, threads, may_be_long)`."""
    function = Function(module := Module())
    values = FrameValues(function, interface)
    values.bind(THREADS, "%threads")
    values.bind(MAY_BE_LONG, "%may_be_long")
    load_spans(values, interface, choice)
    function.do(f"ret {values.typed(choice)}")
    function.define(f'i64 @"{name}"(ptr %frame, double %threads, i1 %may_be_long) noinline')
    return str(module)


class Frame:
    def __init__(
        self, context: Any, builder: Any, outline: RegionOutline, arguments: Sequence[Typed], parameters: Set[int]
    ) -> None:
        """The region is called with `arguments`, of which some are the `parameters` of the function."""
        self._context, self._builder, self._interface = context, builder, (interface := outline.source.interface)
        self._members, self._outline = Members(context, builder, arguments, parameters), outline
        self._words = stack_words(builder, interface.words)
        self.address = builder.bitcast(self._words, cgutils.voidptr_t)
        self.arrays: list[Typed] = []
        """One for each buffer that is not new."""
        self._new = [buffer for buffer in interface.buffers if buffer.is_new]
        parts = [part for member in outline.members for part in self._parts(*self._members.get(member))]
        self._given = [value for _, value in sorted(parts, key=lambda part: part[0])]

    def fill(self) -> None:
        builder = self._builder
        for position, value in enumerate(self._given):
            builder.store(builder.zext(value, _BYTE) if value.type == I1 else value, self._word(position, value.type))
        for buffer in self._new:
            builder.store(I64(0), self._owner(buffer))
            for extent in buffer.shape[:1]:
                builder.store(I64(0), self._input(extent))

    def evaluate(self, value: Expr, others: Mapping[Expr, Any]) -> Any:
        """An expression of the inputs, and of `others`. It needs no filled frame, so LLVM can move it out of loops."""
        given = dict(zip_longest(self._interface.inputs, self._given, fillvalue=I64(0)))
        return spliced(self._builder, Substitution(_worked_out(self._outline))(value), {**given, **others})

    def _word(self, position: int, type: Any = I64) -> Any:
        word = self._builder.gep(self._words, [I64(position)])
        return self._builder.bitcast(word, (_BYTE if type == I1 else type).as_pointer())

    def _input(self, name: Expr) -> Any:
        return self._word(self._interface.word[name])

    def _owner(self, buffer: Buffer) -> Any:
        return self._input(input_(f"{buffer.name}.owner"))

    def _meminfo(self, buffer: Buffer) -> Any:
        return self._builder.inttoptr(self._builder.load(self._owner(buffer)), cgutils.voidptr_t)

    def _parts(self, value: Any, type: Any) -> Iterator[tuple[bool, Any]]:
        """The words of the frame that hold a value, each with whether it describes an array."""
        builder = self._builder
        if isinstance(type, types.Optional):
            optional = self._context.make_helper(builder, type, value)
            yield False, optional.valid
            yield from self._parts(builder.select(optional.valid, optional.data, optional.data.type(None)), type.type)
        elif is_growable(type):
            yield False, length(self._context, builder, value, type)
        elif is_scalars(type):
            for path, _ in fields(value.type):
                yield False, builder.extract_value(value, path) if path else value
        else:
            self.arrays.append((value, type))
            array = self._context.make_helper(builder, type, value)
            data, owner = (builder.ptrtoint(pointer, I64) for pointer in (array.data, array.meminfo))
            if type.mutable:
                owner = builder.select(cgutils.is_null(builder, owner), I64(UNOWNED), owner)
            shape, strides = (cgutils.unpack_tuple(builder, each, type.ndim) for each in (array.shape, array.strides))
            yield from ((True, item) for item in (data, owner, *shape, *strides))

    def allocate(self) -> Any:
        """The new buffers, whose sizes `sizer` has left. Returns whether there was room for all."""
        builder, nrt, has_room = self._builder, self._context.nrt, I1(1)
        for buffer in self._new:
            size, alignment = builder.load(self._input(buffer.address)), self._context.get_preferred_array_alignment
            meminfo = nrt.meminfo_alloc_aligned_unchecked(builder, size, alignment(types.float64))
            builder.store(builder.ptrtoint(meminfo, I64), self._owner(buffer))
            with builder.if_then(exists := cgutils.is_not_null(builder, meminfo)):
                data = builder.ptrtoint(nrt.meminfo_data(builder, meminfo), I64)
                builder.store(data, self._input(buffer.address))
                self._ask_for_huge_pages(data, size)
            has_room = builder.and_(has_room, exists)
        return has_room

    def _ask_for_huge_pages(self, start: Any, size: Any) -> None:
        builder, signature = self._builder, llvm.FunctionType(cgutils.int32_t, [I64, I64, cgutils.int32_t])
        if _HUGE_PAGES:
            with cgutils.if_unlikely(builder, builder.icmp_signed(">=", size, I64(_LEAST_HUGE_BYTES))):
                page = builder.and_(builder.add(start, I64(mmap.PAGESIZE - 1)), I64(-mmap.PAGESIZE))
                arguments = [page, builder.sub(size, I64(mmap.PAGESIZE)), cgutils.int32_t(_HUGE_PAGES)]
                builder.call(cgutils.get_or_insert_function(builder.module, signature, "madvise"), arguments)

    def release(self) -> None:
        """The frame's own references to the new buffers."""
        for buffer in self._new:
            self._context.nrt.decref(self._builder, types.MemInfoPointer(types.voidptr), self._meminfo(buffer))
            self._builder.store(I64(0), self._owner(buffer))

    def lacked_room(self, needs: Mapping[str, int]) -> Any:
        """Whether a buffer was too short. If so, the frame gets the lengths for another run."""
        builder, is_short, lengths = self._builder, I1(0), []
        for buffer in (each for each in self._new if each.name in needs):
            need = builder.load(self._word(self._interface.trap_word + 1 + needs[buffer.name]))
            lengths.append((need, word := self._input(buffer.shape[0])))
            is_short = builder.or_(is_short, builder.icmp_signed(">", need, builder.load(word)))
        with builder.if_then(is_short):
            for need, word in lengths:
                builder.store(need, word)
        return is_short

    def results(self, kinds: Sequence[Any], escapes: Sequence[Escape]) -> list[Any]:
        """The values of these types that the region has left, with references of their own."""
        words, arrays = iter(range(self._interface.trap_word + 1, self._interface.words)), iter(escapes)
        return [self._result(type, words, arrays) for type in kinds]

    def store_updates(self) -> None:
        """The fields of instances that the region has assigned."""
        for member, output in self._outline.updates:
            words = count(self._interface.trap_word + 1 + output)
            self._members.set(member, self._result(self._members.get(member)[1], words, iter(())))

    def _result(self, type: Any, words: Iterator[int], arrays: Iterator[Escape]) -> Any:
        builder, result = self._builder, self._context.get_value_type(type)(None)
        if isinstance(type, types.Array):
            return self._array(type, next(arrays))
        if isinstance(type, types.BaseTuple) and not is_plain(type):
            return self._context.make_tuple(builder, type, [self._result(item, words, arrays) for item in type])
        for path, field in () if is_phantom(type) else fields(result.type):
            value = builder.load(self._word(next(words), field))
            value = value if value.type == field else builder.trunc(value, field)
            result = builder.insert_value(result, value, path) if path else value
        return result

    def _array(self, type: Any, escape: Escape) -> Any:
        context, builder = self._context, self._builder
        if isinstance(escape.buffer, Member):
            given = context.cast(builder, *self._members.get(escape.buffer), type)
            context.nrt.incref(builder, type, given)
            return given
        buffer = self._interface.buffers[escape.buffer]
        start, *layout = (builder.load(self._input(name)) for name in buffer.placement)
        if escape.layout is not None:
            first = self._interface.trap_word + 1 + escape.layout
            rank = type.ndim + isinstance(type.dtype, types.Record)  # the words of a record are one more axis
            offset, *layout = (builder.load(self._word(first + k)) for k in range(1 + 2 * rank))
            start = builder.add(start, offset)
        base = None if buffer.is_new else context.make_helper(builder, *self.arrays[escape.buffer][::-1])
        array = context.make_array(type)(context, builder)
        populate_array(
            array,
            data=builder.inttoptr(start, array.data.type),
            shape=layout[: type.ndim],
            strides=layout[len(layout) // 2 :][: type.ndim],
            itemsize=context.get_abi_sizeof(context.get_data_type(type.dtype)),
            meminfo=self._meminfo(buffer) if base is None else base.meminfo,
            parent=None if base is None else base.parent,
        )
        context.nrt.incref(builder, type, array._getvalue())
        return array._getvalue()
