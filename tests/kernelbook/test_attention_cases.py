"""Small inputs that trip real implementations, on every back end."""

import pytest
import torch

import kernelbook as kb
from tests.attention_parity import RUNGS, assert_parity, on_backends, oracle, random_qkv

pytestmark = pytest.mark.usefixtures("poisoned", "quick_simulator")
everywhere = on_backends(*RUNGS, "plain", "flash")
where_masks_run = on_backends("tensor_core", "tiled", "plain", "flash")
each_dtype = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])


def column(where, values, dtype=torch.float16):
    """(1, 1, len(values), 64), with the values in the first column."""
    x = torch.zeros(1, 1, len(values), 64, dtype=dtype, device=where.device)
    x[0, 0, :, 0] = torch.tensor(values)
    return x.requires_grad_()


def first_column(x):
    return x[0, 0, :, 0].tolist()


@everywhere
def test_causal_aligns_bottom_right_and_sdpa_top_left(where):
    q, k, v = column(where, [0, 0]), column(where, [3, 1, 2]), column(where, [1, 2, 6])
    with where.pinned():
        assert first_column(kb.attention(q, k, v, causal=True)) == [1.5, 3]
        assert first_column(kb.scaled_dot_product_attention(q, k, v, is_causal=True)) == [1, 1.5]


@everywhere
def test_a_query_with_no_key_gets_zero(where):
    q, k, v = column(where, [0, 0, 0]), column(where, [1, 3]), column(where, [1, 2])
    with where.pinned():
        out = kb.attention(q, k, v, causal=True, scale=1)
    out[..., 0].sum().backward()
    assert first_column(out) == [0, 1, 1.5]
    assert (first_column(q.grad), first_column(k.grad), first_column(v.grad)) == ([0, 0, 0.5], [0, 0], [1.5, 0.5])


@everywhere
@each_dtype
@pytest.mark.parametrize("keys", [1, 3])
@pytest.mark.parametrize("scale", [-1, 1, 1e6])
def test_huge_scores_are_exact(where, dtype, keys, scale):
    if where.backend == "sim" and keys == 1 and scale != 1:
        pytest.skip("the simulator tries the other scales with three keys")
    q, k, v = column(where, [1000], dtype), column(where, [-500] * keys, dtype), column(where, [1] * keys, dtype)
    with where.pinned():
        out = kb.attention(q, k, v, scale=scale)
    (dv,) = torch.autograd.grad(out[..., 0].sum(), v)
    assert first_column(out) == [1]
    assert first_column(dv) == torch.full((keys,), 1 / keys, dtype=dtype).tolist()


@where_masks_run
@each_dtype
def test_whole_tiles_masked_with_finfo_min(where, dtype):
    q, k, v = column(where, [0], dtype), column(where, [1] * 130, dtype), column(where, [9] * 128 + [2, 4], dtype)
    mask = torch.tensor([torch.finfo(dtype).min] * 128 + [0, 0], dtype=dtype, device=where.device)
    with where.pinned():
        assert first_column(kb.attention(q, k, v, mask=mask)) == [3]


@where_masks_run
@pytest.mark.parametrize("mask_dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_whole_row_masked_with_finfo_min_is_a_mean(where, mask_dtype):
    q, k, v = column(where, [0]), column(where, [1, 2, 3]), column(where, [1, 2, 6])
    mask = torch.full((3,), torch.finfo(mask_dtype).min, dtype=mask_dtype, device=where.device)
    with where.pinned():
        out = kb.attention(q, k, v, mask=mask)
    (3 * out[..., 0]).sum().backward()
    assert (first_column(out), first_column(v.grad)) == ([3], [1, 1, 1])


@where_masks_run
@pytest.mark.parametrize("hidden", [False, -torch.inf])
def test_a_whole_row_hidden_gets_zero(where, hidden):
    inputs = column(where, [1]), column(where, [1, 2, 3]), column(where, [1, 2, 6])
    with where.pinned():
        out = kb.attention(*inputs, mask=torch.full((3,), hidden, device=where.device))
    assert not any(x.any() for x in (out, *torch.autograd.grad(out.sum(), inputs)))


@everywhere
def test_nan_is_not_swallowed(where):
    q, k, v = column(where, [1, torch.nan]), column(where, [1, 2]), column(where, [1, 2])
    with where.pinned():
        assert kb.attention(q, k, v)[0, 0, :, 0].isnan().tolist() == [False, True]


@everywhere
@pytest.mark.parametrize("shape", [(0, 2, 1, 3, 3), (1, 2, 1, 0, 3), (1, 2, 1, 3, 0)])
def test_empty_calls(where, shape):
    inputs = [x.requires_grad_() for x in random_qkv(*shape, 64, torch.float16, where.device)]
    with where.pinned():
        out = kb.attention(*inputs, causal=True)
    results = (out, *torch.autograd.grad(out.sum(), inputs))
    assert [x.shape for x in results] == [x.shape for x in (inputs[0], *inputs)]
    assert not any(x.any() for x in results)


@everywhere
def test_a_dout_whose_offsets_pass_2_to_the_31(where):
    inputs = [x.requires_grad_() for x in random_qkv(3, 1, 1, 5, 5, 64, torch.float16, where.device)]
    storage = torch.empty(2**31 + 1024, dtype=torch.float16, device=where.device)  # hardly touched, so hardly resident
    dout = storage.as_strided((3, 1, 5, 64), (2**30 + 64, 64, 64, 1)).copy_(inputs[2].detach())
    with where.pinned():
        out = kb.attention(*inputs)
    far, near = (torch.autograd.grad(out, inputs, x, retain_graph=True) for x in (dout, dout.contiguous()))
    assert all(torch.equal(a, b) for a, b in zip(far, near, strict=True))


@on_backends(*RUNGS)
def test_a_side_stream_is_respected(where):
    if where.backend == "sim":
        pytest.skip("the simulator has no streams")
    q, k, v = (x.detach() for x in (column(where, [0]), column(where, [1, 2]), column(where, [1, 2])))
    with where.pinned():
        kb.attention(q, k, v)  # compiled and loaded, so the launch below is prompt
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)
            out = kb.attention(q, k, v.fill_(7))
    torch.cuda.synchronize()
    assert first_column(out) == [7]


@on_backends(*RUNGS)
def test_more_heads_than_a_grid_has_rows(where):
    if where.backend == "sim":
        pytest.skip("too many blocks to simulate")
    with where.pinned():
        assert_parity(kb.attention, oracle, random_qkv(35_000, 2, 1, 2, 3, 64, torch.float16, "cuda"))
