"""The KV cache: every layer's keys and values of the tokens so far."""

import torch
from torch import Tensor

from ..rope import Dynamic
from .config import Config
from .places import Mask, Places, Tables


class KVCache:
    """Room for `capacity` tokens of each sequence, padding included, in the dtype and on the device of `like`."""

    def __init__(self, config: Config, batch: int, capacity: int, like: Tensor) -> None:
        shape = batch, config.kv_heads, capacity, config.head_size
        self.k, self.v = ([like.new_zeros(shape) for _ in range(config.layers)] for _ in "kv")
        self.keep = like.new_ones((batch, capacity), dtype=torch.bool)
        self.config, self.tables = config, Tables.of(config, capacity, like)
        self.length, self.padded = 0, False

    def locate(self, new: int, keep: Tensor | None) -> Places:
        """The places of the next `new` tokens. `keep` marks the padding among them, or among all the tokens."""
        stop = self.length + new
        if isinstance(self.config.rope_scaling, Dynamic):  # the keys in the cache stay as they were turned
            self.tables = Tables.of(self.config, stop, self.k[0])
        self.keep[:, self.length : stop] = True
        if keep is not None:
            self.keep[:, stop - keep.shape[1] : stop], self.padded = keep, True
        if self.padded:
            return Places.among(self.tables, self.keep[:, :stop], new)
        positions = torch.arange(self.length, stop, device=self.keep.device)
        return Places(self.tables, positions.expand(len(self.keep), new), Mask(None))

    def append(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Store a layer's new k and v, (B, Hk, S, D). Returns all that it then holds."""
        start, stop = self.length, self.length + k.shape[2]
        self.k[layer][:, :, start:stop], self.v[layer][:, :, start:stop] = k, v
        return self.k[layer][:, :, :stop], self.v[layer][:, :, :stop]

    def advance(self, new: int) -> None:
        """Count the new tokens. This comes last, so that a pass that fails can be tried again."""
        self.length += new
