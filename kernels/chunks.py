"""A chunk: the most that a thread moves at once. It is 16 bytes in memory, and float32 numbers in its registers."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from .accumulators import rounding_to
from .language import Array, cuda, device_function, float32, uint32
from .launcher import Machine
from .ptx.formats import unpack_pair
from .ptx.instruction import unrolled
from .ptx.memory import vector_load, vector_store


class Format(NamedTuple):
    """How a chunk is stored."""

    dtype: torch.dtype
    ampere: bool  # or later, which rounds two numbers in one instruction

    @staticmethod
    def of(dtype: torch.dtype, machine: Machine) -> "Format":
        return Format(dtype, machine.capability >= (8, 0))

    @property
    def numbers(self) -> int:
        """In a chunk."""
        return 16 // self.dtype.itemsize


@functools.cache
def loading(form: Format) -> Callable[..., None]:
    """`load(values, at(rows, row, channel))`."""
    if form.dtype == torch.float32:
        return vector_load("global", float32, 4)
    load_pairs, low, high = vector_load("global", uint32, 4), unpack_pair(form.dtype, 0), unpack_pair(form.dtype, 1)

    @device_function
    def load(values: Array, source: Array) -> None:
        pairs = cuda.local.array(4, uint32)
        load_pairs(pairs, source)
        for i in unrolled(4):
            values[2 * i], values[2 * i + 1] = low(pairs[i]), high(pairs[i])

    return load


@functools.cache
def storing(form: Format) -> Callable[..., None]:
    """`store(at(rows, row, channel), values)`, which rounds them."""
    if form.dtype == torch.float32:
        return vector_store("global", float32, 4)
    store_pairs, round_into = vector_store("global", uint32, 4), rounding_to(*form)

    @device_function
    def store(to: Array, values: Array) -> None:
        pairs = cuda.local.array(4, uint32)
        round_into(pairs, values)
        store_pairs(to, pairs)

    return store
