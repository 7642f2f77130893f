"""The static executor: record a program's kernels in a CUDA graph, one for each shape, and launch them all at once.

A CUDA graph holds addresses. So inputs are copied to where they were when it was recorded, and results are copied out.
"""

import collections
import threading
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from .effects import Effects, name_of, tensors_in
from .program import Program

MAX_GRAPHS = 32  # for each program
_SYNCHRONISING = frozenset(getattr(torch.Tag, name) for name in ("data_dependent_output", "dynamic_output_shape"))


def why_no_replay(graph: fx.Graph, sharded: bool) -> str | None:
    """Why a CUDA graph of this program would be wrong or impossible, or None."""
    devices = {x.device for node in graph.nodes for x in tensors_in(node.meta.get("val"))}
    if len(devices) != 1 or next(iter(devices)).type != "cuda":
        return f"a CUDA graph runs on one GPU, and this program uses {', '.join(sorted(map(str, devices))) or 'none'}"
    if sharded:
        return "its tensors are sharded"
    for node in graph.nodes:
        if _waits_for_values(node):
            return f"`{name_of(node)}` has to wait for values from the GPU"
        if "as_strided" in name_of(node) or "storage_offset" in name_of(node):
            return f"`{name_of(node)}` depends on where a tensor is in its storage"
    return "it changes an input in place" if Effects(graph).writes_an_input else None


def _waits_for_values(node: fx.Node) -> bool:
    if name_of(node) == "index":  # only with a boolean mask
        return any(x.meta["val"].dtype == torch.bool for x in node.all_input_nodes[1:])
    return name_of(node) == "item" or not _SYNCHRONISING.isdisjoint(getattr(node.target, "tags", ()))


class _Recording(NamedTuple):
    graph: Any
    inputs: list[Tensor]
    results: tuple[Any, ...]


class Replays:
    """Runs a program. The first call at each shape is interpreted, and then recorded for the later ones."""

    def __init__(self, program: Program, sharded: bool) -> None:
        self._program = program
        self.why_not = why_no_replay(program.graph, sharded)
        self._recordings: collections.OrderedDict[Hashable, _Recording] = collections.OrderedDict()
        self._lock = threading.Lock()
        self._stream: Any = None
        nodes = program.graph.nodes
        self._device = next((x.device for node in nodes for x in tensors_in(node.meta.get("val"))), None)
        self._weights = [node.meta["weight"] for node in nodes if "weight" in node.meta]
        effects = Effects(program.graph)
        self._written = [n.meta["weight"] for n in nodes if "weight" in n.meta and not effects.is_steady(n)]

    def __call__(self, *inputs: Tensor) -> tuple[Any, ...]:
        if self.why_not or torch.cuda.is_current_stream_capturing() or self._sees_writes(inputs):
            return self._program(*inputs)
        key = tuple([(x.shape, x.stride()) for x in inputs]), _kernel_settings()
        with self._lock:
            if (recording := self._recordings.get(key)) is None:
                results = self._program(*inputs)  # this compiles kernels and lets libraries set themselves up
                self._record(key, inputs, results)
                return results
            self._recordings.move_to_end(key)
            stream = torch.cuda.current_stream(self._device)
            if stream != self._stream:  # all recordings use the same memory, so they must run one after another
                stream.wait_stream(self._stream or stream)
                self._stream = stream
            for place, x in zip(recording.inputs, inputs, strict=True):
                _distinct(place).copy_(_distinct(x))
            recording.graph.replay()
            for w in self._written:
                w.data_ptr()  # asks for leave to write, which tells `frozen` what the replay has done
            return tuple([x.clone() if isinstance(x, Tensor) else x for x in recording.results])

    def _sees_writes(self, inputs: Sequence[Tensor]) -> bool:
        """A copy of an input would miss the program's writes to a weight of which the input is a view."""
        return any(x.untyped_storage() is w.untyped_storage() for w in self._written for x in inputs)

    def _record(self, key: Hashable, inputs: Sequence[Tensor], results: tuple[Any, ...]) -> None:
        held = {x.untyped_storage() for x in (*inputs, *self._weights)}
        made = [x.untyped_storage() for x in tensors_in(results)]
        if len(set(made)) < len(made) or not held.isdisjoint(made):
            self.why_not = "a result shares memory with an input, a weight or another result, and a copy would not"
            return
        with torch.inference_mode(False), torch.no_grad():
            places = [x.new_empty_strided(x.shape, x.stride()) for x in inputs]
        graph, latest = torch.cuda.CUDAGraph(), next(reversed(self._recordings.values()), None)
        caching = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)  # a cached cast of a weight would be freed under the graph
        try:
            with torch.cuda.device(self._device), torch.cuda.graph(graph, pool=latest and latest.graph.pool()):
                recorded = self._program(*places)
        finally:
            torch.set_autocast_cache_enabled(caching)
        self._recordings[key] = _Recording(graph, places, recorded)
        if len(self._recordings) > MAX_GRAPHS:
            self._recordings.popitem(last=False)


def _distinct(x: Tensor) -> Tensor:
    """Without the repeats along expanded axes, to which nothing can be copied."""
    if 0 not in (strides := x.stride()):
        return x
    return x[tuple(slice(None) if step else slice(1) for step in strides)]


def _kernel_settings() -> Hashable:
    """The switches by which PyTorch chooses among kernels. A recording keeps the choice."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    return cuda.matmul.fp32_precision, cudnn.conv.fp32_precision, torch.are_deterministic_algorithms_enabled()  # type: ignore[attr-defined]
