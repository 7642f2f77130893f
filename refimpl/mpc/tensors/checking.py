"""The checking mode. The parties open every operand, so nothing is secret, and run the op in float64 beside it."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..encoding import FINITE, LIMIT, ONE, decode
from ..errors import RangeError
from ..shares import peek
from .dispatch import Op
from .operands import may_be_infinite, public
from .secret import Secret

_GROSS = 0.01  # an error, as a share of 1 + the largest result
_JUMPING = ("div", "floor_divide", "remainder", "fmod", "round", "threshold")  # a last bit can change these by much


def applies(op: Op) -> bool:
    """A view computes nothing, and torch's own `empty` holds anything."""
    return not op.is_view and "empty" not in op.name


def expected(func: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """The op's results on plain copies. It raises what torch would, as for an index that is out of range."""
    args, kwargs = tree_map_only(float, _as_meant, tree_map_only(Tensor, _plain, (args, kwargs)))
    args, kwargs = tree_map_only(torch.dtype, lambda d: torch.float64 if d.is_floating_point else d, (args, kwargs))
    to_integer = func is torch.ops.aten._to_copy.default and kwargs.get("dtype") not in (
        None,
        torch.float64,
        torch.bool,
    )
    if to_integer and not args[0].isfinite().all():
        raise RangeError("infinity is no integer")
    return tree_leaves(func(*args, **kwargs))


def _plain(x: Tensor) -> Tensor:
    wide = torch.float64 if x.is_floating_point() else x.dtype
    if isinstance(x, Secret):
        return decode(peek(x.shares), wide)
    return _as_meant(x.to(wide, copy=True))


def _as_meant(x: Any) -> Any:
    """A public `finfo.min` or `finfo.max` is an infinity."""
    if not may_be_infinite(x):
        return x
    return public(x, torch.float64) if isinstance(x, Tensor) else x * torch.inf


def verify(name: str, results: Any, wanted: list[Tensor]) -> None:
    """Raise RangeError unless each result can stand for what torch gave, and is near it."""
    for result, exact in zip(tree_leaves(results), wanted, strict=True):
        if not isinstance(result, Secret) or result.dtype == torch.bool or not result.numel():
            continue
        if result.is_floating_point():
            _verify_range(result, exact)
            error = (_plain(result) - exact).nan_to_num(0, torch.inf, torch.inf).abs().max()
            if name not in _JUMPING and error > _GROSS * (1 + exact.nan_to_num(0, 0, 0).abs().max()):
                raise RangeError(f"a result is off by {error.item():.4g}: a number on the way was too large or small")
        else:
            found, limits = peek(result.shares), torch.iinfo(result.dtype)
            if ((found < max(limits.min, 1 - LIMIT)) | (found > min(limits.max, LIMIT - 1))).any():
                raise RangeError(f"a result does not fit in {result.dtype}, or is not below 2^62 in size")


def _verify_range(result: Secret, exact: Tensor) -> None:
    if exact.isnan().any():
        raise RangeError("a result is NaN, which has no fixed-point encoding")
    negative, positive = result.facts.infinities
    allowed = (exact == -torch.inf) & bool(negative) | (exact == torch.inf) & bool(positive)
    if (beyond := (exact.abs() >= FINITE / ONE) & ~allowed).any():
        raise RangeError(f"a result, {exact[beyond][0].item():.4g}, is not below 2^40 in size")
