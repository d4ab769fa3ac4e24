"""Put the user's own names into a message.

The model names a buffer after its place in the frame, and stored files and schedules go by those names. So they stay
as they are until a message is shown: `F[3]` becomes `F.hx`, and the `step_v8_args` of an inlined `step` becomes `args`.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ...scop.rejection import Rejection

INLINED_PREFIX = re.compile(r"^\w+_v\d+_(?=[^\W\d])")
"""What numba puts before the variables of a function or a comprehension that it inlines."""
_QUOTED = re.compile(r"`([^`]+?)(?: \(\d+\))?`")
"""A second buffer with one name has a number after it."""


@dataclass(frozen=True)
class Wording:
    phrases: Mapping[str, str] = field(default_factory=dict)
    """What stands for a name and the backticks around it."""

    def text(self, message: str) -> str:
        return _QUOTED.sub(lambda name: self.phrases.get(name[1]) or f"`{INLINED_PREFIX.sub('', name[1])}`", message)

    def rejection(self, why: Rejection) -> Rejection:
        return replace(why, reason=self.text(why.reason), cause=why.cause and self.rejection(why.cause))
