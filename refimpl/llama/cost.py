"""The FLOPs and the least bytes of one layer's ops."""

from ..attention import Shape, decode_cost
from ..cost import Cost
from ..rope import rope_cost
from .config import Config


def layer_costs(config: Config, batch: int, new: int, cached: int = 0, itemsize: int = 2) -> dict[str, Cost]:
    """A forward pass over `new` tokens of each sequence, after `cached` others. An op moves each tensor once."""
    tokens, width, mlp = batch * new, config.width, config.mlp_width
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size

    def products(*weights: tuple[int, int]) -> Cost:
        flops = sum(2 * tokens * n * k for n, k in weights)
        return Cost(flops, itemsize * sum(n * k + tokens * (n + k) for n, k in weights))

    shape = Shape(batch, config.heads, config.kv_heads, new, cached + new, config.head_size, causal=True)
    return {
        "MLP products": products((width, mlp), (width, mlp), (mlp, width)),
        "attention products": products((width, queries), (width, keys), (width, keys), (queries, width)),
        "attention": decode_cost(shape, itemsize),
        "SwiGLU": Cost(5 * tokens * mlp, 3 * tokens * mlp * itemsize),
        "RMSNorm, twice": Cost(2 * 4 * tokens * width, 2 * (2 * tokens + 1) * width * itemsize),
        "RoPE": rope_cost(batch, config.heads + config.kv_heads, new, config.head_size, itemsize),
    }
