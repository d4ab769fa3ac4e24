"""A long run, with each program checked in a process that may crash or hang."""

import gc
import multiprocessing
import random
import time
from collections import Counter
from dataclasses import replace

from polyacc.runtime.cuda import opened_devices

from . import chains, typed
from .compare import GPU_FAILED, Invalid, Verdict, check
from .generator import generate
from .narrow import narrowed

ON_HOST = ("cpu", "emulate")
"""The targets that have numba's math library."""
_PROGRAMS_PER_PROCESS = 250
"""numba never frees what it has compiled."""

_REPLAY = '''"""Run this from the root of the repository, with PYTHONPATH=. It failed with:

{failure}
"""

from tests.fuzz.compare import check
from tests.fuzz.program import Array, Call, Program

SOURCE = """\\
{program.source}"""
PROGRAM = Program(SOURCE, {program.scalars}, {program.arrays}, {program.calls}, {program.exact}, {program.config})

if __name__ == "__main__":
    raise SystemExit(check(PROGRAM, "{target}").failure)
'''
_CHAIN_REPLAY = '''"""Run this from the root of the repository, with PYTHONPATH=. It failed with:

{failure}
"""

from tests.fuzz.chains import Chain

SOURCE = """\\
{program.source}"""
PROGRAM = Chain(SOURCE, {program.calls}, {program.exact}, {program.order!r})

if __name__ == "__main__":
    raise SystemExit(PROGRAM.check("{target}").failure)
'''
_TYPED_REPLAY = _CHAIN_REPLAY.replace("chains import Chain", "typed import Typed").replace(
    "Chain(SOURCE, {program.calls}, {program.exact}, {program.order!r})",
    "Typed(SOURCE, {program.fields}, {program.aligned}, {program.step}, {program.calls})",
)


def judged(verdict):
    """The kind of failure, or None, and the verdict."""
    if lost := next((device.lost for device in opened_devices() if device.lost), None):
        return "faults", replace(verdict, failure=verdict.failure or GPU_FAILED + lost)
    if not verdict.failure:
        return None, verdict
    return "faults" if GPU_FAILED in verdict.failure else "mismatches", verdict


def _serve(connection):
    gc.set_threshold(200_000)  # numba's compiler otherwise spends much of its time in the collector
    while True:
        try:
            program, target = connection.recv()
            verdict = (
                program.check(target) if isinstance(program, chains.Chain | typed.Typed) else check(program, target)
            )
            connection.send(judged(verdict))
        except Invalid as error:
            connection.send(("invalid", Verdict(str(error))))


class Checker:
    def __init__(self, patience):
        self._patience = patience
        self._process = None
        self._served = 0

    def check(self, program, target):
        """The kind of failure, or None, and the verdict."""
        if not self._process or self._served == _PROGRAMS_PER_PROCESS:
            self._start()
        self._served += 1
        try:
            self._connection.send((program, target))
            if self._connection.poll(self._patience):
                kind, verdict = self._connection.recv()
                if kind == "faults":  # a lost GPU stays lost, and the later programs would all run on the host
                    self.stop()
                return kind, verdict
        except (EOFError, OSError):
            return "crashes", Verdict(f"the process ended with status {self.stop()}")
        self.stop()
        return "hangs", Verdict(f"no answer in {self._patience:g} s")

    def _start(self):
        self.stop()
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process, self._served = context.Process(target=_serve, args=(theirs,), daemon=True), 0
        self._process.start()
        theirs.close()

    def stop(self):
        process, self._process = self._process, None
        if not process:
            return None
        process.kill()
        process.join()
        return process.exitcode


def reduced(program, fails):
    """The program without each line, and the block under it, that the failure does not need."""
    lines = program.source.splitlines(keepends=True)
    for start in reversed(range(1, len(lines))):
        margin = lines[start].removesuffix(lines[start].lstrip()) + " "
        stop = next((k for k in range(start + 1, len(lines)) if not lines[k].startswith(margin)), len(lines))
        if fails(replace(program, source="".join(shorter := lines[:start] + lines[stop:]))):
            lines = shorter
    return replace(program, source="".join(lines))


def generate_narrow(rng, exact, lines, library):
    return narrowed(generate(rng, exact, lines, rng.choice((None, "families", "spellings", "irregular")), library), rng)


def campaign(numbers, seed, lines, targets, directory, patience, reduce, only=None):
    """Check the programs `numbers` of `seed`, and count the outcomes."""
    counts, checker, start = Counter(), Checker(patience), time.monotonic()
    for number in numbers:
        target, exact = targets[number % len(targets)], number // len(targets) % 3 == 0
        rng = random.Random(f"{seed} {number}")
        if only == "chains":
            program, replay = chains.generate(rng, exact, lines), _CHAIN_REPLAY
        elif only == "types":
            program, replay = typed.generate(rng), _TYPED_REPLAY
        elif only == "narrow":
            program, replay = generate_narrow(rng, exact, lines, target in ON_HOST), _REPLAY
        else:
            program, replay = generate(rng, exact, lines, only, target in ON_HOST), _REPLAY
        kind, verdict = checker.check(program, target)
        counts.update({"programs": 1, "launched kernels": int(verdict.launched), "calls compared": verdict.compared})
        counts.update({"rounded by default": verdict.rounded, "on threads": verdict.threaded})
        if kind:
            counts[kind] += 1
            if reduce:
                program = reduced(program, lambda smaller: checker.check(smaller, target)[0] == kind)  # noqa: B023
            path = directory / f"program_{seed}_{number}.py"
            directory.mkdir(parents=True, exist_ok=True)
            path.write_text(replay.format(program=program, target=target, failure=verdict.failure.replace('"""', "")))
            print(f"{path} ({target}, {kind}): {verdict.failure.strip().splitlines()[0]}", flush=True)
        if counts["programs"] % 50 == 0:
            print(f"{time.monotonic() - start:5.0f} s  {summary(counts)}", flush=True)
    checker.stop()
    return counts


FAILURES = ("mismatches", "faults", "crashes", "hangs", "invalid")


def summary(counts):
    names = "programs", "launched kernels", "calls compared", "rounded by default", "on threads", *FAILURES
    return ", ".join(f"{counts[name]} {name}" for name in names)
