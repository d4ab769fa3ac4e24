"""The values of the expressions that only the inputs of a call decide."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache

import numpy as np

from ..codegen.host import FrameValues
from ..codegen.native import host_object
from ..codegen.text import Function, Module
from ..runtime.program import ObjectCode
from ..scop.expr import FLOATS, Expr, Substitution, const, make, maximal, postorder
from ..scop.interface import Interface, Scalar


def inputs_in(roots: Iterable[Expr]) -> list[Expr]:
    return [node for node in postorder(roots) if node.op == "input"]


class Known:
    def __init__(self, words: Mapping[Expr, int]) -> None:
        """`words` has the bits of each input, as a frame would."""
        self.words = words
        self._folded = Substitution(
            {name: const(word, name.type) for name, word in words.items() if name.type not in FLOATS}
        )
        self._values: dict[Expr, int] = {}

    def integers(self, roots: Iterable[Expr]) -> list[int]:
        """What does not fold, such as `int(t / dt)`, is computed by machine code, and so as a kernel would."""
        roots = list(roots)
        new = [root for root in dict.fromkeys(roots) if root not in self._values]
        self._values |= {root: value.value for root in new if (value := self._folded(root)).op == "const"}
        if rest := tuple(root for root in new if root not in self._values):
            frame = np.array([self.words[name] for name in inputs_in(rest)] + [0] * len(rest), np.int64)
            _evaluator(rest)(frame.ctypes.data)
            self._values |= zip(rest, frame[-len(rest) :].tolist(), strict=True)
        return [self._values[root] for root in roots]

    def __call__(self, root: Expr) -> Expr:
        """`root` with numbers in place of the integers and conditions that the inputs decide."""
        fixed = [node for node in maximal([root], lambda node: not node.free) if node.type not in FLOATS]
        values = zip(fixed, self.integers(fixed), strict=True)
        return Substitution({node: const(value, node.type) for node, value in values})(root)


@lru_cache(256)
def _evaluator(roots: tuple[Expr, ...]) -> Callable[[int], None]:
    """A function of a frame that has the inputs, and after them room for the results."""
    function, inputs = Function(module := Module()), inputs_in(roots)
    values = FrameValues(function, Interface(tuple(Scalar(each.value, each.type) for each in inputs), (), ()))
    for k, root in enumerate(roots, len(inputs)):
        function.store_word(values.typed(make("zext" if root.type == "i1" else "sext", "i64", root)), "%frame", k)
    function.do("ret void")
    function.define("void @evaluate(ptr %frame)")
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(ObjectCode(host_object(str(module), 0)).address("evaluate"))
