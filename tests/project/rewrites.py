"""The programs behind the table of docs/porting.md, in its order. Each is followed by its rewrite."""

import math

import numpy as np
from numba import prange


def chain(a, k):
    for i in range(1, len(a)):
        a[i] = math.sin(a[i - 1])


def chain_rewritten(a, k):
    old = a.copy()
    for i in range(1, len(a)):
        a[i] = math.sin(old[i - 1])


def series(a, k):
    x = abs(a[0])
    for _ in range(len(k)):
        x = 3.9 * x * (1 - x)
    a[0] = x


def series_rewritten(a, k):
    for s in range(len(a)):
        x = abs(a[s])
        for _ in range(len(k)):
            x = 3.9 * x * (1 - x)
        a[s] = x


def indirect(a, k):
    for i in range(len(k)):
        a[k[i]] = math.sin(a[k[i]])


def indirect_rewritten(a, k):
    for i in prange(len(k)):
        a[k[i]] = math.sin(a[k[i]])


def narrowed(a, k):
    for i in range(len(a)):
        a[np.uint32(i)] += math.sin(a[np.uint32(i)])


def narrowed_rewritten(a, k):
    for i in range(len(a)):
        a[i] += math.sin(a[i])


def printing(a, k):
    for i in range(len(a)):
        a[i] += 1
        if a[i] < 0:
            print(i)


def printing_rewritten(a, k):
    bad = np.empty(len(a), np.bool_)
    for i in range(len(a)):
        a[i] += 1
        bad[i] = a[i] < 0
    print(np.argmax(bad), bad.any())


def dictionary(a, k):
    rate = {0: 0.5, 1: 2.0}
    for i in range(len(a)):
        a[i] *= rate[k[i] % 2]


def dictionary_rewritten(a, k):
    rate = np.array([0.5, 2.0])
    for i in range(len(a)):
        a[i] *= rate[k[i] % 2]


def catching(a, k):
    for i in range(len(a)):
        try:
            a[i] = 1 / k[i]
        except Exception:
            a[i] = 0


def catching_rewritten(a, k):
    for i in range(len(a)):
        a[i] = 1 / k[i] if k[i] else 0


def counting(a, k):
    i = 0
    while i < len(a):
        a[i] += 1
        i += 1


def counting_rewritten(a, k):
    for i in range(len(a)):
        a[i] += 1


def budget(a, k):
    total = 0.0
    for i in range(len(a)):
        total += abs(a[i])
        if total > 9:
            break
        a[i] = math.sin(a[i])


def budget_rewritten(a, k):
    total, end = 0.0, len(a)
    for i in range(len(a)):
        total += abs(a[i])
        if total > 9:
            end = i
            break
    for i in range(end):
        a[i] = math.sin(a[i])


def choosing(a, k):
    b = a * 2
    for i in range(len(a)):
        source = a if k[i] % 2 else b
        a[i] = source[i] + 1


def choosing_rewritten(a, k):
    b = a * 2
    for i in range(len(a)):
        a[i] = (a[i] if k[i] % 2 else b[i]) + 1


def unknown(a, k):
    for i in range(len(a)):
        a[i] = k[i] * np.sinc(a[i : i + 1])[0]


def unknown_rewritten(a, k):
    b = np.sinc(a)
    for i in range(len(a)):
        a[i] = k[i] * b[i]


def within(a, k):
    return 1, sum([x * x for x in a])


def within_rewritten(a, k):
    squares = [x * x for x in a]
    return 1, sum(squares)


def rejecting(a, k):
    for i in range(len(a)):
        x = 1.0
        while x > 0.5:
            x = np.random.random()
        a[i] = x < 0.6


def rejecting_rewritten(a, k):
    for i in prange(len(a)):
        x = 1.0
        while x > 0.5:
            x = np.random.random()
        a[i] = x < 0.6
