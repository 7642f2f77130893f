"""Questions about Python's own objects, for `state`."""

import argparse
import dis
import functools
import sys
import sysconfig
from types import CellType, CodeType, SimpleNamespace
from typing import Any

import numpy as np
import torch


def generator_state(generator: Any) -> Any:
    """The state of one of Python's or NumPy's random generators."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def cell_contents(cell: CellType, key: str, default: None) -> Any:
    """`getattr`, for a variable of a closure."""
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return default


def holds_settings(x: Any) -> bool:
    """Loggers, locks, PyTorch's machinery and VMs change all the time, and decide no result."""
    module = f"{type(x).__module__}."
    if isinstance(x, SimpleNamespace | argparse.Namespace | torch.distributions.Distribution):
        return True
    return module.partition(".")[0] not in sys.stdlib_module_names and not module.startswith(
        ("torch.", "kernelbook.vm.")
    )


def is_users(module: str | None) -> bool:
    """Whether a module is a script, a notebook or the like, and not an installed library."""
    if (library := (module or "").partition(".")[0]) in sys.stdlib_module_names or library == "kernelbook":
        return False
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return module == "__main__" or not (
        "site-packages" in file or "dist-packages" in file or file.startswith(sysconfig.get_path("stdlib"))
    )


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that the code and its inner functions use, and all their names, those of attributes included."""
    inner = [names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    used = frozenset(step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL"))
    return used.union(*(names for names, _ in inner)), frozenset(code.co_names).union(*(names for _, names in inner))
