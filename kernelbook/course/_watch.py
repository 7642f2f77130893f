"""Watching PyTorch code as it runs: its memory, its matrix products, and calls that an assignment rules out."""

import sys
import traceback
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import Tensor, strided
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ._verdict import CheckFailed, students_line

_LEFT_OPERAND = {"mm": 0, "bmm": 0, "mv": 0, "dot": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}


@dataclass
class Usage:
    """What the code in a `watch` block used. Memory counts storages made in the block, so a view is free."""

    peak_bytes: int = 0  # the most that was alive at once
    largest: str = ""  # the largest storage and the line that made it, to end a message with
    flops: int = 0  # of matrix products alone
    ops: int = 0  # views included


@contextmanager
def watch(forbid: Mapping[str, str] | None = None) -> Iterator[Usage]:
    """Measure the PyTorch code that this thread runs in the block, and raise `CheckFailed` if it uses what it may not.

    `forbid` maps a name to the sentence that explains why. A name is that of a torch function, method or ATen op,
    with no underscores at its ends, such as "index_add". "kernelbook" stands for all of this library's ops, and
    "accumulate" for `index_put` with `accumulate=True`. What is watched is the call, however it was spelled.
    Converting to NumPy is always refused, since nothing can be measured there.
    """
    rules = _Rules({**dict.fromkeys(("numpy", "array"), "Stay in PyTorch, where work is measured."), **(forbid or {})})
    usage = Usage()
    try:
        with _Functions(rules), _Ops(rules, usage):
            yield usage
    finally:
        if rules.broken:  # raised here, and not at the call, where the answer's own `except` could swallow it
            raise CheckFailed(rules.broken) from None


class _Rules:
    """Remembers the first forbidden call."""

    def __init__(self, forbidden: Mapping[str, str]) -> None:
        self.forbidden, self.broken = forbidden, ""
        self.outside = {frame for frame, _ in _stack() if frame.f_globals is not globals()}

    def note(self, name: str) -> None:
        if name in self.forbidden and not self.broken:
            self.broken = f"`{name}` is not allowed here. {self.forbidden[name]}{students_line(_stack())}"

    def note_callers(self) -> None:
        """The library's references are plain PyTorch, so only the stack tells them from a student's code."""
        for frame, _ in _stack():
            if frame in self.outside:
                return
            module = frame.f_globals.get("__name__", "")
            if module.startswith("kernelbook.") and not module.startswith(
                ("kernelbook.course", "kernelbook.notebooks")
            ):
                self.note("kernelbook")


class _Functions(TorchFunctionMode):
    """Sees calls as they were written, before PyTorch breaks them into ops."""

    def __init__(self, rules: _Rules) -> None:
        super().__init__()
        self.rules = rules

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.rules.note(getattr(function, "__name__", "").partition(".")[0].strip("_"))
        if "kernelbook" in self.rules.forbidden:
            self.rules.note_callers()
        return function(*args, **(kwargs or {}))


class _Ops(TorchDispatchMode):
    """Sees each op that really runs, and so each allocation."""

    def __init__(self, rules: _Rules, usage: Usage) -> None:
        super().__init__()
        self.rules, self.usage = rules, usage
        self.alive = self.largest = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first op spends a second on importing the compiler

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = op.overloadpacket.__name__.strip("_")
        self.rules.note(name)
        self.rules.note(op.namespace)
        if name.startswith("index_put") and (args[3] if len(args) > 3 else kwargs.get("accumulate")):
            self.rules.note("accumulate")
        result = op(*args, **kwargs)

        self.usage.ops += 1
        if name in _LEFT_OPERAND:
            self.usage.flops += 2 * result.numel() * args[_LEFT_OPERAND[name]].shape[-1]
        given = [x.untyped_storage() for x in _tensors([args, list(kwargs.values())])]
        for x in _tensors(result):
            if not any(x.untyped_storage() is storage for storage in given):
                self.allocated(x)
        return result

    def allocated(self, x: Tensor) -> None:
        size = x.untyped_storage().nbytes()
        self.alive += size
        weakref.finalize(x.untyped_storage(), self.freed, size)
        self.usage.peak_bytes = max(self.usage.peak_bytes, self.alive)
        if size > self.largest:
            self.largest, place = size, students_line(_stack())
            self.usage.largest = f"The largest tensor has the shape {tuple(x.shape)} and takes {size:,} bytes.{place}"

    def freed(self, size: int) -> None:
        self.alive -= size


def _stack() -> Iterator[tuple[FrameType, int]]:
    return traceback.walk_stack(sys._getframe(1))


def _tensors(tree: Any) -> Iterator[Tensor]:
    if isinstance(tree, Tensor) and tree.layout == strided:
        yield tree
    elif isinstance(tree, list | tuple):
        for branch in tree:
            yield from _tensors(branch)
