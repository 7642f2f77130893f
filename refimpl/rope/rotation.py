"""The rotation: each pair of channels is a point in a plane, turned by an angle that grows with the position."""

import torch
from torch import Tensor
from torch.nn.functional import embedding

from ..cost import Cost


def plain_rope(
    x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None, interleaved: bool = False
) -> Tensor:
    """(a, b) -> (a cos - b sin, a sin + b cos), in float32 at least, and rounded once to x's dtype.

    x: (B, H, S, D). cos and sin: (P, r / 2), where the first r channels turn and the rest pass through. positions:
    (B, S), the row of the tables for each token; by default 0, 1, 2 and so on.
    Pair i is channels i and i + r / 2 or, if `interleaved`, 2i and 2i + 1.
    """
    r, working = 2 * cos.shape[1], torch.promote_types(x.dtype, torch.float32)
    if positions is None:
        cos, sin = cos[: x.shape[2]], sin[: x.shape[2]]  # (S, r / 2)
    else:
        cos, sin = embedding(positions, cos)[:, None], embedding(positions, sin)[:, None]  # (B, 1, S, r / 2)
    turning, cos, sin = x[..., :r].to(working), cos.to(working), sin.to(working)
    a, b = (turning[..., 0::2], turning[..., 1::2]) if interleaved else (turning[..., : r // 2], turning[..., r // 2 :])
    pair = a * cos - b * sin, a * sin + b * cos
    turned = torch.stack(pair, dim=-1).flatten(-2) if interleaved else torch.cat(pair, dim=-1)
    return torch.cat([turned.to(x.dtype), x[..., r:]], dim=-1)


def rope_cost(batch: int, heads: int, length: int, size: int, itemsize: int = 2) -> Cost:
    """Six FLOPs a pair. x is read and written once, and the float32 tables are read once for all heads."""
    numbers = batch * heads * length * size
    return Cost(3 * numbers, 2 * numbers * itemsize + length * size * 4)
