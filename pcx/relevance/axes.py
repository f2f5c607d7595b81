"""Following channels through a forward pass, however it reshapes and permutes them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import Node

CHANNELS = -1  # the origin of what a layer has made; any other origin is an axis of the input

_RECURRENT = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})
_CELLS = frozenset(f"{name}_cell" for name in _RECURRENT)
RECURRENT_LAYERS = _RECURRENT | _CELLS
_EMBEDDINGS = frozenset({"embedding", "embedding_bag"})
_RESHAPES = frozenset(
    {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"}
)
_REDUCTIONS = frozenset({"mean", "sum", "max", "min", "amax", "amin", "median", "std", "var"})
_REORDERINGS = frozenset({"getitem", "index_select", "gather", "take_along_dim", "roll", "sort"})
_PRODUCTS = frozenset({"matmul", "mm", "bmm"})
_BROADCASTS = frozenset({"add", "sub", "rsub", "mul", "div", "truediv", "where"})


class Piece(NamedTuple):
    """Along `axis`, a channel holds for `step` entries, and `size` channels take turns."""

    origin: int
    axis: int
    step: int
    size: int

    def fills(self, tensor: Tensor) -> bool:
        return self.size == tensor.shape[self.axis]


class Layout(NamedTuple):
    """Where a tensor's channels lie. Reshaping may split them into pieces, or merge them."""

    pieces: tuple[Piece, ...] = ()
    is_raw: bool = False  # no layer has worked on it yet

    @classmethod
    def of_input(cls, x: Tensor) -> "Layout":
        axes = [axis for axis in range(1, x.ndim) if x.shape[axis] > 1]
        return cls(tuple(Piece(axis, axis, 1, x.shape[axis]) for axis in axes), is_raw=True)

    @classmethod
    def of_channels(cls, x: Tensor, *axes: int) -> "Layout":
        return cls(tuple(Piece(CHANNELS, axis % x.ndim, 1, x.shape[axis]) for axis in axes))

    def axes(self, tensor: Tensor, origin: int | None = CHANNELS) -> list[int]:
        """List the axes that hold the channels, if they hold nothing else."""
        pieces = [piece for piece in self.pieces if piece.origin == origin]
        are_whole = all(piece.fills(tensor) for piece in pieces)
        return sorted(piece.axis for piece in pieces) if are_whole else []


class Operation(NamedTuple):
    """A call of a torch function, with the layout of each argument that depends on the input."""

    name: str
    argument: Callable[..., Any]  # takes a position, a name and a default
    sources: list[tuple[Tensor, Layout]]


class AxisTracer:
    """Gives each tensor of one pass its layout, and notes what the layers read."""

    def __init__(self) -> None:
        self.layer_nodes: list[Node] = []
        self.recurrent_nodes: list[Node] = []
        self._layers_run = 0
        self._first_read: tuple[Layout, int] | None = None

    def follow(self, operation: Operation, outputs: list[Tensor], layers_run: int) -> list[Layout]:
        """Find the layout of each output. `layers_run` counts this operation if it is a layer."""
        name, is_layer = operation.name, layers_run > self._layers_run
        self._layers_run = layers_run
        nodes = [output.grad_fn for output in outputs if output.grad_fn is not None]
        source, layout = max(operation.sources, key=_how_telling)
        if name in RECURRENT_LAYERS:
            self.recurrent_nodes += nodes
            self._note_read(*operation.sources[0], -1)
            return [_recurrent(name, place, output) for place, output in enumerate(outputs)]
        if is_layer:
            self.layer_nodes += nodes
            return [self._after_layer(operation, source, layout, output) for output in outputs]
        if name in _EMBEDDINGS or name == "multi_head_attention_forward":
            return [Layout.of_channels(outputs[0], -1), *[Layout()] * len(outputs[1:])]
        return [_moved(operation, source, layout, output) for output in outputs]

    def input_axis(self, x: Tensor) -> int | None:
        """Find the channel axis of the input: the one that the first layer takes as channels."""
        if x.ndim < 3:
            return None
        if self._first_read is not None:
            layout, axis = self._first_read
            read = {p.origin for p in layout.pieces if p.axis == axis}
            split = {p.origin for p in layout.pieces if p.axis != axis}
            whole = read - split
            if len(whole) == 1:
                channels = whole.pop()
                # A model may read an image's rows as features; they are still drawn as rows.
                is_image = x.ndim == 4 and x.shape[1] in (1, 3) and x.shape[channels] > 4
                return 1 if is_image else channels
            if split >= {axis for axis in range(1, x.ndim) if x.shape[axis] > 1}:
                return next((axis for axis in range(1, x.ndim) if x.shape[axis] == 1), None)
        return _colour_axis(x)

    def _after_layer(
        self, operation: Operation, source: Tensor, layout: Layout, output: Tensor
    ) -> Layout:
        name = operation.name
        read, made = _layer_axes(operation, source, output)
        # A matrix that mixes positions, such as a graph's adjacency, leaves the channels alone.
        channel_axes = {piece.axis for piece in layout.pieces if not layout.is_raw}
        mixes_positions = bool(channel_axes) and (read or 0) % source.ndim not in channel_axes
        if name == "einsum" and (mixes_positions or not made):
            return _moved(operation, source, layout, output)
        if name in {*_PRODUCTS, "rmatmul"} and mixes_positions and output.ndim == source.ndim:
            return layout
        self._note_read(source, layout, read)
        return Layout.of_channels(output, *made)

    def _note_read(self, source: Tensor, layout: Layout, axis: int | None) -> None:
        if self._first_read is None and layout.is_raw and layout.pieces and axis is not None:
            self._first_read = layout, axis % source.ndim


def _colour_axis(x: Tensor) -> int | None:
    """For a model that flattens its input, only a colour's length tells it from a position."""
    places = [1, x.ndim - 1, 2] if x.ndim > 3 else [1, 2]
    for lengths in ((1, 3), (2, 4)):
        for axis in places:
            if x.shape[axis] in lengths:
                return axis
    return 1 if x.ndim > 3 else None


def _how_telling(source: tuple[Tensor, Layout]) -> tuple[int, ...]:
    tensor, layout = source
    return not layout.is_raw, bool(layout.pieces), tensor.numel()


def _recurrent(name: str, place: int, output: Tensor) -> Layout:
    """A final state has a row of units for each layer and direction."""
    is_stacked = name in _RECURRENT and place > 0 and len(output) > 1
    return Layout.of_channels(output, 0, -1) if is_stacked else Layout.of_channels(output, -1)


def _layer_axes(
    operation: Operation, source: Tensor, output: Tensor
) -> tuple[int | None, list[int]]:
    """Find the axis that a layer reads as channels, and those that hold the channels it makes."""
    name = operation.name
    if name.startswith("conv"):
        return 1, [1]
    if name == "einsum":
        letters = _einsum_letters(operation, source, output)
        if letters is None:
            return None, []
        before, after = letters
        read = [axis for axis, letter in enumerate(before) if letter not in after]
        made = [axis for axis, letter in enumerate(after) if letter not in before]
        return (read[0] if len(read) == 1 else None), made
    weight_is_first = name in _PRODUCTS and operation.argument(0, "input") is not source
    if (weight_is_first or name == "rmatmul") and output.ndim > 1:
        return -2, [-2]
    return (-1, [-1]) if output.ndim else (None, [])


def _einsum_letters(
    operation: Operation, source: Tensor, output: Tensor
) -> tuple[list[str], list[str]] | None:
    """Name each axis of `source` and of the output, if the equation spells both out."""
    equation = operation.argument(0, "equation")
    if not isinstance(equation, str) or "->" not in equation:
        return None
    left, right = equation.replace(" ", "").split("->")
    for place, term in enumerate(left.split(","), 1):
        if operation.argument(place, "") is source:
            return _spelled(term, source.ndim), _spelled(right, output.ndim)
    return None


def _spelled(term: str, ndim: int) -> list[str]:
    before, _, after = term.partition("...")
    hidden = ndim - len(before) - len(after)
    return [*before, *map(str, range(hidden, 0, -1)), *after]


def _moved(operation: Operation, source: Tensor, layout: Layout, output: Tensor) -> Layout:
    """Find the layout after an operation that is no layer."""
    name = operation.name
    if output is source and (name in _RESHAPES or name in ("transpose", "t")):
        return layout._replace(pieces=())  # in place, so the earlier shape is gone
    if name in _RESHAPES and source.shape != output.shape:
        return layout._replace(pieces=_reshaped(layout.pieces, source.shape, output.shape))
    if name in _PRODUCTS or name == "scaled_dot_product_attention":
        source, layout = _values_of(operation)
    pieces, keeps_order = [], name not in _REORDERINGS or _is_view(source, output)
    for piece in layout.pieces:
        axis = _new_axis(operation, source, piece.axis, output)
        if axis is None:
            continue
        if piece.fills(source):  # a selection of channels is still channels
            pieces.append(piece._replace(axis=axis, size=output.shape[axis]))
        elif output.shape[axis] == source.shape[piece.axis] and keeps_order:
            pieces.append(piece._replace(axis=axis))
    return layout._replace(pieces=tuple(pieces))


def _values_of(operation: Operation) -> tuple[Tensor, Layout]:
    """In a product of activations, the columns of the last factor stay; its rows are summed."""
    source, layout = operation.sources[:3][-1]  # attention takes a mask after its values
    kept = tuple(piece for piece in layout.pieces if piece.axis != source.ndim - 2)
    return source, layout._replace(pieces=kept)


def _is_view(source: Tensor, output: Tensor) -> bool:
    return output.untyped_storage().data_ptr() == source.untyped_storage().data_ptr()


def _new_axis(operation: Operation, source: Tensor, axis: int, output: Tensor) -> int | None:
    """Find where an axis of `source` has gone, or None if it is gone or nothing tells."""
    name, added = operation.name, output.ndim - source.ndim
    if _is_view(source, output):
        if (output.shape, output.stride()) == (source.shape, source.stride()):
            return axis
        if source.shape[axis] == 1:
            return None
        long = [dim for dim in range(output.ndim) if output.shape[dim] > 1]
        same_stride = [dim for dim in long if output.stride(dim) == source.stride(axis)]
        if len(same_stride) == 1:
            return same_stride[0]
        return axis if name == "getitem" and not added else None
    if name == "einsum":
        letters = _einsum_letters(operation, source, output)
        if letters is None or letters[0][axis] not in letters[1]:
            return None
        return letters[1].index(letters[0][axis])
    if not added or (added > 0 and name in _BROADCASTS | _PRODUCTS | {"repeat"}):
        return axis + added
    dims = operation.argument(1, "dim", 0 if name == "stack" else None)
    if name == "stack" and isinstance(dims, int):
        return axis + 1 if dims % output.ndim <= axis else axis
    if name in _REDUCTIONS and isinstance(dims, int | Sequence):
        reduced = {dim % source.ndim for dim in ([dims] if isinstance(dims, int) else dims)}
        kept = [dim for dim in range(source.ndim) if dim not in reduced]
        return kept.index(axis) if axis in kept and len(kept) == output.ndim else None
    size = source.shape[axis]
    is_unique = source.shape.count(size) == output.shape.count(size) == 1
    return output.shape.index(size) if is_unique else None


def _reshaped(
    pieces: Sequence[Piece], before: Sequence[int], after: Sequence[int]
) -> tuple[Piece, ...]:
    """Reshaping keeps the flat order, in which each piece covers a range of strides."""
    ranges: list[tuple[int, int, int]] = []
    for piece in sorted(pieces, key=lambda piece: (-piece.axis, piece.step)):
        low = piece.step * math.prod(before[piece.axis + 1 :])
        high = low * piece.size
        if ranges and ranges[-1][0] == piece.origin and ranges[-1][2] == low:
            low = ranges.pop()[1]
        ranges.append((piece.origin, low, high))
    found, torn = [], set()
    for origin, low, high in ranges:
        for axis, length in enumerate(after):
            stride = math.prod(after[axis + 1 :])
            start, stop = max(low, stride), min(high, stride * length)
            if start >= stop:
                continue
            if start % stride or start % low or stop % start or stride * length % stop:
                torn.add(origin)
            found.append(Piece(origin, axis, start // stride, stop // start))
    return tuple(piece for piece in found if piece.origin not in torn)
