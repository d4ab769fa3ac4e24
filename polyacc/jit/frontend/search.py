"""Find the regions of a function, also in the helpers that no region can take as a whole.

    u = solve(u)   ->   while not done: <region>        from the typed IR of `solve`

Once such a helper is inlined into the host code, its regions are the caller's, and share their table of buffers.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from numba.core import ir, types

from ... import timing
from ...scop.rejection import Rejection, Unsupported
from ..call.specialization import Specialization
from ..options import Options
from .alternation import swap_alternatives
from .cfg import split_statements
from .exits import join_exits
from .finder import Finder
from .lowering import helpers
from .lowering.blocks import assignments, is_in_try, op_of, views_among
from .lowering.markers import Markers
from .lowering.scalars import Code
from .swaps import count_swaps
from .trimming import sized_by_data, with_trims
from .typed_ir import detached, is_movable, meaning, splice
from .workload import Work, Workload

_MOST_DEPTH = 8


@dataclass(frozen=True)
class Search:
    options: Options
    on_device: bool
    by_hand: bool

    def run(self, code: Code, depth: int = 0) -> tuple[Code, Finder]:
        """The code with its helpers inlined, and what was found there. The type maps of `code` grow."""
        code, finder = self._trimmed(code if self.by_hand else count_swaps(swap_alternatives(code)))
        candidates = list(self._calls(finder)) if depth < _MOST_DEPTH and not self.by_hand else []
        inlined = [(call, body) for call in candidates if (body := self._body(call.value, code, depth))]
        if not inlined:
            return code, finder
        code = replace(code, blocks={label: block.copy() for label, block in code.blocks.items()})
        for call, body in inlined:
            splice(code, call, body)
        return self._trimmed(code)

    def _trimmed(self, code: Code) -> tuple[Code, Finder]:
        """The arrays that the data sizes and that no region has are trimmed, if one then has them."""
        finder = self._finder(code)
        wanted = set(sized_by_data(finder.host_statements(), finder.code)) if not self.by_hand else set()
        reasons: dict[int, Rejection] = {}
        while wanted:
            changed, roomy = with_trims(code, wanted)
            second = self._finder(changed)
            left = {each.target.name for each in second.host_statements() if isinstance(each, ir.Assign)}
            if (taken := {name for name, made in roomy.items() if made not in left}) == wanted:
                return changed, second
            wanted, reasons = taken, second.refused | reasons
        finder.refused |= {line: reason for line, reason in reasons.items() if line in finder.refused}
        return code, finder

    def _finder(self, code: Code) -> Finder:
        keeps_blas = self.options.policy.is_automatic and not (self.on_device or self.options.strict)
        with timing.stage("control flow"):
            split = split_statements(code)
            join_exits(split.blocks, split.typemap)
            finder = Finder(split, self.on_device, self.by_hand, keeps_blas)
        finder.run()
        return finder

    def _calls(self, finder: Finder) -> Iterator[Any]:
        """Those of helpers in the host code. One that takes a row or an index from its loop has too little to do."""
        code, flow, work = finder.code, finder.structure.flow, Workload(finder.code)
        offloaded = {label for found in finder.regions for label in found.piece.blocks}
        for label in (each for each in flow.order if each not in offloaded and not is_in_try(code.blocks[each])):
            around = set().union(*(loop for loop in flow.loops.values() if label in loop))
            for call in (each for each in code.blocks[label].body if op_of(each) == "call"):
                is_helper = code.typemap[call.value.func.name].__class__ is types.Dispatcher
                if not is_helper or call.value.vararg or work.of(call) is not Work.HEAVY:
                    continue
                if not around or not (code.context.auto_parallel.enabled or _goes_by_parts(call, around, code)):
                    yield call

    def _body(self, call: Any, caller: Code, depth: int) -> Code | None:
        """A copy of the helper's IR, if it has regions, and means the same under the options of its caller."""
        dispatcher, signature = caller.typemap[call.func.name].dispatcher, caller.calltypes[call]
        if any(each.kind is each.VAR_POSITIONAL for each in signature.pysig.parameters.values()):
            return None
        with suppress(Unsupported):
            code = helpers.code_of(Markers(caller.context, None, caller.exact, 0), dispatcher, signature)
            compiled = dispatcher.get_compile_result(signature)
            if (ours := Specialization.of(compiled)) and not (self.on_device and ours.options == self.options):
                return None
            has_parfors = compiled.target_context.auto_parallel.enabled  # its IR is from a compilation without
            if not is_movable(code) or meaning(code) != meaning(caller):
                return None
            if has_parfors != caller.context.auto_parallel.enabled:
                return None
            body, finder = self.run(replace(detached(code), exact=caller.exact), depth + 1)
            return body if any(found.has_loops for found in finder.regions) else None
        return None


def _goes_by_parts(call: Any, loop: set[int], code: Code) -> bool:
    """Whether an argument is a view that the loop takes, or else an integer of the loop's, with no array returned."""
    inner = assignments({label: code.blocks[label] for label in loop})
    views = views_among(inner)
    varying = {each.target.name for each in inner if not isinstance(each.value, ir.Const | ir.Global | ir.FreeVar)}
    given = {each.name: code.typemap[each.name] for each in call.value.list_vars()}
    counts = any(name in varying and isinstance(type, types.Integer) for name, type in given.items())
    has_view = any(name in views and isinstance(type, types.Array) for name, type in given.items())
    result = code.typemap[call.target.name]
    returned = result if isinstance(result, types.BaseTuple) else [result]
    return has_view or (counts and not any(isinstance(type, types.Array) for type in returned))
