"""While a function is traced, what it could do past the tracer is either passed on to it or refused."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

import torch

from .errors import CaptureError


@contextlib.contextmanager
def disguised(namespaces: Iterable[dict[str, Any]]) -> Iterator[None]:
    """To the code with these globals, a symbolic size is an `int` and prints as one. No code may seed torch."""
    users = {id(namespace): namespace for namespace in namespaces}
    symbolic_repr = torch.SymInt.__repr__

    def size_repr(size: torch.SymInt) -> str:
        """`int` adds the guard that the size is what it is."""
        return repr(int(size)) if id(sys._getframe(1).f_globals) in users else symbolic_repr(size)

    patched = [namespace for namespace in users.values() if "isinstance" not in namespace]
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch.SymInt, "__repr__", size_repr))
        stack.enter_context(mock.patch.object(torch.random, "default_generator", _ReadOnly(torch.default_generator)))
        if torch.cuda.is_initialized():
            generators = tuple(map(_ReadOnly, torch.cuda.default_generators))
            stack.enter_context(mock.patch.object(torch.cuda, "default_generators", generators))
        for namespace in patched:
            namespace["isinstance"] = _isinstance
            stack.callback(namespace.pop, "isinstance")
        yield


def _isinstance(x: Any, kinds: Any) -> bool:
    plain = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}.get(type(x), x)
    return isinstance(x, kinds) or isinstance(plain, kinds)


class _ReadOnly:
    """A generator. Setting its state is no op, so it would happen once, while tracing, and never again."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator

    def __getattr__(self, name: str) -> Any:
        if name in ("manual_seed", "seed", "set_state"):
            raise CaptureError("the function sets the state of torch's random generator: do that before the call")
        return getattr(self._generator, name)
