"""From a function and one call to a graph of PyTorch's ops, with `torch.export`.

The function is run once on fake tensors, which have symbolic sizes and no values. Its weights become inputs of the
graph too, so tracing changes none of them, and a program reads the very tensors that the module holds.
"""

import contextlib
import itertools
import logging
import operator
import random
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from .errors import CaptureError
from .guards import Guards, Measure, measures_of
from .inputs import PLAIN, Call, unknown_type, why_not_traceable
from .state import State, generator_state
from .tidy import tidy

_COMPUTED = (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
_ON_DATA = ("GuardOnDataDependentSymNode", "DataDependentOutputException")


class Trace(NamedTuple):
    """A graph whose inputs are a call's tensors, what it assumes, and how to nest its flat results."""

    graph: fx.Graph
    guards: Guards
    state: State
    nest: Callable[[tuple[Any, ...]], Any]


def trace(function: Callable[..., Any], call: Call) -> Trace:
    """Raises CaptureError. A function that cannot take symbolic sizes is traced at exactly these."""
    names = call.names(function)
    call.check(names)
    first = {id(x): name for name, x in reversed(list(zip(names, call.leaves, strict=True)))}
    traced = _Traced(function, call, [first[id(x)] for x in call.tensors])
    for symbolic in (True, False):
        try:
            return traced.export(symbolic)
        except CaptureError:
            raise
        except Exception as error:
            if type(error).__name__ in _ON_DATA or "numpy" in str(error):
                raise CaptureError(
                    f"Python reads the values in a tensor{_where(error)}. Control flow that depends on data cannot be "
                    "captured: use torch.where, or capture the parts before and after it"
                ) from error
            if not symbolic:
                message = str(error).strip().partition("\n")[0]
                raise CaptureError(f"tracing failed{_where(error)} with {type(error).__name__}: {message}") from error
    raise AssertionError("the last attempt returns or raises")


class _Traced:
    """The function as `torch.export` wants it: from lists of tensors to a flat list."""

    def __init__(self, function: Callable[..., Any], call: Call, names: list[str]) -> None:
        self.function, self.call, self.names, self.state = function, call, names, State(function)
        self.weights = [(name, w) for name, w in self.state.tensors if not why_not_traceable(w)]
        self.measures: list[Measure] = []
        self.error: Exception | None = None

    def export(self, symbolic: bool) -> Trace:
        class Flat(torch.nn.Module):
            forward = staticmethod(self.forward)

        known, self.error = len(self.weights), None
        with _quiet(), torch.inference_mode(False), torch.no_grad():
            with FakeTensorMode():
                inputs = list(map(_blank, self.call.tensors, self.call.devices))
                weights = [_blank(w, w.device) for _, w in self.weights]
            auto = [dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO) if symbolic else None for x in inputs]
            shapes = (auto, [None] * known)
            exported = torch.export.export(Flat(), (inputs, weights), dynamic_shapes=shapes, strict=False)
        if len(self.weights) > known:  # it used a tensor that `State` had not found
            return self.export(symbolic)
        if self.error:
            raise self.error
        graph = tidy(exported, self.names, self.weights)
        offsets = any("as_strided" in str(n.target) or "storage_offset" in str(n.target) for n in graph.nodes)
        return Trace(graph, Guards(self.measures, self.shape_env, offsets), self.state, self.nest)

    def forward(self, inputs: list[Tensor], weights: list[Tensor]) -> list[Any]:
        self.measures = measures_of(inputs, self.names)
        self.shape_env = torch.empty(0).fake_mode.shape_env  # type: ignore[attr-defined]
        stand_ins = _StandIns(self.weights, weights)
        arguments, drawn = self.call.rebuilt(inputs), _generators()
        leaves, structure = pytree.tree_flatten(arguments)
        try:
            with stand_ins:
                result = self.function(*arguments[0], **arguments[1])
            self.state.restore(only=lambda new, old: new is stand_ins.known.get(id(old), self))  # `self.sum += x`
            after, structure_after = pytree.tree_flatten(arguments)
            if structure_after != structure or not all(map(operator.is_, after, leaves)):
                raise CaptureError("the function changes a list or dict among its arguments, which cannot be replayed")
            if _generators() != drawn:
                raise CaptureError("the function draws from Python's or NumPy's random generator: use torch's")
            if place := self.state.change():
                raise CaptureError(
                    f"the function changes {place}, and only changes inside a tensor can be replayed, such as "
                    "`total.add_(x)`. If it is filling a cache, call it once before capturing"
                )
            flat, self.nest = _flatten(pytree.tree_map_only(Tensor, stand_ins.fake, result))
            return flat
        except Exception as error:  # raised outside, or `export` would print its unfinished graph
            self.error = error
            return []
        finally:
            self.state.restore()


class _StandIns(TorchFunctionMode):
    """Gives every op a fake tensor in the place of each real one."""

    def __init__(self, weights: list[tuple[str, Tensor]], fakes: list[Tensor]) -> None:
        super().__init__()
        self.weights = weights
        self.known = {id(w): fake for (_, w), fake in zip(weights, fakes, strict=True)}

    def fake(self, x: Tensor) -> Tensor:
        if isinstance(x, FakeTensor) or torch._C._functorch.is_functorch_wrapped_tensor(x):
            return x
        if id(x) not in self.known:
            if reason := why_not_traceable(x):
                raise CaptureError(f"the function uses a tensor that is {reason}")
            if any(name == "unnamed" for name, _ in self.weights[1000:]):
                raise CaptureError("the function makes new tensors by a way that tracing cannot see")
            self.weights.append(("unnamed", x))
            self.known[id(x)] = _blank(x, x.device)
        return self.known[id(x)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._C._set_grad_enabled:  # a program always runs without gradients
            return None
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            raise CaptureError("the function assigns to a tensor's .data, which cannot be replayed: use copy_")
        args, kwargs = pytree.tree_map_only(Tensor, self.fake, (args, kwargs or {}))
        if func is Tensor.contiguous:  # would leave no trace if the fake is contiguous, though the real one may not be
            func = torch.ops.aten.contiguous.default
        return func(*args, **kwargs)


def _blank(x: Tensor, device: torch.device) -> Tensor:
    """A tensor laid out like x. For a DTensor, like the whole of it."""
    if not x.storage_offset():
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)
    end = x.storage_offset() + sum(size * step for size, step in zip(x.shape, x.stride(), strict=True)) + 1
    return torch.empty(end, dtype=x.dtype, device=device).as_strided(x.shape, x.stride(), x.storage_offset()).detach()


def _flatten(result: Any) -> tuple[list[Any], Callable[[tuple[Any, ...]], Any]]:
    """The parts of a result that instructions compute, and the function that makes the result from them."""
    leaves, structure = pytree.tree_flatten(result, is_leaf=lambda x: isinstance(x, torch.Size))
    flat: list[Any] = []
    makers: list[Callable[[Iterator[Any]], Any]] = []
    for leaf in leaves:
        if isinstance(leaf, _COMPUTED):
            flat.append(leaf)
            makers.append(next)
        elif isinstance(leaf, torch.Size):
            flat.extend(leaf)
            makers.append(lambda values, n=len(leaf): torch.Size(itertools.islice(values, n)))  # type: ignore[misc]
        elif isinstance(leaf, PLAIN):
            makers.append(lambda values, leaf=leaf: leaf)  # type: ignore[misc]
        else:
            raise CaptureError(f"the result holds {unknown_type(leaf)}")

    def nest(results: tuple[Any, ...]) -> Any:
        values = iter(results)
        return pytree.tree_unflatten([make(values) for make in makers], structure)

    return flat, operator.itemgetter(0) if isinstance(result, Tensor) else nest


def _generators() -> str:
    return repr([generator_state(random), *map(np.ndarray.tobytes, map(np.asarray, generator_state(np.random)))])


def _where(error: Exception) -> str:
    """The innermost line that is not in PyTorch, in Python's library or in this file."""
    outside = (str(Path(torch.__file__).parent), __file__, "<")
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        in_python = Path(frame.filename).parent == Path(sysconfig.get_path("stdlib"))
        if not frame.filename.startswith(outside) and not in_python:
            return f" in {frame.name}, at `{frame.line}`"
    return ""


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The tracer logs pages about each error that it raises."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(level)
