"""What generated kernels call: the longer formulas, and loads and stores of several elements at once."""

import functools
import math
from collections.abc import Callable

import torch

from ..accumulators import rounding_to
from ..language import Array, Float, cuda, device_function, float32, uint32
from ..ptx.formats import FORMATS, unpack_pair
from ..ptx.instruction import unrolled
from ..ptx.memory import vector_load, vector_store


@device_function
def maximum(a: Float, b: Float) -> Float:
    """NaN if either is, as in PyTorch."""
    return a if a > b or a != a else b


@device_function
def minimum(a: Float, b: Float) -> Float:
    """NaN if either is."""
    return a if a < b or a != a else b


@device_function
def sigmoid(x: Float) -> Float:
    """1 / (1 + e⁻ˣ)."""
    return float32(1) / (float32(1) + math.exp(-x))


@device_function
def gelu(x: Float) -> Float:
    """x Φ(x), where Φ is the normal distribution function."""
    return float32(0.5) * x * (float32(1) + math.erf(x * float32(0.7071067811865476)))


@device_function
def gelu_tanh(x: Float) -> Float:
    """The same, with a tanh for Φ."""
    inner = float32(0.7978845608028654) * (x + float32(0.044715) * x * x * x)
    return float32(0.5) * x * (float32(1) + math.tanh(inner))


@functools.cache
def rounding(dtype: torch.dtype) -> Callable[..., Float]:
    """The function that rounds a float32 as if it had been stored in `dtype` and loaded again."""
    _, widen, narrow = FORMATS[dtype]

    @device_function
    def round_to(x: Float) -> Float:
        return widen(narrow(x))

    return round_to


@functools.cache
def loading(dtype: torch.dtype, width: int) -> Callable[..., None]:
    """`load(values, at(x, i))` fetches `width` neighbours with one instruction, and widens them to float32."""
    if dtype == torch.float32:
        return vector_load("global", float32, width)
    words, low, high = width // 2, unpack_pair(dtype, 0), unpack_pair(dtype, 1)
    load_words = vector_load("global", uint32, words)

    @device_function
    def load(values: Array, source: Array) -> None:
        pairs = cuda.local.array(words, uint32)
        load_words(pairs, source)
        for i in unrolled(words):
            values[2 * i], values[2 * i + 1] = low(pairs[i]), high(pairs[i])

    return load


@functools.cache
def storing(dtype: torch.dtype, width: int) -> Callable[..., None]:
    """`store(at(out, i), values)`."""
    if dtype == torch.float32:
        return vector_store("global", float32, width)
    words, round_into = width // 2, rounding_to(dtype, ampere=False)
    store_words = vector_store("global", uint32, words)

    @device_function
    def store(to: Array, values: Array) -> None:
        pairs = cuda.local.array(words, uint32)
        round_into(pairs, values)
        store_words(to, pairs)

    return store
