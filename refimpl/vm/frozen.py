"""Tensors computed from weights ahead of time, and computed again when a weight is written.

A tensor's version counter would miss `w.data.mul_(2)`, and the running statistics of a batch norm. So we watch the
storage. PyTorch can mark one copy-on-write, and clears the mark when anything asks for leave to write. As there is no
other owner, nothing is ever copied. A storage that NumPy, a file or another process also holds is compared with a copy
instead, and so is a small one on the CPU.
"""

import itertools
import weakref
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor, fx

from .inputs import ambient
from .program import Program
from .rewrite import erase_unused

_is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]
_SMALL = 2**16  # bytes
_clock = itertools.count(1)


class _Watch:
    """When one storage was last found to have been written. Every VM that reads the storage shares this."""

    latest = 0  # of all storages

    def __init__(self) -> None:
        self.time = 0
        self.copy: Tensor | None = None

    def poll(self, w: Tensor) -> int:
        if self.copy is None and self.time and _is_marked(w):
            return self.time
        storage = w.untyped_storage()
        content = torch.empty(0, dtype=torch.uint8, device=w.device).set_(storage)
        if self.copy is not None and torch.equal(content, self.copy):
            return self.time
        self.copy = None if _mark(w) else content.clone()
        self.time = _Watch.latest = next(_clock)
        return self.time


def _mark(w: Tensor) -> bool:
    storage = w.untyped_storage()
    if not storage.resizable() or (w.is_cpu and (storage.is_shared() or storage.nbytes() <= _SMALL)):
        return False
    try:
        torch._lazy_clone(w)  # the clone is dropped at once
    except RuntimeError:  # its allocator does not allow it
        return False
    return bool(_is_marked(w))


_watches: weakref.WeakKeyDictionary[Any, _Watch] = weakref.WeakKeyDictionary()
_folded: weakref.WeakValueDictionary[Any, "Folded"] = weakref.WeakValueDictionary()


def _poll(weights: Iterable[Tensor]) -> list[int]:
    return [_watches.setdefault(w.untyped_storage(), _Watch()).poll(w) for w in weights]


class Folded:
    """The result of a program that reads only weights. It keeps its address, since CUDA graphs hold that."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph, self._program = graph, Program(graph)
        (self.value,) = self._program()
        weights = [node.meta["weight"] for node in graph.find_nodes(op="placeholder")]
        is_view = any(self.value.untyped_storage() is w.untyped_storage() for w in weights)
        self.weights = [] if is_view else weights
        self.bytes = 0 if is_view else self.value.untyped_storage().nbytes()
        self._times = _poll(self.weights)

    def refresh(self) -> bool:
        """Compute it again if a weight has been written, and say whether one had."""
        if stale := _poll(self.weights) != self._times:
            self.value.untyped_storage().copy_(self._program()[0].untyped_storage())
            self._times = _poll(self.weights)
        return stale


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
            new[x].meta = x.meta | {"weight": x.meta["weight"].detach()}  # safe from an assignment to `.data`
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


class Frozen:
    """All the folded tensors of one graph."""

    def __init__(self, graph: fx.Graph) -> None:
        self.folded = [node.meta["folded"] for node in graph.find_nodes(op="placeholder") if "folded" in node.meta]
        self._weights = list({w.untyped_storage(): w for folded in self.folded for w in folded.weights}.values())
        self._checked = -1

    def refresh(self) -> bool:
        """Bring them up to date, and say whether any was not. Usually that takes one look at each weight's mark."""
        if not all(map(_is_marked, self._weights)):
            _poll(self._weights)
        if self._checked == _Watch.latest:
            return False
        latest = _Watch.latest
        stale = [folded.refresh() for folded in self.folded]
        self._checked = latest
        return any(stale)
