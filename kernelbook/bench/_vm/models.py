"""The models that are raced, with random weights. Each takes tensors and returns one."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._errors import UserError


class Model(NamedTuple):
    """How to build it on the default device, and inputs for a batch. `gpu` chooses a full size or a laptop's."""

    library: str
    build: Callable[[Any, bool], nn.Module]
    inputs: Callable[[int, bool], tuple[Tensor, ...]]
    gpu_batches: tuple[int, ...]


class _Picking(nn.Module):
    """The first of a library model's results."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(*inputs)[0]


def _resnet50(transformers: Any, gpu: bool) -> nn.Module:
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = None  # one batch then sets the statistics, without which float16 would overflow
            nn.init.uniform_(layer.weight, 0.1, 0.4)  # about as in a trained network
            nn.init.normal_(layer.bias, std=0.1)
    model.train()(*_images(8, gpu))
    return _Picking(model)


def _images(batch: int, gpu: bool) -> tuple[Tensor, ...]:
    return (torch.randn(batch, 3, *[224 if gpu else 64] * 2),)


def _unet(diffusers: Any, gpu: bool) -> nn.Module:
    """The defaults are Stable Diffusion 1.5's: 860 million weights."""
    small = {
        "block_out_channels": (32, 64),
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
        "layers_per_block": 1,
    }
    return _Picking(diffusers.UNet2DConditionModel(cross_attention_dim=768, **({} if gpu else small)))


def _latents(batch: int, gpu: bool) -> tuple[Tensor, ...]:
    """Those of a 512 x 512 picture, a time step, and 77 tokens of text."""
    return torch.randn(batch, 4, *[64 if gpu else 16] * 2), torch.tensor(500), torch.randn(batch, 77, 768)


class _Tiny(nn.Module):
    """A thousand ops that take no time to speak of. They are run with no passes, to time the loop alone."""

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        for _ in range(200):
            x = ((x * y).tanh() + y).relu().view(-1, 4)
        return x


MODELS = {
    "resnet50": Model("transformers", _resnet50, _images, (1, 2, 4, 8, 16)),
    "unet": Model("diffusers", _unet, _latents, (2, 4)),
    "tiny": Model("torch", lambda *_: _Tiny(), lambda batch, _: tuple(torch.randn(batch, 4) for _ in "xy"), (2,)),
}


def library_of(name: str) -> Any:
    """Raises UserError if it is not installed."""
    try:
        return importlib.import_module(MODELS[name].library)
    except ImportError as error:
        raise UserError(f"the model {name!r} needs a package: pip install {MODELS[name].library} ({error})") from None
