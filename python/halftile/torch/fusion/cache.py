"""A decoder's cache grows in place.

A model joins the old keys and the new, and keeps the result. Here that is a view with room after
it, so the next call writes only its own keys. Only a tensor that ends where the writing stopped is
extended. So a cache may be kept, copied, cropped or reused, though its steps share memory.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ... import _attention
from ..tracing import views
from ..tracing.graph import Graph, Node, current
from ..tracing.layers import PRODUCTS, suits_kernels

END = "_halftile_end"  # the attribute of a storage that says where the writing stopped
LEAST_ROOM = 64


def extend(old: Tensor, new: Tensor, added: int) -> Tensor:
    """`torch.cat([old, new], 2)`, where `new` has `added` tokens."""
    batch, heads, count, size = old.shape
    total, start, strides = count + added, old.storage_offset(), old.stride()
    notes = old.untyped_storage().__dict__
    # Of two threads that extend one tensor, only one finds the note.
    is_last = notes.pop(END, None) == (batch, heads, size, strides, start + count * size)
    if not is_last or start + total * size > strides[1]:
        room = old.new_empty((batch, heads, total + max(total // 4, LEAST_ROOM), size))
        room[:, :, :count] = old
        room[:, :, total:] = 0  # torch.save writes a whole storage, so it must hold no old memory
        old, start, strides, notes = room, 0, room.stride(), room.untyped_storage().__dict__
    whole = old.as_strided((batch, heads, total, size), strides)
    _attention.append_kv(whole, None, new, None)
    notes[END] = batch, heads, size, strides, start + total * size
    return whole


def extend_caches(graph: Graph) -> None:
    kept = set()
    for result in map(current, graph.results):
        while type(result) is Node and result.op in (views.sliced, Tensor.narrow):  # a window
            result = current(result.args[0])
        kept.add(result)

    read = set()  # by attention, through any views
    for node in reversed(graph.nodes()):
        if node.op in PRODUCTS or (
            node in read and node.op in (*views.TRUE_VIEWS, Tensor.reshape, Tensor.to)
        ):
            read.update(node.inputs)
    kept &= read

    def rule(node: Node) -> Node | None:
        if node.op is not torch.cat or node not in kept or node.rank != 4 or node.args[1] != 2:
            return None
        old, *new = node.args[0]
        if len(new) != 1 or old.op is not None or old.is_constant or not suits_kernels(node):
            return None
        return Node(extend, old, new[0], new[0].shape[2], dtype=node.dtype, shape=node.shape)

    graph.rewrite(rule)
