"""The benchmark of RoPE, RMSNorm and SwiGLU."""
