"""The benchmark of a whole Llama."""
