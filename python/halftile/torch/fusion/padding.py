"""Leaves out the positions that `attention_mask` hides.

A tensor `[B, ..., L, ...]` becomes `[1, ..., T, ...]`, with the sequences end to end. It stays so
through all that treats each position by itself, and through attention. Anything else gets the
layers' results padded again, with zeros.
"""

from __future__ import annotations

from functools import reduce
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _attention, _elementwise, _products
from ..tracing import views
from ..tracing.graph import Graph, Node, Shape, Source, is_tensor, map_nested
from ..tracing.kinds import is_pointwise
from ..tracing.layers import KERNELS, NORMS
from ..tracing.sizes import are_same, product, unify, value_of
from .match import is_call, is_cast


class Tokens(NamedTuple):
    is_kept: Tensor  # [B, L]
    sequences: Tensor  # [T]
    positions: Tensor  # [T]
    starts: list[int]  # B + 1


def _find_tokens(mask: Tensor) -> Tokens:
    if mask.is_floating_point() and (mask < 0).any():
        raise ValueError("an additive mask")  # so the model's own Python runs
    is_kept = mask != 0
    sequences, positions = is_kept.nonzero(as_tuple=True)
    return Tokens(is_kept, sequences, positions, [0, *is_kept.sum(1).cumsum(0).tolist()])


def _count(tokens: Tokens) -> int:
    return tokens.starts[-1]


def unpadded(x: Tensor, axis: int, tokens: Tokens) -> Tensor:
    return x.movedim(axis, 1)[tokens.sequences, tokens.positions][None].movedim(1, axis)


def padded(x: Tensor, axis: int, tokens: Tokens, filler: Tensor | None = None) -> Tensor:
    rows = x.movedim(axis, 1)[0]
    whole = rows.new_zeros((*tokens.is_kept.shape, *rows.shape[1:]))
    if filler is not None:
        whole.movedim(1, axis).copy_(filler)
    whole[tokens.sequences, tokens.positions] = rows
    return whole.movedim(1, axis)


def _masks_by_sequence(tokens: Tokens, *terms: Tensor) -> list[Tensor] | None:
    """For a mask that is the sum of `terms`. None if it hides nothing but the padding."""
    kept, (batch, length) = tokens.is_kept, tokens.is_kept.shape
    is_padding = ~(kept[:, None, :, None] & kept[:, None, None, :])

    def matters(term: Tensor) -> bool:
        is_plain = term if term.dtype is torch.bool else term == 0
        return not (is_plain.all(1, keepdim=True) | is_padding).all()

    wholes = [term.expand(batch, -1, length, length) for term in terms if matters(term)]
    if not wholes:
        return None
    places = tokens.positions.tensor_split(tokens.starts[1:-1])
    return [
        reduce(torch.add, [_square(whole[index], at) for whole in wholes])
        for index, at in enumerate(places)
    ]


def _square(mask: Tensor, places: Tensor) -> Tensor:
    first, count = int(places[0]) if len(places) else 0, len(places)
    if count and int(places[-1]) != first + count - 1:
        return mask.index_select(1, places).index_select(2, places)
    return mask[:, first : first + count, first : first + count]


def _terms(mask: Node) -> list[Node]:
    """A bias that all sequences share is far smaller than its sum with the padding."""
    is_sum = is_call(mask, "add") and mask.dtype.is_floating_point
    if is_sum and all(is_tensor(x) and x.dtype is mask.dtype for x in mask.args):
        return [term for x in mask.args for term in _terms(x)]
    if is_cast(mask) and (x := mask.args[0]).op is Tensor.expand:
        mask = views.convert(x.args[0], mask.dtype)
    return [views.with_rank(mask.args[0] if mask.op is Tensor.expand else mask, 4)]


def attend_unpadded(
    q: Tensor, k: Tensor, v: Tensor, tokens: Tokens, mask: Any, dtype: torch.dtype, **options: Any
) -> Tensor:
    whole = torch.empty((1, q.shape[2], q.shape[1], v.shape[3]), dtype=dtype).transpose(1, 2)
    q, k, v, out, starts = q[0], k[0], v[0], whole[0], tokens.starts
    if mask is None:
        _attention.attention(q, k, v, q_starts=starts, kv_starts=starts, out=out, **options)
        return whole
    lengths = [stop - start for start, stop in pairwise(starts)]
    for own_mask, *operands, own_out in zip(mask, *(x.split(lengths, 1) for x in (q, k, v, out))):
        _attention.attention(*operands, mask=own_mask, out=own_out, **options)
    return whole


class _Unpadding:
    def __init__(self, mask: Node) -> None:
        self.batch, self.length = mask.shape
        self.tokens = Node(_find_tokens, mask)
        self.count = Node(_count, self.tokens, value=value_of(product(mask.shape)))
        self.short: dict[Node, Node] = {}  # each node without its padding

    def axis_of(self, shape: Shape) -> int | None:
        """That of the positions, if it is a batch of sequences."""
        found = [axis for axis, size in enumerate(shape) if size is self.length]
        return found[0] if len(found) == 1 and found[0] and are_same(shape[0], self.batch) else None

    def shape_of(self, shape: Shape, axis: int) -> Shape:
        return views.spliced((1, *shape[1:]), axis, 1, self.count)

    def operand(self, x: Any, rank: int, axis: int) -> Any:
        """For a node of that rank, to which it broadcasts."""
        if not is_tensor(x):
            return x
        if x in self.short and x.rank == rank:
            return self.short[x]
        shape = (1,) * (rank - x.rank) + x.shape
        if shape[0] == shape[axis] == 1:
            return x
        x = views.expand(x, views.spliced((self.batch, *shape[1:]), axis, 1, self.length))
        shape = self.shape_of(x.shape, axis)
        return Node(unpadded, x, axis, self.tokens, dtype=x.dtype, shape=shape)

    def padded(self, short: Node, like: Node, axis: int, filler: Node | None = None) -> Node:
        return Node(padded, short, axis, self.tokens, filler, dtype=like.dtype, shape=like.shape)

    def whole(self, node: Node, axis: int) -> Node:
        """A kernel's result. In the padding it has only what was added, which may be a mask."""
        addend: Any = node
        while addend in self.short and addend.op in KERNELS:
            addend = None if addend.options.get("activation") else addend.options.get("add")
        return self.padded(self.short[node], node, axis, addend)

    def shortened(self, node: Node, axis: int) -> Node | None:
        """Layers and norms always lose their padding, and others if an operand has."""
        shape, x = self.shape_of(node.shape, axis), node.args[0]
        if node.op in (_products.linear, *NORMS):
            if axis == node.rank - 1:
                return None
            add = (
                {"add": self.operand(node.options["add"], node.rank, axis)}
                if "add" in node.options
                else {}
            )
            return node.like(self.operand(x, node.rank, axis), *node.args[1:], shape=shape, **add)
        if not any(each in self.short for each in node.inputs):
            return None
        if node.op is _attention.attention:
            return self._attention(node, shape) if (node.rank, axis) == (4, 2) else None
        if node.op is torch.cat and len(x) == 1:  # with an empty cache
            return self.short[x[0]]
        if node.op is Tensor.permute:
            return views.permute(self.short[x], node.args[1]) if node.args[1][0] == 0 else None
        if node.op is Tensor.reshape:
            before = x.shape[: self.axis_of(x.shape)]
            is_whole = are_same(product(before), product(node.shape[:axis]))
            return views.reshape(self.short[x], shape) if is_whole else None
        is_across = node.op in (
            Tensor.narrow,
            Tensor.select,
            views.sliced,
            torch.cat,
        ) and node.args[1] not in (0, axis)
        if is_across and node.op is not torch.cat:
            return node.like(self.short[x], *node.args[1:], shape=shape)
        if is_across or node.op in (Tensor.to, _elementwise.rope) or is_pointwise(node.name):
            args, options = map_nested(
                lambda x: self.operand(x, node.rank, axis), (node.args, node.options)
            )
            return node.like(*args, shape=shape, **options)
        return None

    def _attention(self, node: Node, shape: Shape) -> Node | None:
        if not all(x in self.short and self.axis_of(x.shape) == 2 for x in node.args):
            return None
        options = dict(node.options)
        if mask := options.pop("mask", None):
            mask = Node(_masks_by_sequence, self.tokens, *_terms(mask))
        args = *(self.short[x] for x in node.args), self.tokens, mask, node.dtype
        short = Node(attend_unpadded, *args, dtype=node.dtype, shape=shape, options=options)
        short.modules = node.modules
        return short


def skip_padding(graph: Graph, mask: Node, tokens: Node) -> None:
    """`tokens` is the argument, such as `input_ids`, whose first two axes `mask` may be for."""
    if mask.rank != 2 or [*map(value_of, mask.shape)] != [*map(value_of, tokens.shape[:2])]:
        return
    for sizes in zip(mask.shape, tokens.shape):
        unify(graph, *sizes)
    if type(mask.shape[1]) is not Node:  # nothing would tell it from other axes of that size
        return
    unpadding = _Unpadding(mask)
    changed = []
    for node in graph.nodes():
        axis = unpadding.axis_of(node.shape) if node.op and node.args else None
        if axis is not None and (short := unpadding.shortened(node, axis)) is not None:
            unpadding.short[node] = short
            # Any other operator is also there on padded operands, for a model may mask with it.
            if node.op in KERNELS:
                changed.append((node, axis))
    for index, result in enumerate(graph.results):
        is_states = is_tensor(result) and result.source is Source.PRODUCTS and result.rank == 3
        if is_states and unpadding.axis_of(result.shape) == 1 and result.dtype.is_floating_point:
            graph.results[index] = unpadding.padded(unpadding.operand(result, 3, 1), result, 1)
    for node, whole in [(node, unpadding.whole(node, axis)) for node, axis in changed]:
        node.replacement = whole
