"""Check and time the rungs of the matrix product beside torch.matmul, which on a GPU is cuBLAS."""

import argparse
import re
from collections.abc import Iterator, Sequence

from ..._errors import UserError
from ...kernels.matmul import RUNGS
from .._command import add_dtype_argument, add_race_arguments, check_rounds, heading, names_in, run_races
from .._environment import default_device, describe
from .race import race
from .result import MatmulResult

_STEM, _REFERENCE = "matmul_results", "plain"
_MAX_SIDE, _MAX_CPU_SIDE = 2**20, 2048


def add_arguments(parser: argparse.ArgumentParser) -> None:
    several = {"nargs": "+", "action": "extend", "default": []}
    sizes = "MxNxK for an (M, K) by (K, N) product, or one number for all three (default: 4096; with no GPU, 256)"
    parser.add_argument("--size", **several, help=sizes)  # type: ignore[arg-type]
    parser.add_argument("--rung", **several, help=f"any of {', '.join(RUNGS[::-1])} (default: all)")  # type: ignore[arg-type]
    add_race_arguments(parser, _STEM)
    add_dtype_argument(parser)


def run(args: argparse.Namespace) -> int:
    """Returns the `exit_status`."""
    check_rounds(args.rounds)
    device = default_device()
    gpu = device.type == "cuda"
    sizes = [_size(text, gpu) for text in args.size or ["4096" if gpu else "256"]]
    rungs = _rungs(names_in(args.rung), gpu)
    dtype, environment = args.dtype or ("float16" if gpu else "float32"), describe(device)
    races = (race(size, dtype, rungs, args.rounds, environment) for size in sizes)
    return run_races(args, _STEM, MatmulResult, heading(environment, dtype), races, _lines)


def _size(text: str, gpu: bool) -> tuple[int, int, int]:
    if not re.fullmatch(r"[0-9]{1,9}(x[0-9]{1,9}x[0-9]{1,9})?", text.lower()):
        raise UserError(f"a size is one number or MxNxK, such as 4096 or 1024x4096x512, not {text!r}")
    m, n, k = (3 * [int(side) for side in text.lower().split("x")])[:3]
    limit = _MAX_SIDE if gpu else _MAX_CPU_SIDE
    if not all(1 <= side <= limit for side in (m, n, k)):
        raise UserError(f"each side must be from 1 to {limit}{'' if gpu else ' with no GPU'}, got {text}")
    return m, n, k


def _rungs(names: Sequence[str], gpu: bool) -> list[str]:
    for name in names:
        if name not in (known := [*RUNGS[::-1], _REFERENCE]):
            raise UserError(f"there is no rung {name!r}: choose from {', '.join(known)}")
        if name in RUNGS and not gpu:
            raise UserError(f"timing the rung {name!r} needs a GPU; without one, choose {_REFERENCE}")
    return list(names or (RUNGS[::-1] if gpu else [_REFERENCE]))


def _lines(rows: Sequence[MatmulResult]) -> Iterator[str]:
    """One size's table. The peer's row is the last."""
    peer = rows[-1]
    yield f"{f'M={peer.m} N={peer.n} K={peer.k}':<28}{'TFLOP/s':>10}{'of torch':>10}{'whole call, ms':>16}"
    for row in rows:
        if row.speed is None:
            yield f"{row.implementation:<28}{row.status}: {row.note}"
        else:
            share = f"{row.speed / peer.speed:.1%}" if peer.speed else "-"
            yield f"{row.implementation:<28}{row.speed:>10.4g}{share:>10}{row.call_ms:>16.4g}"
