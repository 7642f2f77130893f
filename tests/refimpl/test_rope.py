"""RoPE's tables: their scalings against transformers, their precision, and their layouts."""

import math

import pytest
import torch

import kernelbook as kb
from kernelbook.llama._config import config_from

TRAINED = {"original_max_position_embeddings": 512}


@pytest.mark.parametrize("length", [100, 5000])
@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "dynamic", "factor": 2.0},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.5, "high_freq_factor": 4.0, **TRAINED},
        {"rope_type": "yarn", "factor": 4.0, **TRAINED},
        {"rope_type": "yarn", "factor": 4.0, "truncate": False, "beta_fast": 16.0, "beta_slow": 2.0, **TRAINED},
        {"rope_type": "yarn", "factor": 4.0, "mscale": 2.0, "mscale_all_dim": 0.7, **TRAINED},
        {"rope_type": "yarn", "factor": 4.0, "attention_factor": 1.5, **TRAINED},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_a_scaling_is_that_of_transformers(rope, length):
    transformers = pytest.importorskip("transformers")
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    theirs = transformers.LlamaConfig(rope_parameters=rope | {"rope_theta": 5e4}, max_position_embeddings=2048)
    theta, magnitude = ROPE_INIT_FUNCTIONS[rope["rope_type"]](theirs, seq_len=length)
    cos, sin = kb.rope.tables(length, 128, 5e4, config_from(theirs.to_dict()).rope_scaling, dtype=torch.float64)
    torch.testing.assert_close(torch.atan2(sin[1], cos[1]).float(), theta, rtol=2e-6, atol=0)
    torch.testing.assert_close(torch.hypot(cos, sin), torch.full_like(cos, magnitude))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_phases_stay_in_float32_for_narrow_tables_and_under_autocast(dtype):
    with torch.autocast("cpu", dtype):
        cos, _ = kb.rope.tables(2050, 4, dtype=dtype)
    assert cos.dtype == dtype
    assert cos[257, 0].item() == pytest.approx(0.8193, abs=2**-9)
    assert cos[2049, 0].item() == pytest.approx(math.cos(2049), abs=2**-9)


def test_the_layouts_convert_and_convert_back():
    cos, sin = kb.rope.tables(5, 4)
    assert torch.allclose(kb.rope.fuse(cos, sin)[1], torch.tensor([0.5403, 0.99995, 0.8415, 0.01]), atol=1e-4)
    assert torch.allclose(kb.rope.repeat(cos, sin)[1][1], torch.tensor([0.8415, 0.01, 0.8415, 0.01]), atol=1e-4)
    for back in kb.rope.split(kb.rope.fuse(cos, sin)), kb.rope.unrepeat(*kb.rope.repeat(cos, sin)):
        assert all(map(torch.equal, back, (cos, sin)))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: kb.rope.tables(4, 7), "even"),
        (lambda: kb.rope.tables(-1, 8), "length"),
        (lambda: kb.rope.tables(4, 8, math.nan), "base"),
        (lambda: kb.rope.Linear(0), "factor"),
        (lambda: kb.rope.Linear(None), "factor"),
        (lambda: kb.rope.Yarn(2, -5), "trained_length"),
        (lambda: kb.rope.Llama3(2, 100, 4, 1), "slow_turns"),
        (lambda: kb.rope.split(torch.ones(3, 5)), "even"),
        (lambda: kb.rope.unrepeat(*kb.rope.tables(3, 8)), "not repeated"),
    ],
)
def test_nonsense_is_refused(call, words):
    with pytest.raises(ValueError, match=words):
        call()
