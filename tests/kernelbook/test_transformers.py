"""Models of transformers on our attention, against the same models on their own eager attention."""

import pytest
import torch

import kernelbook as kb
from tests.llamas import left_padded, tiny

transformers = pytest.importorskip("transformers")
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 5},
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 0.3, "tie_word_embeddings": False},
}


def pair(kind, **changes):
    return (tiny(kind, name, **MODELS.get(kind, {}) | changes) for name in (kb.register_with_transformers(), "eager"))


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("lengths", [(9, 9), (9, 4), (3, 3)], ids=["whole", "left-padded", "within the window"])
def test_every_step_of_generation(kind, cache, lengths):
    ids, mask = left_padded(*lengths)
    how = {"max_new_tokens": 6, "cache_implementation": cache, "output_logits": True, "return_dict_in_generate": True}
    with kb.backend("reference", "flash"):
        ours, theirs = (m.generate(ids, attention_mask=mask, do_sample=False, **how).logits for m in pair(kind))
    assert kb.last_rung() == ("reference", "flash")
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


@pytest.mark.parametrize("backend", ["sim", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("lengths", [(9, 9), (9, 4)])
@pytest.mark.usefixtures("quick_simulator")
def test_the_loss_and_its_gradients_on_the_kernels(backend, lengths):
    device, results = "cuda" if backend == "cuda" else "cpu", []
    ids, mask = (x.to(device) for x in left_padded(*lengths))
    labels = ids.masked_fill(mask.cumsum(1) <= 1, -100)
    for model in pair("llama", num_hidden_layers=1):
        with kb.backend(backend):
            loss = model.to(device).train()(ids, attention_mask=mask, labels=labels).loss
        results.append((loss, torch.autograd.grad(loss, list(model.parameters()))))
    assert kb.last_rung().backend == backend
    torch.testing.assert_close(*results, rtol=0, atol=2e-5)


def test_a_second_piece_of_a_prompt_sees_the_first_and_packed_sequences_do_not():
    (ours, theirs), (ids, _) = pair("llama"), left_padded(9)
    written = ours.generate(ids[:, :4], max_new_tokens=1, return_dict_in_generate=True)
    keyword = "cache" if "cache" in written else "past_key_values"
    logits = ours(ids[:, 4:], **{keyword: written[keyword]}).logits
    torch.testing.assert_close(logits, theirs(ids).logits[:, 4:], rtol=0, atol=1e-4)
    packed = ours(ids, position_ids=torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]]), use_cache=False).logits
    torch.testing.assert_close(packed[:, 4:], theirs(ids[:, 4:]).logits, rtol=0, atol=1e-4)


def test_an_encoder_is_not_made_causal():
    ids, mask = left_padded(9, 4)
    ours, theirs = (model.base_model for model in pair("bert"))
    for given in None, mask:
        torch.testing.assert_close(ours(ids, given)[0], theirs(ids, given)[0], rtol=0, atol=1e-4)


def test_dropout_is_applied_in_training_only():
    (ours, theirs), (ids, _) = pair("llama", attention_dropout=0.5), left_padded(9)
    torch.testing.assert_close(ours(ids).logits, theirs(ids).logits, rtol=0, atol=1e-4)
    assert (ours.train()(ids).logits - theirs(ids).logits).abs().max() > 0.1


@pytest.mark.parametrize(
    ("kind", "changes", "options", "words"),
    [
        ("llama", {}, {"output_attentions": True}, "output_attentions"),
        ("llama", {}, {"cu_seq_lens_q": torch.tensor([0, 4, 9])}, "cu_seq_lens_q"),
        ("llama", {}, {"an_option_of_the_future": 3}, "an_option_of_the_future"),
        ("gpt_oss", {"num_local_experts": 4, "rope_parameters": {"rope_type": "default"}}, {}, "s_aux"),  # sinks
        ("bloom", {}, {}, "bloom model computes attention by itself"),  # it would lose its causal mask
    ],
)
def test_what_we_lack_is_refused(kind, changes, options, words):
    with pytest.raises(kb.Unsupported, match=words):
        tiny(kind, kb.register_with_transformers(), **changes)(left_padded(9)[0], **options)


@pytest.mark.parametrize("name", ["my_flash", "sdpa", "maker/kernel", ""])
def test_a_name_that_transformers_would_misread_is_refused(name):
    with pytest.raises(ValueError, match="the name must be"):
        kb.register_with_transformers(name)
