"""What the VM cannot do, it says."""

import dataclasses
import random

import numpy as np
import pytest
import torch
from torch import nn

import kernelbook as kb
from tests.vm.helpers import agree, captured


@dataclasses.dataclass
class Box:
    content: object = None


def careful(x):
    try:
        return x if x.sum() > 0 else -x
    except Exception:
        return x * 0


class Counting(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.calls, self.seen, self.step = 0, [], step
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        self.step(self, x)
        return x + self.total


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x * 2 if x.sum() > 0 else x, r"reads the values in a tensor in <lambda>, at .*x.sum\(\) > 0"),
        (lambda x: [x] * int(x[0]), "Control flow that depends on data"),
        (lambda x: torch.from_numpy(x.numpy() * 2), "reads the values"),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), "cond"),
        (careful, "reads the values in a tensor in careful"),
        (lambda x: (torch.manual_seed(0), torch.rand_like(x))[1], "sets the state of torch's random generator"),
        (lambda x: torch.rand(3, generator=torch.Generator()), "a torch.Generator of its own"),
        (lambda x: x.as_subclass(torch.Tensor) * 2, "tracing cannot follow"),
        (lambda x: x * random.random(), "random generator"),
        (lambda x: x * np.random.rand(), "random generator"),
        (lambda x, rng=np.random.default_rng(): x * rng.random(), "random generator"),  # noqa: B008
        (lambda x: x * (x.data_ptr() % 16), "asks for a tensor's memory"),
        (lambda x: x if x.grad is None else x.grad, "reads a tensor's .grad"),
        (lambda x: Box(x), "the result holds a Box"),
        (lambda x: x @ torch.ones(5), "tracing failed in <lambda>, at .*torch.ones"),
        (Counting(lambda self, x: setattr(self, "calls", self.calls + 1)), "changes calls"),
        (Counting(lambda self, x: self.seen.append(x)), "changes seen"),
        (Counting(lambda self, x: setattr(self, "last", x)), "changes the module .at 'last'"),
        (Counting(lambda self, x: setattr(self, "total", self.total + x)), "changes total"),
        (Counting(lambda self, x: setattr(self.total, "data", x)), r"assigns to a tensor's .data"),
    ],
)
def test_what_cannot_be_replayed_is_refused_quietly_and_leaves_no_trace(function, message, capfd):
    with pytest.raises(kb.vm.CaptureError, match=message):
        kb.vm.capture(function, torch.ones(3))
    assert capfd.readouterr() == ("", "")
    if isinstance(function, Counting):
        assert (function.calls, function.seen, function.total.tolist()) == (0, [], [0, 0, 0])
        assert not hasattr(function, "last")


def test_a_change_to_an_argument_s_container_is_refused():
    with pytest.raises(kb.vm.CaptureError, match="changes a list or dict among its arguments"):
        kb.vm.capture(lambda xs: xs.pop() * 2, ([torch.ones(2)],))


def test_sizes_and_numbers_that_depend_on_data_need_no_branch():
    def function(x):
        return x[x > 0] * x.max().item()

    vm = captured(function, torch.randn(9))
    agree(vm, function, -torch.rand(4))
    with pytest.raises(ValueError, match="depends on the values in a tensor"):
        vm.memory(torch.ones(4))


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        ((3, ()), {}, TypeError, "a module or a function"),
        ((torch.sin, (Box(),)), {}, TypeError, "is a Box"),
        ((torch.sin, (np.ones(2),)), {}, TypeError, "is a ndarray"),
        ((torch.sin, torch.eye(2).to_sparse()), {}, TypeError, "sparse"),
        ((torch.sin, torch.ones(2)), {"passes": ["fuse"]}, ValueError, "no pass 'fuse': choose from dead_code"),
        ((torch.sin, torch.ones(2)), {"max_captures": 0}, ValueError, "at least 1"),
    ],
)
def test_bad_arguments(args, options, error, message):
    with pytest.raises(error, match=message):
        kb.vm.capture(*args, **options)
