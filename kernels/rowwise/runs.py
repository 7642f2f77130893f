"""A run: the neighbouring numbers of a row that one thread takes, held as float32.

It is 8 numbers, moved 16 bytes at a time, where the tensors allow that. Otherwise it is 1, and any strides will do.
"""

import functools
import math
from collections.abc import Callable

from torch import Tensor

from ..chunks import Format, loading, storing
from ..language import Array, Strided, cuda, device_function, float32, uint64
from ..launcher import TensorMap
from ..ptx.formats import FORMATS
from ..ptx.instruction import at, unrolled

THREADS = 128
_LONG = 8


def run_for(*tensors: Tensor) -> int:
    """The length of run that suits all these tensors' rows."""
    return _LONG if all(x.shape[-1] % _LONG == 0 and TensorMap.accepts(x) for x in tensors) else 1


def blocks_for(threads: int) -> int:
    """The grid that has at least so many threads."""
    return math.ceil(threads / THREADS)


def as_rows(x: Tensor) -> Tensor:
    """(..., N) -> (rows, N). It copies only if the leading axes cannot be merged."""
    return x if x.ndim == 2 else x.reshape(-1, x.shape[-1] if x.ndim else 1)


@device_function
def split_index(index: int, count: int) -> tuple[int, int]:
    """divmod for an index that may pass 2^32. Unsigned, since Python's rule for negative numbers costs extra."""
    rest = int(uint64(index) // uint64(count))
    return rest, index - rest * count


@functools.cache
def reading(form: Format, run: int) -> Callable[..., None]:
    """`read(values, row, column)`."""
    widen, load, NUMBERS, CHUNKS = FORMATS[form.dtype].widen, loading(form), form.numbers, run // form.numbers

    @device_function
    def read_one(values: Array, row: Strided, column: int) -> None:
        values[0] = widen(row[column])

    @device_function
    def read_chunks(values: Array, row: Strided, column: int) -> None:
        chunk = cuda.local.array(NUMBERS, float32)
        for c in unrolled(CHUNKS):
            load(chunk, at(row, column + c * NUMBERS))
            for i in unrolled(NUMBERS):
                values[c * NUMBERS + i] = chunk[i]

    return read_one if run == 1 else read_chunks


@functools.cache
def writing(form: Format, run: int) -> Callable[..., None]:
    """`write(row, column, values)`, which rounds them."""
    narrow, store, NUMBERS, CHUNKS = FORMATS[form.dtype].narrow, storing(form), form.numbers, run // form.numbers

    @device_function
    def write_one(row: Strided, column: int, values: Array) -> None:
        row[column] = narrow(values[0])

    @device_function
    def write_chunks(row: Strided, column: int, values: Array) -> None:
        chunk = cuda.local.array(NUMBERS, float32)
        for c in unrolled(CHUNKS):
            for i in unrolled(NUMBERS):
                chunk[i] = values[c * NUMBERS + i]
            store(at(row, column + c * NUMBERS), chunk)

    return write_one if run == 1 else write_chunks
