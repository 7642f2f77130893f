"""A whole launch: check it, then run its blocks a wave at a time."""

import inspect
import math
from dataclasses import dataclass
from numbers import Integral
from types import FunctionType
from typing import Any

import numpy as np

from ..launcher import Grid, Kernel
from ._arguments import kernel_arguments
from ._counters import Counters
from ._faults import KernelFault, Line
from ._hazards import MAX_ACTORS, Hazards
from ._interpreter import Interpreter
from ._memory import MAX_SHARED_BYTES
from ._ordering import Ordering
from ._patience import Patience
from ._program import program
from ._report import Report, totals_and_lines
from ._scheduler import run_wave
from ._steps import Step
from ._threads import Threads
from ._wave import Axes, Geometry, Wave

_WAVE_LANES, _WAVE_BLOCKS = 4096, 64  # what is in memory at once, however large the grid
_RESIDENT_THREADS = 132 * 2048
_UNASKED_SHARED_BYTES = 48 * 1024  # the dynamic shared memory that a kernel may have without asking the driver
_MAX_GRID, _MAX_BLOCK, _MAX_THREADS = (2**31 - 1, 65535, 65535), (1024, 1024, 64), 1024


@dataclass(frozen=True)
class Settings:
    """What the simulator does besides running the kernel, and when it gives up."""

    checks: bool = True  # for races, unwritten shared memory and missing waits; the other faults are always found
    counters: bool = True
    loop_seconds: float = 2  # a loop of many passes that gets no nearer its end for this long is called endless
    launch_seconds: float = 120  # a launch is stopped as soon as it is plain that it would take longer

    def __post_init__(self) -> None:
        for name in ("loop_seconds", "launch_seconds"):
            if not isinstance(seconds := getattr(self, name), int | float) or not seconds > 0:
                raise ValueError(f"{name} must be a positive number, not {seconds!r}")


def simulate(
    kernel: Any, grid: Grid, block: Grid, args: tuple[Any, ...], shared_bytes: int, settings: Settings
) -> Report:
    """Run a kernel on the CPU. Raises `KernelFault`."""
    function = kernel.function if isinstance(kernel, Kernel) else getattr(kernel, "py_func", kernel)
    if not isinstance(function, FunctionType):
        raise TypeError(f"the kernel must be a function, with or without @cuda.jit, not {type(kernel).__name__}")
    geometry = _checked_geometry(grid, block, shared_bytes)
    if shared_bytes > _UNASKED_SHARED_BYTES and not isinstance(kernel, Kernel):
        raise KernelFault(
            "launch",
            f"shared_bytes is {shared_bytes:,}, and a plain Numba launch takes at most {_UNASKED_SHARED_BYTES:,}. "
            "Use smaller tiles, or a kernelbook.kernels.launcher.Kernel, which asks the driver for more",
        )
    try:
        bound = inspect.signature(function).bind(*args)
    except TypeError as error:
        raise KernelFault("launch", f"{function.__name__} is given {len(args)} arguments: {error}") from None
    names = [*bound.arguments, *["args"] * len(args)][: len(args)]
    arguments = kernel_arguments(names, args)

    ordering, counters = Ordering(), Counters() if settings.counters else None
    hazards = Hazards(ordering) if settings.checks else None
    blocks, step = math.prod(geometry.grid), min(_WAVE_BLOCKS, _WAVE_LANES // geometry.width)
    called: dict[FunctionType, list[Step]] = {}
    if "this_grid" in function.__code__.co_names:  # a cooperative launch: all its blocks run at once
        if blocks * geometry.width > _RESIDENT_THREADS:
            raise KernelFault("launch", f"a cooperative launch takes at most {_RESIDENT_THREADS:,} threads on an H100")
        step = blocks
    patience = Patience(settings.loop_seconds, settings.launch_seconds)
    with np.errstate(all="ignore"):  # a GPU does not raise either, and idle lanes hold garbage
        for first in range(0, blocks, step):
            patience.begin_wave(first, blocks)
            if hazards:
                hazards.begin_wave()
            ordering.begin(wave := Wave(geometry, first, min(step, blocks - first)))
            threads = Threads(wave, ordering, hazards, counters, shared_bytes)
            run_wave(Interpreter(threads, counters, patience, called), function, arguments)
            vars(threads).clear()  # its engines refer back to it, and would keep it until Python's next collection

    totals, lines = totals_and_lines(counters or Counters())
    return Report(
        **totals,  # type: ignore[arg-type]
        kernel=function.__name__,
        grid=geometry.grid,
        block=geometry.block,
        source=tuple(dict.fromkeys(line for each in called for line in _source(each))),
        lines=lines,
        requests=tuple(counters.requests.values()) if counters else (),
        counted=settings.counters,
    )


def _checked_geometry(grid: Grid, block: Grid, shared_bytes: int) -> Geometry:
    geometry = Geometry(_axes("grid", grid, _MAX_GRID), _axes("block", block, _MAX_BLOCK))
    if (threads := math.prod(geometry.block)) > _MAX_THREADS:
        raise KernelFault(
            "launch", f"a block of {block} has {threads} threads, and no GPU takes more than {_MAX_THREADS}"
        )
    if not isinstance(shared_bytes, Integral) or not 0 <= shared_bytes <= MAX_SHARED_BYTES:
        raise KernelFault("launch", f"shared_bytes is {shared_bytes!r}, and a GPU takes 0 to {MAX_SHARED_BYTES:,}")
    if math.prod(geometry.grid) > (most := MAX_ACTORS // geometry.actors):
        raise KernelFault(
            "limit", f"a grid of {grid} is too large to simulate: the most is {most:,} blocks of this size"
        )
    return geometry


def _axes(name: str, size: Any, limits: Axes) -> Axes:
    sizes = tuple(size) if isinstance(size, tuple | list) else (size,)
    if not 1 <= len(sizes) <= 3 or not all(isinstance(n, Integral) for n in sizes):
        raise KernelFault("launch", f"the {name} must be one to three integers, not {size!r}")
    x, y, z = (*map(int, sizes), 1, 1)[:3]
    if not all(1 <= n <= limit for n, limit in zip((x, y, z), limits, strict=True)):
        raise KernelFault("launch", f"the {name} is {size}, and a GPU takes from 1 up to {limits} on its axes")
    return x, y, z


def _source(function: FunctionType) -> list[Line]:
    code = function.__code__
    last = max(step.line.number for step in program(code))
    return [Line(code.co_filename, number) for number in range(code.co_firstlineno, last + 1)]
