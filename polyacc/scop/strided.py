"""Delinearisation of subscripts with run-time strides, such as `i * n + j` and `start + step * k`."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from .expr import ONE, ZERO, Expr, const, product, total

Factors = tuple[Expr, ...]


@dataclass(frozen=True)
class Strided:
    """`base + sum(product(stride) * digit)`, where only the digits vary during a run.

    The strides go from the fewest factors to the most, and the first has none.
    """

    base: Expr
    strides: tuple[Factors, ...]
    digits: tuple[Expr, ...]

    def radices(self) -> list[Expr] | None:
        """Each stride over the one before it. Digits below these make the subscript one-to-one."""
        steps = [(Counter(a), Counter(b)) for a, b in zip(self.strides, self.strides[1:], strict=False)]
        return [product((b - a).elements()) for a, b in steps] if all(a < b for a, b in steps) else None


def split(subscript: Expr) -> Strided | None:
    """The digits of a subscript that multiplies a varying value by a fixed one."""
    strides = {stride for stride, digit in _terms(subscript, set()) if stride and digit.free}
    if not strides:
        return None
    # Knowing the strides, `- n` in `i * n + j - n` is seen to belong to the digit `i`.
    terms = list(_terms(subscript, strides))
    order = sorted([(), *strides], key=lambda stride: (len(stride), repr(stride)))
    base = total(product(stride) * digit for stride, digit in terms if stride not in order)
    digits = tuple(total(digit for stride, digit in terms if stride == wanted) for wanted in order)
    return Strided(base, tuple(order), digits)


def _factors(fixed: Expr) -> Factors:
    found = [factor for arg in fixed.args for factor in _factors(arg)] if fixed.op == "mul" else [fixed]
    return tuple(sorted(found, key=repr))


def _terms(node: Expr, known: set[Factors]) -> Iterator[tuple[Factors, Expr]]:
    if not node.free and node.op != "const" and (node.op not in ("add", "sub") or _factors(node) in known):
        yield _factors(node), ONE
    elif node.op in ("add", "sub"):
        yield from _terms(node.args[0], known)
        for stride, digit in _terms(node.args[1], known):
            yield stride, digit if node.op == "add" else ZERO - digit
    elif node.op == "mul" and not all(arg.free for arg in node.args):
        fixed, varying = sorted(node.args, key=lambda arg: bool(arg.free))
        for stride, digit in _terms(varying, known):
            if fixed.op == "const":
                yield stride, digit * const(fixed.value)
            else:
                yield tuple(sorted(stride + _factors(fixed), key=repr)), digit
    else:
        yield (), node
