"""A pass that breaks a dependence is caught, and reported as a bug."""

from dataclasses import replace

import pytest

from polyacc import pipeline
from polyacc.ppcg.analysis.wavefronts import tile_wavefronts
from polyacc.ppcg.scheduling.schedule import Parallel, Placed
from polyacc.worker import Worker
from tests.support.scops import backend, extracted


def swap_nests(schedule):
    return replace(schedule, nodes=schedule.nodes[::-1])


def fuse_blindly(schedule):
    first, second = schedule.nodes
    return replace(schedule, nodes=(first.joined(second),))


def run_steps_at_once(schedule):
    members = (Placed.as_written(statement, 0, [0]) for statement in schedule.scop.statements)
    return replace(schedule, nodes=(Parallel(tuple(members), 0),))


def tile_without_skewing(schedule):
    (wavefront,) = tile_wavefronts(schedule).nodes
    return replace(schedule, nodes=(replace(wavefront, band=replace(wavefront.band, rows=((1, 0), (0, 1)))),))


@pytest.mark.parametrize("kind", ["cuda", "cpu"])
@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("neighbours", "fuse", swap_nests),
        ("neighbours", "fuse", fuse_blindly),
        ("jacobi", "block_factorisations", run_steps_at_once),
        ("seidel", "tile_wavefronts", tile_without_skewing),
    ],
)
def test_a_wrong_pass_is_named(name, right, wrong, kind, monkeypatch):
    monkeypatch.setattr(pipeline, right, wrong)
    with pytest.raises(AssertionError, match=f"`{wrong.__name__}` breaks the dependence"):
        pipeline.build(extracted(name), backend(kind).target, 0, True, lambda stage: None)


def build_with_wrong_fusion(use_isl, begin):
    pipeline.fuse = fuse_blindly
    return pipeline.build(extracted("neighbours"), backend().target, 0, use_isl, begin)


def test_the_worker_reports_it_as_a_bug_and_not_as_a_fault_of_the_loop():
    worker = Worker()
    try:
        rejection = worker.run(build_with_wrong_fusion)
    finally:
        worker.stop()
    assert "`fuse_blindly` breaks the dependence" in rejection.bug
