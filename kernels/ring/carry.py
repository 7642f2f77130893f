"""A party's local work for one level of a comparison's carry tree, in one pass over memory.

Word by word it is `refimpl.mpc.comparison.carry_step`, which explains it, and which takes a dozen passes.
"""

import math

from torch import Tensor

from ..language import Array, cuda, device_function
from ..launcher import Kernel, Machine

THREADS = 256
G, P = 0, 1  # the rows: a group of bits generates a carry, or propagates one


@device_function
def pair_up(words: Array, i: int, width: int, lower: int) -> tuple[int, int]:
    """The lower group of every pair in words 2i and 2i + 1, in one word; and the upper groups, in the same places."""
    even = words[2 * i]
    odd = words[2 * i + 1] if 2 * i + 1 < len(words) else 0
    swapped = (even >> width ^ odd) & lower
    return even ^ swapped << width, odd ^ swapped


def fused(own: Array, following: Array, mask: Array, part: Array, width: int, lower: int) -> None:
    """part = this party's masked term of (g, p) = (g_high ^ p_high & g_low, p_high & p_low)."""
    i = cuda.grid(1)
    if i < part.shape[1]:
        g_low, g_high = pair_up(own[G], i, width, lower)
        p_low, p_high = pair_up(own[P], i, width, lower)
        next_g_low, _ = pair_up(following[G], i, width, lower)
        next_p_low, next_p_high = pair_up(following[P], i, width, lower)
        part[G, i] = p_high & (g_low ^ next_g_low) ^ next_p_high & g_low ^ g_high ^ mask[G, i]
        part[P, i] = p_high & (p_low ^ next_p_low) ^ next_p_high & p_low ^ mask[P, i]


KERNEL = Kernel(fused, THREADS)


def run(own: Tensor, following: Tensor, mask: Tensor, width: int, machine: Machine) -> Tensor:
    """own, following: (2, n) and mask: (2, ceil(n / 2)), contiguous int64 -> the shape of mask."""
    part = mask.new_empty(mask.shape)
    if part.numel():
        lower = (2**64 - 1) // (2**width + 1)
        machine.launch(KERNEL, math.ceil(part.shape[1] / THREADS), own, following, mask, part, width, lower)
    return part
