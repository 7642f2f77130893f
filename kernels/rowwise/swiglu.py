"""SwiGLU: gate · σ(gate) · up. Fused, the forward moves three tensors where two kernels would move five."""

import functools
import math

from torch import Tensor

from ..chunks import Format
from ..language import Float, Strided, cuda, device_function, float32
from ..launcher import Grid, Kernel, Machine, planned
from ..ptx.arithmetic import exp2, reciprocal
from ..ptx.instruction import unrolled
from .runs import THREADS, as_rows, blocks_for, reading, run_for, split_index, writing

ONE, LOG2_E = float32(1), float32(math.log2(math.e))


@device_function
def sigmoid(x: Float) -> Float:
    """Far to the left the exponential overflows, and 1 / infinity is the right answer, 0."""
    return reciprocal(ONE + exp2(-LOG2_E * x))


@functools.cache
def kernels(form: Format, run: int) -> tuple[Kernel, Kernel]:
    """The forward and the backward. A thread takes one run."""
    read, write = reading(form, run), writing(form, run)

    def swiglu(gate: Strided, up: Strided, out: Strided) -> None:
        g, u = cuda.local.array(run, float32), cuda.local.array(run, float32)
        row, slot = split_index(cuda.grid(1), gate.shape[1] // run)
        if row < len(gate):
            read(g, gate[row], slot * run)
            read(u, up[row], slot * run)
            for i in unrolled(run):
                u[i] *= g[i] * sigmoid(g[i])
            write(out[row], slot * run, u)

    def swiglu_backward(gate: Strided, up: Strided, dout: Strided, dgate: Strided, dup: Strided) -> None:
        """σ is computed again, which is cheaper than reading it."""
        g, u, d = cuda.local.array(run, float32), cuda.local.array(run, float32), cuda.local.array(run, float32)
        row, slot = split_index(cuda.grid(1), gate.shape[1] // run)
        if row < len(gate):
            read(g, gate[row], slot * run)
            read(u, up[row], slot * run)
            read(d, dout[row], slot * run)
            for i in unrolled(run):
                s = sigmoid(g[i])
                g[i], u[i] = d[i] * u[i] * s * (ONE + g[i] * (ONE - s)), d[i] * g[i] * s
            write(dgate[row], slot * run, g)
            write(dup[row], slot * run, u)

    return Kernel(swiglu, THREADS), Kernel(swiglu_backward, THREADS)


def _plan(which: int, machine: Machine, *tensors: Tensor) -> tuple[Kernel, Grid]:
    gate, run = tensors[0], run_for(*tensors)
    return kernels(Format.of(gate.dtype, machine), run)[which], blocks_for(gate.numel() // run)


_launch_forward, _launch_backward = (planned(functools.partial(_plan, which)) for which in (0, 1))


def forward(machine: Machine, gate: Tensor, up: Tensor) -> Tensor:
    """gate and up have one shape. They may be the two halves of one tensor."""
    out = gate.new_empty(gate.shape)
    _launch_forward(machine, as_rows(gate), as_rows(up), as_rows(out))
    return out


def backward(machine: Machine, dout: Tensor, gate: Tensor, up: Tensor) -> list[Tensor]:
    """The gradients of gate and of up."""
    gradients = [gate.new_empty(gate.shape), up.new_empty(up.shape)]
    _launch_backward(machine, *map(as_rows, (gate, up, dout, *gradients)))
    return gradients
