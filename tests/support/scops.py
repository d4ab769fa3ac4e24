"""The files of tests/data/scops at each stage, for tests that drive one pass without numba or the worker."""

from polyacc import pipeline
from polyacc.abi.settings import Config
from polyacc.abi.target import Target, TargetKind
from polyacc.formats.scop import parse_scop
from polyacc.ppcg.mapping.host_program import make_plan
from polyacc.scop.dependences import dependences
from polyacc.scop.expr import Substitution, const
from polyacc.scop.interface import Variant

from .paths import DATA


def extracted(name, dropped=()):
    """Before any pass of ppcg."""
    region = parse_scop((DATA / "scops" / f"{name}.scop").read_text()).region
    return pipeline.extract(region.source, Variant(frozenset(dropped)), region.read, inlines=True)


def backend(kind="cuda", **config):
    return pipeline.backend_for(Target(TargetKind(kind), exact=False, config=Config.of(config)))


def scheduled(name, **config):
    """Before the target's own transformations."""
    return backend(**config).schedule(extracted(name), use_isl=True)


def mapped(name, dropped=()):
    """The plan for a GPU before it is lowered, and its model."""
    gpu, scop = backend(), extracted(name, dropped)
    return make_plan(gpu.schedule(scop, use_isl=True), gpu.mapper, 0), scop


def carrying_loops(scop):
    """The depths of the loops that carry a dependence."""
    return {each.level for each in dependences(scop, scop.statements) if each.is_carried}


def given(scop, size, **inputs):
    """Evaluates an expression for a call whose arrays all have `size` elements along each axis."""
    values = {extent: const(size) for buffer in scop.interface.buffers for extent in buffer.shape}
    values |= {each: const(inputs[each.value]) for each in scop.interface.inputs if each.value in inputs}
    return Substitution(values)
