"""A few whole plans, to be read. After a change that is meant to alter them: pytest --update-golden"""

import pytest

from polyacc.cpu.mapping import CpuMapper
from polyacc.cpu.processor import Processor
from tests.support.paths import GOLDEN
from tests.support.scops import backend, extracted


@pytest.mark.parametrize(
    ("name", "kind"), [("two_maps", "cuda"), ("histogram", "cuda"), ("histogram", "cpu"), ("axpy", "cpu")]
)
def test_the_plan_is_what_it_was(name, kind, golden):
    target = backend(kind)
    if kind == "cpu":
        target.mapper = CpuMapper(Processor(vector_bytes=32, registers=16, cores=8))
    _, listing = target.map(target.schedule(target.prepare(extracted(name)), use_isl=True), 0)
    golden(GOLDEN / "plans" / f"{name}-{kind}.txt", listing + "\n")
