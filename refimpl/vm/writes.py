"""Whether a weight has been written, without reading it.

A tensor's version counter misses `w.data.mul_(2)`, and the running statistics of a batch norm. So we also watch the
storage. PyTorch can mark one copy-on-write, and clears the mark when anything asks for leave to write. As there is no
other owner, nothing is ever copied. A storage that NumPy, a file or another process also holds is compared with a copy
instead, and so is a small one on the CPU.
"""

import functools
import itertools
import operator
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

_SMALL = 2**16  # bytes
_is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]
_version = operator.attrgetter("_version")
_clock = itertools.count(1)


class _Storage:
    """When one storage was last found to have been written. Every VM that reads the storage shares this."""

    latest = 0  # of all storages

    def __init__(self) -> None:
        self.time = 0
        self.copy: Tensor | None = None

    def poll(self, w: Tensor) -> int:
        if self.copy is None and self.time and _is_marked(w):
            return self.time
        content = torch.empty(0, dtype=torch.uint8, device=w.device).set_(w.untyped_storage())
        if self.copy is not None and torch.equal(content, self.copy):
            return self.time
        self.copy = None if _mark(w) else content.clone()
        self.time = _Storage.latest = next(_clock)
        return self.time


_storages: weakref.WeakKeyDictionary[Any, _Storage] = weakref.WeakKeyDictionary()


class Writes:
    """Watches some weights."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        self._weights = list({id(w): w for w in weights}.values())
        self._counted = [w for w in self._weights if not w.is_inference()]
        self._times: list[int] = []
        self._versions: list[int] = []
        self._latest = -1
        self.happened()

    def happened(self) -> bool:
        """Whether any may have been written since this was last asked."""
        versions, latest = list(map(_version, self._counted)), _Storage.latest
        if versions == self._versions and latest == self._latest and all(map(_is_marked, self._weights)):
            return False
        times = [_storages.setdefault(w.untyped_storage(), _Storage()).poll(w) for w in self._weights]
        changed = (times, versions) != (self._times, self._versions)
        self._times, self._versions, self._latest = times, versions, latest
        return changed


def note_write(w: Tensor) -> None:
    """For a write that went past PyTorch's own check."""
    if _is_marked(w):
        w.data_ptr()  # asks for leave to write


def _mark(w: Tensor) -> bool:
    storage = w.untyped_storage()
    if not storage.resizable() or (w.is_cpu and (storage.is_shared() or storage.nbytes() <= _SMALL)):
        return False
    try:
        torch._lazy_clone(w)  # the clone is dropped at once
    except RuntimeError:  # its allocator does not allow it
        return False
    _follow_optimizers()
    return bool(_is_marked(w))


@functools.cache
def _follow_optimizers() -> None:
    """On a GPU, their kernels write many tensors at once, without asking leave and not always counting a version."""

    def after_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        for w in (w for group in optimizer.param_groups for w in group["params"]):
            if type(w) in (Tensor, torch.nn.Parameter) and w.layout == torch.strided:
                note_write(w)

    register_optimizer_step_post_hook(after_step)
