"""While a function is traced, what it could do past the tracer is either passed on to it or refused."""

import contextlib
import itertools
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._subclasses import FakeTensor

from .errors import CaptureError


@contextlib.contextmanager
def disguised(namespaces: Iterable[dict[str, Any]]) -> Iterator[None]:
    """To the code with these globals, a symbolic size is an `int` and prints as one, and a fake tensor is a `Tensor`.

    This thread may not seed torch.
    """
    users = {id(namespace): namespace for namespace in namespaces}
    symbolic_repr, enabled = torch.SymInt.__repr__, torch.backends.mha.get_fastpath_enabled
    thread = threading.get_ident()

    def size_repr(size: torch.SymInt) -> str:
        """`int` adds the guard that the size is what it is."""
        return repr(int(size)) if id(sys._getframe(1).f_globals) in users else symbolic_repr(size)

    def fast_path_enabled() -> bool:
        """`nn.TransformerEncoder` asks this before it chooses a path, which is never the fast one in a trace."""
        caller = sys._getframe(1)
        if caller.f_code is torch.nn.TransformerEncoder.forward.__code__ and threading.get_ident() == thread:
            _refuse_nested_path(caller.f_locals)
        return enabled()

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch.backends.mha, "get_fastpath_enabled", fast_path_enabled))
        stack.enter_context(mock.patch.object(torch.SymInt, "__repr__", size_repr))
        stack.enter_context(mock.patch.object(torch.random, "default_generator", _ReadOnly(torch.default_generator)))
        if torch.cuda.is_initialized():
            generators = tuple(map(_ReadOnly, torch.cuda.default_generators))
            stack.enter_context(mock.patch.object(torch.cuda, "default_generators", generators))
        for namespace, (name, builtin) in itertools.product(users.values(), _BUILTINS.items()):
            if name not in namespace:
                namespace[name] = builtin
                stack.callback(namespace.pop, name)
        yield


def _refuse_nested_path(given: dict[str, Any]) -> None:
    """Takes the arguments of `nn.TransformerEncoder.forward`."""
    encoder, only_padding = given["self"], given["src_key_padding_mask"] is not None and given["mask"] is None
    nests = getattr(encoder, "use_nested_tensor", False) and not encoder.layers[0].training
    if nests and only_padding and given["src"].ndim == 3:
        raise CaptureError(
            "given a padding mask, nn.TransformerEncoder may use nested tensors, which change its result at the "
            "padding: build it with enable_nested_tensor=False, or set its use_nested_tensor to False"
        )


def _isinstance(x: Any, kinds: Any) -> bool:
    return isinstance(x, kinds) or (type(x) in _REAL and issubclass(_REAL[type(x)], kinds))


class _Type:
    """The builtin `type`, as it is called and as it stands in `isinstance`."""

    def __call__(self, *args: Any, **kwargs: Any) -> type:
        kind = type(*args, **kwargs)
        return _REAL.get(kind, kind)

    def __instancecheck__(self, x: Any) -> bool:
        return isinstance(x, type)

    def __subclasscheck__(self, kind: type) -> bool:
        return issubclass(kind, type)

    def __getitem__(self, parameter: Any) -> Any:
        return type[parameter]


_REAL: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool, FakeTensor: torch.Tensor}
_BUILTINS = {"isinstance": _isinstance, "type": _Type()}


class _ReadOnly:
    """A generator. Setting its state is no op, so it would happen once, while tracing, and never again."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator, self._thread = generator, threading.get_ident()

    def __getattr__(self, name: str) -> Any:
        if name in ("manual_seed", "seed", "set_state") and threading.get_ident() == self._thread:
            raise CaptureError("the function sets the state of torch's random generator: do that before the call")
        return getattr(self._generator, name)
