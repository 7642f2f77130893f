"""Compute once what the graph computes twice.

    before                          after
    a = exp(x)                      a = exp(x)
    b = exp(x)
    c = add(a, b)                   c = add(a, a)

Not if x changes in between, if a or b is changed later, or if the caller gets either. The price is that a lives longer.
"""

from collections.abc import Hashable

from torch import fx

from ..effects import Effects
from ..rewrite import replace


def merge_common_subexpressions(graph: fx.Graph) -> None:
    """In one sweep: when two ops are merged, their readers come to have equal arguments too."""
    effects, first = Effects(graph), dict[Hashable, fx.Node]()
    for node in graph.nodes:
        if effects.is_a_value(node):
            # As text, because 2 == 2.0 and 0.0 == -0.0, though they give different results.
            arguments = repr(fx.map_arg((node.args, node.kwargs), lambda operand: {id(operand)}))  # type: ignore[arg-type,return-value]
            if (twin := first.setdefault((node.target, arguments, node.meta["autocast"]), node)) is not node:
                replace(node, twin)
