"""Which tensors of a pass carry all of its relevance."""

from collections.abc import Collection, Iterable, Sequence

from torch.autograd.graph import Node

from pcx.relevance import graph


class Paths:
    """The paths from the logits down to all inputs."""

    def __init__(self, top: Node | None) -> None:
        self._top = top
        self.reached = graph.below(top) if top else {}
        # Weights take no gradient, so every path ends at an input or at its embedding.
        self._ends = {node for node, sources in self.reached.items() if not sources}
        crossed = [graph.on_every_path(top, end) for end in self._ends if top]
        self.always_crossed: set[Node] = set.intersection(*crossed) if crossed else set()

    def beneath(self, nodes: Iterable[Node]) -> set[Node]:
        """Find all nodes that any of these hands relevance on to."""
        found: set[Node] = set()
        waiting = [source for node in nodes for source in self.reached.get(node, [])]
        while waiting:
            node = waiting.pop()
            if node not in found:
                found.add(node)
                waiting += self.reached[node]
        return found

    def parallel_cut(self, nodes: Sequence[Node]) -> set[Node]:
        """Choose nodes of which every path crosses exactly one; later ones are preferred.

        The result is empty if there are none.
        """
        cut = set(nodes)
        if not self._is_cut(cut):
            return set()
        for node in nodes:
            if self._is_cut(cut - {node}):
                cut.discard(node)
        return set() if cut & self.beneath(cut) else cut

    def _is_cut(self, nodes: Collection[Node]) -> bool:
        assert self._top is not None
        above = graph.below(self._top, stop_at=nodes)
        return all(end in nodes for end in self._ends if end in above)
