"""Limits on a set or a map in isl's notation, whose parser recurses on the C stack and keeps dense matrices."""

import re

_MOST_CHARACTERS = 1 << 17
_MOST_DEPTH = 200
_MOST_ITEMS = 1000
_MARKS = re.compile(r"[()\[\]{},;?!]|(?<![a-z_])(?:exists\b(?!\s*+\()|not\b)|(?<=-)\s*+-", re.IGNORECASE)


def excess_in(text: str) -> str | None:
    """Which limit the text is past, as the end of a sentence about it."""
    if "^" in text:
        return "has a power, which could be too large. Write the number out"
    outer: list[tuple[int, int]] = []
    depth = items = 0
    for mark in (found[0] for found in _MARKS.finditer(text, 0, _MOST_CHARACTERS)):
        if mark in "([{":
            outer.append((depth, items))
            depth, items = depth + 1, 0
        elif mark in ")]}":
            depth, items = outer.pop() if outer else (depth, items)
        elif mark == ";":
            depth, items = outer[-1][0] + 1 if outer else depth, 0
        elif mark == ",":
            items += 1
        else:  # a prefix operator, whose operand may reach to the end of the bracket
            depth += 1
        if depth > _MOST_DEPTH:
            return f"is nested too deeply: the limit is {_MOST_DEPTH} levels"
        if items >= _MOST_ITEMS:
            return f"has too long a list: the limit is {_MOST_ITEMS:,} items"
    if len(text) > _MOST_CHARACTERS:
        return f"is too long: the limit is {_MOST_CHARACTERS:,} characters"
    return None
