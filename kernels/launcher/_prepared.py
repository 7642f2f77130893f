"""A launch that is worked out once and made many times."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ._gpu import Gpu
from ._kernel import Grid, Kernel, Machine


def prepare(machine: Machine, kernel: Kernel, grid: Grid, *args: Any) -> Callable[..., None]:
    """`machine.launch(kernel, grid, *args)`, as a function of the tensors among `args`, for a fraction of the host time.

    The function must be given tensors of the same shapes, strides, dtypes and device as these. It does not check, and
    it keeps none of them alive. A tensor inside a tuple or a `TensorMap` is not replaced, so there should be none.
    """
    if isinstance(machine, Gpu):
        return machine.prepare(kernel, grid, args)
    fixed = {place: arg for place, arg in enumerate(args) if not isinstance(arg, Tensor)}

    def launch(*tensors: Tensor) -> None:
        filled: list[Any] = list(tensors)
        for place, arg in fixed.items():
            filled.insert(place, arg)
        machine.launch(kernel, grid, *filled)

    return launch
