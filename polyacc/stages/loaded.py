"""`polyacc.load`: a binary as a function."""

from __future__ import annotations

import inspect
import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ..abi.binary import Binary, Failure
from ..abi.chip import Chip
from ..abi.target import TargetKind
from ..errors import DeviceError, OffloadWarning
from ..files import FilePath, Malformed
from ..formats.binary import TARGETS, Executable, read_binary
from ..formats.common import StageError, blaming
from ..ppcg.passes.index32 import WIDE
from ..runtime import cuda
from ..runtime.device import Fault
from ..runtime.emulator import EMULATOR
from ..runtime.journal import Launch
from ..runtime.launcher import Trapped
from ..runtime.program import Origin, Program, SequentialProgram
from ..runtime.run import run_on_device
from ..tuples import map_leaves
from .compiling import completed, widened
from .values import Frame, InputError, check_names, converted


class OutOfBounds(InputError, IndexError):
    """numba would have read or written beside an array."""


class DivisionByZero(StageError, ZeroDivisionError):
    pass


def load(path: FilePath, target: str | None) -> Loaded:
    if target is None and (target := os.environ.get("POLYACC_TARGET", "").strip().lower()) not in TARGETS:
        target = "cuda" if cuda.usable_device() else "emulate"
    if target not in TARGETS:
        raise ValueError(f"a binary runs on {' or '.join(TARGETS)}, not on {target!r}")
    target = TargetKind(target)
    with blaming(path):
        executable = read_binary(path)
        try:
            device = cuda.open_device() if target.is_gpu else None
        except Fault as fault:
            raise DeviceError(f"there is no usable GPU: {fault}. The target `emulate` needs none") from None
        if device and device.chip.watchdog_seconds:
            executable = _for_watchdog(executable, device.chip)
        executable = completed(executable, target)
        if device:
            _check_fit(executable.binaries[target], device)
        return Loaded(executable, target, os.fspath(path))


def _for_watchdog(executable: Executable, found: Chip) -> Executable:
    """Without its kernels, which have no bound on the time of a launch. They are made again from the plan."""
    device = executable.planned.device
    chip = replace(device.chip, multiprocessors=found.multiprocessors, watchdog_seconds=found.watchdog_seconds)
    return Executable(replace(executable.planned, device=replace(device, chip=chip)), {}, executable.sequential)


def _check_fit(binary: Binary, device: cuda.Cuda) -> None:
    """The driver compiles PTX for later chips, but not for earlier ones."""
    wanted, found = binary.target.chip.architecture, device.chip.architecture
    shared = max((kernel.dynamic_shared_bytes for kernel in binary.kernels), default=0)
    if wanted > found:
        cause = f"is for sm_{wanted}, and the {device.name} is sm_{found}"
    elif shared > device.chip.shared_bytes:
        cause = f"needs {shared} bytes of shared memory, and the {device.name} has {device.chip.shared_bytes}"
    else:
        return
    raise Malformed(f"this binary {cause}. Give `polyacc opt` this device's description, from `polyacc query`")


class Loaded:
    """Called like the function. If it holds one region of several, it returns that region's outputs by name."""

    def __init__(self, executable: Executable, target: TargetKind, path: str) -> None:
        self.target = target
        self._planned = executable.planned
        self._function = function = executable.planned.function
        self._origin = Origin(function.name, path, function.region.source.line)
        self._program = Program(executable.binaries[target], self._origin)
        self._sequential = {name: SequentialProgram(code) for name, code in executable.sequential.items()}
        self.__name__ = function.name
        kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
        defaults = {name: each.default[0] if each.default else empty for name, each in function.parameters.items()}
        self.__signature__ = inspect.Signature([inspect.Parameter(k, kind, default=v) for k, v in defaults.items()])

    def __repr__(self) -> str:
        return f"<polyacc binary {self.__name__}{self.__signature__} on {self.target}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _as_python(self.run(self._bound(args, kwargs)))

    def _bound(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        names = list(self._function.parameters)
        if len(args) > len(names):
            raise InputError(f"`{self.__name__}` takes {len(names)} arguments, not {len(args)}")
        for name in kwargs.keys() & names[: len(args)]:
            raise InputError(f"`{name}` is given twice")
        return {**dict(zip(names, args, strict=False)), **kwargs}

    def inputs_among(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """One region of several may be given all the function's arguments, if those that it needs are among them."""
        names = self._function.parameters.keys()
        return values if self._function.call or names - values.keys() else {name: values[name] for name in names}

    def run(self, arguments: Mapping[str, Any]) -> Any:
        """The same as a call, but numbers keep their NumPy types."""
        function, values = self._function, self._checked(arguments)
        frame = Frame(function.region, values)
        if reason := self._offload(frame):
            _run_sequentially(self._sequential["region"], frame)
            message = f"`{self.__name__}` ran its loops in one thread of the CPU: {reason}"
            warnings.warn(message, OffloadWarning, stacklevel=3)
        frame.copy_back()
        if not function.call:
            return frame.results() or None
        values |= frame.results()
        if function.call.finish:
            frame = Frame(function.call.finish, values)
            _run_sequentially(self._sequential["finish"], frame)
            frame.copy_back()
            values |= frame.results()
        return map_leaves(lambda name: name and values[name], function.call.returned)

    def _checked(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        parameters, values = self._function.parameters, dict[str, Any](self._function.constants)
        check_names(self.__name__, arguments, {name: not each.default for name, each in parameters.items()})
        for name, parameter in parameters.items():
            default = parameter.default[0] if parameter.default else None
            values[name] = converted(name, arguments.get(name, default), parameter.kind)
            if parameter.fixed and repr(values[name]) != repr(converted(name, default, parameter.kind)):
                raise InputError(
                    f"the binary was made for {name}={default!r}. To vary `{name}`, give it to `polyacc extract`"
                )
        return values

    @cached_property
    def _wide(self) -> Program:
        """The usual program, if this machine cannot make the other."""
        try:
            return Program(widened(self._planned, self.target), self._origin)
        except Malformed:
            return self._program

    def _offload(self, frame: Frame) -> str | None:
        """Why not, if the kernels could not do it. The arrays are then as they were."""
        answers = (program := self._program).probe(frame.words.ctypes.data)
        if {assumption.key for assumption in answers.broken} == {WIDE}:
            answers = (program := self._wide).probe(frame.words.ctypes.data)
        for assumption in answers.broken:
            return f"in line {assumption.line}, {assumption.reason}"
        device = cuda.open_device() if self.target.is_gpu else EMULATOR
        _, failure = run_on_device(device, [Launch(program, frame.words)])
        if isinstance(failure, Trapped):
            return "a kernel met data that its code does not provide for"
        return (str(failure) or "there is no memory for the copies") if failure else None


def _run_sequentially(program: SequentialProgram, frame: Frame) -> None:
    """An exception of the function's own leaves what came before it, as in numba. Wrong shapes leave nothing."""
    for first, second in (sorted(pair) for pair in frame.routine.source.distinct if len(pair) == 2):
        if {first, second} <= frame.arrays.keys() and frame.overlap(first, second):
            raise InputError(f"`{first}` and `{second}` overlap, and the binary's slices need them apart")
    before = {name: array.copy() for name, array in frame.arrays.items() if name in frame.routine.written}
    if failure := program.run(frame.words):
        for name, old in before.items() if failure.cause == "bounds" else ():
            frame.arrays[name][...] = old
        frame.copy_back()
        raise _error(failure, frame)


def _error(failure: Failure, frame: Frame) -> StageError:
    where = f"in source line {failure.line}"
    shapes = ", ".join(f"`{name}` is {array.shape}" for name, array in frame.arrays.items())
    match failure.cause:
        case "bounds":
            return OutOfBounds(f"{where}, a subscript of `{failure.array}` is out of bounds. In shape, {shapes}")
        case "division":
            return DivisionByZero(f"division by zero {where}")
        case "memory":
            return StageError(f"{where}, there is no memory for `{failure.array}`")
    return StageError(f"{where}, the function raises an exception, or shapes do not match. In shape, {shapes}")


def _as_python(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _as_python(item) for name, item in value.items()}
    return map_leaves(lambda leaf: leaf.item() if isinstance(leaf, np.generic) else leaf, value)
