"""Passes: each edits a graph in place, and leaves its results the same but for rounding."""

import difflib
from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch import fx

from ..listing import listing
from .attention import route_attention
from .batch_norm import fold_batch_norm
from .chains import Launcher
from .common_subexpressions import merge_common_subexpressions
from .constant_folding import fold_constants
from .dead_code import remove_dead_code
from .fusion import fuse_elementwise

PASSES = ("dead_code", "common_subexpressions", "constant_folding", "batch_norm", "attention", "fusion")


class HotOps(NamedTuple):
    """The fast ops that passes put in. With no launcher for its device, a fused op runs its parts in turn."""

    attention: Callable[[], Callable[..., object]]  # makes the function for one instruction
    launcher: Launcher


class Change(NamedTuple):
    """A program before and after one pass. It prints as the lines that differ."""

    name: str
    before: str
    after: str

    def __repr__(self) -> str:
        lines = list(difflib.unified_diff(self.before.splitlines(), self.after.splitlines(), n=0, lineterm=""))
        edits = [f"{line[0]} {line[1:]}" for line in lines[2:] if line[0] != "@"]
        return "\n".join([f"{self.name}:", *edits]) if edits else f"{self.name}: no change"


def apply(graph: fx.Graph, names: Iterable[str], hot: HotOps) -> list[Change]:
    """Run the named passes, always in the order of `PASSES`."""
    passes: dict[str, Callable[[fx.Graph], None]] = {
        "dead_code": remove_dead_code,
        "common_subexpressions": merge_common_subexpressions,
        "constant_folding": fold_constants,
        "batch_norm": fold_batch_norm,
        "attention": lambda graph: route_attention(graph, hot.attention),
        "fusion": lambda graph: fuse_elementwise(graph, hot.launcher),
    }
    changes, text = [], listing(graph, frees=False)
    for name in sorted(set(names), key=PASSES.index):
        passes[name](graph)
        changes.append(Change(name, text, text := listing(graph, frees=False)))
    return changes
