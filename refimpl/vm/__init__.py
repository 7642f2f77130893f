"""A graph VM: trace a model once, and run its instructions at any shape for which the trace holds.

| Step | Files |
|---|---|
| a call becomes a graph | `inputs`, `trace`, `tidy` |
| what the graph took for granted | `guards` for sizes, `state` for Python objects, `frozen` for folded weights |
| the graph is improved | `effects`, `passes/` |
| and run | `program`, `bindings`, `replay`, `machine` |
| or only measured | `memory`, `cost` |
"""
