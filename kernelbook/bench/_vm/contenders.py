"""The five ways to run a model."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx

from ...refimpl.vm.program import Program
from ...vm import VM

EAGER, INTERPRETER, EAGER_GRAPH = "eager", "fx-interpreter", "eager-graph"
OURS, OURS_REPLAYED = "kernelbook-vm", "kernelbook-replay"
PEERS = {OURS: EAGER, INTERPRETER: EAGER, OURS_REPLAYED: EAGER_GRAPH}
Run = Callable[[], Tensor]


def fx_interpreter(traced: fx.Graph, inputs: Sequence[Tensor]) -> Run:
    """On the graph that the VM starts from. It checks no guards."""
    given = iter(inputs)
    values = [
        node.meta["weight"] if "weight" in node.meta else next(given) for node in traced.find_nodes(op="placeholder")
    ]
    interpreter = fx.Interpreter(torch.nn.Module(), graph=traced)
    return lambda: interpreter.run(*values, enable_io_processing=False)[0]


def eager_graph(model: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Run:
    """A CUDA graph of the model. Like the VM's, it copies the inputs in and the result out. It checks nothing."""
    graph, places = torch.cuda.CUDAGraph(), [x.clone() for x in inputs]
    with torch.cuda.graph(graph):
        result = model(*places)

    def run() -> Tensor:
        for place, x in zip(places, inputs, strict=True):
            place.copy_(x)
        graph.replay()
        return result.clone()

    return run


def through_vm(vm: VM, inputs: Sequence[Tensor], replay: bool) -> Run:
    """With all its checks."""

    def run() -> Tensor:
        vm.replay = replay
        return vm(*inputs)

    return run


def tensors_peak(program: Program, inputs: Sequence[Tensor]) -> int:
    """The most bytes that the GPU's allocator has out, beyond those at the start, just after any instruction's op."""

    def allocated() -> int:
        return torch.cuda.memory_stats_as_nested_dict()["requested_bytes"]["all"]["current"]

    counts = [allocated()]
    program.watched(lambda: counts.append(allocated()))(*inputs)
    return max(counts) - counts[0]
