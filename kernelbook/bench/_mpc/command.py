"""Check and time programs on secrets, beside SPU if it is installed, and the kernels that they use.

floyd-warshall, triangle, draft and softmax run on the CPU. network runs three programs on an emulated link, beside the
prediction from their rounds and bytes. ring-matmul and carry-step run on the GPU, if there is one.
"""

import argparse
import importlib.util
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from ..._errors import UserError
from .._command import OURS, add_race_arguments, check_rounds, names_in, run_races
from .._environment import default_device, describe
from .result import MpcResult

_STEM = "mpc_results"
_SIZES = {  # the default n, and the largest
    "floyd-warshall": (100, 500),
    "triangle": (100, 500),
    "draft": (30, 500),
    "softmax": (100, 500),
    "network": (30, 100),
    "ring-matmul": (4096, 16384),
    "carry-step": (4096, 16384),
}
_KERNELS, _WITHOUT_A_GPU = ("ring-matmul", "carry-step"), (256, 1024)
_BANDWIDTH_MBPS, _LATENCY_MS = 300, 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = f"any of {', '.join(_SIZES)} (default: all)"
    parser.add_argument("--workload", nargs="+", action="extend", default=[], help=about)
    about = (
        "n: vertices, a softmax of 10n by n, or a kernel on n by n (default: 100; draft and network 30; kernels 4096)"
    )
    parser.add_argument("--size", type=int, help=about)
    parser.add_argument("--mode", choices=("threads", "processes"), default="threads", help="default: threads")
    about = "a Python that has SPU, which needs an environment of its own (default: this one, if it has SPU)"
    parser.add_argument("--spu-python", metavar="PATH", help=about)
    add_race_arguments(parser, _STEM)


def run(args: argparse.Namespace) -> int:
    """Returns the `exit_status`."""
    check_rounds(args.rounds)
    gpu = default_device().type == "cuda"
    names = names_in(args.workload) or [name for name in _SIZES if gpu or name != "carry-step"]
    sizes, spu = {name: _size(name, args.size, gpu) for name in names}, _spu_python(args.spu_python)
    no_peer = "" if spu else "SPU is not installed here, so it is not raced: see --spu-python.\n"
    races = (rows for name, n in sizes.items() for rows in _races(name, n, args.mode, spu, args.rounds))
    return run_races(args, _STEM, MpcResult, f"{no_peer}The parties are {args.mode}.", races, _lines)


def _size(name: str, wanted: int | None, gpu: bool) -> int:
    if name not in _SIZES:
        raise UserError(f"there is no workload {name!r}: choose from {', '.join(_SIZES)}")
    if name == "carry-step" and not gpu:
        raise UserError("timing carry-step needs a GPU")
    default, largest = _WITHOUT_A_GPU if name in _KERNELS and not gpu else _SIZES[name]
    if wanted is not None and not 2 <= wanted <= largest:
        raise UserError(f"--size must be from 2 to {largest} for {name}, got {wanted}")
    return wanted or default


def _spu_python(given: str | None) -> str | None:
    if given is None:
        return sys.executable if importlib.util.find_spec("spu") else None
    if not (found := shutil.which(given)):
        raise UserError(f"--spu-python: {given} is not a program")
    return found


def _races(name: str, n: int, mode: str, spu: str | None, rounds: int) -> Iterator[list[MpcResult]]:
    from ...mpc import Emulator  # here, so that the other commands do not wait for it
    from . import kernels, programs

    device = default_device() if name in _KERNELS else torch.device("cpu")
    blank = MpcResult(
        workload=name, size="", implementation=f"{OURS}-{mode}", status="ok", environment=describe(device)
    )
    if name in _KERNELS:
        yield kernels.race(blank, n, rounds)
    elif name == "network":
        blank = replace(blank, network=f"{_BANDWIDTH_MBPS} Mbit/s, {_LATENCY_MS} ms")
        with Emulator(mode, _BANDWIDTH_MBPS, _LATENCY_MS) as emulator:
            for workload, size in (("floyd-warshall", n), ("softmax", 100 * n // 30), ("square", 10 * n)):
                yield programs.race(replace(blank, workload=workload), size, emulator, None, rounds)
    else:
        with Emulator(mode) as emulator:
            yield programs.race(blank, n, emulator, spu, rounds)


def _lines(rows: Sequence[MpcResult]) -> Iterator[str]:
    """One race's table. The peer's row, if there is one, is the last."""
    first, last = rows[0], rows[-1]
    yield f"{first.workload}, {first.size}, on {first.environment.card}" + f", at {first.network}" * bool(first.network)
    for row in rows:
        if row.ms is None:
            yield f"  {row.implementation:<24}{row.status}: {row.note}"
            continue
        facts = [f"error {row.error:.2g}"]
        if row is not last and last.ms:
            facts.append(f"{last.ms / row.ms:.3g} times the speed of {last.implementation}")
        if row.bytes_sent is not None:
            facts.append(f"{row.bytes_sent / 1e6:.4g} MB a party, {row.rounds:,} rounds, {row.torch_ops:,} torch ops")
        if row.predicted_ms:
            facts.append(f"predicted {row.predicted_ms:,.0f} ms ({row.predicted_ms / row.ms - 1:+.1%})")
        yield f"  {row.implementation:<24}{row.ms:>12,.2f} ms   {'; '.join(facts)}"
