"""The order in which patterns are looked for, and what they found, in words."""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from typing import TYPE_CHECKING

from torch import nn

from ... import _attention, _elementwise, _products
from ..._products import Packed
from ..tracing.arguments import Arguments
from ..tracing.graph import Graph, Node
from .activations import find_activations
from .attention import find_attention, trim_attention
from .cache import extend, extend_caches
from .constants import fold_constants
from .epilogues import find_epilogue
from .norms import find_norm
from .packing import pack_weights
from .padding import attend_unpadded, skip_padding
from .residuals import widen_residuals
from .rope import find_rope
from .simplify import simplify

if TYPE_CHECKING:
    from ..frozen.unit import Frozen

WORDS: dict[object, str] = {
    _products.linear: "linear",
    _products.conv2d: "convolution",
    _products.matmul: "products",
    _attention.attention: "attention",
    attend_unpadded: "attention",
    _elementwise.layer_norm: "norm",
    _elementwise.rms_norm: "norm",
    _elementwise.rope: "with rope",
    extend: "with its cache in place",
}
OPTIONS = {"output_scale": "scale", "add": "residual", "activation": "activation", "gate": "gate"}


def fuse(
    graph: Graph, arguments: Arguments, frozen: Frozen, may_speculate: bool
) -> dict[nn.Module, set[str]]:
    """Says what the kernels do for each module."""
    simplify(graph)
    find_activations(graph)
    graph.rewrite(
        find_norm, partial(find_rope, graph, may_speculate), partial(find_attention, graph)
    )
    graph.rewrite(trim_attention, find_epilogue)
    extend_caches(graph)
    simplify(graph)
    pack_weights(graph, frozen.math)
    widen_residuals(graph)
    if frozen.skip_padding and arguments.padded:
        skip_padding(graph, *arguments.padded)
    fold_constants(graph)
    simplify(graph)
    words: dict[nn.Module, set[str]] = defaultdict(set)
    for node in graph.nodes():
        if node.op in WORDS and node.modules:
            _describe(node, words)
        elif node.name.endswith("grouped_mm") and node.modules:  # as `accelerate` runs it
            words[node.modules[-1]].add("experts")
    return words


def _describe(node: Node, words: dict[nn.Module, set[str]]) -> None:
    own = {WORDS[node.op]}
    own |= {f"with {word}" for option, word in OPTIONS.items() if node.options.get(option)}
    own |= {"with no padding"} if node.op is attend_unpadded else set()
    own |= {"packed" for each in node.inputs if isinstance(each.value, Packed)}
    words[node.modules[-1]] |= own
    for other in node.absorbed:
        if other.op is node.op:
            words[other.modules[-1]] |= own | (set() if "with gate" in own else {"joined"})
        elif other.name == "batch_norm":
            words[other.modules[-1]].add("folded")
