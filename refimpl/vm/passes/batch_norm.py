"""Fold a batch norm into the convolution before it.

    before                                      after
    a = conv2d(x, @w, @b)                       c = conv2d(x, @w', @b')
    c = batch_norm(a, @γ, @β, @μ, @σ², ε)

In eval mode it is c = s (a - μ) + β for each channel, with s = γ / √(σ² + ε). So w' = s w and b' = s (b - μ) + β.
"""

import torch
from torch import Tensor, fx

from ..effects import Effects, arguments, aten_name, nodes_in
from ..frozen import freeze
from ..rewrite import insert, readers, replace
from .constant_folding import is_frozen


def folded_weight(w: Tensor, gamma: Tensor | None, variance: Tensor, eps: float) -> Tensor:
    """w' in w's dtype and layout, rounded once."""
    return torch.mul(w, _scale(gamma, variance, eps).view(-1, *[1] * (w.ndim - 1)), out=torch.empty_like(w))


def folded_bias(
    w: Tensor, b: Tensor | None, gamma: Tensor | None, beta: Tensor | None, mean: Tensor, variance: Tensor, eps: float
) -> Tensor:
    """b' in w's dtype."""
    scale = _scale(gamma, variance, eps)
    return (scale * ((0 if b is None else b) - mean.to(scale.dtype)) + (0 if beta is None else beta)).to(w.dtype)


def _scale(gamma: Tensor | None, variance: Tensor, eps: float) -> Tensor:
    wide = variance.to(torch.promote_types(variance.dtype, torch.float32))
    return (1 if gamma is None else gamma) / (wide + eps).sqrt()


def fold_batch_norm(graph: fx.Graph) -> None:
    """Where the norm alone reads the convolution, and the weights of both are frozen."""
    for node in _foldable(graph):
        norm = arguments(node)
        conv, gamma, variance, eps = norm["input"], norm["weight"], norm["running_var"], norm["eps"]
        x, w, b, *geometry = arguments(conv).values()
        for_bias = (w, b, gamma, norm["bias"], norm["running_mean"], variance, eps)
        name, channels = node.meta["name"], w.meta["val"].new_empty(w.meta["val"].shape[0])
        weight = insert(conv, folded_weight, (w, gamma, variance, eps), name=f"{name}.weight", val=w.meta["val"])
        bias = insert(conv, folded_bias, for_bias, name=f"{name}.bias", val=channels)
        conv.args, conv.kwargs, conv.meta["name"] = (x, weight, bias, *geometry), {}, name
        replace(node, conv)
        freeze(weight)
        freeze(bias)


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
