"""Other tools' nested trees as a table of paths."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from pcx.casebased.models.prototree import MAX_DEPTH
from pcx.casebased.parts.tree import END


def tree_state(root: Any, read: Callable[[Any], Any]) -> dict[str, Tensor]:
    """`read` gives a leaf's vector, or a branch's prototype and its absent and present child."""
    paths, leaves = [], []
    waiting: list[tuple[Any, list[int]]] = [(root, [])]
    while waiting:
        node, path = waiting.pop()
        if len(path) > MAX_DEPTH:
            raise ValueError(f"the tree is deeper than {MAX_DEPTH}")
        found = read(node)
        if isinstance(found, Tensor):
            paths.append(torch.tensor(path, dtype=torch.long))
            leaves.append(found.flatten())
        else:
            prototype, absent, present = found
            waiting += [(present, [*path, 2 * prototype + 1]), (absent, [*path, 2 * prototype])]
    return {
        "head.paths": pad_sequence(paths, batch_first=True, padding_value=END),
        "head.leaves": torch.stack(leaves),
    }
