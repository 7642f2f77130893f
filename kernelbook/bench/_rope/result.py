"""A row of the results of the benchmark of RoPE, RMSNorm and SwiGLU."""

from dataclasses import dataclass

from .._environment import Environment


@dataclass(frozen=True, kw_only=True)
class RopeResult:
    """One implementation on one pass of one op. Only a row whose status is "ok" has times and a bandwidth.

    RMSNorm and SwiGLU take batch_size · seq_len rows of nheads · head_size numbers.
    """

    batch_size: int
    nheads: int
    seq_len: int
    head_size: int
    dtype: str  # "float16", "bfloat16" or "float32"
    op: str  # "rope", "rope-interleaved", "rope-strided", "rms_norm" or "swiglu"
    backward: bool
    implementation: str  # "kernelbook", "torch" or "torch-compile"
    status: str  # "ok", "wrong", "unsupported", "out_of_memory" or "error"
    bandwidth: float | None = None  # GB/s: each tensor of x's size once, over GPU time; with no GPU, whole-call time
    copy_bandwidth: float | None = None  # GB/s, read plus written, of a large copy that took turns with the rest
    gpu_ms: float | None = None  # the sum of the call's kernels, memsets and copies
    call_ms: float | None = None  # the whole call, by the wall clock
    spread: float | None = None  # (slowest round - fastest) / median
    parity: float | None = None  # the worst error as a share of what is allowed: at most 1 passes
    note: str = ""  # why the status is not "ok"
    environment: Environment
