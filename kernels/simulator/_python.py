"""The Python that a kernel can use: built-ins, `math`, loops' iterables, and the names around its function."""

import builtins
import cmath
import functools
import math
import operator
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from .._stand_in import StandIn
from ..ptx.instruction import carve, unrolled
from . import _numbers as numbers
from ._arguments import constant_array
from ._arrays import View, in_lane, range_length
from ._cuda import FUNCTIONS, NAMESPACES, CudaName
from ._faults import Misstep
from ._gang import blend
from ._numbers import INT64, convert
from ._steps import BINARY
from ._threads import Threads

_MAX_PRINTED = 64  # threads, for each print


class Range(NamedTuple):
    start: Any
    step: Any
    length: Any


class Zip(NamedTuple):
    """Also what `enumerate` gives."""

    parts: tuple[Any, ...]


def length(sequence: Any) -> Any:
    """len(sequence)."""
    if type(sequence) is Range:
        return sequence.length
    if type(sequence) is Zip:
        return numbers.extreme(np.minimum, tuple(map(length, sequence.parts)))
    return sequence.shape[0] if type(sequence) is View else len(sequence)


def item(threads: Threads, sequence: Any, key: Any) -> Any:
    """sequence[key]."""
    if type(sequence) is View:
        part = sequence.index(key, threads.gang.mask)
        return part if part.shape or part.dtype.names else threads.get(part)
    if type(sequence) is Range:
        return sequence.start + key * sequence.step
    if type(sequence) is Zip:
        return tuple(item(threads, part, key) for part in sequence.parts)
    if not isinstance(sequence, tuple):
        raise Misstep("error", "indexes something that is neither an array nor a tuple")
    if type(key) is not np.ndarray:
        return sequence[key]
    first, *others = np.unique(threads.active(key)).tolist()
    return functools.reduce(lambda value, i: blend(key == i, sequence[i], value), others, sequence[first])


def set_item(threads: Threads, array: Any, key: Any, value: Any) -> None:
    """array[key] = value. A slice is filled element by element, as Numba does it."""
    if type(array) is not View:
        raise Misstep("error", "assigns to an element of something that is not an array")
    part = array.index(key, threads.gang.mask)
    if not part.shape:
        return threads.set(part, value)
    sizes = threads.active(part.shape[0])
    if (sizes != sizes[0]).any():
        raise Misstep("unsupported", "assigns to a slice whose length differs between threads")
    for i in range(sizes[0]):
        source = (
            value
            if isinstance(value, numbers.NUMBERS) or getattr(value, "ndim", 1) < part.ndim
            else item(threads, value, i)
        )
        set_item(threads, part, i, source)


def apply_ufunc(threads: Threads, ufunc: np.ufunc, *args: Any) -> Any:
    """A NumPy function of numbers; or of arrays, element by element, if the last argument is an array to fill."""
    inputs, outputs = args[: ufunc.nin], args[ufunc.nin :]
    if not outputs:
        if not all(isinstance(x, numbers.NUMBERS) for x in inputs):
            raise Misstep("unsupported", f"calls np.{ufunc.__name__} on an array: a kernel cannot make a new one")
        return ufunc(*(np.asarray(x) for x in inputs))
    (out,) = outputs
    for index in np.ndindex(out.shape):
        values = (item(threads, x, index[-x.ndim :]) if type(x) is View else x for x in inputs)
        set_item(threads, out, index, apply_ufunc(threads, ufunc, *values))


class Method(NamedTuple):
    """An array's `sum`, `min`, `max` or `fill`, which each thread does element by element."""

    array: View
    name: str

    def call(self, threads: Threads, *args: Any) -> Any:
        if self.name == "fill":
            return set_item(threads, self.array, (), *args)
        if args or any(type(size) is not int for size in self.array.shape):
            raise Misstep("unsupported", f"uses .{self.name} with an axis, or on a slice whose length is computed")
        values = tuple(item(threads, self.array, index) for index in np.ndindex(self.array.shape))
        return PURE[getattr(builtins, self.name)](values)


def _complex(real: Any, imag: Any = None) -> Any:
    imag = convert(0, numbers.dtype_of(real)) if imag is None else imag
    single = numbers.dtype_of(real) == numbers.dtype_of(imag) == np.float32
    result = np.empty(np.broadcast(real, imag).shape, np.complex64 if single else np.complex128)
    result.real, result.imag = real, imag
    return result[()]


def _range(*args: Any) -> Range:
    if any(numbers.dtype_of(x).kind == "f" for x in args):
        raise Misstep("error", "gives range a float")
    start, stop, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
    start, stop, step = (convert(x, INT64) for x in (start, stop, step))
    if type(start) is type(stop) is type(step) is int:
        return Range(start, step, len(range(start, stop, step)))
    return Range(start, step, range_length(start, stop, step))


def _round(x: Any, digits: int | None = None) -> Any:
    return convert(np.rint(x), INT64) if digits is None else np.round(x, digits)


def print_values(threads: Threads, *values: Any) -> None:
    """A line for each thread, as on a GPU."""
    for lane in threads.lanes[:_MAX_PRINTED]:
        print(*(in_lane(value, lane) for value in values))
    if len(threads.lanes) > _MAX_PRINTED:
        print(f"... and {len(threads.lanes) - _MAX_PRINTED} more threads")


_NUMPY_NAMES = {"pow": "power", "fabs": "absolute"} | {
    f"a{f}": f"arc{f}" for f in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")
}


def _from_math(function: Callable[..., Any]) -> Callable[..., Any]:
    name = function.__name__
    vectorised = None if name == "remainder" else getattr(np, _NUMPY_NAMES.get(name, name), None)

    def each(*values: Any) -> Any:
        try:
            return function(*values)
        except (ValueError, OverflowError):  # in a lane that is not executing, most often
            return math.nan

    def slowly(*values: np.ndarray) -> Any:
        return np.vectorize(each, otypes=[values[0].dtype])(*values)

    if name == "ldexp":
        return np.ldexp
    return (
        getattr(np, name)
        if name in ("frexp", "modf")
        else functools.partial(numbers.real_function, vectorised or slowly)
    )


def _carve(memory: View, start: int, shape: tuple[int, ...]) -> View:
    if not 0 <= start <= memory.size - math.prod(shape):
        raise Misstep("out of bounds", f"carves {shape} from {memory.origin.name}[{start}:], which is too short")
    return memory.index(slice(start, start + math.prod(shape)), np.True_).reshape(shape)  # type: ignore[arg-type]


PURE: dict[Any, Callable[..., Any]] = {
    range: _range,
    unrolled: _range,
    carve: _carve,
    len: length,
    tuple: tuple,
    zip: lambda *parts: Zip(parts),
    enumerate: lambda sequence, start=0: Zip((Range(start, 1, length(sequence)), sequence)),
    min: functools.partial(numbers.extreme, np.fmin),
    max: functools.partial(numbers.extreme, np.fmax),
    sum: lambda values: functools.reduce(functools.partial(numbers.binary, operator.add), values),
    np.iinfo: np.iinfo,
    np.finfo: np.finfo,
    abs: abs,
    complex: _complex,
    cmath.phase: np.angle,
    int: lambda x: convert(x, INT64) if numbers.dtype_of(x).kind in "fb" else x,
    float: lambda x: x if numbers.dtype_of(x).kind == "f" else convert(x, np.float64),
    bool: numbers.truth,
    round: _round,
    pow: functools.partial(numbers.binary, operator.pow),
    divmod: lambda a, b: (numbers.binary(operator.floordiv, a, b), numbers.binary(operator.mod, a, b)),
}
PURE |= {function: _from_math(function) for function in vars(math).values() if type(function) is BuiltinFunctionType}
PURE |= {op: functools.partial(numbers.binary, op) for op in BINARY.values()}
PURE |= {getattr(cmath, name): getattr(np, name) for name in ("exp", "log", "sqrt", "sin", "cos", "tan", "tanh")}


def outer_value(function: FunctionType, name: str) -> Any:
    """The value of a name that a function does not assign: from its closure, its module or the built-ins."""
    code = function.__code__
    if name in code.co_freevars:
        return from_host(function.__closure__[code.co_freevars.index(name)].cell_contents, name)  # type: ignore[index]
    for scope in (function.__globals__, vars(builtins)):
        if name in scope:
            return from_host(scope[name], name)
    raise Misstep("error", f"uses the name {name}, which is not defined")


def from_host(value: Any, name: str) -> Any:
    """A Python object as a kernel sees it."""
    if isinstance(value, np.ndarray):
        return constant_array(value, name)
    if type(value) is tuple:
        return tuple(from_host(part, name) for part in value)
    if isinstance(value, StandIn):
        return CudaName()
    if isinstance(value, ModuleType) and value.__name__ in ("numba.cuda", "numba.cuda.cg", "numba.cuda.libdevice"):
        return CudaName(value.__name__.removeprefix("numba.cuda").lstrip("."))
    if isinstance(value, ModuleType):  # after a compilation, some of Numba's have a `__module__` and pass for types
        return value
    if isinstance(value, int) and not isinstance(value, bool):
        return np.uint64(value) if value >= 2**63 else int(value)
    if hasattr(value, "py_func"):  # what cuda.jit returns
        return value.py_func
    if type(value).__module__.startswith("numba") or str(getattr(value, "__module__", "")).startswith("numba"):
        return _from_numba(value)
    return value


def _from_numba(value: Any) -> Any:
    """A type such as `numba.float32`, or something imported from `numba.cuda` by name."""
    cuda = sys.modules.get("numba.cuda")
    for name in (*NAMESPACES, *FUNCTIONS):
        if getattr(cuda, name, None) is value:
            return CudaName(name)
    if getattr(value, "__name__", None) == "literal_unroll":
        return tuple
    if (name := str(value)) in np.sctypeDict:
        return np.dtype(name).type
    raise Misstep("unsupported", f"uses {name}, which the simulator does not have")
