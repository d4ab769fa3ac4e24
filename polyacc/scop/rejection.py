"""Why a loop stays with numba."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

LARGE_MATRIX = "a matrix is large enough for LAPACK to be faster"
"""The reason of the assumption that marks the line of a `solve`, `inv`, `det` or `cholesky`."""

OWN_ORDER = "it has ties, NaNs or zeros of both signs that only numba's own algorithm puts in numba's order"
"""The reason of the traps of a sort. It is added to what the user is told of a trap in such a region."""


@dataclass(frozen=True)
class Rejection:
    """A reason, in the user's own names, and the source line of the loop that it is about.

    Here and wherever a reason is given, its first sentence is the cause, and any that follow are the remedy.
    """

    line: int
    reason: str
    bug: str | None = None
    """The traceback, if the fault is the compiler's and not the program's."""
    transient: bool = False
    """Whether the cause lies in the moment or the machine, like a time-out."""
    is_loop: bool = field(default=True, compare=False, repr=False)
    """If not, it is about a statement that works on whole arrays."""
    is_threaded: bool = field(default=False, compare=False, repr=False)
    """Whether it is about a `prange`, which numba's threads then run."""
    cause: Rejection | None = field(default=None, compare=False, repr=False)
    """If the cause lies in another line, the rejection of that."""

    @property
    def message(self) -> str:
        return self.reason.partition(". ")[0]

    @property
    def remedy(self) -> str:
        return self.reason.partition(". ")[2]

    @property
    def lasting(self) -> bool:
        """Whether another attempt would surely end the same way, so that the cache may keep it."""
        return not self.bug and not self.transient

    @staticmethod
    def of_bug(line: int, details: str) -> Rejection:
        return Rejection(line, f"a bug in polyacc ({details.strip().splitlines()[-1][:200]})", details)

    def about(self, line: int) -> Rejection:
        """The same cause, as the reason why the loop at `line` is refused."""
        if self.line in (line, 0):
            return replace(self, line=line)
        return replace(self, line=line, reason=f"in line {self.line}, {self.reason}", cause=self.cause or self)


class Unsupported(Exception):
    """The program is outside what can be modelled. A compiler bug is never raised as this."""

    def __init__(self, reason: str, line: int = 0) -> None:
        super().__init__(reason, line)
        self.reason = reason
        self.line = line


class BeginsAnew(Unsupported):
    """What comes before the line is in the way, so that a region that begins there may yet be possible."""


class SizedByData(BeginsAnew):
    """A region that begins with the allocation may yet have the size as an input."""

    def __init__(self, array: str, line: int) -> None:
        super().__init__(f"the size of `{array}` depends on data", line)
        self.args = array, line


class Unavailable(Unsupported):
    """This machine lacks something that the program needs, and that could yet be installed."""


def too_small(line: int) -> Rejection:
    """Of a region that host code passes by, in a loop that would wait for it."""
    return Rejection(line, "its arrays are too small for a launch, as the loop around it waits for them", is_loop=False)
