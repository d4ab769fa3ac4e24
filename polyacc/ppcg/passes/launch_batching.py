"""Which host loops hand their launches to the GPU in batches, so that a batch that recurs can become a graph."""

from dataclasses import replace

from ...abi.settings import Config
from ..plan.nodes import Kernel, Loop, Plan, Surroundings, kernels_in, map_launches


def batch_launches(plan: Plan, config: Config) -> Plan:
    """Record the choice in each kernel of a host loop. A loop is batched only if all its kernels allow it."""

    def choose(kernel: Kernel, around: Surroundings) -> Kernel:
        if not around.loops:
            return kernel
        batched = all(config.for_kernel(each.name).graphs for each in kernels_in(around.loops[-1].body))
        return replace(kernel, choices={**kernel.choices, "graphs": batched})

    return replace(plan, host=map_launches(plan.host, choose))


def is_batched(loop: Loop) -> bool:
    choices = [kernel.choices.get("graphs") for kernel in kernels_in(loop.body)]
    return bool(choices) and all(choices)
