"""RoPE: (a, b) -> (a cos - b sin, a sin + b cos). The backward is the transpose, which is the same with -sin.

A thread takes a run of pairs of one token, and turns it in several heads. In float32, a token's cos and sin are twice
the bytes of one head's row, so reading them again for each head would double the traffic.
"""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..chunks import Format
from ..language import Array, Float, Strided, cuda, device_function, float32
from ..launcher import Grid, Kernel, Machine, planned
from ..ptx.instruction import unrolled
from .runs import THREADS, blocks_for, reading, run_for, split_index, writing

HEADS = 4  # for each thread
NAN = float32(math.nan)


def turning(run: int, interleaved: bool) -> Callable[..., None]:
    """`turn(first, second, cos, sin)`, in place: two runs of x hold one run of pairs."""

    @device_function
    def turn_halves(first: Array, second: Array, cos: Array, sin: Array) -> None:
        for i in unrolled(run):
            a, b = first[i], second[i]
            first[i], second[i] = a * cos[i] - b * sin[i], a * sin[i] + b * cos[i]

    @device_function
    def turn_neighbours(first: Array, second: Array, cos: Array, sin: Array) -> None:
        for i in unrolled(run // 2):
            j = i + run // 2
            a, b, c, d = first[2 * i], first[2 * i + 1], second[2 * i], second[2 * i + 1]
            first[2 * i], first[2 * i + 1] = a * cos[i] - b * sin[i], a * sin[i] + b * cos[i]
            second[2 * i], second[2 * i + 1] = c * cos[j] - d * sin[j], c * sin[j] + d * cos[j]

    return turn_neighbours if interleaved and run > 1 else turn_halves


@functools.cache
def kernel(form: Format, table_form: Format, run: int, interleaved: bool, placed: bool, by_token: bool) -> Kernel:
    """`placed` is whether there are positions, and `by_token` whether x is stored as (B, S, H, D)."""
    read, read_table, write = reading(form, run), reading(table_form, run), writing(form, run)
    turn = turning(run, interleaved)

    @device_function
    def read_angles(
        cos: Array, sin: Array, cos_table: Strided, sin_table: Strided, p: int, i: int, sign: Float
    ) -> None:
        """The host cannot check the positions of a replayed CUDA graph. One that is outside the tables gives NaN."""
        row = min(max(p, 0), len(cos_table) - 1)
        read_table(cos, cos_table[row], i)
        read_table(sin, sin_table[row], i)
        for n in unrolled(run):
            sin[n] *= sign if row == p else NAN

    @device_function
    def my_share(groups: int, length: int, slots: int) -> tuple[int, int, int, int]:
        """The sequence, the first head, the token and the run. Neighbouring threads get neighbouring rows of memory."""
        rest, slot = split_index(cuda.grid(1), slots)
        if by_token:
            rest, group = split_index(rest, groups)
            b, s = split_index(rest, length)
        else:
            rest, s = split_index(rest, length)
            b, group = split_index(rest, groups)
        return b, group, s, slot

    def rope(x: Strided, out: Strided, cos_table: Strided, sin_table: Strided, positions: Strided, sign: Float) -> None:
        first, second = cuda.local.array(run, float32), cuda.local.array(run, float32)
        cos, sin = cuda.local.array(run, float32), cuda.local.array(run, float32)
        (batch, heads, length, size), pairs = x.shape, cos_table.shape[1]
        groups = (heads + HEADS - 1) // HEADS
        b, group, s, slot = my_share(groups, length, (size + 2 * run - 1) // (2 * run))
        if b >= batch:
            return
        i = slot * run  # the thread's first pair. From `pairs` on, it only copies.
        left, right = (2 * i, 2 * i + run) if interleaved or i >= pairs else (i, pairs + i)
        right = min(right, size - run)  # if the row has an odd number of runs, its last is copied twice
        if i < pairs:
            p = s
            if placed:
                p = positions[b, s]
            read_angles(cos, sin, cos_table, sin_table, p, i, sign)

        for h in range(group, heads, groups):
            read(first, x[b, h, s], left)
            read(second, x[b, h, s], right)
            if i < pairs:
                turn(first, second, cos, sin)
            write(out[b, h, s], left, first)
            write(out[b, h, s], right, second)

    return Kernel(rope, THREADS)


def _plan(
    interleaved: bool, machine: Machine, x: Tensor, out: Tensor, cos: Tensor, sin: Tensor, positions: object, _: float
) -> tuple[Kernel, Grid]:
    (batch, heads, length, size), run = x.shape, run_for(x, out, cos, sin)
    forms = Format.of(x.dtype, machine), Format.of(cos.dtype, machine)
    threads = batch * math.ceil(heads / HEADS) * length * math.ceil(size / (2 * run))
    return kernel(*forms, run, interleaved, positions is not None, x.stride(1) < x.stride(2)), blocks_for(threads)


_LAUNCH = {interleaved: planned(functools.partial(_plan, interleaved)) for interleaved in (False, True)}


def forward(
    machine: Machine,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    interleaved: bool,
    sign: float = 1.0,
) -> Tensor:
    """x: (B, H, S, D). cos and sin: (P, r / 2). positions: (B, S). The result is laid out as x is."""
    out = torch.empty_like(x)
    _LAUNCH[interleaved](machine, x, out, cos, sin, positions, sign)
    return out


def backward(
    machine: Machine, dout: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None, interleaved: bool
) -> list[Tensor]:
    """dx. This is not the inverse: YaRN's tables also scale, and the transpose scales by the same factor."""
    return [forward(machine, dout, cos, sin, positions, interleaved, sign=-1.0)]
