"""`explain`, `stats`, `OffloadWarning` and `strict` say what happened."""

import numba
import numpy as np
import pytest

import polyacc
from tests.support.compare import assert_same, floats
from tests.support.isolation import recorded_warnings, simulate


def mixed(a, m):
    for i in range(1, len(a)):
        a[i] += abs(a[i - 1])
    for t in range(3):
        for i in range(1, m.shape[0]):
            for j in range(m.shape[1]):
                m[i, j] = m[i, j] * 0.5 + (a[j] < 0)


def recurrence(a):
    for i in range(1, len(a)):
        a[i] += abs(a[i - 1])


def copy(a, b):
    for i in range(len(a)):
        a[i] = b[i] + 1.0


def line_of(function, offset):
    return function.__code__.co_firstlineno + offset


def prose(report):
    """The text without the breaks in its notes."""
    return " ".join(str(report).replace("|", " ").split())


def test_the_report_is_the_annotated_source():
    a, m = floats(40), floats(20, 40)
    jitted = polyacc.jit(mixed, target="emulate")
    report = jitted.explain(a, m)
    text = prose(report)
    assert text.startswith(f"test_explain.py:{line_of(mixed, 0)}: `mixed`: 1 kernel on the emulated GPU")
    assert (
        f"for i in range(1, len(a)): the loop over `i` runs as numba's own: line {line_of(mixed, 2)} reads elements "
        "of `a` that an earlier iteration wrote. If the old values were meant, write to a second array."
    ) in text
    assert "copies in `a`, `m` (6,720 bytes) and out `m` (6,400 bytes)." in text
    assert "the loop over `t` stays sequential" in text and "Each step goes on from the one before" in text
    assert "the loop over `j` runs in parallel in mixed_kernel_0." in text and "; grid " in text
    assert [kernel.name for kernel in report.kernels] == ["mixed_kernel_0"]
    assert [rejection.line for rejection in report.rejections] == [line_of(mixed, 1)]

    assert repr(report) == str(report)
    assert "a[j] &lt; 0" in report._repr_html_() and "a[j] < 0" not in report._repr_html_()
    assert_same((a, m), (floats(40), floats(20, 40)))
    assert not jitted.stats.calls


def test_a_report_without_source_has_line_numbers():
    namespace = {}
    exec(compile("def f(a):\n    for i in range(len(a)):\n        print(a[i])", "<typed>", "exec"), namespace)
    assert prose(polyacc.jit(namespace["f"], target="cpu").explain(floats(3))) == (
        "<typed>:1: `f`: nothing is offloaded "
        "2 the loop over `i` runs as numba's own: in line 3, `print` has to run on the host. "
        "Store the values in an array, and print them after the loop."
    )


def test_the_report_and_the_counts_follow_the_arguments(target):
    jitted, a = polyacc.jit(copy, target=target), floats(20)
    with recorded_warnings():
        for args in ((a[:10], a[10:]), (a[1:], a[:-1]), (a[:10], a[10:]), (a[1:], a[:-1]), (a[1:], a[:-1])):
            jitted(*args)
    assert not jitted.explain(a[:10], a[10:]).rejections
    (rejection,) = jitted.explain(a[1:], a[:-1]).rejections
    assert "`a`" in rejection.reason and "`b`" in rejection.reason
    assert jitted.stats.calls == {target: 2, "numba": 3}
    assert jitted.stats.fallbacks == {rejection.reason: 3}


def test_exact_is_named_when_it_is_in_the_way():
    def total(a):
        s = 0.0
        for i in range(len(a)):
            s += a[i]
        return s

    assert "`exact=True` keeps the order" in prose(polyacc.jit(total, target="emulate", exact=True).explain(floats(9)))


def warn_once():
    jitted = polyacc.jit(recurrence, target="cuda")
    with recorded_warnings() as warned:
        for dtype in (np.float64, np.float64, np.float32):
            jitted(floats(9, dtype=dtype))
        polyacc.jit(mixed, target="cuda")(floats(9), floats(9, 9))
        polyacc.jit(recurrence, target="auto")(floats(9))
    (warning,) = warned
    assert (warning.category, warning.filename) == (polyacc.OffloadWarning, __file__)
    assert warning.lineno == line_of(recurrence, 1)
    assert "reads elements of `a`" in str(warning.message) and "recurrence.explain" in str(warning.message)
    assert jitted.stats.calls == {"numba": 3}

    jitted, a = polyacc.jit(copy, target="cuda"), floats(9)
    with recorded_warnings() as warned:
        jitted(a, a.copy())
        assert not warned
        jitted(a[1:], a[:-1]), jitted(a[1:], a[:-1])
    assert [warning.category for warning in warned] == [polyacc.OffloadWarning]


def test_a_call_that_offloads_nothing_warns_once():
    simulate(warn_once)


def test_strict_raises_with_the_reason_and_passes_what_is_offloaded(target):
    a = floats(20)
    with pytest.raises(polyacc.OffloadError, match=rf"`recurrence` offloaded nothing: line {line_of(recurrence, 1)}"):
        polyacc.jit(recurrence, target=target, strict=True)(a)
    jitted = polyacc.jit(copy, target=target, strict=True)
    jitted(floats(20), a)
    with pytest.raises(polyacc.OffloadError, match="`a` and `b`"):
        jitted(a[1:], a[:-1])
    assert_same(a, floats(20))
    assert jitted.stats.calls[target] == 1


def test_strict_leaves_no_trace_of_what_ran_before_the_refusal():
    @polyacc.jit(target="emulate", strict=True)
    def late(a, b, pair, seen):
        pair[0][0] = np.random.random()
        seen.append(1)
        for i in range(len(a)):
            a[i] = b[i] + 1.0

    a, other, seen = floats(20), floats(7), numba.typed.List([5])
    with pytest.raises(polyacc.OffloadError):
        late(a[1:], a[:-1], (other, 1), seen)
    assert_same((a, other, list(seen)), (floats(20), floats(7), [5]))


def test_strict_leaves_no_trace_when_the_only_region_is_passed_by():
    @polyacc.jit(target="emulate", strict=True)
    def either(a, sequential):
        if sequential:
            for i in range(1, len(a)):
                a[i] += abs(a[i - 1])
            return
        for i in range(len(a)):
            a[i] += 1.0

    a = floats(20)
    with pytest.raises(polyacc.OffloadError):
        either(a, True)
    assert_same(a, floats(20))
