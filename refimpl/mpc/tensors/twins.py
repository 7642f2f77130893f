"""A secret may be written into a public tensor, as in `out = torch.zeros(n); out[i] = x`.

A tensor cannot change its kind, and it may have views. So its memory gets a secret twin, and from then on every call
of torch is given the same view of the twin instead. The public tensor itself is never written.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from ..errors import UnsupportedOp
from .operands import infinities, shares_of
from .secret import Secret, wrap

RESHAPERS = frozenset(
    getattr(Tensor, f"{name}_")
    for name in ("squeeze", "unsqueeze", "t", "transpose", "swapaxes", "swapdims", "as_strided")
)
"""These change how a tensor views its memory, so they are for the public tensor and not for its twin."""


class Twins:
    """One party's. A twin lasts as long as its public memory."""

    def __init__(self) -> None:
        self._by_storage: weakref.WeakKeyDictionary[Any, Secret] = weakref.WeakKeyDictionary()

    def __bool__(self) -> bool:
        return bool(self._by_storage)

    def add(self, x: Tensor) -> Tensor:
        """Make a twin for all of x's memory, and return the public values that it starts with."""
        whole = x.detach().as_strided((x.untyped_storage().nbytes() // x.itemsize,), (1,), 0)
        self._by_storage[x.untyped_storage()] = wrap(shares_of(whole, x.dtype), x.dtype, infinities(whole))
        return whole

    def current(self, x: Any) -> Any:
        """An argument, with each tensor in it that has a twin replaced."""
        if isinstance(x, Tensor):
            return x if isinstance(x, Secret) or x.layout != torch.strided else self._view(x)
        if isinstance(x, slice):
            return slice(*self.current((x.start, x.stop, x.step)))
        if isinstance(x, (list, tuple)) and not isinstance(x, torch.Size):
            return (list if isinstance(x, list) else tuple)(map(self.current, x))
        return x

    def _view(self, x: Tensor) -> Tensor:
        if (twin := self._by_storage.get(x.untyped_storage())) is None:
            return x
        if x.dtype != twin.dtype:
            raise UnsupportedOp(f"a tensor that holds secrets cannot be viewed as {x.dtype}")
        view = twin.shares.map(lambda term: term.as_strided(x.shape, x.stride(), x.storage_offset()))
        return Secret(view, twin.dtype, twin.facts)
