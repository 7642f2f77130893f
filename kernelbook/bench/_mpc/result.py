"""Rows of the secure computation benchmark's results."""

from dataclasses import dataclass

from .._environment import Environment


@dataclass(frozen=True, kw_only=True)
class MpcResult:
    """One implementation on one workload. Only a row whose status is "ok" has a time."""

    workload: str
    size: str  # such as "100" or "1000x100"
    implementation: str  # "kernelbook-MODE" or "kernelbook-RUNG"; the peers "spu VERSION", "float64_limbs" and "torch"
    network: str = ""  # such as "300 Mbit/s, 20 ms", if one is emulated
    status: str  # "ok", "wrong", "unsupported", "out_of_memory" or "error"
    ms: float | None = None  # the whole call; with a network, the function alone; for a kernel on a GPU, GPU time
    spread: float | None = None  # (slowest round - fastest) / median
    error: float | None = None  # the largest, against float64; for a kernel, the share of words that differ
    bytes_sent: float | None = None  # by the busiest party
    rounds: float | None = None
    torch_ops: float | None = None
    predicted_ms: float | None = None  # from the rounds and bytes, on the emulated network
    note: str = ""
    environment: Environment
