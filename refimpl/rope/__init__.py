"""Rotary position embedding (RoPE) in pure PyTorch: the rotation, its tables, and the ways to stretch them."""

from .rotation import plain_rope, rope_cost
from .scaling import Dynamic, Linear, Llama3, Scaling, Yarn, frequencies
from .tables import fuse, repeat, split, tables, unrepeat

__all__ = [
    "Dynamic",
    "Linear",
    "Llama3",
    "Scaling",
    "Yarn",
    "frequencies",
    "fuse",
    "plain_rope",
    "repeat",
    "rope_cost",
    "split",
    "tables",
    "unrepeat",
]
