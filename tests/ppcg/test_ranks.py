"""Stable ranks within a key: counting sorts and cell lists."""

import numpy as np

from tests.support.compare import Pair, described, floats, integers


def starts(key, keys):
    return np.cumsum(counts := np.bincount(key, minlength=keys)) - counts


def place(key, cursor, order):
    for i in range(len(key)):
        order[cursor[key[i]]] = i
        cursor[key[i]] += 1


def test_a_counting_sort_keeps_the_order_within_each_key(target):
    pair = Pair(place, target)
    for count, keys in ((1, 1), (2048, 256), (2049, 257), (4500, 70_000), (90_000 if target == "cpu" else 0, 9)):
        key = integers(0, keys, count)
        pair.offloads(key, starts(key, keys), np.full(count, -1))
    key = integers(0, 9, 90_000)
    assert "stable ranks" in described(pair, key, starts(key, 9), key.copy())

    key = integers(0, 9, 90_000 if target == "cpu" else 500)
    pair.offloads(key, starts(8 - key, 9)[::-1].copy(), np.full(len(key), -1))
    overlapping = key, starts(key, 9) // 2, np.full(len(key), -1)
    pair.offloads(*overlapping) if target == "cpu" else pair.falls_back(*overlapping, because="one slot")


def test_few_keys_need_one_pass(device):
    def backwards(x, ends, out):
        cursor = np.zeros(4, np.int32)
        cursor[:] = ends
        for i in range(len(x) - 1, -1, -1):
            if x[i] > 0:
                k = int(x[i] * 4)
                cursor[k] -= 1
                out[cursor[k]] = x[i]
        return cursor.sum()

    pair, x = Pair(backwards, device), floats(4200)
    ends, out = np.cumsum(np.bincount((x[x > 0] * 4).astype(int))), np.zeros(9000)
    pair.offloads(x, ends, out).offloads(x, np.array([9000, 2000, 7000, 4000]), out).offloads(-abs(x), ends, out)
    assert "radix" not in described(pair, x, ends, out)
    pair.falls_back(x, np.array([9000, 2000, 7000, 2001]), out, because="one slot")


def test_both_ends_of_an_edge_go_into_lists_that_fill_up(device):
    def neighbours(edges, count, lists):
        for e in range(len(edges)):
            u, v = edges[e]
            if count[u] < lists.shape[1]:
                lists[u, count[u]] = v
                count[u] += 1
            if count[v] < lists.shape[1]:
                lists[v, count[v]] = u
                count[v] += 1

    count = integers(0, 12, 300, dtype=np.int32)
    Pair(neighbours, device).offloads(integers(-300, 300, 1200, 2), count, np.full((300, 9), -1))


def test_a_few_cells_may_use_the_same_slots():
    def fill(cell, count, members):
        for i in range(len(cell)):
            members[cell[i], count[cell[i]]] = i
            count[cell[i]] += 1

    Pair(fill, "emulate").offloads(integers(0, 9, 200), np.zeros(9, int), np.full((9, 60), -1))


def test_a_cursor_that_is_read_without_moving_is_left_to_numba():
    def seen_before(key, flag, count, out):
        for i in range(len(key)):
            out[i] = count[key[i]]
            if flag[i]:
                count[key[i]] += 1

    key = integers(0, 5, 40)
    Pair(seen_before, "emulate").falls_back(key, key > 1, np.zeros(5, int), key * 0, because="without moving it")
