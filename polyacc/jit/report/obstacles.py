"""What holds back a function, over all the signatures that it has compiled. Nothing is compiled or run for this."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ..call.coverage import Coverage, Obstacle, by_share, coverage
from ..call.specialization import Specialization

__all__ = ["Coverage", "Obstacle", "survey", "survey_of"]


def survey(function: Any) -> Coverage:
    return survey_of(filter(None, map(Specialization.of, list(function.overloads.values()))))


def survey_of(signatures: Iterable[Specialization]) -> Coverage:
    """Each signature counts by the sizes of its first call, and by the number of its calls."""
    parts = [(coverage(compiled), max(sum(compiled.record.calls), 1)) for compiled in signatures]
    total = sum(part.work * calls for part, calls in parts)
    shares, offloaded = defaultdict[Obstacle, float](float), 0.0
    for part, calls in parts:
        weight = part.work * calls / (total or 1)
        offloaded += part.share * weight
        for each in part.obstacles:
            shares[replace(each, share=0.0)] += each.share * weight
    return Coverage(
        by_share(replace(each, share=share) for each, share in shares.items()),
        frozenset[int]().union(*(part.offloaded for part, _ in parts)),
        {line: name for part, _ in parts for line, name in part.helpers.items()},
        offloaded,
        total,
    )
