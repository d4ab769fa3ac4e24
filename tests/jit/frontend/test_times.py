"""`datetime64` and `timedelta64`, with NaT and mixed units."""

import numpy as np

from tests.support.compare import Pair, described, falls_back, integers

MINUTE, NOTHING = np.timedelta64(1, "m"), np.timedelta64(0, "s")


def stamps(count, *missing):
    times = integers(0, 4000, count).astype("M8[s]")
    times[list(missing)] = np.datetime64("NaT", "s")
    return times


def test_arithmetic_and_comparisons():
    def gaps(times, limit):
        late, ratios, ends = np.zeros(len(times), np.bool_), np.zeros(len(times)), times.copy()
        for i in range(1, len(times)):
            gap = times[i] - times[i - 1]
            late[i] = gap > limit or gap == gap * 2 or (np.isnat(times[i]) and gap != limit)
            ratios[i] = (gap * 2.5 + gap // 3 - MINUTE) / limit
            ends[i] = max(times[i] + MINUTE, times[0])
        return late, ratios, ends, times - limit, times.view(np.int64) // 60

    pair = Pair(gaps, "cpu", exact=True).offloads(stamps(70, 7, 8, 30), 10 * MINUTE)
    pair.offloads(stamps(70, 0), np.timedelta64("NaT", "m"))


def test_nat_wins_in_reductions_of_arrays():
    def summary(times, spans):
        return times.min(), times.max(), times.argmin(), times.argmax(), spans.sum()

    pair = Pair(summary, "cpu")
    for times in (stamps(70), stamps(70, 9, 50)):
        pair.offloads(times, times - times[0])


def test_what_is_not_known_to_be_right_for_times_is_refused():
    def before(months, days, out):
        for i in range(len(out)):
            out[i] = months[i] < days[i]

    days = stamps(9).astype("M8[D]")
    falls_back(before, "emulate", days.astype("M8[M]"), days, np.zeros(9, bool), because="host memory")


def test_sums_minima_and_maxima_in_a_loop(device):
    def summary(starts, stops):
        total, first, last, latest = NOTHING, starts[0], stops[0], starts[1]
        for i in range(len(starts)):
            if i % 3:
                total += stops[i] - starts[i]
            if starts[i] < first:
                first = starts[i]
            if last <= stops[i]:
                last = stops[i]
            latest = max(latest, starts[i])
        return total, first, last, latest

    pair = Pair(summary, device)
    for starts, stops in (((), ()), ((), (9,)), ((33,), (10,)), ((0,), (0,))):
        pair.offloads(stamps(300, *starts), stamps(301, *stops))
    report = described(pair, stamps(300), stamps(300))
    assert "is a parallel reduction" in report
    assert "sequential" not in report
