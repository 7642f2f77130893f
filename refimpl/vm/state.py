"""The Python objects that a function can read, and whether any has changed.

A trace sees `self.scale` as the number that it was, and `if self.training` as the branch that was taken. So we note
every place that can be reached from the function, and what it holds: attributes, containers, closures, and the globals
that the user's code names. The globals of installed libraries are taken to be fixed.
"""

import collections
import contextlib
import functools
import itertools
import operator
import random
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .errors import CaptureError
from .inputs import PLAIN
from .objects import (
    cell_contents,
    generator_state,
    holds_settings,
    imported_in,
    is_users,
    is_users_module,
    names_in,
    reader,
    recomputed,
)

_MISSING = object()
_TABLE = 100  # entries
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_UNREAD = set(vars(torch.nn.Module())) - {"training"}  # bookkeeping, and the parts above, which are watched inside
_Children = Iterable[tuple[str, Any]]


class Probe(NamedTuple):
    """A place that is not an entry of a dict: how to read it, how to put it back, and what it held."""

    name: str
    read: Callable[[], list[Any]]
    write: Callable[[list[Any]], Any] | None
    held: list[Any]


class State:
    """All that can be reached from `function`, as it is now. `tensors` are its weights, with their names."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.tensors: list[tuple[str, Tensor]] = []
        self.namespaces: list[dict[str, Any]] = []  # the globals of the user's functions
        self._probes: list[Probe] = []
        self._entries: list[tuple[dict[Any, Any], Any, Any, str]] = []  # dict, key, value, name
        self._whole: list[tuple[dict[Any, Any], set[Any], str]] = []  # dicts that must gain no key either
        self._recomputed: list[tuple[dict[str, Any], str]] = []
        self._caches: list[tuple[str, Any]] = []  # functions under `functools.lru_cache`
        self.filled: str | None = None  # the name of one that a trace added to
        self._root = function
        hooks = [(f"nn.Module.{name}", getattr(torch.nn.modules.module, f"_global{name}")) for name in _MODULE_HOOKS]
        queue, seen = collections.deque([("", function), *hooks]), {}
        while queue:
            name, x = queue.popleft()
            if id(x) not in seen and not isinstance(x, PLAIN):
                seen[id(x)] = x
                queue.extend(self._visit(name, x))
        # In columns, so that a large model's thousands of entries are checked without a Python loop.
        columns: list[list[Any]] = [[entry[i] for entry in self._entries] for i in range(3)]
        self._owners, self._keys, self._values = columns
        self._empty, self._dicts = ([x for x, _, _ in self._whole if bool(x) is filled] for filled in (False, True))
        self._lengths, self._missing = list(map(len, self._dicts)), [_MISSING] * len(self._keys)

    def change(self) -> str | None:
        """The name of something that has changed, or None."""
        now = map(dict.get, self._owners, self._keys, self._missing)
        if not all(map(operator.is_, now, self._values)):
            for owner, key, value, name in self._entries:
                if not _same(dict.get(owner, key, _MISSING), value):
                    return name
        if any(self._empty) or list(map(len, self._dicts)) != self._lengths:
            owner, keys, name = next(whole for whole in self._whole if len(whole[0]) != len(whole[1]))
            return f"{name or 'the module'} (at {', '.join(map(repr, set(owner) ^ keys))})"
        for name, read, _, held in self._probes:
            if len(items := read()) != len(held) or not all(map(_same, items, held)):
                return name or "the function's own object"
        return None

    def restore(self, only: Callable[[Any, Any], bool] | None = None) -> None:
        """Undo the changes, or those for which `only(new, old)` is true."""
        for owner, key, value, _ in self._entries:
            if (now := dict.get(owner, key, _MISSING)) is not value and (not only or only(now, value)):
                owner.pop(key) if value is _MISSING else owner.update({key: value})
        for owner, keys, _ in () if only else self._whole:
            for key in set(owner) - keys:
                del owner[key]
        for _, read, write, held in self._probes:
            changed = [
                pair for pair in itertools.zip_longest(read(), held, fillvalue=_MISSING) if pair[0] is not pair[1]
            ]
            if write and changed and (not only or all(only(*pair) for pair in changed)):
                write(held)

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """For a trace, which must leave no fake tensor in the places that are not watched.

        A recomputed attribute is taken away, so that its old value cannot be read. A cache can only be emptied whole.
        """
        taken = [(owner, key, owner.pop(key)) for owner, key in self._recomputed]
        misses = [cache.cache_info().misses for _, cache in self._caches]
        try:
            yield
        finally:
            for owner, key, value in taken:
                owner[key] = value
            for (name, cache), before in zip(self._caches, misses, strict=True):
                if cache.cache_info().misses != before:
                    cache.cache_clear()
                    self.filled = name or "the function"

    def _visit(self, name: str, x: Any) -> Iterator[tuple[str, Any]]:
        """Watch the places in x, and yield what they hold."""
        dot = f"{name}." if name else ""
        if isinstance(x, Tensor | dict | list) and (extra := getattr(x, "__dict__", {})) is not x:
            yield from self._watch(extra, [key for key in extra if not key.startswith("_")], dot.__add__)
        if isinstance(x, Tensor):
            self.tensors.append((name, x))
        elif type(x) is dict and len(x) > _TABLE and {*map(type, x.values())} in ({str}, {int}):
            table = dict(x)  # a vocabulary, say. Python compares it faster than we could look at each entry
            self._probe(name, lambda: [x == table], lambda _: _refill(x, table))
        elif isinstance(x, dict):
            yield from self._watch(x, x, lambda key: f"{name}[{key!r}]", whole=name)
            self._watch_order(name, x)
        elif isinstance(x, tuple | frozenset):
            yield from ((f"{name}[{i}]", item) for i, item in enumerate(x))
        elif isinstance(x, list | set | collections.deque):
            yield from self._probe(name, lambda: list(x), functools.partial(_refill, x))
        elif isinstance(x, np.ndarray):
            self._probe(name, lambda: [x.shape, x.dtype.str, x.tobytes()], None)
        elif isinstance(x, MethodType | functools.partial | property | staticmethod | classmethod):
            parts = ("__self__", "__func__", "func", "args", "keywords", "fget")
            yield from ((name, getattr(x, part, None)) for part in parts)
        elif isinstance(x, FunctionType):
            yield from self._visit_function(x)
        elif isinstance(x, functools._lru_cache_wrapper):
            self._caches.append((name, x))
            yield name, x.__wrapped__
        elif read := reader(x):
            yield from self._probe(name, read, None)
        elif is_users_module(x):  # held as a value, such as `self.config`, so any of its settings may be read
            settings = [key for key, value in vars(x).items() if not (callable(value) or isinstance(value, ModuleType))]
            yield from self._watch(vars(x), [key for key in settings if not key.startswith("__")], dot.__add__)
        elif isinstance(x, type) and is_users(x.__module__):
            own = [key for key in vars(x) if not key.startswith(("__", "_abc_")) or key in ("__call__", "__getattr__")]
            for key in own:
                yield from self._attribute(f"{x.__name__}.{key}", x, key, lambda x, key, _: vars(x).get(key))
            yield from ((name, base) for base in x.__bases__)
        elif isinstance(x, random.Random | np.random.Generator | np.random.RandomState):
            self._probe(f"the random generator {name}", lambda: [repr(generator_state(x))], None)
        elif isinstance(x, torch.jit.ScriptModule):
            raise CaptureError(f"{name or 'the module'} is TorchScript, whose attributes cannot be watched")
        elif isinstance(x, torch.nn.Module):
            self._recomputed += [(vars(x), key) for key in recomputed(x)]
            yield from self._watch(vars(x), vars(x).keys() - _UNREAD - recomputed(x), dot.__add__, whole=name)
            if isinstance(x, torch.nn.ModuleDict):
                self._watch_order(name, x._modules)
            for part in _MODULE_PARTS:
                yield from self._watch(vars(x)[part], vars(x)[part], dot.__add__, whole=name)
            yield from ((dot + hooks, vars(x)[hooks]) for hooks in _MODULE_HOOKS)
        elif not isinstance(x, type | ModuleType) and holds_settings(x):
            if isinstance(attributes := getattr(x, "__dict__", None), dict):
                yield from self._watch(attributes, attributes, dot.__add__, whole=name)
            for key in (key for kind in type(x).__mro__ for key in vars(kind).get("__slots__", ())):
                if not key.startswith("__"):
                    yield from self._attribute(dot + key, x, key, getattr)
        yield name, type(x)

    def _visit_function(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            yield from self._attribute(name, cell, "cell_contents", cell_contents)
        if function is self._root or is_users(function.__globals__.get("__name__")):
            yield f"a default of {function.__name__}", (function.__defaults__, function.__kwdefaults__)
            self.namespaces.append(function.__globals__)
            global_names, all_names = names_in(code)
            attributes = vars(function)
            yield from self._watch(attributes, attributes, f"{function.__name__}.".__add__, whole=function.__name__)
            named = [*self._watch(function.__globals__, global_names, str)]
            named += [(module.__name__, module) for module in imported_in(function)]
            modules = set()
            while named:  # of a module, only what the code names, as in `package.config.SCALE`
                name, value = named.pop(0)
                if not is_users_module(value):
                    yield name, value
                elif value not in modules:
                    modules.add(value)
                    named += self._watch(vars(value), all_names & vars(value).keys(), f"{name}.".__add__)  # type: ignore[arg-type]

    def _watch(
        self, owner: dict[Any, Any], keys: Iterable[Any], name: Callable[[Any], str], whole: str | None = None
    ) -> _Children:
        ordered = sorted(keys, key=str) if isinstance(keys, set | frozenset) else keys
        entries = [(owner, key, dict.get(owner, key, _MISSING), name(key)) for key in ordered]
        self._entries += entries
        if whole is not None:
            self._whole.append((owner, set(owner), whole))
        return [(path, value) for _, _, value, path in entries]

    def _watch_order(self, name: str, owner: dict[Any, Any]) -> None:
        if dict.__len__(owner) > 1:  # not what a lazy registry would load
            keys = list(owner)
            self._probe(f"the order of {name or 'the module'}", lambda: [list(owner) == keys], None)

    def _probe(self, name: str, read: Callable[[], list[Any]], write: Callable[[list[Any]], Any] | None) -> _Children:
        self._probes.append(probe := Probe(name, read, write, read()))
        return [(f"{name}[{i}]", item) for i, item in enumerate(probe.held)]

    def _attribute(self, name: str, owner: Any, key: str, get: Callable[[Any, str, None], Any]) -> _Children:
        self._probe(name, lambda: [get(owner, key, None)], lambda held: setattr(owner, key, held[0]))
        return [(name, get(owner, key, None))]


def _same(a: Any, b: Any) -> bool:
    if type(a) is tuple and type(b) is tuple and a is not b:
        return len(a) == len(b) and all(map(_same, a, b))
    return a is b or (
        type(a) is type(b) and isinstance(a, PLAIN) and (a == b if type(a) is bytes else repr(a) == repr(b))
    )


def _refill(container: Any, items: Iterable[Any]) -> None:
    container.clear()
    container.update(items) if isinstance(container, set | dict) else container.extend(items)
