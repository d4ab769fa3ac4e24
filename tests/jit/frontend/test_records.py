"""Structured arrays, and their fields as separate views."""

from unittest import mock

import numpy as np
import pytest

import polyacc
from polyacc.formats.common import StageError
from polyacc.jit.redecorating import compiled_with_ir
from polyacc.runtime.emulator import Emulator
from polyacc.stages.extraction import Extraction
from tests.support.compare import Pair, described, floats, integers, offloads
from tests.support.records import PACKED, PARTICLE, records

NESTED = np.dtype([("inner", [("u", "f8"), ("k", "i4")]), ("count", "i4"), ("matrix", "f4", (2, 2))])
UNION = np.dtype({"names": ["real", "bits"], "formats": ["f8", "i8"], "offsets": [0, 0]})
SMALL = np.dtype([("x", "f8"), ("hits", "i4")], align=True)
TABLE = records(PARTICLE, 5)


def test_each_way_to_name_a_field(device):
    def move(p, settings):
        for i in range(len(p)):
            q = p[i]
            q.x += q.vx * settings.y
            if abs(q.x) > 0.5:
                q["vx"] = -q.vx
                p[i]["hits"] += 1
            p.y[i] = p["x"][i] + q[3] + TABLE[i % 5].x

    pair = Pair(move, device, exact=True).offloads(records(PARTICLE, 70), TABLE[1])
    pair.offloads(records(PARTICLE, 0), TABLE[1])
    assert "the loop over `i` runs in parallel" in described(pair, records(PARTICLE, 70), TABLE[1])


def test_packed_records_are_copied_with_their_strings():
    def reverse(p, out):
        keys = 0
        for i, q in enumerate(p):
            if q.alive:
                q.z *= q.x
                q.place[1] += q.x
            keys += q.key
            out[-1 - i] = q
        return keys

    offloads(reverse, "cpu", records(PACKED, 70), records(PACKED, 150, seed=1)[::2], exact=True)


def test_a_misaligned_field_gets_no_atomic_updates(device):
    def count(p, bins):
        for i in range(len(p)):
            p[i].x += 1
        for i in range(len(p)):
            bins[p[i].key].key += 1

    assert Pair(count, device).agrees(records(PACKED, 70), records(PACKED, 5)).calls


def test_nested_records_and_two_axes(device):
    def gather(p):
        for i in range(p.shape[0]):
            for j in range(p.shape[1]):
                p[i, j].inner.u += p[i, j].matrix[1, 0]
                p[i][j].count = p.T[j, i].inner.k

    offloads(gather, device, records(NESTED, 6, 7), exact=True)


def test_slices_of_one_array_that_is_passed_twice():
    def shift(p, q):
        for i in range(len(p)):
            p[i].x = q[i].x + q[i].hits
        p[1:] = p[:-1]

    p = records(SMALL, 40)
    Pair(shift, "cpu", exact=True).offloads(p, p)


def test_new_arrays_of_records():
    def advance(p):
        q, blank = p.copy(), np.zeros(len(p), SMALL)
        for i in range(len(p)):
            own = np.zeros(2, SMALL)
            own[1] = p[i]
            q[i].x += own[0].x + own[1].hits
            blank[i].hits = q[i].hits
        return q, blank, p, p.hits.sum()

    offloads(advance, "cpu", records(SMALL, 40), exact=True)


def test_masks_and_indices_pick_whole_records():
    def pick(p, order):
        return p[order], p[p.hits > 2]

    offloads(pick, "cpu", records(SMALL, 70), integers(-70, 70, 50), exact=True)


def test_a_subscript_out_of_bounds_leaves_the_records_to_numba():
    def scatter(p, out):
        for i in range(len(p)):
            p[i].x = 1 / out[p[i].hits].hits

    pair, out = Pair(scatter, "cpu", exact=True), records(PARTICLE, 5)
    out["hits"] = 1, 2, 3, 0, 4
    pair.falls_back(records(PARTICLE, 40), out, because="exception")


def test_fields_that_share_their_bytes_are_refused():
    def pun(p):
        for i in range(len(p)):
            p[i].real = p[i].bits

    Pair(pun, "emulate").falls_back(records(UNION, 9), because="shares its bytes")


def test_interleaved_views(target):
    def add(x, y):
        for i in range(len(x)):
            x[i] += y[i]
            y[i] = i

    pair, p, packed, a = Pair(add, target, exact=True), records(PARTICLE, 40), records(PACKED, 40), floats(81)
    pair.offloads(p["x"], p["y"]).offloads(p["y"][::-1], p["x"]).offloads(a[1::2], a[:-1:2])
    pair.offloads(packed["x"], packed["place"][:, 2])
    for x, y in ((a[2::2], a[:-1:2]), (a[:60:3], a[1:41:2]), (p["x"][1:], p["x"][:-1])):
        pair.falls_back(x, y, because="overlap in memory")


def test_fields_stay_on_the_device_between_regions():
    @polyacc.jit(target="emulate")
    def steps(p):
        for _ in range(5):
            np.random.random()
            for i in range(len(p)):
                p[i].x += p[i].y

    p = records(PARTICLE, 40)
    expected = p["x"] + p["y"] + p["y"] + p["y"] + p["y"] + p["y"]
    with mock.patch.object(Emulator, "upload", autospec=True, side_effect=Emulator.upload) as upload:
        steps(p)
    assert (p["x"].tolist(), upload.call_count) == (expected.tolist(), 2)


def test_a_file_cannot_hold_records():
    def clear(p):
        for i in range(len(p)):
            p[i].x = 0

    with pytest.raises(StageError, match="an array of records, which a file cannot hold"):
        Extraction(compiled_with_ir(polyacc.jit(clear), [records(PARTICLE, 3)], {}), None).function(None)


def test_a_record_of_settings_bounds_a_loop(device):
    def scale(p, settings):
        for i in range(settings.hits):
            p[i].x *= settings.x

    def total(p, settings):
        for i in range(len(p)):
            settings.hits += p[i].hits
        return settings.hits

    p = records(PARTICLE, 40)
    p["hits"][3] = 30
    offloads(scale, device, p, p.copy()[3], exact=True)
    ours, theirs = p.copy(), p.copy()
    for function in (scale, total):
        jitted = polyacc.jit(function, target=device)
        assert jitted(ours[10 * (function is total) :], ours[3]) == function(
            (view := theirs.view(np.recarray))[10 * (function is total) :], view[3]
        )
        assert (ours == theirs).all()
        assert jitted.stats.calls == {device if function is total else "numba": 1}
