"""Rules for sums, which are local, and for the reductions that take a tree of comparisons or products."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..recorder import FIXED
from . import infinity
from .indices import check_size, one_hot
from .operands import axes, may_be_infinite, real, rule, term_of
from .secret import Secret, session, wrap


def _accumulating(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    return x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64))


def _adding(op: Callable[[Tensor], Tensor], x: Tensor, dtype: torch.dtype | None) -> Tensor:
    x = _accumulating(x, dtype)
    if may_be_infinite(x):
        return infinity.linear(op, x)
    if x.dtype == torch.bool:
        return op(x.long()) != 0
    with session().party.recorder.span(FIXED, "add"):
        return wrap(term_of(x, x.dtype).map(op), x.dtype)


rule("sum", "nansum")(lambda x, dim=None, keepdim=False, dtype=None: _adding(lambda t: t.sum(dim, keepdim), x, dtype))
rule("cumsum")(lambda x, dim, dtype=None: _adding(lambda t: t.cumsum(dim), x, dtype))
rule("trace")(lambda x: x.diagonal().sum())
rule("any")(lambda x, dim=None, keepdim=False: x.bool().sum(dim, keepdim) != 0)
rule("all")(lambda x, dim=None, keepdim=False: (~x.bool()).sum(dim, keepdim) == 0)
rule("count_nonzero")(lambda x, dim=None: x.bool().sum(dim))


def _count(x: Tensor, dim: Any) -> int:
    return math.prod(x.shape[axis] for axis in axes(x, dim))


def _per(total: Tensor, count: float) -> Tensor:
    if count <= 0 and total.numel():
        raise ValueError("there are too few elements, and a secret cannot be NaN")
    return total / (count or 1)


@rule("mean")
def mean(x: Tensor, dim: Any = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    """A sum, and one truncation."""
    if not (dtype or x.dtype).is_floating_point:
        raise ValueError(f"a mean takes real numbers, got {dtype or x.dtype}")
    return _per(x.sum(dim, keepdim, dtype=dtype), _count(x, dim))


@rule("var_mean")
def var_mean(x: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """Each squared deviation must be below 2^26."""
    centre = mean(x, dim, keepdim=True)
    total = (x - centre).square().sum(dim, keepdim)
    return _per(total, _count(x, dim) - (1 if correction is None else correction)), centre.reshape(total.shape)


rule("var")(lambda *args, **kwargs: var_mean(*args, **kwargs)[0])
rule("std")(lambda *args, **kwargs: var_mean(*args, **kwargs)[0].sqrt())
rule("std_mean")(lambda *args, **kwargs: ((both := var_mean(*args, **kwargs))[0].sqrt(), both[1]))


@rule("linalg_vector_norm")
def norm(x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    """(Σ |x|^p)^(1/p)."""
    x = x.to(dtype or real(x.dtype))
    if order == 0:
        return x.bool().sum(dim, keepdim).to(x.dtype)
    if math.isinf(order):
        return (torch.amax if order > 0 else torch.amin)(x.abs(), axes(x, dim), keepdim)
    return ((x if order % 2 == 0 else x.abs()) ** order).sum(dim, keepdim) ** (1 / order)


rule("norm")(lambda x, order=None, *along, **options: norm(x, 2 if order is None else order, *along, **options))
rule("dist")(lambda x, y, order=2: norm(x - y, order))


def _in_rows(x: Tensor, dim: Any, keepdim: bool) -> tuple[Tensor, list[int]]:
    """x with the reduced axes as one, which is first; and the shape of the result."""
    reduced = axes(x, dim)
    kept = [axis for axis in range(x.ndim) if axis not in reduced]
    shape = [1 if axis in reduced else size for axis, size in enumerate(x.shape) if keepdim or axis in kept]
    return x.permute(*reduced, *kept).reshape(_count(x, dim), math.prod(shape)) if x.ndim else x.view(1, 1), shape


def _tournament(rows: Tensor, match: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Neighbours meet in pairs, so n rows take log2 n matches one after another."""
    if not len(rows):
        raise IndexError("this reduction needs at least one element along its axes")
    while (paired := len(rows) // 2 * 2) > 0:
        rows = torch.cat([match(rows[:paired:2], rows[1:paired:2]), rows[paired:]])
    return rows[0]


def _reduce(match: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    rows, shape = _in_rows(x, dim, keepdim)
    return _tournament(rows, match).reshape(shape)


rule("amax")(functools.partial(_reduce, torch.maximum))
rule("amin")(functools.partial(_reduce, torch.minimum))
rule("aminmax")(lambda x, dim=None, keepdim=False: tuple(f(x, axes(x, dim), keepdim) for f in (torch.amin, torch.amax)))


@rule("prod")
def prod(x: Tensor, dim: Any = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    """Every partial product must be in range."""
    x = _accumulating(x, dtype)
    return _reduce(torch.mul, x, dim, keepdim) if _count(x, dim) else x.sum(dim, keepdim) + 1


@rule("cumprod")
def cumprod(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Each element's run of factors doubles in every step."""
    rows, reach = torch.atleast_1d(_accumulating(x, dtype)).movedim(dim, 0), 1
    while reach < len(rows):
        rows, reach = torch.cat([rows[:reach], rows[reach:] * rows[:-reach]]), 2 * reach
    return rows.movedim(0, dim).reshape(x.shape)


def _encoded(x: Tensor) -> Tensor:
    """As integers that are in the same order, with all infinities of one sign equal."""
    return wrap(term_of(infinity.saturated(x), torch.int64 if x.dtype == torch.bool else x.dtype), torch.int64)


def _decoded(encoded: Any, like: Any) -> Tensor:
    return encoded.bool() if like.dtype == torch.bool else wrap(encoded.shares, like.dtype, like.facts.infinities)


def _best(beats: Callable[..., Tensor], x: Secret, dim: Any = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """Each value carries its index through the tournament. In a tie the first wins."""
    rows, shape = _in_rows(_encoded(x), dim, keepdim)
    places = torch.arange(len(rows), device=x.device)[:, None].expand(rows.shape)
    value, place = _tournament(
        torch.stack([rows, places], 1), lambda a, b: torch.where(beats(b[:, :1], a[:, :1]), b, a)
    )
    return _decoded(value.reshape(shape).clone(), x), place.reshape(shape).clone()


rule("argmax")(lambda *args: _best(torch.gt, *args)[1])
rule("argmin")(lambda *args: _best(torch.lt, *args)[1])
rule("max")(lambda x, *along: _best(torch.gt, x, *along) if along else x.amax())
rule("min")(lambda x, *along: _best(torch.lt, x, *along) if along else x.amin())


@rule("sort")
def sort(x: Secret, dim: int = -1, descending: bool = False, stable: bool | None = None) -> tuple[Tensor, Tensor]:
    """Stable. Every pair is compared at once, which gives each element its rank in few rounds, and n² bytes."""
    rows = torch.atleast_1d(_encoded(x)).movedim(dim, -1)
    check_size("sorting", rows.numel() * rows.shape[-1])
    places, keys = torch.arange(rows.shape[-1], device=x.device), -rows if descending else rows
    ranks = (keys[..., None, :] < keys[..., None] + (places < places[:, None])).sum(-1)
    moved = torch.stack([rows, places.expand(rows.shape)], -2) @ one_hot(ranks, len(places))
    values, indices = (moved[..., i, :].movedim(-1, dim).reshape(x.shape).clone() for i in range(2))
    return _decoded(values, x), indices


@rule("topk")
def topk(x: Secret, k: int, dim: int = -1, largest: bool = True, in_order: bool = True) -> tuple[Tensor, ...]:
    """By sorting."""
    if not 0 <= k <= (x.size(dim) if x.ndim else 1):
        raise ValueError(f"k = {k} is out of range")
    return tuple(part.narrow(dim, 0, k) if x.ndim else part for part in sort(x, dim, largest))


@rule("median")
def median(x: Secret, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower of the middle two, by sorting."""
    rows, shape = _in_rows(x, dim, keepdim)
    values, indices = (part[(len(rows) - 1) // 2].reshape(shape) for part in rows.sort(0))
    return values if dim is None else (values, indices)
