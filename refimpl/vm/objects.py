"""Questions about Python's own objects, for `state`."""

import argparse
import collections
import contextvars
import dis
import functools
import itertools
import sys
import sysconfig
import threading
import weakref
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, MappingProxyType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

_LIBRARIES = ("kernelbook", "torch", "numpy")  # wherever they are installed
_HOLDERS = (
    *(SimpleNamespace, argparse.Namespace, torch.distributions.Distribution),
    *(collections.UserDict, collections.UserList, collections.ChainMap),
)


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


def reader(x: Any) -> Callable[[], list[Any]] | None:
    """How to read what it holds, if it is one of Python's objects that have no plain attributes."""
    match x:
        case MappingProxyType():
            return lambda: [*x.keys(), *x.values()]
        case threading.local():
            return lambda: [*vars(x).keys(), *vars(x).values()]
        case contextvars.ContextVar():
            return lambda: [x.get(x)]
        case itertools.count():
            return lambda: [repr(x)]
        case weakref.ref():
            return lambda: [x()]
    return None


def holds_settings(x: Any) -> bool:
    """Loggers, locks, PyTorch's machinery and VMs change all the time, and decide no result."""
    module = f"{type(x).__module__}."
    if isinstance(x, _HOLDERS):
        return True
    return module.partition(".")[0] not in sys.stdlib_module_names and not module.startswith(
        ("torch.", "kernelbook.vm.")
    )


def recomputed(module: torch.nn.Module) -> set[str]:
    """The attributes that PyTorch's `weight_norm`, `spectral_norm` and `prune` set anew before each forward."""
    hooks = module._forward_pre_hooks.values()
    normalised = {hook.name for hook in hooks if isinstance(hook, WeightNorm | SpectralNorm)}
    pruned = {hook._tensor_name for hook in hooks if isinstance(hook, BasePruningMethod)}
    return (normalised | pruned) & vars(module).keys()


def is_users(module: str | None) -> bool:
    """Whether a module is a script, a notebook or the like, and not an installed library."""
    if (library := (module or "").partition(".")[0]) in sys.stdlib_module_names or library in _LIBRARIES:
        return False
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return module == "__main__" or not (
        "site-packages" in file or "dist-packages" in file or file.startswith(sysconfig.get_path("stdlib"))
    )


def is_users_module(x: Any) -> bool:
    """`is_users`, for any object."""
    return isinstance(x, ModuleType) and is_users(x.__name__)


def imported_in(function: FunctionType) -> list[ModuleType]:
    """The user's modules that an `import` inside the function may name, absolutely or relatively."""
    if not (imports := _imports(function.__code__)):
        return []
    package = (function.__globals__.get("__package__") or "").split(".")
    names = {part for name in imports for part in (name, name.partition(".")[0])}
    paths = {".".join([*package[:depth], name]).strip(".") for name in names for depth in range(len(package) + 1)}
    return [sys.modules[path] for path in sorted(paths) if is_users_module(sys.modules.get(path))]


@functools.lru_cache(maxsize=1024)
def _imports(code: CodeType) -> frozenset[str]:
    inner = [_imports(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return frozenset(step.argval for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME").union(*inner)


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that the code and its inner functions use, and all their names, those of attributes included."""
    inner = [names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    used = frozenset(step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL"))
    return used.union(*(names for names, _ in inner)), frozenset(code.co_names).union(*(names for _, names in inner))
