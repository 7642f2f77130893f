"""Compute ahead of time what depends only on frozen weights.

    before                          after
    a = sub(@w, @w)
    b = sub(a, @w)
    c = to(b, float32)
    d = mul(x, c)                   d = mul(x, @c)

A weight is frozen if the graph does not write to it. If someone else does, `frozen` computes c again.
"""

from torch import Tensor, fx

from ..effects import Effects, tensors_in
from ..frozen import freeze
from ..rewrite import erase_unused

_FREE_BYTES = 2**20  # a result may be this large, or twice its operands: more would trade too much memory for time


def fold_constants(graph: fx.Graph) -> None:
    """Only the last constant of each chain is kept."""
    effects, constants = Effects(graph), dict[fx.Node, None]()
    for node in graph.nodes:
        if is_frozen(node, effects) or (
            effects.is_a_value(node) and all(x in constants for x in node.all_input_nodes) and _is_worth_keeping(node)
        ):
            constants[node] = None
    last = [node for node in constants if node.op != "placeholder" and any(x not in constants for x in node.users)]
    for node in reversed(last):
        if isinstance(node.meta["val"], Tensor):
            freeze(node)
    erase_unused(*(node for node in graph.nodes if node in constants))


def is_frozen(node: fx.Node, effects: Effects) -> bool:
    """Whether it is a weight that the graph leaves as it is."""
    return "weight" in node.meta and effects.is_steady(node)


def _is_worth_keeping(node: fx.Node) -> bool:
    results = tensors_in(node.meta["val"])
    if not results or not all(type(size) is int for x in results for size in x.shape):
        return False  # a number, or a tensor whose size depends on values
    made = sum(x.numel() * x.itemsize for x, place in zip(results, node.meta["shares"], strict=True) if place is None)
    read = sum(x.numel() * x.itemsize for source in node.all_input_nodes for x in tensors_in(source.meta["val"]))
    return made <= max(_FREE_BYTES, 2 * read)
