"""How an access moves through memory as one index advances."""

from collections.abc import Iterable, Mapping

from ...scop.effects import Load, Store, accesses
from ...scop.expr import Expr, postorder
from ...scop.model import Array
from ...scop.names import SourceIndex
from .nesting import Instance

FAR = 1 << 20
"""Stands for any stride that is not a small constant."""
_LINE = 16
"""From about this stride on, each access has a cache line to itself."""


def stride(access: Load | Store, name: str, arrays: Mapping[str, Array]) -> int:
    """The distance in elements, roughly. A value loaded from memory counts as fixed."""
    contiguous = arrays[access.array].contiguous_axis
    slopes = [abs(_slope(subscript, name)) for subscript in access.subscripts]
    return FAR if any(slope for k, slope in enumerate(slopes) if k != contiguous) else max(slopes, default=0)


def contiguity(members: Iterable[Instance], name: str, arrays: Mapping[str, Array]) -> float:
    """How well it would suit the accesses if neighbouring threads or lanes differed in the index `name`."""
    score = 0.0
    for instance in members:
        for access in accesses(instance.body):
            array = arrays.get(access.array)  # a mapping may have added memories of its own
            if array and array.extents and (distance := stride(access, name, arrays)):
                loops = {n for subscript in access.subscripts for n in subscript.free if isinstance(n, SourceIndex)}
                weight = 8 ** len(loops) * (1.5 if isinstance(access, Store) else 1)
                score += weight if distance <= 2 else -weight * min(distance / _LINE, 1)
    return score


def _slope(root: Expr, name: str) -> int:
    slopes: dict[Expr, int] = {}
    for node in postorder([root], lambda node: name in node.free):
        if name not in node.free or not node.args:
            slopes[node] = int(name in node.free)
            continue
        args = [slopes[arg] for arg in node.args]
        if node.op in ("add", "sub"):
            slopes[node] = args[0] + (args[1] if node.op == "add" else -args[1])
        elif node.op == "mul":
            slopes[node] = args[0] * node.args[1].value if node.args[1].op == "const" else FAR
        elif node.op == "select":
            slopes[node] = max(args[1:], key=abs)
        else:
            slopes[node] = args[0] if node.op in ("floordiv", "floormod", "sext", "narrow") else FAR
    return slopes[root]
