"""Type a function with numba's front end, without the machine code that costs most of a compilation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numba.core import compiler, compiler_machinery, registry


class Routine:
    """A decorator for a function that only regions call."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.py_func = function
        self._typed: dict[tuple[Any, ...], Any] = {}

    def typed(self, args: tuple[Any, ...]) -> Any:
        """The state of numba's pipeline after its typed passes, for arguments of these types."""
        if args not in self._typed:
            target, flags = registry.cpu_target, compiler.Flags()
            flags.nrt, flags.error_model = True, "numpy"
            pipeline = _FrontEnd(target.typing_context, target.target_context, None, args, None, flags, {})
            self._typed[args] = pipeline.compile_extra(self.py_func)
        return self._typed[args]


class _FrontEnd(compiler.CompilerBase):
    def define_pipelines(self) -> list[Any]:
        manager = compiler.DefaultPassBuilder.define_untyped_pipeline(self.state)
        manager.passes += compiler.DefaultPassBuilder.define_typed_pipeline(self.state).passes
        manager.add_pass(_Finish)
        manager.finalize()
        return [manager]


@compiler_machinery.register_pass(mutates_CFG=False, analysis_only=True)
class _Finish(compiler_machinery.FunctionPass):
    _name = "polyacc_finish_typing"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        state.cr = state
        return False
