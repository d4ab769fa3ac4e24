"""Which host loops hand their launches to the GPU in batches, so that a batch that recurs can become a graph."""

from collections.abc import Iterable
from dataclasses import replace

from ...abi.settings import Config
from ..plan.nodes import If, Kernel, Loop, Plan, Step, walk_steps


def batch_launches(plan: Plan, config: Config) -> Plan:
    """Record the choice in each kernel of a host loop. A loop is batched only if all its kernels allow it."""

    def chosen(steps: Iterable[Step], batched: bool | None) -> tuple[Step, ...]:
        return tuple(choose(step, batched) for step in steps)

    def choose(step: Step, batched: bool | None) -> Step:
        match step:
            case Kernel() if batched is not None:
                return replace(step, choices={**step.choices, "graphs": batched})
            case If():
                return If(step.condition, chosen(step.body, batched), chosen(step.otherwise, batched))
            case Loop():
                allowed = all(config.for_kernel(kernel.name).graphs for kernel in _kernels(step))
                return replace(step, body=chosen(step.body, allowed))
        return step

    return replace(plan, host=chosen(plan.host, None))


def is_batched(loop: Loop) -> bool:
    choices = [kernel.choices.get("graphs") for kernel in _kernels(loop)]
    return bool(choices) and all(choices)


def _kernels(loop: Loop) -> list[Kernel]:
    return [step for step in walk_steps(loop.body) if isinstance(step, Kernel)]
