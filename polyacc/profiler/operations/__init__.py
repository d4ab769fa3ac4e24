"""The operations that `--operation` names."""

from __future__ import annotations

from ...usage import look_up
from .base import Operation
from .convolution import Convolution, conv2d_with, conv3d_with
from .gemm import Gemm
from .spmm import Spmm

BUILT_IN: dict[str, Operation] = {
    each.name: each
    for each in (Gemm(), Convolution(conv2d_with, "hw", "rs"), Convolution(conv3d_with, "dhw", "trs"), Spmm())
}


def find(name: str) -> Operation:
    """In any letter case."""
    if name.lower() in BUILT_IN:
        return BUILT_IN[name.lower()]
    operations = {each.name: each for each in every()}
    return operations[look_up(name, operations, "operation")]


def every() -> list[Operation]:
    from . import suite

    return [*BUILT_IN.values(), *suite.operations(BUILT_IN)]
