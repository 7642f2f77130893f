"""Cut 64-bit numbers into eight bytes, their limbs, and lay those out as the tensor cores take them.

A strip is 16 rows by 32 columns of one limb. It is stored as the four registers of each of a warp's lanes, so the
product's kernel copies it as it is and loads it with one instruction. See `ptx.integer_mma` for who holds what.
"""

import math

import torch
from torch import Tensor

from ..language import Array, Strided, cuda, uint32, uint64
from ..launcher import Kernel, Machine
from ..ptx.instruction import at, unrolled
from ..ptx.memory import vector_store

LIMBS = 8
TILE, DEPTH = 64, 32  # rows and columns that a block cuts, and that a step of the product takes
STRIPS = TILE // 16
PACKED_TILE = (STRIPS, LIMBS, 32, 4)  # (strip, limb, lane, register)

store_registers = vector_store("global", uint32, 4)


def cut(x: Strided, packed: Array) -> None:
    """x: (batch, rows, columns) -> packed: (batch, tile, step, *PACKED_TILE), with zeros past the edges."""
    numbers, registers = cuda.local.array((4, 4), uint64), cuda.local.array(4, uint32)
    rest, step = divmod(cuda.blockIdx.x, packed.shape[2])
    batch, tile = divmod(rest, packed.shape[1])
    strip, lane = divmod(cuda.threadIdx.x, 32)
    for r in unrolled(4):
        for byte in unrolled(4):
            i = tile * TILE + 16 * strip + 8 * (r % 2) + lane // 4
            k = step * DEPTH + 16 * (r // 2) + 4 * (lane % 4) + byte
            numbers[r, byte] = uint64(x[batch, i, k]) if i < x.shape[1] and k < x.shape[2] else uint64(0)
    for limb in unrolled(LIMBS):
        for r in unrolled(4):
            registers[r] = 0
            for byte in unrolled(4):
                registers[r] |= uint32(numbers[r, byte] >> 8 * limb & 255) << 8 * byte
        store_registers(at(packed, batch, tile, step, strip, limb, lane), registers)


KERNEL = Kernel(cut, 32 * STRIPS)


def limbs_of(x: Tensor, machine: Machine) -> Tensor:
    """The packed limbs of x: (batch, rows, columns)."""
    tiles = (len(x), math.ceil(x.shape[1] / TILE), math.ceil(x.shape[2] / DEPTH))
    packed = x.new_empty((*tiles, *PACKED_TILE), dtype=torch.uint32)
    machine.launch(KERNEL, math.prod(tiles), x, packed)
    return packed
