"""The names of kernels."""

import re
import unicodedata

_LONGEST = 200


def kernel_name(function: str, number: int) -> str:
    return f"{plain_name(function)}_kernel_{number}"


def plain_name(function: str) -> str:
    """In the letters that PTX has: `<lambda>` is `lambda`, and `größe` is `grosse`."""
    spelled = unicodedata.normalize("NFKD", function.replace("ß", "ss").strip("<>"))
    plain = "".join(letter for letter in spelled if not unicodedata.combining(letter))
    escaped = re.sub(r"[^A-Za-z0-9_]", lambda match: _escape(match[0]), plain)
    return f"{'_' * escaped[:1].isdigit()}{escaped[:_LONGEST]}"


def _escape(letter: str) -> str:
    if letter.isascii():
        return "_"
    name = unicodedata.name(letter, "")
    return (
        name.split()[-1].lower() if name.startswith("GREEK") and name.split()[-1].isalpha() else f"_u{ord(letter):04x}"
    )
