"""x[i] for a secret 0-dim i. Torch would ask for its value, so it is made a vector of one, which has a rule."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import UnsupportedOp
from .indices import MASKS
from .operands import is_secret
from .secret import Facts, Secret, session


def getitem(x: Tensor, key: Any) -> Tensor:
    """x[key]."""
    if (found := _scalar_index(x, key)) is None:
        return x[key]
    axis, index, key = found
    return getitem(_like_a_view(x, axis, index), key)


def _like_a_view(x: Tensor, axis: int, index: Tensor) -> Tensor:
    """In torch x[i] is a view, and `x[i][j] = 0` changes x. At a secret i it is a copy, so a write is passed on."""
    part: Any = x.index_select(axis, index)
    shares, facts, writes = part.shares, weakref.proxy(part.facts), [_writes(x)]

    def write_back() -> None:
        if _writes(x) != writes[0]:
            raise UnsupportedOp("x has changed since x[i] was read at a secret i: clone x[i], or assign to it")
        session().twin(x).index_copy_(axis, index, Secret(shares, x.dtype, Facts(facts.infinities, facts.lines)))
        writes[0] = _writes(x)

    index, part.facts.after_write = index.clone(), write_back
    return part


def _writes(x: Tensor) -> tuple[bool, int]:
    x = session().twins.current(x)
    return (True, x.facts.writes) if isinstance(x, Secret) else (False, x._version)


def setitem(x: Tensor, key: Any, value: Any) -> None:
    """x[key] = value."""
    if (found := _scalar_index(x, key)) is None:
        x[key] = value
        return
    axis, index, key = found
    part = x.index_select(axis, index)
    setitem(part, key, value)
    x.index_copy_(axis, index, part)


def _scalar_index(x: Tensor, key: Any) -> tuple[int, Tensor, tuple[Any, ...]] | None:
    """For a secret 0-dim index in the key: its axis, itself as a vector, and the key for what that selects."""
    parts = key if isinstance(key, tuple) else (key,)
    for position, part in enumerate(parts):
        if is_secret(part) and part.ndim == 0 and part.dtype not in MASKS:
            after_dots = any(other is Ellipsis for other in parts[:position])
            axis = x.ndim - _axes_used(parts[position:]) if after_dots else _axes_used(parts[:position])
            return axis, part.reshape(1), (*parts[:position], 0, *parts[position + 1 :])
    return None


def _axes_used(parts: Sequence[Any]) -> int:
    arrays = (torch.as_tensor(part) if not isinstance(part, slice) else None for part in parts if _is_index(part))
    return sum(part.ndim if part is not None and part.dtype in MASKS else 1 for part in arrays)


def _is_index(part: Any) -> bool:
    return part is not None and part is not Ellipsis
