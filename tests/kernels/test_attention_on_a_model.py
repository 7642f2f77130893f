"""Parity on a real model's Q, K and V, which have outliers and sharp softmaxes that random numbers lack.

The model is downloaded. For a machine with no network, `python -m tests.kernels.test_attention_on_a_model FILE` saves
the tensors elsewhere, and KERNELBOOK_TEST_QKV=FILE makes the test read them.
"""

import os
import sys

import pytest
import torch

import kernelbook as kb
from tests.attention_parity import RUNGS, assert_parity, on_backends, oracle

MODEL, LAYERS = "HuggingFaceTB/SmolLM2-135M-Instruct", (0, 15, 29)
TEXT = """A river does not hurry, yet it carries whole mountains to the sea. In spring the snow melts on the heights,
and a thousand small streams run down through the pines to join it. By the time it reaches the first town it is wide
enough to turn a mill wheel. The miller knows its moods: how it swells two days after rain in the hills, and how it
shrinks in August until the children can wade across. Below the town it slows, bends, and drops the sand that it has
carried, so that every year the islands stand in slightly different places and the pilots must learn the channel again.
Barges go down loaded with timber and come back with salt, cloth and news. At the mouth, where the water turns brackish,
herons stand all day in the shallows. Nobody who lives there thinks of the river as a thing that begins or ends. It is
simply what the weather in the mountains looks like, three weeks later and two hundred miles away. The old ferryman,
who has crossed it forty times a day for fifty years, says that he has never once crossed it in a straight line."""


def record_qkv():
    """What the model's layers pass to attention, after RoPE."""
    import transformers

    recorded = []

    def recording(module, q, k, v, *args, **kwargs):
        if module.layer_idx in LAYERS:
            recorded.append((q, k, v))
        return oracle(q, k, v, causal=True).transpose(1, 2), None

    transformers.AttentionInterface.register("recording", recording)
    model = transformers.AutoModel.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="recording")
    with torch.no_grad():
        model(transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids)
    return recorded


@pytest.fixture(scope="module")
def layers():
    if saved := os.environ.get("KERNELBOOK_TEST_QKV"):
        return torch.load(saved)
    try:
        return record_qkv()
    except OSError as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")


@on_backends(*RUNGS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.usefixtures("poisoned")
def test_parity(where, dtype, layers):
    assert len(layers) == len(LAYERS)
    if where.backend == "sim":  # one group of heads of one layer
        if (dtype == torch.float16) != (where.rung in ("hopper", "tiled")):
            pytest.skip("the simulator runs each rung in one dtype")
        length = 48 if where.rung in ("tiled", "naive") else 140
        layers = [[x[:, :heads, :length] for x, heads in zip(layers[1], (3, 1, 1), strict=True)]]
    for qkv in layers:
        with where.pinned():
            inputs = [x.to(where.device, dtype) for x in qkv]
            assert_parity(lambda *x: kb.attention(*x, causal=True), lambda *x: oracle(*x, causal=True), inputs)


if __name__ == "__main__":
    torch.save(record_qkv(), sys.argv[1])
