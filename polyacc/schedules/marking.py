"""The steps that say how a loop runs, and leave its shape as it is."""

from __future__ import annotations

from dataclasses import replace

from ..errors import ScheduleError
from .names import find_array, find_loop, listed
from .tree import BLOCK_AXES, THREAD_AXES, Cache, Tree

_MEMORIES = ("local", "shared")


def _marked(tree: Tree, name: str, mode: str) -> Tree:
    loop = find_loop(tree, name)
    if loop.mode not in ("", mode):
        raise ScheduleError(f"`{loop.name}` is marked `{loop.mode}` already. Split it, and mark each part")
    return tree.replaced(loop, replace(loop, mode=mode))


def unroll(tree: Tree, loop: str) -> Tree:
    return _marked(tree, loop, "unroll")


def vectorize(tree: Tree, loop: str) -> Tree:
    return _marked(tree, loop, "vectorize")


def parallel(tree: Tree, loop: str) -> Tree:
    return _marked(tree, loop, "parallel")


def bind(tree: Tree, loop: str, axis: str) -> Tree:
    if axis not in BLOCK_AXES + THREAD_AXES:
        raise ScheduleError(f"there is no axis `{axis}`. The axes are {listed(BLOCK_AXES + THREAD_AXES)}")
    return _marked(tree, loop, axis)


def _cached(tree: Tree, name: str, at: str, memory: str, writes: bool) -> Tree:
    loop = find_loop(tree, at)
    array = find_array(tree, name, loop)
    if memory not in _MEMORIES:
        raise ScheduleError(f"there is no memory `{memory}`. The choices are {listed(_MEMORIES)}")
    if any(cache.array == array for cache in loop.caches):
        raise ScheduleError(f"`{name}` is cached in `{loop.name}` already")
    return tree.replaced(loop, replace(loop, caches=(*loop.caches, Cache(array, memory, writes))))


def cache_read(tree: Tree, array: str, at: str, memory: str = "local") -> Tree:
    """for ko: for ki: use(A[4 * ko + ki])   ->   for ko: copy = A[4 * ko : 4 * ko + 4]; for ki: use(copy[ki])"""
    return _cached(tree, array, at, memory, writes=False)


def cache_write(tree: Tree, array: str, at: str, memory: str = "local") -> Tree:
    """for j: for k: C[j] += f(k)   ->   for j: copy = C[j]; for k: copy += f(k); C[j] = copy"""
    return _cached(tree, array, at, memory, writes=True)


def auto(tree: Tree) -> Tree:
    """What is left depends on the target, so it is done when there is one."""
    return replace(tree, automatic=True)
