"""Arithmetic by Numba's rules, on a value for each thread at once.

A number that is the same in every thread is a scalar, and one that is not is a NumPy array with an entry for each lane.
Python's ints and floats are 64 bits wide, and arithmetic on narrower integers is done in 64 bits.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ._faults import Misstep

INT64, UINT64, FLOAT64, BOOL = (np.dtype(t) for t in (np.int64, np.uint64, np.float64, np.bool_))
_PYTHON = {int: INT64, float: FLOAT64, bool: BOOL, complex: np.dtype(np.complex128)}
NUMBERS = (int, float, complex, np.ndarray, np.generic)
_HAVE_PYTHON_TWINS = frozenset((np.int64, np.float64, np.bool_))
_BITWISE = (operator.and_, operator.or_, operator.xor)


def dtype_of(x: Any) -> np.dtype[Any]:
    """The type of a number."""
    return _PYTHON.get(type(x)) or x.dtype


def convert(x: Any, dtype: Any) -> Any:
    """Convert as C does: integers wrap, and floats are truncated."""
    if type(x) is np.ndarray:
        return x.astype(dtype, copy=False)
    if type(x) is int and dtype is INT64 and -(2**63) <= x < 2**63:
        return x
    if not isinstance(x, NUMBERS):
        raise Misstep("unsupported", f"a number is needed here, not {type(x).__name__}")
    return _simplest(np.asarray(x).astype(dtype)[()])


def _simplest(x: Any) -> Any:
    """Python's own scalars are much faster than NumPy's."""
    return x.item() if type(x) in _HAVE_PYTHON_TWINS else x


@functools.cache
def _operand_dtype(op: Callable[..., Any], a: np.dtype[Any], b: np.dtype[Any]) -> np.dtype[Any]:
    """The type that both operands are converted to."""
    if a.kind in "fc" or b.kind in "fc":
        if op is operator.pow and b.kind in "iu":
            return a
        return np.promote_types(a, b)
    if op is operator.truediv:
        return FLOAT64
    if op in _BITWISE and a == b == BOOL:
        return BOOL
    if op in (operator.lshift, operator.rshift):
        return UINT64 if a.kind == "u" else INT64
    return UINT64 if a.kind == b.kind == "u" else INT64


def binary(op: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    """a `op` b."""
    if type(a) is int and type(b) is int and op is not operator.pow:
        try:
            result = op(a, b)
            if -(2**63) <= result < 2**63:
                return result
        except (ArithmeticError, ValueError):
            pass  # a GPU does not raise
    if not (isinstance(a, NUMBERS) and isinstance(b, NUMBERS)):
        return _on_others(op, a, b)
    dtype = _operand_dtype(op, dtype_of(a), dtype_of(b))
    a, b = np.asarray(a).astype(dtype, copy=False), np.asarray(b).astype(dtype, copy=False)
    if op is operator.pow and dtype == INT64:
        return _simplest(np.where(b < 0, (abs(a) == 1) * a ** abs(b), a ** abs(b))[()])
    return _simplest(op(a, b))


def _on_others(op: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    if isinstance(a, tuple) and isinstance(b, tuple) and op in (operator.eq, operator.ne):
        same = functools.reduce(operator.and_, map(functools.partial(binary, operator.eq), a, b), len(a) == len(b))
        return same if op is operator.eq else logical_not(same)
    if op in (operator.eq, operator.ne) or (op is operator.add and isinstance(a, tuple)):
        return op(a, b)
    raise Misstep("unsupported", f"`{op.__name__}` takes numbers: a kernel has no arithmetic on whole arrays")


def truth(x: Any) -> Any:
    """bool(x)."""
    return x.astype(bool, copy=False) if type(x) is np.ndarray else bool(x)


def logical_not(x: Any) -> Any:
    """not x."""
    return ~truth(x) if type(x) is np.ndarray else not x


def negate(x: Any) -> Any:
    """-x. A 32-bit integer stays one."""
    return _simplest(np.negative(convert(x, INT64) if dtype_of(x) == BOOL else x))


def invert(x: Any) -> Any:
    """~x."""
    return _simplest(np.invert(x))


def extreme(ufunc: np.ufunc, *values: Any) -> Any:
    """min or max, in the operands' common type."""
    values = values[0] if len(values) == 1 else values
    dtype = functools.reduce(np.promote_types, map(dtype_of, values))
    return _simplest(functools.reduce(ufunc, (np.asarray(x).astype(dtype, copy=False) for x in values)))


def real_function(function: Callable[..., Any], *values: Any) -> Any:
    """A function from `math`: float32 in, float32 out; anything else in float64."""
    dtypes = {dtype_of(x) for x in values}
    dtype = dtypes.pop() if len(dtypes) == 1 and dtype_of(values[0]).kind == "f" else FLOAT64
    return _simplest(function(*(np.asarray(x).astype(dtype, copy=False) for x in values))[()])


def select(mask: np.ndarray, a: Any, b: Any) -> Any:
    """a where mask, else b, in their common type."""
    return np.where(mask, a, b) if dtype_of(a) == dtype_of(b) else np.where(mask, np.asarray(a), np.asarray(b))
