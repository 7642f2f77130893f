"""The benchmark of `kernelbook course grade`."""
