"""Tensors computed from weights ahead of time, and computed again when a weight is written."""

import weakref
from collections.abc import Hashable
from typing import Any

from torch import fx

from .inputs import ambient
from .program import Program
from .rewrite import erase_unused
from .writes import Writes

_folded: weakref.WeakValueDictionary[Any, "Folded"] = weakref.WeakValueDictionary()


class Folded:
    """The result of a program that reads only weights. It keeps its address, since CUDA graphs hold that."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph, self._program = graph, Program(graph)
        (self.value,) = self._program()
        weights = [node.meta["weight"] for node in graph.find_nodes(op="placeholder")]
        is_view = any(self.value.untyped_storage() is w.untyped_storage() for w in weights)
        self.weights = [] if is_view else weights
        self.bytes = 0 if is_view else self.value.untyped_storage().nbytes()
        self._writes = Writes(self.weights)
        self.stale = False

    def refresh(self) -> bool:
        """Compute it again if a weight has been written, and say whether it was."""
        self.stale |= self._writes.happened()
        if not (self.stale and self.weights):
            return False
        self.value.untyped_storage().copy_(self._program()[0].untyped_storage())
        self._writes.happened()  # an op may have asked leave to write to what it only read
        self.stale = False
        return True


class Frozen:
    """All the folded tensors of one graph."""

    def __init__(self, graph: fx.Graph) -> None:
        self.folded = [node.meta["folded"] for node in graph.find_nodes(op="placeholder") if "folded" in node.meta]
        self._writes = Writes(w for folded in self.folded for w in folded.weights)
        self._settled = False  # another capture may have folded one of them, before a write

    def doubt(self) -> None:
        """Have the next `refresh` compute them all, under the autocast of its call."""
        self._settled = False
        for folded in self.folded:
            folded.stale = True

    def refresh(self) -> bool:
        """Bring them up to date, and say whether any was not."""
        if not self._writes.happened() and self._settled:
            return False
        self._settled = False
        stale = [folded.refresh() for folded in self.folded]
        self._settled = True
        return any(stale)


def freeze(node: fx.Node) -> fx.Node:
    """Replace a node that depends only on weights by a new weight. Captures share those that are computed alike."""
    graph = _recipe(node)
    key = (ambient(), *map(_key, graph.nodes))
    if (folded := _folded.get(key)) is None:
        folded = _folded[key] = Folded(graph)
    with node.graph.inserting_before(next(iter(node.graph.nodes))):
        weight = node.graph.placeholder(f"folded_{node.name}")
    weight.meta = {"name": node.meta["name"], "val": node.meta["val"], "weight": folded.value, "folded": folded}
    node.replace_all_uses_with(weight)
    erase_unused(node)
    return weight


def _recipe(node: fx.Node) -> fx.Graph:
    """The ops that lead to a node from the model's own weights, through any that have been folded before."""
    ancestors, stack = set(), [node]
    while stack:
        if (x := stack.pop()) not in ancestors:
            ancestors.add(x)
            stack += x.all_input_nodes
    graph, new = fx.Graph(), dict[fx.Node, Any]()
    for x in sorted(ancestors):
        if "folded" in x.meta:
            (new[x],) = graph.graph_copy(x.meta["folded"].graph, {})  # type: ignore[misc]
        elif "weight" in x.meta:
            new[x] = graph.placeholder("weight")
            alias = x.meta.setdefault("alias", x.meta["weight"].detach())  # safe from an assignment to `.data`
            new[x].meta = x.meta | {"weight": alias}
        else:
            new[x] = graph.create_node("call_function", x.target, *fx.map_arg((x.args, x.kwargs), new.get))  # type: ignore[misc]
            new[x].meta = x.meta
    graph.output((new[node],))
    return graph


def _key(node: fx.Node) -> Hashable:
    if node.op == "placeholder":
        w = node.meta["weight"]
        return id(w.untyped_storage()), w.storage_offset(), w.shape, w.stride(), w.dtype, w.is_conj(), w.is_neg()
    return node.target, repr((node.args, node.kwargs)), node.meta.get("autocast")
