"""Check and time the graph VM beside eager PyTorch, torch.fx.Interpreter and a CUDA graph of the eager model."""

import argparse
import re
from collections.abc import Iterator, Sequence

from ..._errors import UserError
from .._command import add_dtype_argument, add_race_arguments, check_rounds, heading, names_in, run_races
from .._environment import default_device, describe
from .models import MODELS, library_of
from .result import VmResult

_STEM = "vm_results"
_MAX_BATCH, _MAX_CPU_BATCH = 1024, 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    several = {"nargs": "+", "action": "extend", "default": []}
    batches = "batch sizes (default: 1 to 16 for resnet50, 2 and 4 for unet; with no GPU, 2)"
    parser.add_argument("--model", **several, help=f"any of {', '.join(MODELS)} (default: all)")  # type: ignore[arg-type]
    parser.add_argument("--batch", **several, help=batches)  # type: ignore[arg-type]
    add_race_arguments(parser, _STEM)
    add_dtype_argument(parser)


def run(args: argparse.Namespace) -> int:
    """Returns the `exit_status`."""
    from .race import race  # here, so that the other commands do not wait for the VM's imports

    check_rounds(args.rounds)
    device = default_device()
    gpu = device.type == "cuda"
    batches, models = [_batch(text, gpu) for text in names_in(args.batch)], names_in(args.model) or list(MODELS)
    if unknown := [name for name in models if name not in MODELS]:
        raise UserError(f"there is no model {unknown[0]!r}: choose from {', '.join(MODELS)}")
    for name in models:
        library_of(name)
    dtype, environment = args.dtype or ("float16" if gpu else "float32"), describe(device)
    opening = heading(
        environment, dtype, "timing smaller models on the CPU, with no kernels of ours and no CUDA graphs."
    )
    sizes = {name: batches or (MODELS[name].gpu_batches if gpu else (2,)) for name in models}
    races = (rows for name in models for rows in race(name, sizes[name], dtype, args.rounds, environment))
    return run_races(args, _STEM, VmResult, opening, races, _lines)


def _batch(text: str, gpu: bool) -> int:
    limit = _MAX_BATCH if gpu else _MAX_CPU_BATCH
    if not re.fullmatch(r"[0-9]{1,9}", text) or not 1 <= int(text) <= limit:
        raise UserError(f"a batch size is a number from 1 to {limit}{'' if gpu else ' with no GPU'}, not {text!r}")
    return int(text)


def _lines(rows: Sequence[VmResult]) -> Iterator[str]:
    """One batch size's table. An interpreter's gain is over eager, and a replay's over the eager model's graph."""
    heads = ("call, ms", "gain", "in stream", "µs an op", "peak MiB", "held MiB")
    yield f"{f'{rows[0].model}, batch {rows[0].batch}':<22}" + "".join(f"{head:>11}" for head in heads)
    for row in rows:
        if row.call_ms is None:
            yield f"{row.implementation:<22}{row.status}: {row.note}"
            continue
        each = 1e3 * row.call_ms / row.instructions if row.instructions else None
        cells = (row.call_ms, row.gain, row.stream_ms, each, row.peak_mib, row.held_mib)
        yield f"{row.implementation:<22}" + "".join(f"{'-' if x is None else f'{x:.4g}':>11}" for x in cells)
