"""What the commands that race an op have in common."""

import argparse
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from .._errors import UserError
from ._environment import Environment
from ._results import add_output_arguments, free_name, results_file

OURS = "kernelbook"  # how the name of each of our implementations begins
DTYPES = ("float16", "bfloat16", "float32")
_MAX_ROUNDS = 100
_REFERENCE_ONLY = "timing the PyTorch reference. This says nothing about the kernels' speed."


def add_race_arguments(parser: argparse.ArgumentParser, stem: str) -> None:
    """`--out`, `--overwrite` and `--rounds`."""
    add_output_arguments(parser, stem)
    parser.add_argument("--rounds", type=int, default=3, help="take the median of this many turns each (default: 3)")


def add_dtype_argument(parser: argparse.ArgumentParser, on_gpu: str = "float16") -> None:
    """`--dtype`, for a race in one dtype."""
    parser.add_argument("--dtype", choices=DTYPES, help=f"default: {on_gpu}; with no GPU, float32")


def check_rounds(rounds: int) -> None:
    """Raises UserError."""
    if not 1 <= rounds <= _MAX_ROUNDS:
        raise UserError(f"--rounds must be from 1 to {_MAX_ROUNDS}, got {rounds}")


def names_in(words: Iterable[str]) -> list[str]:
    """The values of an option, which may be separated by commas too. Each is kept once."""
    return list(dict.fromkeys(" ".join(words).replace(",", " ").split()))


def sizes_in(text: str, form: str, limit: int) -> list[int]:
    """The positive numbers of an option written like `form`, such as BxS. Their product is at most `limit`."""
    parts = text.lower().split("x")
    if len(parts) != len(form.split("x")) or not all(re.fullmatch("0*[1-9][0-9]{0,11}", part) for part in parts):
        raise UserError(f"a shape is positive whole numbers written as {form}, not {text!r}")
    if math.prod(map(int, parts)) > limit:
        raise UserError(f"{text} is too large: on this machine the product of {form} may be at most {limit:,}")
    return list(map(int, parts))


def heading(environment: Environment, dtype: str, without_gpu: str = _REFERENCE_ONLY) -> str:
    """What is about to be timed, for `run_races`."""
    machine = f"{environment.card}, torch {environment.torch_version}, {dtype}."
    return machine if environment.device == "cuda" else f"No GPU: {without_gpu}\n{machine}"


def run_races(
    args: argparse.Namespace,
    stem: str,
    kind: type[Any],
    opening: str,
    races: Iterable[Sequence[Any]],
    lines: Callable[[Any], Iterable[str]],
) -> int:
    """Save each race's rows as it ends, and print their `lines`. Returns the `exit_status`."""
    path = args.out or free_name(stem)
    rows: list[Any] = []
    with results_file(path, kind, args.overwrite) as save:
        print(f"{opening} Saving rows to {path}", flush=True)
        for results in races:
            for row in results:
                save(row)
            print("", *lines(results), sep="\n", flush=True)
            rows += results
    return exit_status(rows)


def bandwidth_lines(label: str, rows: Mapping[str, Any], width: int) -> Iterator[str]:
    """A table of results that are measured against a copy, each under its name."""
    yield f"{label:<{width}}{'GB/s':>8}{'of a copy':>11}{'GPU, µs':>10}{'whole call, µs':>16}"
    for name, row in rows.items():
        if row.bandwidth is None or row.call_ms is None:
            yield f"{name:<{width}}{row.status}: {row.note}"
        else:
            share = f"{row.bandwidth / row.copy_bandwidth:.1%}" if row.copy_bandwidth else "-"
            on_gpu = "-" if row.gpu_ms is None else f"{1e3 * row.gpu_ms:.1f}"
            yield f"{name:<{width}}{row.bandwidth:>8.4g}{share:>11}{on_gpu:>10}{1e3 * row.call_ms:>16.1f}"


def exit_status(rows: Sequence[Any]) -> int:
    """1 if a result was wrong, a call failed unexpectedly, or nothing of ours could be timed."""
    timed = any(row.status in ("ok", "inexact") and row.implementation.startswith(OURS) for row in rows)
    return 0 if timed and not any(row.status in ("wrong", "error") for row in rows) else 1
