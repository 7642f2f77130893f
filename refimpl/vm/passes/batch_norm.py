"""Fold a batch norm into the convolution before it.

    before                                      after
    a = conv2d(x, @w, @b)                       c = conv2d(x, @w', @b')
    c = batch_norm(a, @γ, @β, @μ, @σ², ε)

In eval mode it is c = s (a - μ) + β for each channel, with s = γ / √(σ² + ε). So w' = s w and b' = s (b - μ) + β.

w' is a second copy of the weights. On a GPU it can be avoided, because there the bias is added by a kernel of its own.
If that is to be a fused kernel, it can multiply by s as well, for nothing: c = conv2d(x, @w) · @s + @b'.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from ..effects import Effects, arguments, aten_name, nodes_in
from ..frozen import freeze
from ..rewrite import insert, readers, replace
from .constant_folding import is_frozen

aten = torch.ops.aten


def scale(gamma: Tensor | None, variance: Tensor, eps: float) -> Tensor:
    """s, in at least float32."""
    wide = variance.to(torch.promote_types(variance.dtype, torch.float32))
    return (1 if gamma is None else gamma) / (wide + eps).sqrt()


def shift(s: Tensor, b: Tensor | None, beta: Tensor | None, mean: Tensor, dtype: torch.dtype) -> Tensor:
    """b'."""
    return (s * ((0 if b is None else b) - mean.to(s.dtype)) + (0 if beta is None else beta)).to(dtype)


def scaled(s: Tensor, w: Tensor) -> Tensor:
    """w' in w's dtype and layout, rounded once."""
    return torch.mul(w, s.view(-1, *[1] * (w.ndim - 1)), out=torch.empty_like(w))


def fold_batch_norm(graph: fx.Graph, fuses_on: Callable[[torch.device], bool]) -> None:
    """Where the norm alone reads the convolution, and the weights of both are frozen."""
    for node in _foldable(graph):
        norm, name, result = arguments(node), node.meta["name"], node.meta["val"]
        x, w, b, *geometry = arguments(conv := norm["input"]).values()
        after = result.dtype != torch.float64 and fuses_on(result.device)
        dtype = torch.float32 if after else w.meta["val"].dtype
        channels = w.meta["val"].new_empty(w.meta["val"].shape[0], dtype=dtype)
        s = insert(conv, scale, (norm["weight"], norm["running_var"], norm["eps"]), name=f"{name}.scale", val=channels)
        bias = insert(conv, shift, (s, b, norm["bias"], norm["running_mean"], dtype), name=f"{name}.bias", val=channels)
        if after:
            conv.args, conv.kwargs = (x, w, None, *geometry), {}
            _apply_after(node, s, bias)
        else:
            weight = insert(conv, scaled, (s, w), name=f"{name}.weight", val=w.meta["val"])
            conv.args, conv.kwargs, conv.meta["name"] = (x, weight, bias, *geometry), {}, name
            replace(node, conv)
            freeze(weight)
            freeze(bias)


def _apply_after(node: fx.Node, s: fx.Node, bias: fx.Node) -> None:
    """Replace the norm by elementwise ops in float32, for the fusion pass to gather."""
    result, last = node.meta["val"], node.all_input_nodes[0]
    wide, shape = (
        result.new_empty_strided(result.shape, result.stride(), dtype=torch.float32),
        [-1] + [1] * (result.ndim - 2),
    )
    for op, operand in ((aten.mul.Tensor, s), (aten.add.Tensor, bias)):
        meta: dict[str, Any] = {"name": operand.meta["name"], "val": operand.meta["val"].view(shape), "shares": [0]}
        view = insert(node, aten.view.default, (operand, shape), **meta)
        last = insert(node, op, (last, view), name=f"{node.meta['name']}.{op.__name__[:3]}", val=wide)
        freeze(view)
    replace(node, last if result.dtype == torch.float32 else insert(node, aten.to.dtype, (last, result.dtype)))


def _foldable(graph: fx.Graph) -> list[fx.Node]:
    effects, found = Effects(graph), []
    for node in graph.nodes:
        if aten_name(node) == "batch_norm" and aten_name(conv := node.args[0]) in ("conv1d", "conv2d", "conv3d"):
            result, w = conv.meta["val"], conv.args[1].meta["val"]
            if (
                arguments(node)["training"] is False
                and readers(conv) == [node]
                and (result.ndim, result.dtype) == (w.ndim, node.meta["val"].dtype)  # with no batch, axis 1 is a row
                and all(is_frozen(x, effects) for x in nodes_in((conv.args[1:3], node.args[1:])))
            ):
                found.append(node)
    return found
