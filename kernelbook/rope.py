"""Tables for `kb.apply_rope`: making them, stretching them to longer contexts, and converting their layout."""

from .refimpl.rope import Dynamic, Linear, Llama3, Scaling, Yarn, frequencies, fuse, repeat, split, tables, unrepeat

__all__ = [
    "Dynamic",
    "Linear",
    "Llama3",
    "Scaling",
    "Yarn",
    "frequencies",
    "fuse",
    "repeat",
    "split",
    "tables",
    "unrepeat",
]
