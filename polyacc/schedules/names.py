"""Finding loops, blocks and arrays by name, and naming new ones."""

from __future__ import annotations

import itertools
import keyword
from collections.abc import Collection, Iterable, Sequence

from ..errors import ScheduleError
from ..scop.model import arrays_of
from .tree import Block, For, Node, Tree, blocks, loops, walk


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names) or "none"


def stem(name: str) -> str:
    """A loop's name without what tells it from its namesakes."""
    return name.partition(".")[0]


def unused(wanted: str, taken: Collection[str]) -> str:
    return next(name for k in itertools.count() if (name := f"{wanted}_{k}" if k else wanted) not in taken)


def claim(wanted: str, taken: set[str]) -> str:
    """An unused name, which is taken from now on."""
    name = unused(wanted, taken)
    taken.add(name)
    return name


def loop_names(tree: Tree, freed: Collection[For] = ()) -> set[str]:
    return {name for loop in loops(*tree.body) if loop not in freed for name in (loop.name, stem(loop.name))}


def block_names(tree: Tree) -> set[str]:
    return {each.name for block in blocks(*tree.body) for each in (block, *block.inits)}


def new_names(tree: Tree, given: Sequence[str] | None, defaults: Sequence[str], freed: Collection[For]) -> list[str]:
    """The names for the loops that take the place of `freed`."""
    taken = loop_names(tree, freed)
    if given is not None and len(given) != len(defaults):
        raise ScheduleError(f"`into` needs {len(defaults)} names, such as {tuple(defaults)}")
    names: list[str] = []
    for name in defaults if given is None else given:
        name = unused(name, {*taken, *names}) if given is None else name
        if not name.isidentifier() or keyword.iskeyword(name):
            raise ScheduleError(f"{name!r} cannot name a loop, as it cannot name a variable")
        if name in taken or name in names:
            raise ScheduleError(f"there is a loop `{name}` already")
        names.append(name)
    return names


def find_loop(tree: Tree, name: str) -> For:
    everything = loops(*tree.body)
    found = [loop for loop in everything if loop.name == name] or [k for k in everything if stem(k.name) == name]
    if len(found) == 1:
        return found[0]
    if found:
        each = (f"`{loop.name}` (line {loop.line}, around {listed(b.name for b in blocks(loop))})" for loop in found)
        raise ScheduleError(
            f"`{name}` is ambiguous: it may be {' or '.join(each)}. Use one of these names, "
            "or a handle from `get_block(...).loops`"
        )
    gone = " any more, as an earlier step replaced it" * (stem(name) in tree.labels.values() and stem(name) == name)
    raise ScheduleError(f"there is no loop `{name}`{gone}. The loops are {listed(loop.name for loop in everything)}")


def find_block(tree: Tree, name: str) -> Block:
    everything = blocks(*tree.body)
    for block in everything:
        if block.name == name:
            return block
        for init in (init for init in block.inits if init.name == name):
            at = next((loop.name for loop in tree.path(block) if loop.variable not in init.counters), "...")
            raise ScheduleError(
                f"`{name}` is not a block yet: the initialisation is still part of `{block.name}`, and moves with it. "
                f'`decompose_reduction("{block.name}", at="{at}")` frees it'
            )
    raise ScheduleError(f"there is no block `{name}`. The blocks are {listed(block.name for block in everything)}")


def find_node(tree: Tree, name: str) -> Node:
    if name in block_names(tree):
        return find_block(tree, name)
    if name in loop_names(tree):
        return find_loop(tree, name)
    names = (node.name for node, _ in walk(tree.body))
    raise ScheduleError(f"there is no block or loop `{name}`. There are {listed(names)}")


def find_array(tree: Tree, name: str, loop: For) -> str:
    used = arrays_of(block.statement for block in blocks(loop))
    for array in used:
        if name in (tree.array_name(array), *tree.scop.arrays[array].aliases):
            return array
    raise ScheduleError(f"loop `{loop.name}` uses no array `{name}`. It uses {listed(map(tree.array_name, used))}")
