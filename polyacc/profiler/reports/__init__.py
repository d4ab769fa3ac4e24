"""Where results go: the terminal, CSV, JUnit XML and a plot."""

from __future__ import annotations

from collections.abc import Sequence

from ..results import Result


class Report:
    def add(self, result: Result) -> None:
        """As soon as it is known."""

    def finish(self, results: Sequence[Result]) -> None:
        """With all that were added, in their final order. It is called after Ctrl-C as well."""
