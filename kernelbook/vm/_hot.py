"""The fast ops that the VM's passes put into a program: our attention, and generated elementwise kernels."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._attention import attention, scaled_dot_product_attention
from .._backend import Choice, Ladder, Unsupported, machine_for, wanted
from .._checks import is_watched
from ..kernels import elementwise
from ..refimpl.vm.passes import HotOps
from ..refimpl.vm.passes.chains import Chain

_LADDER = Ladder(("fused",), lambda name, case, machine: None, ("unfused",))
_MAX_PLANS = 1024


def backend() -> str:
    """The back end for fused ops. Whatever is tracing or intercepting torch's ops would miss a direct launch."""
    return "reference" if is_watched() or forward_ad._current_level >= 0 else wanted().backend


def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None) -> Tensor:
    if causal and q.shape[2] != k.shape[2]:  # only here does PyTorch's top-left differ from our bottom-right
        return scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
    return attention(q, k, v, mask=mask, causal=causal, scale=scale)


def _launcher(chain: Chain, device: torch.device, overwritten: int | None) -> Callable[..., Tensor] | None:
    """A pinned rung is meant for attention, so only the back end's name counts here."""
    choice = _LADDER.choose(Choice(backend(), None), device, None)
    if choice.backend == "reference":
        return None
    plans: dict[Hashable, Callable[..., Tensor]] = {}

    def fused(*inputs: Tensor) -> Tensor:
        key = tuple([(x.shape, x.stride(), x.data_ptr() & 15, x.is_neg()) for x in inputs])
        if (plan := plans.get(key)) is None:
            if len(plans) >= _MAX_PLANS:
                plans.clear()
            plan = _plan(chain, inputs, overwritten, choice)
            if choice.backend != "sim":  # `kb.sim.record` changes the simulator
                plans[key] = plan
        return plan(*inputs)

    return fused


def _plan(chain: Chain, inputs: Sequence[Tensor], overwritten: int | None, choice: Choice) -> Callable[..., Tensor]:
    """What to do with inputs that are laid out like these."""
    like, device = result_like(chain, inputs), inputs[0].device
    machine, shape, strides, dtype = machine_for(choice, device), like.shape, like.stride(), like.dtype
    if reason := elementwise.why_not([*inputs, like], machine.capability):
        if backend() != "auto":
            raise Unsupported(f"the {choice.backend!r} back end cannot run a fused op: {reason}")
        return chain.unfused

    def allocate(*inputs: Tensor) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    if like.numel() == 0:
        return allocate
    in_place = overwritten is not None and (inputs[overwritten].shape, inputs[overwritten].stride()) == (shape, strides)
    place: Any = overwritten
    launch = elementwise.prepared(chain.steps, [*inputs, inputs[place] if in_place else allocate()], machine)

    def run(*inputs: Tensor) -> Tensor:
        out = inputs[place] if in_place else allocate()
        launch(*inputs, out)
        return out

    return run


def result_like(chain: Chain, inputs: Sequence[Tensor]) -> Tensor:
    """On the meta device, with the strides that PyTorch's own ops would give it."""
    blanks = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in inputs]
    return chain.unfused(*blanks).to(chain.steps[-1].dtype)


HOT_OPS = HotOps(_attention, _launcher)
