"""Check and time a Llama's prefill, decoding and training step, beside eager transformers with SDPA."""

import argparse
import contextlib
import importlib.util
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from ..._errors import UserError
from .._command import add_dtype_argument, add_race_arguments, check_rounds, heading, run_races, sizes_in
from .._environment import default_device, describe
from .._results import results_file
from .result import LlamaLoss, LlamaResult

_STEM = "llama_results"
_DEFAULTS = {
    "cuda": {"prefill": "1x128 1x2048 8x2048", "decode": "1x2048 32x1024", "generate": "1x128", "train": "4x2048"},
    "cpu": {"prefill": "1x128", "decode": "1x128", "generate": "1x16", "train": "2x64"},
}
_MAX_TOKENS, _MAX_STEPS = {"cuda": 2**17, "cpu": 2**12}, 10_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", choices=("1b", "tiny"), help="with random weights (default: 1b; with no GPU, tiny)")
    for phase, shapes in _DEFAULTS["cuda"].items():
        about = f"batch and length (default on a GPU: {shapes}). If any phase is named, only those named are run"
        parser.add_argument(f"--{phase}", nargs=1 if phase == "train" else "+", metavar="BxS", help=about)
    parser.add_argument("--steps", type=int, default=50, help="of the loss curves that are compared (default: 50)")
    parser.add_argument("--losses", type=Path, metavar="CSV", help="also save those curves")
    add_race_arguments(parser, _STEM)
    add_dtype_argument(parser, "bfloat16")


def run(args: argparse.Namespace) -> int:
    """Returns the `exit_status`."""
    check_rounds(args.rounds)
    device = default_device()
    gpu, defaults = device.type == "cuda", _DEFAULTS[device.type]
    named = {phase: shapes for phase in defaults if (shapes := getattr(args, phase))}
    chosen = named or {phase: shapes.split() for phase, shapes in defaults.items()}
    plan = [(phase, sizes_in(text, "BxS", _MAX_TOKENS[device.type])) for phase in chosen for text in chosen[phase]]
    name, dtype = args.model or ("1b" if gpu else "tiny"), args.dtype or ("bfloat16" if gpu else "float32")
    _check(args, "train" in chosen, name, dtype, gpu)
    environment = describe(device)

    def races() -> Iterator[list[LlamaResult]]:
        from .race import Track  # here, so that the other commands start without the model

        with results_file(args.losses, LlamaLoss, args.overwrite) if args.losses else contextlib.nullcontext() as save:
            try:
                track = Track(name, dtype, args.steps, environment)
            except torch.OutOfMemoryError:
                raise UserError(f"three copies of the {name} model do not fit on this GPU: try --model tiny") from None
            for phase, (batch, length) in plan:
                yield track.race(phase, batch, length, args.rounds)
            for loss in track.losses if save else ():
                save(loss)  # type: ignore[misc]

    return run_races(args, _STEM, LlamaResult, heading(environment, dtype), races(), _lines)


def _check(args: argparse.Namespace, training: bool, name: str, dtype: str, gpu: bool) -> None:
    if not 1 <= args.steps <= _MAX_STEPS:
        raise UserError(f"--steps must be from 1 to {_MAX_STEPS}, got {args.steps}")
    if args.losses and not training:
        raise UserError("--losses needs the training phase: add --train BxS")
    if args.losses and ((args.losses.exists() and not args.overwrite) or args.losses == args.out):
        raise UserError(f"{args.losses} is taken: choose another --losses, or pass --overwrite")
    if training and dtype == "float16":
        raise UserError(
            "AdamW cannot train float16 weights, in which its epsilon is 0: use bfloat16, or name other phases"
        )
    if name == "1b" and not gpu:
        raise UserError("the 1b model needs a GPU; without one, choose tiny")
    if not importlib.util.find_spec("transformers"):
        raise UserError("this benchmark needs transformers, its peer and its oracle: pip install 'transformers>=5'")


def _lines(rows: Sequence[LlamaResult]) -> Iterator[str]:
    """One race's table. The peer's row is the last."""
    peer = rows[-1]
    label = f"{peer.phase} {peer.batch_size}x{peer.seq_len}"
    yield f"{label:<22}{'ms':>10}{'tokens/s':>11}{'speed-up':>10}{'peak, MiB':>11}{'error, of allowed':>19}"
    for row in rows:
        if row.call_ms is None:
            yield f"{row.implementation:<22}{row.status}: {row.note}"
        else:
            gain = f"{peer.call_ms / row.call_ms:.2f}" if peer.call_ms else "-"
            peak = "-" if row.peak_mib is None else f"{row.peak_mib:,.0f}"
            speed = f"{row.call_ms:>10.4g}{row.tokens_per_second:>11,.0f}{gain:>10}"
            yield f"{row.implementation:<22}{speed}{peak:>11}{row.parity:>19.2f}"
