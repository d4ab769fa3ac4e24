"""Order and loops of a control-flow graph, whatever its nodes are."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Generic, TypeVar

from .rejection import Unsupported

Node = TypeVar("Node", bound=Hashable)


class Flow(Generic[Node]):
    """The part of a graph that `entry` reaches."""

    def __init__(self, entry: Node, successors: Mapping[Node, Iterable[Node]]) -> None:
        self.successors = {node: list(dict.fromkeys(targets)) for node, targets in successors.items()}
        self.order = self._reverse_postorder(entry)
        """Every node before its successors, except along the edges that close loops."""
        self.rank = {node: k for k, node in enumerate(self.order)}
        self.predecessors: dict[Node, list[Node]] = {node: [] for node in self.order}
        for node in self.order:
            for target in self.successors[node]:
                self.predecessors[target].append(node)
        self.loops = {node: self._loop(node) for node in self.order if self.latches(node)}
        """The nodes of each loop, by its header."""

    def latches(self, header: Node) -> list[Node]:
        return [node for node in self.predecessors[header] if self.rank[node] >= self.rank[header]]

    def reaching(self, targets: Iterable[Node], stop: Node | None = None) -> set[Node]:
        """`targets`, and the nodes with a path to one that does not continue past `stop`."""
        found: set[Node] = set()
        todo = [node for node in targets if node in self.rank]
        while todo:
            if (node := todo.pop()) not in found:
                found.add(node)
                todo += self.predecessors[node] if node != stop else []
        return found

    def reachable(self, start: Node) -> set[Node]:
        return set(self._reverse_postorder(start))

    def _loop(self, header: Node) -> set[Node]:
        nodes = self.reaching([header, *self.latches(header)], stop=header)
        if any(self.rank[node] < self.rank[header] for node in nodes):
            raise Unsupported("a loop can be entered in its middle")
        return nodes

    def _reverse_postorder(self, entry: Node) -> list[Node]:
        seen, finished = {entry}, []
        stack = [(entry, reversed(self.successors[entry]))]
        while stack:
            for target in stack[-1][1]:
                if target not in seen:
                    seen.add(target)
                    stack.append((target, reversed(self.successors[target])))
                    break
            else:
                finished.append(stack.pop()[0])
        return finished[::-1]
