"""A graph VM: trace a model once, and run its instructions at any shape for which the trace holds.

| Step | Files |
|---|---|
| a call becomes a graph | `inputs`, `trace` (with `stand_ins` and `disguise`), `tidy` |
| what the graph took for granted | `guards` (sizes), `state` (Python objects), `frozen` and `writes` (weights) |
| the graph is improved | `effects`, `rewrite`, `passes/` |
| and run | `program`, `bindings`, `replay`, `recording`, `capture`, `machine` |
| or only looked at | `listing`, `memory`, `cost` |
"""
