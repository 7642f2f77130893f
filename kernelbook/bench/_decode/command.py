"""Check and time one step of decoding from a KV cache, beside PyTorch's attention and a large copy."""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...refimpl.attention import Shape
from .._command import add_dtype_argument, add_race_arguments, bandwidth_lines, check_rounds, heading, run_races
from .._environment import default_device, describe
from .._table import positive_integer, read_table
from .race import race
from .result import DecodeResult

_STEM = "decode_results"
_COLUMNS = ("batch_size", "cache_len", "head_size", "nheads", "nheads_k")
_MAX_ELEMENTS = {"cuda": 2**40, "cpu": 2**26}
_DEFAULT_FILE, _SMALL = Path(__file__).with_name("shapes.csv"), Shape(2, 8, 2, 1, 1024, 64)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shapes", type=Path, metavar="CSV", help=f"a table with the columns {', '.join(_COLUMNS)}")
    add_race_arguments(parser, _STEM)
    add_dtype_argument(parser)


def run(args: argparse.Namespace) -> int:
    """Returns the `exit_status`."""
    check_rounds(args.rounds)
    device = default_device()
    gpu = device.type == "cuda"
    shapes = _read_shapes(args.shapes or _DEFAULT_FILE, device.type) if args.shapes or gpu else [_SMALL]
    dtype, environment = args.dtype or ("float16" if gpu else "float32"), describe(device)
    races = (race(shape, dtype, args.rounds, environment) for shape in shapes)
    return run_races(args, _STEM, DecodeResult, heading(environment, dtype), races, _lines)


def _read_shapes(path: Path, device: str) -> list[Shape]:
    def shape(batch_size: int, cache_len: int, head_size: int, nheads: int, nheads_k: int) -> Shape:
        if nheads % nheads_k:
            raise ValueError(f"nheads ({nheads}) is not a multiple of nheads_k ({nheads_k})")
        if batch_size * cache_len * head_size * nheads > (limit := _MAX_ELEMENTS[device]):
            where = "" if device == "cuda" else " with no GPU"
            raise ValueError(f"batch_size * cache_len * head_size * nheads is past the limit of {limit:,}{where}")
        return Shape(batch_size, nheads, nheads_k, 1, cache_len, head_size)

    return read_table(path, dict.fromkeys(_COLUMNS, positive_integer), shape)


def _lines(rows: Sequence[DecodeResult]) -> Iterator[str]:
    """One shape's table."""
    first = rows[0]
    label = f"B={first.batch_size} H={first.nheads}/{first.nheads_k} S={first.cache_len} D={first.head_size}"
    return bandwidth_lines(label, {row.implementation: row for row in rows}, width=32)
