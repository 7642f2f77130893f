"""Where the tokens of one forward pass stand. It is worked out once, and every layer is given the same objects.

They say what is meant, and not how a kernel wants it. So a causal mask is no tensor at all.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..rope import tables
from .config import Config


@dataclass(frozen=True, eq=False)
class Mask:
    """A query sees the keys up to its own, except those that are padding."""

    keep: Tensor | None  # boolean (B, 1, 1, Sk), or None if there is no padding


@dataclass(frozen=True, eq=False)
class Tables:
    """RoPE's tables, each (P, D / 2)."""

    cos: Tensor
    sin: Tensor

    @staticmethod
    def of(config: Config, length: int, like: Tensor) -> "Tables":
        """They are not buffers of the model, which `model.bfloat16()` would round."""
        dtype = torch.promote_types(like.dtype, torch.float32)
        rope = config.head_size, config.rope_base, config.rope_scaling
        return Tables(*tables(length, *rope, dtype=dtype, device=like.device))


class Places(NamedTuple):
    """What attention needs to know about the tokens, besides their vectors."""

    tables: Tables
    positions: Tensor | None  # (B, S), or None for 0, 1, 2 and so on
    mask: Mask

    @staticmethod
    def among(tables: Tables, keep: Tensor, new: int) -> "Places":
        """For the last `new` columns of `keep`, (B, Sk). Padding is False there, and takes up no position."""
        positions = (keep.cumsum(dim=1) - 1).clamp(min=0)
        return Places(tables, positions[:, keep.shape[1] - new :], Mask(keep[:, None, None]))
