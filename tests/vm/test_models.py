"""Real models agree with eager at shapes that were not captured, and their peaks are predicted."""

import os

import pytest
import torch

import kernelbook as kb
from kernelbook.bench._vm.models import MODELS
from tests.vm.helpers import ops, tensors_peak

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@torch.no_grad()
def check(model, example, others, pick=lambda result: result):
    """The error against float64 may be a few times eager's own."""
    vm, errors = kb.vm.capture(model, example), []
    for inputs in others:
        found, eager = vm(*inputs), model(*inputs)
        assert type(found) is type(eager)
        errors.append((pick(found), pick(eager)))
        assert vm.memory(*inputs).peak == pytest.approx(tensors_peak(vm, inputs), rel=0.05)
    assert vm.captures == 2  # one more, for the batch of 1
    model.double()
    for inputs, (found, eager) in zip(others, errors, strict=True):
        exact = pick(model(*(x.double() if x.is_floating_point() else x for x in inputs)))
        assert (found - exact).norm() <= 4 * (eager - exact).norm()
    return vm


def test_resnet_50():
    transformers = pytest.importorskip("transformers")
    try:
        model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    except OSError as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(f"the model cannot be downloaded: {error}")
    torch.manual_seed(0)
    images = [
        (torch.randn(batch, 3, *sides),) for batch, *sides in ((2, 64, 64), (3, 70, 97), (4, 40, 64), (1, 224, 224))
    ]
    vm = check(model, images[0], images[1:], lambda result: result.logits)
    assert (ops(vm).count("conv2d"), ops(vm).count("batch_norm"), ops(vm).count("fused[add relu]")) == (53, 0, 16)


def test_our_llama():
    torch.manual_seed(0)
    ids = [(torch.randint(256, shape),) for shape in ((2, 8), (3, 33), (5, 2), (1, 100))]
    check(kb.llama.Llama(kb.llama.Config()).eval(), ids[0], ids[1:])


def test_a_diffusers_unet():
    torch.manual_seed(0)
    model = MODELS["unet"].build(pytest.importorskip("diffusers"), False).model.eval()

    def inputs(batch, height, width, tokens):
        return torch.randn(batch, 4, height, width), torch.randint(1000, ()), torch.randn(batch, tokens, 768)

    others = [inputs(3, 16, 12, 5), inputs(4, 6, 10, 20), inputs(1, 12, 12, 7)]
    vm = check(model, inputs(2, 8, 8, 7), others, lambda result: result.sample)
    assert "attention" in ops(vm) and "scaled_dot_product_attention" not in ops(vm)
