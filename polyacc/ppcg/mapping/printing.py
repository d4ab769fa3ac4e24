"""A schedule and its plan as text, for people."""

from collections.abc import Iterable, Iterator

from ...scop.expr import FALSE, describe
from ...scop.printing import format_effects
from ..plan.nodes import If, Kernel, Let, Loop, OpenLoop, Plan, Primitive, Step
from ..scheduling.schedule import Schedule, kernels


def format_plan(schedule: Schedule, plan: Plan) -> str:
    lines = ["schedule:"]
    for kernel, position in kernels(schedule.nodes):
        lines.append(f"  at {position}:")
        lines += (f"    launch {member.time}, point {member.point}" for member in kernel.members)
    return "\n".join([*lines, "", format_code(plan)])


def format_code(plan: Plan) -> str:
    lines = ["host:", *_format_steps(plan.host, "  ")]
    for code in plan.kernels:
        lines += ["", f"{code.name} ({code.summary or 'combines the results of the tasks'}):"]
        lines += (f"  {memory.space} {name}: {memory.type}[{memory.size}]" for name, memory in code.memories.items())
        lines += _format_steps(code.body, "  ")
    return "\n".join(lines)


def _format_steps(steps: Iterable[Step], indent: str) -> Iterator[str]:
    for step in steps:
        match step:
            case Let():
                yield f"{indent}{step.name} = {describe(step.value, 4)}"
            case Loop():
                bounds = ", ".join(describe(bound, 3) for bound in (step.start, step.stop, step.step))
                yield f"{indent}for {step.index} in range({bounds}):{'  # ' * bool(step.hint)}{step.hint}"
                yield from _format_steps(step.body, indent + "  ")
                if isinstance(step, OpenLoop) and step.until is not FALSE:
                    yield f"{indent}until {describe(step.until, 4)}"
            case If():
                yield f"{indent}if {describe(step.condition, 4)}:"
                yield from _format_steps(step.body, indent + "  ")
                yield from [f"{indent}else:"] * bool(step.otherwise)
                yield from _format_steps(step.otherwise, indent + "  ")
            case Primitive():
                yield f"{indent}{step}"
            case Kernel():
                yield f"{indent}launch {step.name}"
            case _:
                yield from format_effects([step], indent)
