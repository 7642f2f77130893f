"""A port to an accelerator whose attention takes only an additive mask, and whose RoPE takes only a fused table.

The two "kernels" are PyTorch here, and are as strict about their arguments as a vendor's would be. Importing this file
registers them. Running it also checks them: `python docs/examples/additive_backend.py`.
"""

import torch
from torch import Tensor

import kernelbook as kb


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    """It has no causal flag, and knows nothing of booleans."""
    if not isinstance(mask, Tensor) or mask.dtype != q.dtype or mask.ndim != 4:
        raise TypeError("this kernel needs a 4-dimensional additive mask in the input's dtype")
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    return torch.softmax(q @ k.mT * scale + mask, dim=-1) @ v


def rope(x: Tensor, table: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """A row of the table is cos, and then sin."""
    if not isinstance(table, Tensor) or not table.is_contiguous():
        raise TypeError("this kernel needs one contiguous cos_sin table")
    (cos, sin), r = table[positions][:, None].chunk(2, dim=-1), table.shape[1]
    first, second = (slice(0, r, 2), slice(1, r, 2)) if interleaved else (slice(0, r // 2), slice(r // 2, r))
    a, b, out = x[..., first], x[..., second], x.clone()
    out[..., first], out[..., second] = a * cos - b * sin, a * sin + b * cos
    return out


kb.backends.register(
    kb.backends.Backend(name="additive", attention=attention, mask="additive", rope=rope, tables="fused")
)

if __name__ == "__main__":
    print(len(kb.backends.check("additive")), "checks passed")
