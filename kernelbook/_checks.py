"""The argument checks that all ops share."""

import math
from contextlib import AbstractContextManager, nullcontext
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ._backend import Unsupported

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_HUGE = 1e38  # the kernels take numbers as float32
_ORDINARY = frozenset((Tensor, torch.nn.Parameter))


def check_tensors(**tensors: Any) -> None:
    """Each is a dense tensor, and all are on one device."""
    devices = set()
    for name, x in tensors.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, got {type(x).__name__}")
        if x.is_nested or x.layout != torch.strided:
            raise TypeError(f"{name} must be a dense tensor, not a nested or sparse one")
        devices.add(x.device)
    if len(devices) > 1:
        places = ", ".join(f"{name} is on {x.device}" for name, x in tensors.items())
        raise ValueError(f"the tensors must be on one device: {places}")


def check_floats(**tensors: Tensor) -> None:
    """Each has one of the `FLOATS`."""
    for name, x in tensors.items():
        if x.dtype not in FLOATS:
            raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {x.dtype}")


def checked_number(name: str, value: object, low: float = -_HUGE, high: float = _HUGE) -> float:
    """A finite number from `low` to `high`."""
    if not isinstance(value, (float, int)) and not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not -math.inf < value < math.inf:  # type: ignore[operator]
        raise ValueError(f"{name} must be finite, got {value}")
    if not low <= float(value) <= high:
        raise ValueError(f"{name} must be between {low} and {high}, got {value}")
    return float(value)


def under_autocast(device: torch.device) -> bool:
    """Whether autocast is on for this kind of device."""
    return device.type != "meta" and torch.is_autocast_enabled(device.type)


def autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Under autocast, products run in the lower precision, as PyTorch's do."""
    if not torch._C._is_any_autocast_enabled() or not under_autocast(device := tensors[0].device):
        return tensors
    dtype = torch.get_autocast_dtype(device.type)
    return tuple(x.to(dtype) if x.dtype in FLOATS[:3] else x for x in tensors)


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """For a reference, which chooses its own precision."""
    return torch.autocast(device.type, enabled=False) if under_autocast(device) else nullcontext()


def refuse_forward_mode(message: str) -> None:
    """Under forward-mode differentiation, a launch would drop the tangents without a word."""
    if forward_ad._current_level >= 0:
        raise Unsupported(message)


def is_watched(*tensors: Tensor) -> bool:
    """Whether something is tracing or intercepting torch's ops, and would miss a direct launch."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch.jit.is_tracing():
        return True
    unusual = not _ORDINARY.issuperset(map(type, tensors)) or any(map(Tensor.is_neg, tensors))
    return unusual or torch._C._are_functorch_transforms_active()
