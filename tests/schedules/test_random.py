"""Random steps on random nests: each step is refused, or the function still gives numba's result.

POLYACC_SCHEDULE_CASES=START:STOP runs those seeds in place of the few here, and `-s` shows the counts.
"""

import linecache
import os
import random
import re
from collections import Counter

import polyacc
from tests.support.compare import Pair, integers

SHAPING = ("split", "tile", "reorder", "fuse", "fission", "skew", "decompose_reduction", "rfactor")
MARKING = ("unroll", "vectorize", "cache_read", "cache_write")
STEPS = (*SHAPING, *MARKING, "parallel", "bind")
KEEP_ORDER = ("split", "skew", "unroll", "cache_write")
VARIED = (3, 4, 5, 9, 32, 38, 49, 328, 1061)
"""Few seeds that have every outcome among them, and so more refusals than is usual."""
NEST = "<nest>"
AXES = [f"{kind}Idx.{axis}" for kind in ("block", "thread", "thread") for axis in "xxyz"]
SIZES = [(0, 3), (1, 1), (4, 0), (5, 7), (9, 4), (19, 37)]


class Nests:
    """Integers, so that a reordered sum has the same bits and any other change of order shows."""

    def __init__(self, rng):
        self.rng, self.lines, self.scalars = rng, [], 0
        self.read = rng.choice([("BBBxxAC", "BBxxAy"), ("AAC", "BACy")])  # `B` and `x` are never written

    def source(self):
        for _ in range(self.rng.choice([1, 1, 2])):
            self.loop([], self.rng.choice([2, 2, 3]))
        return "\n".join(["def nest(n, m, A, B, C, x, y):", "    total = 0", *self.lines, "    return total", ""])

    def line(self, around, text):
        self.lines.append("    " * (len(around) + 1) + text)

    def header(self, around):
        rng, name = self.rng, "ijkl"[len(around)]
        size = rng.choice(["n", "m"])
        ranges = [size] * 4 + [f"1, {size}", "3", f"{size} - 1, -1, -1", f"0, {size}, 2"]
        ranges += [f"{around[-1]} + 1", f"{around[-1]}, {size}"] if around else []
        self.line(around, f"for {name} in range({rng.choice(ranges)}):")
        return [*around, name]

    def loop(self, around, depth):
        inside = self.header(around)
        if len(inside) == depth:
            for _ in range(self.rng.choice([1, 1, 2])):
                self.statement(inside)
            return
        for _ in range(self.rng.choice([1, 1, 1, 2])):
            kind = self.rng.random()
            self.reduction(inside) if kind < 0.35 else self.loop(inside, depth)
        if self.rng.random() < 0.15:
            self.statement(inside)

    def cell(self, around, arrays, shifts=(0, 0, 0, 1, -1)):
        array = self.rng.choice(arrays)
        names = self.rng.sample(around, 2) if len(around) > 1 else around * 2
        names = sorted(names) if self.rng.random() < 0.8 else names
        return (
            f"{array}[{', '.join(f'{name} + {1 + self.rng.choice(shifts)}' for name in names[: 1 + array.isupper()])}]"
        )

    def value(self, around):
        return f"{self.cell(around, self.read[0])} * 3 + {self.cell(around, self.read[1])} + {around[-1]}"

    def statement(self, around):
        rng = self.rng
        conditions = [""] * 8 + [
            f"if {around[-1]} % 2: ",
            f"if {self.cell(around, 'B')} > 0: ",
            f"if {around[0]} < 3: ",
        ]
        targets = [f"{self.cell(around, 'AAC', [0])} ="] * 4 + [f"{self.cell(around, 'Cy', [0])} +=", "total +="]
        self.line(around, f"{rng.choice(conditions)}{rng.choice(targets)} {self.value(around)}")

    def reduction(self, around):
        cell, is_scalar = self.cell(around, "Cy", [0]), self.rng.random() < 0.3
        self.scalars += is_scalar
        held = f"s{self.scalars}" if is_scalar else cell
        self.line(around, f"{held} = {self.rng.choice(['0', self.cell(around, self.read[1])])}")
        inside = self.header(around)
        update = self.rng.choice(["{0} += {1}"] * 4 + ["{0} = max({0}, {1})", "{0} *= 2 * ({1}) + 1"])
        self.line(inside, update.format(held, self.value(inside)))
        if is_scalar:
            self.line(around, f"{cell} = {held}")


def random_step(rng, schedule, name):
    """Arguments that have the right form, whether or not the step is legal with them."""
    candidates, text = [each for each in schedule.blocks if each.loops], str(schedule)
    if name in ("decompose_reduction", "rfactor"):
        candidates = [each for each in candidates if f"initialises {each.name}\n" in text] or candidates
    block = rng.choice(candidates)
    loops, start = block.loops, rng.randrange(max(len(block.loops) - 1, 1))
    loop, pair, memory = rng.choice(loops), loops[start : start + 2], rng.choice(["local", "shared"])
    beside = {other.loops[-1] for other in schedule.blocks if other.loops and other.loops[:-1] == loops[:-1]}
    siblings = sorted(beside, key=lambda each: (each.line, each.name))[:2]
    statement = linecache.getline(NEST, block.line)
    return {
        "split": (loop, rng.choice([1, 2, 3, 4, 8])),
        "tile": (pair, [rng.choice([2, 3, 4]) for _ in pair]),
        "reorder": rng.choice([pair[::-1], rng.sample(loops, min(len(loops), 3))]),
        "fuse": siblings if len(siblings) == 2 else pair,
        "fission": (loop, rng.choice([None, block])),
        "skew": (pair[-1], pair[0], rng.choice([1, 1, 2, -1])),
        "unroll": (loops[-1] if rng.random() < 0.5 else loop,),
        "vectorize": (loops[-1],),
        "parallel": (loop,),
        "bind": (loop, rng.choice(AXES)),
        "cache_read": (rng.choice(re.findall(r"(\w)\[", statement) or "B"), rng.choice(loops[-3:]), memory),
        "cache_write": (block.name.partition("_")[0], rng.choice(loops[-3:]), memory),
        "decompose_reduction": (block, loop),
        "rfactor": (rng.choice(loops[-2:]), block),
    }[name]


def scheduled_at_random(seed, target, counts):
    """Mostly, loops get their shape before they are marked, as they would from a person."""
    rng = random.Random(seed)
    source, namespace = Nests(rng).source(), {}
    linecache.cache[NEST] = len(source), None, source.splitlines(True), NEST
    exec(compile(source, NEST, "exec"), namespace)
    pair = Pair(namespace["nest"], target, exact=True)
    schedule = pair.jitted.schedule(*arguments_for(2, 2))
    spreading = ("parallel",) if target == "cpu" else ("bind",) * 3 + ("parallel",)
    names = rng.choices(SHAPING, k=rng.choice([2, 4, 6])) + rng.choices(MARKING + spreading, k=rng.choice([3, 5, 8]))
    for name in rng.sample(names, len(names)) if rng.random() < 0.25 else names:
        arguments = random_step(rng, schedule, name)
        try:
            schedule = getattr(schedule, name)(*arguments)
            counts[name, "accepted"] += 1
        except polyacc.ScheduleError as error:
            counts[name, "refused"] += 1
            counts[name, "illegal"] += "swap" in str(error)
    if rng.random() < 0.25:
        schedule = schedule.auto()
        counts["auto", "accepted"] += 1
    return pair, schedule, source


def arguments_for(n, m):
    side = max(n, m, 3) + 4
    squares = (integers(-9, 9, side, side, seed=k) for k in range(3))
    return (n, m, *squares, *(integers(-9, 9, side, seed=k) for k in range(2)))


def seeds(few):
    start, _, stop = os.environ.get("POLYACC_SCHEDULE_CASES", "").partition(":")
    return range(int(start), int(stop)) if stop else few


def summary(counts):
    rows = (
        f"{name:20}" + "".join(f"{counts[name, k]:6} {k}" for k in ("accepted", "refused", "illegal"))
        for name in (*STEPS, "auto")
    )
    return "\n".join(["", *rows, f"{accepted_share(counts):.0%} accepted"])


def accepted_share(counts):
    accepted, refused = (sum(counts[name, outcome] for name in STEPS) for outcome in ("accepted", "refused"))
    return accepted / (accepted + refused)


def counts_of(seeds, target):
    counts = Counter()
    for seed in seeds:
        pair, schedule, source = scheduled_at_random(seed, target, counts)
        try:
            compile(str(schedule), "<schedule>", "exec")
            pair.jitted = pair.jitted.with_schedule(schedule)
            for sizes in SIZES:
                pair.offloads(*arguments_for(*sizes))
        except BaseException as error:
            error.add_note("\n".join([f"seed {seed}", source, *schedule.steps, str(schedule)]))
            raise
    return counts


def test_a_step_is_refused_or_keeps_numbas_result(target):
    print(summary(counts_of(seeds(range(2)), target)))


def test_four_steps_in_ten_are_accepted():
    counts = Counter()
    for seed in seeds(range(10, 20)):
        scheduled_at_random(seed, "emulate", counts)
    assert accepted_share(counts) >= 0.4, summary(counts)


def test_every_kind_of_step_is_accepted_and_refused():
    counts = counts_of(VARIED, "emulate")
    assert all(counts[name, "accepted"] for name in STEPS), summary(counts)
    assert all(counts[name, "illegal"] for name in STEPS if name not in KEEP_ORDER), summary(counts)
