"""The cells and sentences that the table and the page share."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ..measurement.shadowing import Verdict
from .summary import Entry, Summary

PLACES = {"cuda": "GPU", "emulate": "emulator", "cpu": "CPU", "numba": "numba"}
COLUMNS = ("Function", "Calls", "Time", "Compiling", "Where", "Bus")


def _scaled(value: float, units: Mapping[str, float]) -> str:
    """With three digits, in the first of the units that leaves one before the point, or else in the last."""
    rounded = float(f"{value:.3g}")
    unit = next((unit for unit, size in units.items() if rounded >= size), [*units][-1])
    number = rounded / units[unit]
    return f"{number:,.{0 if number >= 100 or unit == 'B' else 1 if number >= 10 else 2}f} {unit}"


def duration(seconds: float) -> str:
    return _scaled(seconds, {"s": 1, "ms": 1e-3, "µs": 1e-6})


def size(count: int) -> str:
    return _scaled(count, {"TB": 1e12, "GB": 1e9, "MB": 1e6, "kB": 1e3, "B": 1})


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def where(entry: Entry) -> str:
    """The places with a noticeable share of the time, such as "numba 90%, GPU 10%"."""
    shares = {PLACES[place]: seconds / entry.seconds for place, seconds in entry.places.items()}
    shown = {place: share for place, share in shares.items() if share >= 0.01}
    return next(iter(shown)) if len(shown) == 1 else ", ".join(f"{place} {share:.0%}" for place, share in shown.items())


def cells(entry: Entry) -> tuple[str, ...]:
    """Under the `COLUMNS`."""
    moved = entry.bytes_to_device + entry.bytes_to_host
    return (
        f"{entry.module}.{entry.name}",
        f"{entry.calls:,}",
        duration(entry.seconds) if entry.calls else "-",
        duration(entry.compile_seconds) if entry.compile_seconds else "-",
        where(entry) or "-",
        size(moved) if moved else "-",
    )


def headline(summary: Summary) -> str:
    if not (entries := summary.entries):
        return f"The program ran for {duration(summary.seconds)}, and compiled no function that polyacc takes."
    running, compiling = (duration(sum(getattr(each, k) for each in entries)) for k in ("seconds", "compile_seconds"))
    functions = counted(sum(1 for each in entries if each.calls), "function")
    return f"{functions} ran for {running} of {duration(summary.seconds)}. Compiling took {compiling}."


def remark(entry: Entry) -> str | None:
    """What holds it back the most."""
    if entry.main_obstacle:
        return str(entry.main_obstacle)
    if list(entry.places) != ["numba"] or entry.coverage.helpers:
        return None
    if entry.coverage.offloaded:
        return "Nothing is in the way, but at these sizes numba's loops were estimated to be faster."
    return "It has no loop over arrays."


def verdicts(entry: Entry) -> Iterator[tuple[Verdict, str]]:
    """A signature is named if there are several."""
    for signature, verdict in entry.verdicts.items():
        subject = f" for {signature}" if len(entry.verdicts) > 1 else ""
        opening = {"agrees": "Agrees with numba", "differs": "DIFFERS from numba", "unchecked": "Not verified"}
        sentence = opening[verdict.status] + subject + (f": {verdict.detail}." if verdict.detail else ".")
        if verdict.seconds and verdict.numba_seconds:
            times = f"{duration(verdict.seconds)} against {duration(verdict.numba_seconds)}"
            sentence += f" Speed-up {float(f'{verdict.numba_seconds / verdict.seconds:.3g}'):g} ({times})."
        yield verdict, sentence


def conclusion(summary: Summary) -> str | None:
    """Of the verification, if there was any."""
    statuses = [verdict.status for each in summary.entries for verdict in each.verdicts.values()]
    words = {"agrees": "agreed with numba", "differs": "DIFFERED", "unchecked": "not verified"}
    counts = [f"{statuses.count(status)} {text}" for status, text in words.items() if status in statuses]
    checked = f"Verifying {counted(len(statuses), 'offloaded signature')} took {duration(summary.verify_seconds)}"
    return f"{checked}: {', '.join(counts)}." if statuses else None
