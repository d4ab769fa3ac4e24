"""What the three kinds of decorated function share: their options, their reports and their pickles."""

from __future__ import annotations

import pickle
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, Self

from numba.core import serialize

from ..errors import OffloadError
from ..jit.dispatcher import Function, Stats, make_function
from ..jit.options import OWN, Options
from ..jit.report.explain import Report
from ..jit.timings import Timings
from ..scop.rejection import Rejection, Unsupported


class Bound(NamedTuple):
    """The call of a jitted loop nest that stands for the user's call."""

    nest: Function
    args: Sequence[Any]
    placement: Mapping[str, Any]


class Offloading:
    """A base beside numba's class. It keeps clear of the names that numba uses."""

    __name__: str
    __wrapped__: Callable[..., Any]
    """The user's function. There is no `py_func`, as libraries call that in place of whatever has one."""

    def _provide(self, function: Callable[..., Any], keywords: Mapping[str, Any], **numbas: Any) -> None:
        """`keywords` are the decorator's, and `numbas` the options that numba compiles the function with."""
        own = {name: value for name, value in keywords.items() if name in OWN}
        if own.get("target") == "parallel":
            del own["target"]
        self._keywords = keywords
        self._options = Options.checked(**own, **numbas)
        self._options.check_kernels(function.__name__)
        self._nests: dict[Hashable, Function] = {}
        self._numbas_calls = 0
        self._refusals = Counter[str]()

    def _nest(self, key: Hashable, write: Callable[[], Callable[..., Any]]) -> Function:
        if key not in self._nests:
            self._nests.setdefault(key, make_function(write(), self._options, None))
        return self._nests[key]

    def _bound(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Bound:
        """Raises `Unsupported` if the call is numba's."""
        raise NotImplementedError

    @property
    def stats(self) -> Stats:
        """Of the calls from Python. Those from compiled code count for their callers."""
        parts = [nest.stats for nest in list(self._nests.values())]

        def total(name: str, *own: Counter[str]) -> Counter[Any]:
            return sum((*own, *(Counter(getattr(part, name)) for part in parts)), Counter())

        return Stats(
            total("calls", Counter(numba=self._numbas_calls)),
            total("fallbacks", self._refusals),
            cache_path=parts[0].cache_path if parts else None,
            cache_hits=total("cache_hits"),
            cache_misses=total("cache_misses"),
        )

    def explain(self, *args: Any, **kwargs: Any) -> Report:
        """What a call with these arguments would do, and why. The function is not run."""
        try:
            nest, given, placement = self._bound(args, kwargs)
        except Unsupported as why:
            line = self.__wrapped__.__code__.co_firstlineno
            return Report.of_refusal(self.__wrapped__, Rejection(line, why.reason, is_loop=False))
        return nest.explain(*given, **placement)

    def timings(self, *args: Any, **kwargs: Any) -> Timings:
        """Where the compilation of the loops for these arguments went."""
        nest, given, placement = self._offloaded(args, kwargs)
        return nest.timings(*given, **placement)

    def inspect_scop(self, *args: Any, **kwargs: Any) -> str:
        """The polyhedral model of the loops for these arguments."""
        nest, given, placement = self._offloaded(args, kwargs)
        return nest.inspect_scop(*given, **placement)

    def inspect_schedule(self, *args: Any, **kwargs: Any) -> str:
        """Their schedule, and the loops that it was mapped to."""
        nest, given, placement = self._offloaded(args, kwargs)
        return nest.inspect_schedule(*given, **placement)

    def inspect_ptx(self, *args: Any, **kwargs: Any) -> str:
        """Their kernels as PTX."""
        nest, given, placement = self._offloaded(args, kwargs)
        return nest.inspect_ptx(*given, **placement)

    def _offloaded(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Bound:
        try:
            return self._bound(args, kwargs)
        except Unsupported as why:
            raise self._not_offloaded(why.reason) from None

    def _not_offloaded(self, reason: str) -> OffloadError:
        return OffloadError(f"`{self.__name__}` offloads nothing: {reason}.")

    def _recipe(self) -> tuple[tuple[Any, ...], list[Any], bool]:
        """The constructor's further arguments, and those of `declared`."""
        return (), [], False

    def declared(self, signatures: Sequence[Any], is_final: bool) -> Self:
        """Compile these now, and if `is_final`, no others later."""
        return self

    def __reduce__(self) -> Any:
        return _load, (serialize.dumps((type(self), self.__wrapped__, self._keywords, *self._recipe())),)

    def __repr__(self) -> str:
        return f"<polyacc.{type(self).__name__} {self.__name__!r}>"

    __str__ = __repr__


@cache
def _load(pickled: bytes) -> Any:
    """A worker that is sent the same function with every task compiles it only once.

    Stored pickles name this function and the classes. numba never frees such objects, so the cache costs nothing.
    """
    kind, function, keywords, more, signatures, is_final = pickle.loads(pickled)
    return kind(function, keywords, *more).declared(signatures, is_final)
