"""Send attention to our own kernels.

    before                                          after
    a = scaled_dot_product_attention(q, k, v)       a = attention(q, k, v)

    s = matmul(q, transpose(k, -2, -1))
    p = softmax(mul(s, 0.125), -1)
    b = matmul(p, v)                                b = attention(q, k, v, scale=0.125)

Attention with dropout stays, since our kernels would draw a different mask from the same seed.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx

from ..effects import Effects, arguments, aten_name
from ..guards import expression
from ..rewrite import insert, replace


def route_attention(graph: fx.Graph, fast: Callable[[], Callable[..., Any]]) -> None:
    """`fast()(q, k, v, mask, causal, scale)` takes (B, H, S, D), with grouped heads, and aligns `causal` top-left."""
    effects = Effects(graph)
    found = {node: call for node in graph.nodes if (call := _called(node) or _written_out(node, effects))}
    for node in reversed(found):  # an earlier one may be a later one's operand
        q, k, v = (x.meta["val"] for x in found[node][:3])
        if _is_plain(q, k, v, node.meta["val"]):
            traced = node.meta["val"]
            replace(node, insert(node, _in_layout_of(traced, fast()), found[node], launches=traced.is_cuda))


def _called(node: fx.Node) -> tuple[Any, ...] | None:
    if aten_name(node) != "scaled_dot_product_attention" or (given := arguments(node))["dropout_p"] != 0:
        return None
    if given["is_causal"] and given["attn_mask"] is not None:
        return None
    return tuple(given[name] for name in ("query", "key", "value", "attn_mask", "is_causal", "scale"))


def _written_out(node: Any, effects: Effects) -> tuple[Any, ...] | None:
    """softmax(scale · q kᵀ) v, where nothing else reads the scores. With a mask it may give NaN where we give 0."""

    def is_step(x: Any, *names: str) -> bool:
        return aten_name(x) in names and len(x.users) == 1 and x.meta["autocast"] == node.meta["autocast"]

    if aten_name(node) != "matmul" or not is_step(p := node.args[0], "softmax") or p.args[1] not in (-1, 3):
        return None
    s, scale = p.args[0], 1.0
    if is_step(s, "mul", "div") and type(factor := s.args[1]) in (int, float) and 1e-30 < abs(factor) < 1e30:
        if s.kwargs:
            return None
        s, scale = s.args[0], factor if aten_name(s) == "mul" else 1 / factor
    if not is_step(s, "matmul") or aten_name(keys := s.args[1]) not in ("transpose", "mT"):
        return None
    q, k, v = s.args[0], keys.args[0], node.args[1]
    swaps_last_two = aten_name(keys) == "mT" or {axis % 4 for axis in keys.args[1:]} == {2, 3}
    return (q, k, v, None, False, scale) if swaps_last_two and all(map(effects.is_steady, (q, k))) else None


def _is_plain(q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> bool:
    """Four axes, one dtype, and no broadcasting but that of grouped heads."""
    if not (q.ndim == k.ndim == v.ndim == 4 and q.dtype == k.dtype == v.dtype and out.is_floating_point()):
        return False
    qs, ks, vs, outs = ([expression(size) for size in x.shape] for x in (q, k, v, out))
    return qs[:2] == outs[:2] and qs[0] == ks[0] and ks[:2] == vs[:2] and math.prod(ks) != 0


def _in_layout_of(traced: Tensor, fast: Callable[..., Any]) -> Callable[..., Tensor]:
    """Later ops may take views that suit only the layout which PyTorch's attention would have given."""
    order = sorted(range(4), key=lambda axis: -_in_example(traced.stride(axis)))
    back, in_order = [order.index(axis) for axis in range(4)], operator.itemgetter(*order)

    def attention(*args: Any) -> Tensor:
        out = fast(*args)
        steps = in_order(out.stride())
        return out if steps[0] >= steps[1] >= steps[2] >= steps[3] else out.permute(order).contiguous().permute(back)

    return attention


def _in_example(size: Any) -> float:
    return size if isinstance(size, int) else size.node.hint or math.inf
