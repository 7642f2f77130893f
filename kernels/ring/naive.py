"""A thread for each element of C. Unsigned 64-bit arithmetic wraps round, which is all that "modulo 2^64" asks."""

import math

from torch import Tensor

from ..language import Array, Strided, cuda, int64, uint64
from ..launcher import Kernel, Machine

THREADS = 256


def naive(a: Strided, b: Strided, c: Array) -> None:
    """c = a b. Neighbouring threads take neighbouring columns."""
    row, j = divmod(cuda.grid(1), c.shape[2])
    batch, i = divmod(row, c.shape[1])
    if batch < len(c):
        total = uint64(0)
        for k in range(a.shape[2]):
            total += uint64(a[batch, i, k]) * uint64(b[batch, k, j])
        c[batch, i, j] = int64(total)


KERNEL = Kernel(naive, THREADS)


def why_not(machine: Machine) -> str | None:
    """It runs on any GPU."""
    return None


def run(a: Tensor, b: Tensor, machine: Machine) -> Tensor:
    """A B modulo 2^64."""
    c = a.new_empty((*a.shape[:2], b.shape[2]))
    machine.launch(KERNEL, math.ceil(c.numel() / THREADS), a, b, c)
    return c
