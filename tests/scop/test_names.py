"""The types of the names of indices and vars."""

import pickle

from polyacc.scop.affine import Affine, host_index, loop_index, point_index
from polyacc.scop.expr import index, var
from polyacc.scop.from_isl import FromIsl
from polyacc.scop.names import SCHEDULED, DataName, HostIndex, PointIndex, SourceIndex


def test_a_first_letter_gives_no_type():
    for name in (var("i0", "i64"), var("part", "i64"), index("height"), index("p0.1")):
        assert not name.varies_only_with(*SCHEDULED)
    assert var("i0", "i64").varies_with(DataName)


def test_an_index_keeps_its_type_through_isl():
    points = Affine().satisfying(host_index(71) < point_index(72), point_index(72) < loop_index(73))
    assert {type(name) for name in FromIsl({}).condition(points).free} == {HostIndex, PointIndex, SourceIndex}


def test_an_index_keeps_its_type_through_a_pickle():
    pickled = pickle.dumps(index(HostIndex("phase")) + 1)
    assert pickle.loads(pickled).varies_only_with(HostIndex)
