"""RoPE, RMSNorm and SwiGLU: a few FLOPs for each number, so all that matters is to move each byte once.

Each is a module with `forward` and `backward`, which take the machine and then the op's arguments. Start with `runs`.
"""

import functools
import importlib
from typing import Any


@functools.cache
def kernels_of(op: str) -> Any:
    """The module of that name. It is imported at its first use, because that imports Numba."""
    return importlib.import_module(f"{__name__}.{op}")
