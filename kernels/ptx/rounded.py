"""Arithmetic that gives the same bits as PyTorch's separate kernels do."""

from .instruction import F32, instruction


@instruction("mul.rn.f32 $result, $a, $b;")
def multiply(a: F32, b: F32) -> F32:
    """A product that is rounded by itself. `a * b` would be merged with an add, and a·b - a·b is then not 0."""
    return a * b
