"""From a call to its lazy results: the stages of `distribute`, in order."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from ..abi.kernel_names import plain_name
from ..abi.settings import Config
from ..abi.target import TargetKind
from ..jit.call.variants import COMPILING
from ..jit.frontend.lowering.whole import Result, Returned, results_in
from ..jit.frontend.whole_function import whole_region
from ..runtime.dtypes import dtype_named
from ..scop.budget import TooIntricate, operation_limit
from ..scop.limits import MODELLING_OPERATIONS
from ..scop.rejection import Unsupported
from . import tasks
from .arguments import TypedCall, typed_call
from .errors import DistributionError
from .graph import Graph
from .grids import Grid, cuts_of, infer_grids
from .kernels import digest
from .phases import phases_of
from .program import Program, program_for
from .running import Where
from .splitting import split
from .stored import Inputs, Stored
from .tasks import Window
from .trace import Step, Tensor, Trace


def lazy_results(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    call = typed_call(function, args, kwargs)
    try:
        whole = whole_region(call.compiled, call.lazy_numbers)
        with COMPILING.held:
            program = program_for(call, whole)
            with operation_limit(MODELLING_OPERATIONS):
                trace = Trace(program, split(program))
            with _without_garbage_collection():
                return _Results(program, trace).by_name()
    except Unsupported as refusal:
        raise _refused(call, refusal.reason, refusal.line) from None
    except TooIntricate:
        raise _refused(call, "its bounds and subscripts are too intricate to analyse", 0) from None


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A graph is millions of small objects and no garbage. The collector would take half the time to find that out."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _refused(call: TypedCall, reason: str, line: int) -> DistributionError:
    compiled = call.compiled
    place = f"{os.path.basename(compiled.filename)}:{line or compiled.line}"
    return DistributionError(f"{place}: `{compiled.name}` cannot be distributed: {reason.removesuffix('.')}.")


class _Results:
    def __init__(self, program: Program, trace: Trace) -> None:
        self._program, self._trace = program, trace
        keys, returned = program.model.keys, program.whole.extras.returned
        self._written = {
            name: trace.tensor(keys[b]) for b, name in program.parameters.items() if keys[b] in program.written
        }
        wanted = [*self._written.values(), *(trace.tensor(keys[each.array]) for each in results_in(returned))]
        self._grids = infer_grids((event for event in trace.events if isinstance(event, Step)), wanted)
        self._given = {each: _as_dask(each.given, grid) for each, grid in self._grids.items() if each.given is not None}
        where = _where(program)
        self._name, self._token = plain_name(program.scop.function), self._tokenize(where)
        contents = {tensor: Stored.of(array) for tensor, array in self._given.items()}
        self._graph = graph = Graph(self._name, self._token, where, self._grids, contents)
        for phase in phases_of(trace.events, self._grids, set(wanted)):
            graph.add(phase)
        self._checks = graph.barrier()
        self._layer = f"{self._name}-{self._token}"
        self._layers = HighLevelGraph.from_collections(self._layer, graph.tasks, list(self._given.values()))
        self._arrays: dict[tuple[Tensor, np.dtype[Any]], da.Array] = {}

    def _tokenize(self, where: Where) -> str:
        """Addresses are left out. All else that the graph depends on is in."""
        program, interface = self._program, self._program.whole.lowered.source.interface
        numbers = [program.known.words[name] for name in interface.inputs[: len(interface.scalars)]]
        shapes = [array.shape for array in program.arrays.values()]
        raised = [program.model.raised_at(trap) for trap in program.model.traps]
        code = digest([program.model.effects, program.model.keys, program.whole.extras, raised, where, numbers, shapes])
        given = [(array.name, array.chunks) for array in self._given.values()]
        return str(tokenize(code, given, [grid.chunks for grid in self._grids.values()]))

    def by_name(self) -> dict[str, Any]:
        results: dict[str, Any] = {name: self._array(tensor, tensor.dtype) for name, tensor in self._written.items()}
        if (returned := self._program.whole.extras.returned) is not None:
            results["return"] = self._returned(returned)
        return results

    def _returned(self, returned: Returned) -> Any:
        if isinstance(returned, Result):
            tensor = self._trace.tensor(self._program.model.keys[returned.array])
            return self._array(tensor, dtype_named(returned.dtype))
        return None if returned is None else tuple(map(self._returned, returned))

    def _array(self, tensor: Tensor, dtype: np.dtype[Any]) -> da.Array:
        if (tensor, dtype) not in self._arrays:
            name = f"{self._name}_result{len(self._arrays)}-{self._token}"
            chunks = self._given[tensor].chunks if tensor in self._given else self._grids[tensor].chunks
            layers = {**self._layers.layers, name: dict(self._chunks(name, tensor, dtype, chunks))}
            needed = {self._layer, *(array.name for array in self._given.values())}
            graph = HighLevelGraph(layers, {**self._layers.dependencies, name: needed})
            meta = np.empty((0,) * len(chunks), dtype)
            self._arrays[tensor, dtype] = da.Array(graph, name, chunks, meta=meta)
        return self._arrays[tensor, dtype]

    def _chunks(
        self, name: str, tensor: Tensor, dtype: np.dtype[Any], chunks: Sequence[Sequence[int]]
    ) -> Iterator[tuple[Hashable, Task]]:
        cuts, stored = [each.tolist() for each in cuts_of(chunks)], self._graph.contents(tensor)
        for position in np.ndindex(*map(len, chunks)):
            box, inputs = tuple((each[k], each[k + 1]) for each, k in zip(cuts, position, strict=True)), Inputs()
            shape = tuple(stop - start for start, stop in box)
            window = Window(tensor.dtype, shape) if 0 in shape else inputs.window(stored, tensor.dtype, box)
            key = (name, *position)
            yield key, Task(key, partial(tasks.assemble, window, dtype), *map(TaskRef, [*inputs.keys, *self._checks]))


def _as_dask(given: Any, grid: Grid) -> da.Array:
    """A NumPy array is copied, so that the graph has its contents as they are now."""
    return given if isinstance(given, da.Array) else da.from_array(np.array(given), chunks=grid.chunks)


def _where(program: Program) -> Where:
    """The settings of single kernels do not carry over, as the kernels here are others."""
    compiled = program.call.compiled
    target = compiled.target(TargetKind.CPU)
    return Where(compiled.options.policy, replace(target, config=Config(target.config.everywhere)), compiled.filename)
