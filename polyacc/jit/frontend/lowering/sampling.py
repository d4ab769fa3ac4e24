"""Which functions draw random numbers, and which of them are the primitives that numba builds the others from."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
from numba.core import types

from ...call.generators import NUMPYS, PYTHONS

_GENERATORS = {
    function: name
    for name, module in ((NUMPYS, np.random), (PYTHONS, random))
    for function in (getattr(module, each) for each in module.__all__)
    if callable(function) and not isinstance(function, type)
}
_PRIMITIVES: dict[tuple[str, int], list[Any]] = {
    ("seed", 1): [np.random.seed, random.seed],
    ("unit", 0): [np.random.random, np.random.random_sample, np.random.sample, np.random.ranf, random.random],
    ("uniform", 2): [np.random.uniform, random.uniform],
    ("normal", 2): [np.random.normal, random.gauss, random.normalvariate],
    ("integer", 2): [np.random.randint],
    ("integer", 3): [random.randrange],
}
_DISTRIBUTIONS: dict[tuple[str, int], list[Any]] = _PRIMITIVES | {
    ("exponential", 0): [np.random.exponential, np.random.standard_exponential],
    ("exponential", 1): [np.random.exponential],
    ("lognormal", 2): [np.random.lognormal, random.lognormvariate],
    ("bits", 1): [random.getrandbits],
    ("gamma", 2): [np.random.gamma, random.gammavariate],
    ("poisson", 1): [np.random.poisson],
    ("binomial", 2): [np.random.binomial],
}
"""By their names and their numbers of arguments."""
_NUMBAS_MODULES = ("numba.cpython.randomimpl", "numba.np.random.legacy")


def generator_of(callee: Any) -> str | None:
    """That of a function of `np.random` or `random`, given its type."""
    return _GENERATORS.get(callee.typing_key) if isinstance(callee, types.Function) else None


def is_sampler(callee: Any) -> bool:
    """Whether it is such a function, or a part of numba's implementation of one."""
    module = getattr(getattr(callee, "typing_key", None), "__module__", None)
    return bool(generator_of(callee)) or module in _NUMBAS_MODULES


def primitive(callee: Any, signature: Any) -> str | None:
    return _find(_PRIMITIVES, callee, signature)


def distribution(callee: Any, signature: Any) -> str | None:
    """The same, with those for which a `prange` has a sampler of its own."""
    return _find(_DISTRIBUTIONS, callee, signature)


def _find(table: dict[tuple[str, int], list[Any]], callee: Any, signature: Any) -> str | None:
    if not generator_of(callee) or not all(isinstance(each, types.Integer | types.Float) for each in signature.args):
        return None
    fitting = (key for key, functions in table.items() if callee.typing_key in functions)
    return next((name for name, count in fitting if count == len(signature.args)), None)
