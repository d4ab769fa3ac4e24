"""The text formats borrow Python's syntax. They are parsed with `ast`, and nothing in them is ever run."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Mapping
from typing import Any

from ..files import Malformed, shortened, too_large
from .common import VERSIONS, check_version, wrong_kind

_MOST_CODE = 2 << 20
"""Characters outside strings and comments. Python's parser takes hundreds of bytes for each."""
_MOST_STRINGS = 1 << 19
"""The rows of a constant are the most numerous, and each takes five characters of code."""
_QUOTED = "|".join(
    rf"{q * 3}(?:[^{q}\\]++|\\.|{q}(?!{q * 2}))*+(?:{q * 3})?|{q}(?:[^{q}\\\n]++|\\.)*+{q}?" for q in "'\""
)
_INERT = re.compile(rf"#[^\r\n]*+|(?P<string>{_QUOTED})", re.DOTALL)
_INTERPOLATING = re.compile(r"(?<!\w)(?:[ft]r?|r[ft])\Z", re.IGNORECASE)
_HEADER = re.compile(r"(?:\s++|#.*+)*+polyacc[ \t]+(\w+)[ \t]+(-?\d{1,9}|[^\s#]+)[ \t]*(?:#.*)?(?=\n|$)")
_TYPES = {int: "a whole number", str: "a text", bool: "True or False", dict: "a dict", tuple: "a tuple"}


def document(kind: str, *sections: str) -> str:
    return "\n\n".join([f"polyacc {kind} {VERSIONS[kind]}", *filter(None, sections), "end\n"])


def parse_document(text: str, *kinds: str) -> list[ast.stmt]:
    """What stands between the first line, which has the kind and the version, and the word `end`."""
    header = _HEADER.match(text)
    if not header or header[1] not in kinds:
        raise wrong_kind(text[:400].lstrip().encode(), kinds[0])
    check_version(header[1], int(header[2]) if re.fullmatch(r"-?\d{1,9}", header[2]) else header[2])
    if not _code_of(text).rstrip().endswith("\nend"):
        raise Malformed("the file is truncated: its last line is not `end`", text.rstrip().count("\n") + 1)
    return parse("\n" * header[0].count("\n") + text[header.end() :])[:-1]


def version_of(text: str) -> int:
    """Of a document that `parse_document` has accepted."""
    header = _HEADER.match(text)
    assert header
    return int(header[2])


def _code_of(text: str) -> str:
    """Without strings and comments. It stops at a limit, before Python's parser has seen any of the text."""
    pieces: list[str] = []
    size = strings = end = 0
    for inert in _INERT.finditer(text):
        if (size := size + inert.start() - end) > _MOST_CODE:
            raise too_large(_MOST_CODE, " of code")
        pieces.append(text[end : inert.start()])
        end = inert.end()
        if inert.lastgroup and _INTERPOLATING.search(pieces[-1][-3:]):
            raise Malformed("an f-string does not belong in this file", text.count("\n", 0, inert.start()) + 1)
        if inert.lastgroup and (strings := strings + 1) > _MOST_STRINGS:
            raise Malformed(f"the file is too large: the limit is {_MOST_STRINGS:,} strings")
    if size + len(text) - end > _MOST_CODE:
        raise too_large(_MOST_CODE, " of code")
    return "".join([*pieces, text[end:]])


def parse(text: str) -> list[ast.stmt]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module = ast.parse(text)
    except SyntaxError as error:
        raise Malformed(shortened(error.msg, 100), error.lineno or 0) from None
    except ValueError:
        raise Malformed("this is not text") from None
    except MemoryError:  # which Python's parser also raises when its own stack is full
        raise Malformed("something in it is nested too deeply, or it is too large for this process's memory") from None
    except RecursionError:
        raise Malformed("something in it is nested too deeply") from None
    for node in ast.walk(module):
        if isinstance(node, ast.Constant) and type(node.value) is int and node.value >> 64:
            raise fault(node, "this number is too large")
    return module.body


def fault(node: ast.AST, cause: str) -> Malformed:
    """In `cause`, `{}` stands for the node's text."""
    quoted = f"`{shortened(ast.unparse(node).splitlines()[0])}`" if "{}" in cause else ""
    return Malformed(cause.replace("{}", quoted, 1), getattr(node, "lineno", 0))


def literal(node: ast.expr, *types: type) -> Any:
    """A number, a text, None, or a tuple, list or dict of them."""
    try:
        value = ast.literal_eval(node)
    except (ValueError, TypeError, OverflowError):
        raise fault(node, "{} is not a plain value") from None
    if types and type(value) not in types:
        raise fault(node, f"{{}} is not {_TYPES[types[0]]}")
    return value


def count(node: ast.expr) -> int:
    if not 0 <= (value := literal(node, int)) < 1 << 30:
        raise fault(node, "{} is out of range")
    return int(value)


def callee(node: ast.AST) -> str:
    """The name in `name(...)`, as an expression or a statement. Anything else has none."""
    node = node.value if isinstance(node, ast.Expr) else node
    return node.func.id if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) else ""


def arguments(node: ast.AST, *names: str, optional: tuple[str, ...] = ()) -> Mapping[str, ast.expr]:
    """Those of a call, by name."""
    call = node.value if isinstance(node, ast.Expr) else node
    assert isinstance(call, ast.Call)
    known = (*names, *optional)
    given = dict(zip(known, call.args, strict=False)) | {str(each.arg): each.value for each in call.keywords}
    if len(given) != len(call.args) + len(call.keywords) or not set(names) <= given.keys() <= set(known):
        raise fault(call, f"`{callee(call)}` takes {', '.join(known) or 'nothing'}")
    return given
