"""Check and time RoPE, RMSNorm and SwiGLU, forward and backward, beside PyTorch and a large copy."""

import argparse
from collections.abc import Iterator, Sequence

from ..._errors import UserError
from .._command import (
    add_dtype_argument,
    add_race_arguments,
    bandwidth_lines,
    check_rounds,
    heading,
    run_races,
    sizes_in,
)
from .._environment import default_device, describe
from .race import race
from .result import RopeResult
from .work import OPS

_STEM = "rope_results"
_DEFAULT, _MAX_ELEMENTS = {"cuda": "4x32x4096x128", "cpu": "1x8x512x64"}, {"cuda": 2**34, "cpu": 2**24}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shapes = f"x's shape (default: {_DEFAULT['cuda']}; with no GPU, {_DEFAULT['cpu']})"
    parser.add_argument("--shape", nargs="+", action="extend", default=[], metavar="BxHxSxD", help=shapes)
    parser.add_argument("--op", nargs="+", action="extend", default=[], choices=OPS, help="default: all")
    parser.add_argument("--compile", action="store_true", help="also race torch.compile, which takes time to start")
    add_race_arguments(parser, _STEM)
    add_dtype_argument(parser, "bfloat16")


def run(args: argparse.Namespace) -> int:
    """Returns the `exit_status`."""
    check_rounds(args.rounds)
    device = default_device()
    shapes = [sizes_in(text, "BxHxSxD", _MAX_ELEMENTS[device.type]) for text in args.shape or [_DEFAULT[device.type]]]
    if odd := [size for *_, size in shapes if size % 2]:
        raise UserError(f"the head size must be even, got {odd[0]}")
    dtype, environment = args.dtype or ("bfloat16" if device.type == "cuda" else "float32"), describe(device)
    blanks = (
        RopeResult(
            batch_size=batch, nheads=heads, seq_len=length, head_size=size, dtype=dtype, op=op, backward=False,
            implementation="", status="ok", environment=environment,
        )
        for batch, heads, length, size in shapes
        for op in dict.fromkeys(args.op or OPS)
    )  # fmt: skip
    races = (race(blank, args.compile, args.rounds) for blank in blanks)
    return run_races(args, _STEM, RopeResult, heading(environment, dtype), races, _lines)


def _lines(rows: Sequence[RopeResult]) -> Iterator[str]:
    """One op's table."""
    label = "{0.op} {0.batch_size}x{0.nheads}x{0.seq_len}x{0.head_size}".format(rows[0])
    named = {f"{'backward' if row.backward else 'forward'}, {row.implementation}": row for row in rows}
    return bandwidth_lines(label, named, width=34)
