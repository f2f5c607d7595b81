"""Questions about a finished forward pass, answered from its autograd graph."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from functools import cache
from graphlib import TopologicalSorter
from typing import Any

from torch.autograd.graph import Node

from pcx.errors import UnsupportedOperationError
from pcx.relevance.operations import TRUSTED_NODES, plain_name

# For these, input times gradient sums to the output: their gradient is the epsilon rule.
_LINEAR = re.compile(
    r"redirect|accumulategrad|alias|clone|copy|copyslices|tocopy|asstrided|(unsafe)?view"
    r"|reshapealias|t|transpose|permute|(un)?squeeze|expand|repeat|select|slice|unbind|flip|roll"
    r"|(unsafe)?split(withsizes)?|cat|stack|(unsafe)?index(select|put|putimpl|add|copy|fill)?"
    r"|gather|scatter(add)?|masked(fill|select|scatter)|where|tri[lu]|diagonal|unfold|im2col|col2im"
    r"|pixel(un)?shuffle|channelshuffle|constantpadnd|(reflection|replication)pad\dd|upsample\w+"
    r"|add|r?sub|neg|sum|mean|cumsum|(adaptive)?(avg|max)pool\dd(withindices)?|maxunpool\dd"
    r"|a?max|a?min|maximum|minimum|median|topk|sort|abs|relu|leakyrelu|prelu(kernel)?"
    r"|rreluwithnoise|(native|cudnn|miopen)batchnorm(legit(notraining)?)?|embedding|zero|fill"
    # These are not linear, but they scale with their input, which is enough.
    r"|(linalgvector)?norm|(c|p|euclidean)?dist|hypot"
)
# Linear as long as only one of their arguments takes relevance.
_BILINEAR = re.compile(
    r"mul|div|b?mm|mv|dot|addmm|baddbmm|linear|matmul|(mps|mkldnn)?convolution\w*|scaleddotproduct\w+"
    r"|(cudnn)?gridsampler(\dd)?"
)


class RecurrentLayerError(UnsupportedOperationError):
    """Relevance would pass through a recurrent layer."""


def mark_recurrent(nodes: Iterable[Any]) -> None:
    """Note a recurrent layer's outputs. Autograd shows only the steps that it consists of."""
    for node in filter(None, nodes):
        node.metadata["recurrent"] = True


def _is_recurrent(node: Any) -> bool:
    return "recurrent" in node.metadata


@cache
def _operation(node_name: str) -> str:
    return re.sub(r"Backward(s|\d*)$", "", node_name.rpartition("::")[2])


def _sources(node: Node) -> list[Node]:
    edges = node.next_functions
    if _operation(node.name()) == "Copy":  # the overwritten value gets nothing
        edges = edges[1:]
    return [source for source, _ in edges if source is not None]


def below(top: Node, stop_at: Collection[Node] = ()) -> dict[Node, list[Node]]:
    """Map each node that relevance reaches from `top` to the nodes that it sends relevance to."""
    graph: dict[Node, list[Node]] = {}
    waiting = [top]
    while waiting:
        node = waiting.pop()
        if node not in graph:
            graph[node] = [] if node in stop_at else _sources(node)
            waiting += graph[node]
    return graph


def on_every_path(top: Node, bottom: Node) -> set[Node]:
    """Find the nodes that no path from `top` to `bottom` bypasses, by counting paths."""
    graph = below(top)
    order = list(TopologicalSorter(graph).static_order())
    paths_to_bottom = Counter({bottom: 1})
    paths_from_top = Counter({top: 1})
    for node in order:
        paths_to_bottom[node] += sum(paths_to_bottom[source] for source in graph[node])
    for node in reversed(order):
        for source in graph[node]:
            paths_from_top[source] += paths_from_top[node]
    total = paths_to_bottom[top]
    if total == 0:
        return set()
    return {node for node in order if paths_from_top[node] * paths_to_bottom[node] == total}


def lacks_rule(node: Any) -> bool:
    name = plain_name(_operation(node.name()))
    if name in TRUSTED_NODES or _LINEAR.fullmatch(name) or "shared" in node.metadata:
        return False
    if not _BILINEAR.fullmatch(name):
        return True
    tracked = [source is not None for source, _ in node.next_functions]
    if name == "div" or "gridsampler" in name:
        return any(tracked[1:])
    if name.startswith("scaleddotproduct"):
        return any(tracked[:2])
    factors = tracked[1:] if name in ("addmm", "baddbmm") else tracked[:2]
    return sum(factors) > 1


def require_rules(top: Node) -> None:
    """Refuse a pass whose relevance would go through an operation as a plain gradient."""
    nodes = below(top)
    for node in nodes:
        if lacks_rule(node):
            if any(map(_is_recurrent, nodes)):
                raise RecurrentLayerError(
                    "Relevance reaches a recurrent layer (LSTM, GRU or RNN), which has no rule. "
                    "Choose its output or a layer after it, as pcx.check lists them. There are no "
                    "heatmaps through it."
                )
            written = _operation(node.name())
            name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", written).lower()
            raise UnsupportedOperationError(
                f"Relevance reaches the operation '{name}' ({node.name()}), which has no rule. "
                f"If it acts on each element alone, call pcx.register_rule('{name}', 'pass'), or "
                "pcx.register_rule(TheModuleClass, 'pass') for a whole module. If it is linear, "
                f"call pcx.register_rule('{name}', 'linear'). Otherwise choose a layer after it."
            )
