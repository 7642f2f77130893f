"""Rows of the Llama benchmark's results."""

from dataclasses import dataclass

from .._environment import Environment


@dataclass(frozen=True, kw_only=True)
class LlamaResult:
    """One implementation on one phase. Only a row whose status is "ok" has a time and a speed."""

    model: str  # "1b" or "tiny"
    parameters: int
    dtype: str  # "float16", "bfloat16" or "float32"
    phase: str  # "prefill", "decode" (one step), "generate" (a whole call) or "train" (one step)
    batch_size: int
    seq_len: int  # of the prompt, or of a training sequence
    implementation: str  # "kernelbook", "kernelbook-eager" (with no CUDA graph) or "transformers-sdpa"
    status: str  # "ok", "wrong", "unsupported", "out_of_memory" or "error"
    call_ms: float | None = None  # by the wall clock
    tokens_per_second: float | None = None
    spread: float | None = None  # (slowest round - fastest) / median
    peak_mib: float | None = None  # on a GPU, beyond the weights and the optimizer's state
    parity: float | None = None  # the worst error as a share of what is allowed: at most 1 passes
    note: str = ""  # why the status is not "ok"
    environment: Environment


@dataclass(frozen=True, kw_only=True)
class LlamaLoss:
    """One point of a loss curve."""

    model: str
    dtype: str
    batch_size: int
    seq_len: int
    implementation: str
    step: int  # from 1
    loss: float
    environment: Environment
