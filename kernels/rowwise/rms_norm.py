"""RMSNorm: out = x r w, where r = 1 / sqrt(mean(x²) + eps) along each row.

A block takes a row and goes along it twice, first for the sum and then for the result. The second time it is in the
cache. With g = dout · w, the backward is dx = r g - x r³ mean(g x), and dw is the sum of dout · x r over the rows.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..accumulators import WHOLE_WARP, fill, my_lane
from ..chunks import Format
from ..language import Array, Float, Strided, cuda, device_function, float32
from ..launcher import Grid, Kernel, Machine, planned
from ..ptx.arithmetic import reciprocal
from ..ptx.instruction import unrolled
from .runs import THREADS, as_rows, blocks_for, reading, run_for, split_index, writing

ZERO = float32(0)
_RUNS = 4  # for each thread of a long row, over which to spread the cost of the sums
_SLAB = 32  # rows whose dw one thread adds up


@device_function
def warp_sum(x: Float) -> Float:
    """The sum over a warp, in every lane."""
    for step in unrolled(5):
        x += cuda.shfl_xor_sync(WHOLE_WARP, x, 1 << step)
    return x


@device_function
def block_sum(x: Float, sums: Array) -> Float:
    """The sum over the block, in every thread. `sums` is shared memory, with room for one number from each warp."""
    x = warp_sum(x)
    if my_lane() == 0:
        sums[cuda.threadIdx.x >> 5] = x
    cuda.syncthreads()  # or a warp reads another's sum before it is written
    return warp_sum(sums[my_lane()] if my_lane() < len(sums) else ZERO)


class Kernels(NamedTuple):
    """The forward, and the two parts of the backward."""

    rms_norm: Kernel
    rms_norm_dx: Kernel
    rms_norm_dw: Kernel


@functools.cache
def kernels(form: Format, weight_form: Format, run: int, warps: int) -> Kernels:
    """The kernels for x's format, that of the weight, a length of run, and the warps that share a row."""
    read, read_weight, write = reading(form, run), reading(weight_form, run), writing(form, run)
    write_part, STEP = writing(form._replace(dtype=torch.float32), run), 32 * warps * run

    def rms_norm(x: Strided, weight: Strided, out: Strided, eps: Float) -> None:
        values, w = cuda.local.array(run, float32), cuda.local.array(run, float32)
        row, first, size = cuda.blockIdx.x, cuda.threadIdx.x * run, x.shape[1]
        squares = ZERO
        for column in range(first, size, STEP):
            read(values, x[row], column)
            for i in unrolled(run):
                squares += values[i] * values[i]
        r = reciprocal(math.sqrt(block_sum(squares, cuda.shared.array(warps, float32)) / float32(size) + eps))

        for column in range(first, size, STEP):
            read(values, x[row], column)
            read_weight(w, weight, column)
            for i in unrolled(run):
                values[i] *= r * w[i]
            write(out[row], column, values)

    @device_function
    def read_x_and_g(values: Array, g: Array, x: Strided, dout: Strided, weight: Strided, column: int) -> None:
        w = cuda.local.array(run, float32)
        read(values, x, column)
        read(g, dout, column)
        read_weight(w, weight, column)
        for i in unrolled(run):
            g[i] *= w[i]

    def rms_norm_dx(x: Strided, weight: Strided, dout: Strided, dx: Strided, rs: Array, eps: Float) -> None:
        """It leaves each row's r in `rs`, for dw."""
        values, g = cuda.local.array(run, float32), cuda.local.array(run, float32)
        row, first, size = cuda.blockIdx.x, cuda.threadIdx.x * run, x.shape[1]
        squares, products = ZERO, ZERO
        for column in range(first, size, STEP):
            read_x_and_g(values, g, x[row], dout[row], weight, column)
            for i in unrolled(run):
                squares += values[i] * values[i]
                products += g[i] * values[i]
        r = reciprocal(math.sqrt(block_sum(squares, cuda.shared.array(warps, float32)) / float32(size) + eps))
        along_x = block_sum(products, cuda.shared.array(warps, float32)) / float32(size) * r * r

        for column in range(first, size, STEP):
            read_x_and_g(values, g, x[row], dout[row], weight, column)
            for i in unrolled(run):
                g[i] = r * (g[i] - values[i] * along_x)
            write(dx[row], column, g)
        if first == 0:
            rs[row] = r

    def rms_norm_dw(x: Strided, dout: Strided, parts: Strided, rs: Array) -> None:
        """A thread adds up one run over one slab of rows. With no atomics, dw is the same at every call."""
        values, d, dw = cuda.local.array(run, float32), cuda.local.array(run, float32), cuda.local.array(run, float32)
        slab, slot = split_index(cuda.grid(1), x.shape[1] // run)
        if slab < len(parts):
            fill(dw, ZERO)
            for row in range(slab * _SLAB, min(len(x), (slab + 1) * _SLAB)):
                read(values, x[row], slot * run)
                read(d, dout[row], slot * run)
                for i in unrolled(run):
                    dw[i] += d[i] * (values[i] * rs[row])
            write_part(parts[slab], slot * run, dw)

    return Kernels(Kernel(rms_norm, 32 * warps), Kernel(rms_norm_dx, 32 * warps), Kernel(rms_norm_dw, THREADS))


def _kernels_for(machine: Machine, x: Tensor, weight: Tensor, run: int) -> Kernels:
    warps = min(8, 1 << (math.ceil(x.shape[1] / (32 * _RUNS * run)) - 1).bit_length())
    return kernels(Format.of(x.dtype, machine), Format.of(weight.dtype, machine), run, warps)


@planned
def _launch_forward(machine: Machine, x: Tensor, weight: Tensor, out: Tensor, eps: float) -> tuple[Kernel, Grid]:
    return _kernels_for(machine, x, weight, run_for(x, weight, out)).rms_norm, len(x)


@planned
def _launch_dx(
    machine: Machine, x: Tensor, weight: Tensor, dout: Tensor, dx: Tensor, *_: object
) -> tuple[Kernel, Grid]:
    return _kernels_for(machine, x, weight, run_for(x, weight, dout, dx)).rms_norm_dx, len(x)


@planned
def _launch_dw(machine: Machine, x: Tensor, dout: Tensor, parts: Tensor, rs: Tensor) -> tuple[Kernel, Grid]:
    run = run_for(x, dout, parts)
    return _kernels_for(machine, x, x, run).rms_norm_dw, blocks_for(parts.numel() // run)


def forward(machine: Machine, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """x: (..., N). weight: (N,)."""
    out = x.new_empty(x.shape)
    _launch_forward(machine, as_rows(x), weight, as_rows(out), eps)
    return out


def backward(machine: Machine, dout: Tensor, x: Tensor, weight: Tensor, eps: float) -> list[Tensor]:
    """dx and dw."""
    dx, rows, dout = x.new_empty(x.shape), as_rows(x), as_rows(dout)
    rs = x.new_empty(len(rows), dtype=torch.float32)
    parts = rs.new_empty(math.ceil(len(rows) / _SLAB), len(weight))
    _launch_dx(machine, rows, weight, dout, as_rows(dx), rs, eps)
    _launch_dw(machine, rows, dout, parts, rs)
    return [dx, parts.sum(dim=0).to(weight.dtype)]
