"""Put the user's own names into a message.

The model names a buffer after its place in the frame, and stored files and schedules go by those names. So they stay
as they are until a message is shown: `F[3]` becomes `F.hx`, and the `step_v8_args` of an inlined `step` becomes `args`.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ...scop.rejection import Rejection

INLINED_PREFIX = re.compile(r"^\w+_v\d+_(?=[^\W\d])")
"""What numba puts before the variables of a function or a comprehension that it inlines."""
_QUOTED = re.compile(r"`([^`]+?)(?: \(\d+\))?`")
"""A second buffer with one name has a number after it."""
_UNNAMED = "an unnamed array"


@dataclass(frozen=True)
class Wording:
    names: frozenset[str] = frozenset()
    """The variables of the function and of the user's functions that it calls."""
    fields: Mapping[str, str] = field(default_factory=dict)
    """The items of named tuples, by how the model spells them."""
    made_up: frozenset[str] = frozenset()
    """The names of arrays that only numba or polyacc has given."""

    def text(self, message: str) -> str:
        return _QUOTED.sub(lambda quoted: self._phrase(quoted[1]), message)

    def rejection(self, why: Rejection) -> Rejection:
        return replace(why, reason=self.text(why.reason), cause=why.cause and self.rejection(why.cause))

    def arrays(self, names: Sequence[str]) -> str:
        """A list in which those without a name are counted."""
        phrases = [self.text(f"`{name}`") for name in names]
        unnamed = phrases.count(_UNNAMED)
        counted = f"{unnamed} unnamed arrays" if unnamed > 1 else _UNNAMED
        return ", ".join(
            [*dict.fromkeys(each for each in phrases if each != _UNNAMED), *([counted] if unnamed else [])]
        )

    def _phrase(self, name: str) -> str:
        if name in self.names:
            return f"`{name}`"
        if name.partition("[")[0] in self.made_up:
            return _UNNAMED
        return f"`{INLINED_PREFIX.sub('', self.fields.get(name, name))}`"
