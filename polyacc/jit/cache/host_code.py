"""Store and load the host code of a function's signatures, with the outlines that it refers to.

Host code has the code of its helpers linked in. If one of those is a polyacc function, that copy refers to the
helper's regions, so the helper's outline is in the entry as well.
"""

from __future__ import annotations

import io
import pickle
import re
import secrets
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm
from numba.cloudpickle import cloudpickle
from numba.core import caching, compiler, environment, errors, sigutils
from numba.core.codegen import RuntimeLinker

from ... import timing
from ...errors import BugWarning
from ..call import glue
from ..call.executor import Executor
from ..call.specialization import Specialization
from ..frontend.captures import frozen
from ..frontend.frozen_globals import SNAPSHOTS, Snapshot
from ..store.folder import Folder
from ..store.key import circumstances
from .fingerprint import Fingerprint, Uncacheable

_FLAGS_TAG = re.compile(r"B\d+v\d+B(\d+)(\w+)")
"""In a name that numba has mangled: the function's number, and then the length and the text of its flags."""


@dataclass(frozen=True)
class _Entry:
    result: bytes
    """numba's object code and descriptions, and for each polyacc function in it the state and the outline."""
    names: frozenset[str]
    """Parts of its symbols, such that each symbol that could clash with another has one."""
    needs: tuple[str, ...]
    """The symbols that the process has to provide. LLVM aborts if one is missing."""
    preparations: tuple[Any, ...]
    classes: dict[int, str]
    """The identities by which pickles in the code know the user's classes, such as that of an exception."""

    def renamed(self) -> bytes:
        """`result` with symbols that nothing in this process has.

        numba tells functions of one name apart by a counter, so code from two processes could be linked to each
        other's helpers. A name of the same length can replace another in an object file, in bitcode and in a pickle.
        """
        fresh = {name.encode(): f"x{secrets.token_hex(len(name))}"[: len(name)].encode() for name in self.names}
        longest_first = sorted(fresh, key=len, reverse=True)
        return re.sub(b"|".join(longest_first), lambda old: fresh[old[0]], self.result)


class HostCodeCache(caching.NullCache):
    """numba asks it before each compilation, and gives it the result afterwards, under its global lock."""

    def __init__(self, dispatcher: Any) -> None:
        self._dispatcher = dispatcher
        self._missed: dict[tuple[Any, ...], tuple[str, Fingerprint]] = {}

    @property
    def cache_path(self) -> str:
        return str(Folder.configured().path)

    @contextmanager
    def _optional(self) -> Iterator[None]:
        """The function works without the cache, so a failure here is only a warning."""
        state = self._dispatcher._state
        code = state.function.__code__
        try:
            yield
        except Uncacheable as refusal:
            if (reason := str(refusal)) not in state.warned:
                state.warned[reason] = True
                message = f"`{state.function.__name__}` is not cached, because {reason}."
                warnings.warn_explicit(message, errors.NumbaWarning, code.co_filename, code.co_firstlineno)
        except Warning:
            raise
        except Exception as error:
            message = f"it is not cached because of a bug in polyacc:\n{traceback.format_exc()}"
            state.warn(BugWarning, repr(error), code.co_firstlineno, message)

    @timing.stage("cache")
    def load_overload(self, signature: Any, context: Any) -> Any:
        arguments, result = sigutils.normalize_signature(signature)
        self._missed.pop(tuple(arguments), None)
        with self._optional():
            with timing.stage("key"):
                key, fingerprint = self._key(tuple(arguments), result)
            folder = Folder.configured()
            with timing.stage("read"):
                payload = folder.read(key)
            if payload and (loaded := _load(pickle.loads(payload), fingerprint, folder, context)):
                SNAPSHOTS[loaded.library] = Snapshot(self._dispatcher.py_func, with_helpers=True)
                return loaded
            self._missed[tuple(arguments)] = key, fingerprint
        return None

    def _key(self, arguments: tuple[Any, ...], result: Any) -> tuple[str, Fingerprint]:
        try:
            fingerprint = Fingerprint(arguments, result, self._dispatcher)
            fingerprint.check_helpers(self._dispatcher)
        except RecursionError:
            raise Uncacheable("what it uses is nested too deeply") from None
        state = self._dispatcher._state
        device = state.gpu() if state.options.policy.is_automatic and state.has_device() else None
        chip = device and device.chip  # the cost model is in the host code
        return repr((str(fingerprint), chip, circumstances(self._dispatcher))), fingerprint

    @timing.stage("cache")
    def save_overload(self, signature: Any, result: Any) -> None:
        if not (missed := self._missed.pop(tuple(sigutils.normalize_signature(signature)[0]), None)):
            return
        (key, fingerprint), folder = missed, Folder.configured()
        with self._optional():
            linked = Specialization.linked_into(each.name for each in result.library._final_module.global_variables)
            parts = list(dict.fromkeys([result.metadata["polyacc"], *linked]))
            if not all(rejection.lasting for part in parts for rejection in part.rejections):
                return
            fingerprint.check_helpers(self._dispatcher)  # one may have come from numba's cache meanwhile
            with timing.stage("write"):
                folder.write(key, pickle.dumps(_entry(result, parts, fingerprint)))
            for part in parts:
                part.keep_in(folder)


def _entry(result: Any, parts: list[Specialization], fingerprint: Fingerprint) -> _Entry:
    module = result.library._final_module
    symbols = [*module.functions, *module.global_variables]
    if any(not name.startswith(glue.STATE) for name in result.library._dynamic_globals):
        raise Uncacheable(
            "its code holds an address of this process: that of a ctypes function, of a function as a value, "
            "or of a global array that is over a million bytes or not contiguous"
        )
    if any(symbol.name.startswith(RuntimeLinker.PREFIX) for symbol in symbols):
        raise Uncacheable("it uses functions that call one another")
    if any(fingerprint.number(part.state) is None for part in parts):
        raise Uncacheable("it calls a polyacc function in a way that cannot be followed")
    tags = {match[2][: int(match[1])] for symbol in symbols if (match := _FLAGS_TAG.search(symbol.name))}
    declared = (symbol.name for symbol in symbols if symbol.is_declaration and not symbol.name.startswith(glue.STATE))
    classes = (each for each in fingerprint.objects if isinstance(each, type))
    tracked = cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS
    return _Entry(
        _dumps((result._reduce(), [(part.state, part.outline) for part in parts]), fingerprint),
        frozenset({*tags, *(part.symbol.removeprefix(glue.STATE) for part in parts)}),
        tuple(name for name in declared if llvm.address_of_symbol(name)),
        tuple(result.reload_init or ()),
        {fingerprint.objects.index(each): tracked[each] for each in classes if each in tracked},
    )


def _load(entry: _Entry, fingerprint: Fingerprint, folder: Folder, context: Any) -> Any:
    with timing.stage("numba's start"):
        context.refresh()
        for prepare in entry.preparations:
            prepare()
    with timing.stage("link"):
        glue.load(folder)
        if not all(map(llvm.address_of_symbol, entry.needs)):
            return None
        for number, identity in entry.classes.items():
            cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID[identity] = fingerprint.objects[number]
        reduced, parts = _loads(entry.renamed(), fingerprint)
        compiled = [Specialization(state, frozen(state.function), outline) for state, outline in parts]
        for each in compiled:
            each.keep_in(folder)
            Executor(each)
        return compiler.CompileResult._rebuild(context, *reduced)._replace(metadata={"polyacc": compiled[0]})


def _dumps(value: object, fingerprint: Fingerprint) -> bytes:
    """What the fingerprint has met is only numbered, and the loading process puts in its own."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: object) -> object:
            if isinstance(value, environment.Environment):
                return value.env_name, value.consts
            return fingerprint.number(value)

    try:
        Pickler(file := io.BytesIO()).dump(value)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise Uncacheable(f"a part of it cannot be stored ({error})") from None
    return file.getvalue()


def _loads(pickled: bytes, fingerprint: Fingerprint) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> object:
            if isinstance(reference, int):
                return fingerprint.objects[reference]
            name, constants = reference  # only object mode reads an environment's globals, so any module's will do
            return environment._rebuild_env(__name__, constants, name)

    return Unpickler(io.BytesIO(pickled)).load()
