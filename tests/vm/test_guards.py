"""A capture is used only where it holds: sizes, strides, dtypes, scalars, modes and Python's own state."""

import collections
import copy
import dataclasses
import functools
import random
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kernelbook as kb
from tests.vm.helpers import Block, agree, captured

FACTOR = 2.0


def test_a_branch_on_a_batch_of_one_is_taken_at_a_batch_of_one():
    vm = kb.vm.capture(lambda x: x * 2 if x.shape[0] == 1 else x * 3, (torch.ones(3),))
    assert [vm(torch.ones(n)).tolist() for n in (1, 2, 1, 0)] == [[2], [3, 3], [2], []]
    assert vm.captures == 3


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if x.shape[0] > 4 else x * 3,
        lambda x: x * 2 if x.shape[0] == x.shape[1] else x * 3,
        lambda x: x * (x.shape[1] % 2 == 0) + x.shape[0] ** 0.5,
        lambda x: torch.stack([row * i for i, row in enumerate(x)]),
        lambda x: x * {1: 5, 3: 7}.get(x.shape[0], 9),  # a symbolic size cannot be hashed
        lambda x: (x.squeeze(), x[:4], x.split(2), x.shape, x.numel() // 2, max(x.shape)),
        lambda x: (
            x * isinstance(x.shape[0], int),
            type(x) is torch.Tensor,
            type(x.shape[0]) is int,
            f"{x.shape[1]} columns",
        ),
        lambda x: x * torch.from_numpy(np.arange(1.0, 2.0)) + torch.Tensor([2]) * np.sqrt(x.shape[0]),
        lambda x: x.reshape(-1).mul_(2),  # a view or a copy, as the strides allow
        lambda x: x.contiguous().add_(1) if x.is_contiguous() else -x,
    ],
)
def test_whatever_python_asks_about_sizes_and_strides(function):
    vm = captured(function, torch.randn(3, 4))
    for x in (torch.randn(6, 6), torch.randn(1, 5), torch.randn(4, 3).T, torch.randn(2, 4)):
        agree(vm, function, x)


def test_an_offset_counts_only_where_the_program_reads_it():
    def pairs(x):
        return x.as_strided((2, 2), (1, 1), x.storage_offset()) * 1

    data, by_offset, plain = torch.arange(20.0), captured(pairs, torch.arange(4.0)), captured(torch.sin, torch.ones(4))
    for start in (1, 4, 7, 0):
        agree(by_offset, pairs, data[start : start + 4])
        agree(plain, torch.sin, data[start : start + 4])
    assert plain.captures == 1


def test_an_example_of_size_one_works_at_other_sizes():
    model = Block()
    vm = captured(model, torch.randn(1, 4, 1, 6))
    for shape in ((3, 4, 5, 6), (2, 4, 7, 9), (1, 4, 1, 8)):
        agree(vm, model, torch.randn(shape))
    assert vm.captures == 2


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((torch.ones(9, 2), 2), r"x.shape\[0\] <= 4 is false: x.shape\[0\] is 9"),
        ((torch.ones(1, 2), 2), r"x.shape\[0\] >= 2 is false: x.shape\[0\] is 1"),
        ((torch.ones(2, 3).T, 2), r"x.stride\(0\) == x.shape\[1\] is false: x.stride\(0\) is 1"),
        ((torch.ones(3, 2).half(), 2), "x was a 2-dimensional torch.float32 tensor on cpu, and is a .*float16"),
        ((torch.ones(3, 2), 2.0), "n was 2, and is 2.0"),
        ((torch.ones(3, 2),), "arguments differ in their number"),
    ],
)
def test_on_request_it_names_the_condition_that_failed(args, message):
    vm = kb.vm.capture(lambda x, n=2: x * n if x.shape[0] <= 4 else x, (torch.ones(3, 2), 2), recapture=False)
    with pytest.raises(kb.vm.GuardError, match=message):
        vm(*args)
    assert vm(torch.ones(4, 7), 2).eq(2).all()
    assert "x.shape[0] <= 4" in vm.guards


def test_the_cache_is_bounded_and_drops_what_was_used_longest_ago():
    x = torch.ones(2)
    vm = kb.vm.capture(torch.mul, (x, 1), max_captures=2)
    vm(x, 2), vm(x, 1)
    with pytest.warns(UserWarning, match="cache of 2 captures is full.* was 1, and is 3"):
        vm(x, 3)
    assert (vm(x, 1).tolist(), vm.captures, len(vm._cache)) == ([1, 1], 3, 2)


def test_scalars_that_are_equal_but_not_the_same():
    x = torch.tensor([1, 2])
    vm = captured(lambda x, n: 1 / (x * n), x, 1)
    for n in (1.0, True, 0.0, -0.0, float("nan"), float("nan"), np.float64(3)):
        agree(vm, lambda x, n: 1 / (x * n), x, n, exact=True)
    assert vm.captures == 7


def test_nested_and_keyword_inputs_and_outputs():
    Pair = collections.namedtuple("Pair", "low high")

    def function(batch, *rest, mode, mask=None):
        y = batch["x"] + sum(batch["more"]) + rest[0].low
        return {"y": [y if mask is None else y * mask, (None, mode, batch["x"])], "range": Pair(y.min(), len(rest))}

    def inputs(n):
        return {"x": torch.randn(n), "more": [torch.randn(n), torch.randn(1)]}, Pair(torch.randn(n), "unused")

    vm = kb.vm.capture(function, inputs(3), {"mode": "a"})
    agree(vm, function, *inputs(5), mode="a")
    assert vm.captures == 1
    agree(vm, function, *inputs(5), mode="b", mask=torch.randn(5))
    agree(kb.vm.capture(torch.relu, {"input": torch.ones(2)}), torch.relu, input=torch.randn(3))
    agree(kb.vm.capture(lambda: torch.ones(2) * 3), lambda: torch.ones(2) * 3)


def test_the_same_tensor_twice_and_views_of_one_tensor():
    def function(a, b):
        before = b * 2
        a.add_(1)
        return before + b * 2 + (a is b)

    x, vm = torch.randn(5), captured(function, torch.randn(4), torch.randn(4))
    for pair in ((x[:4], x[1:]), (x, x), (x, x.view(5)), (x, x.clone())):
        agree(vm, function, *pair)


def test_autocast_outside_and_inside():
    layer = nn.Linear(4, 4)

    def function(x):
        y = layer(x)
        with torch.autocast("cpu", torch.bfloat16):
            z = layer(x) * 2
            with torch.autocast("cpu", enabled=False), torch.enable_grad():
                z = z + layer(x)
            z = z @ (layer.weight @ layer.weight)
        return y, z, layer(x)

    vm = captured(function, torch.randn(3, 4))
    with torch.autocast("cpu", torch.bfloat16):
        agree(vm, function, torch.randn(5, 4), exact=True)
    agree(vm, function, torch.randn(5, 4), exact=True)
    assert vm.captures == 2


def test_the_default_dtype_and_inference_mode():
    def function(x):
        return x + torch.ones(3) / 3

    with torch.inference_mode():
        model, x = Block(), torch.arange(3)
        vm, inside = captured(function, x), captured(model, torch.randn(2, 4, 5, 5))
        model.conv.weight.mul_(2)
    agree(inside, model, torch.randn(2, 4, 5, 5))
    try:
        torch.set_default_dtype(torch.float64)
        agree(vm, function, x, exact=True)
    finally:
        torch.set_default_dtype(torch.float32)


def test_train_and_eval_modes_keep_a_capture_each_and_update_statistics_once():
    model, twin = (nn.Sequential(Block(), nn.Dropout()).train() for _ in range(2))
    twin.load_state_dict(model.state_dict())
    vm = kb.vm.capture(model, torch.randn(2, 4, 5, 5))
    for training in (True, False, True, False):
        model.train(training), twin.train(training)
        agree(vm, twin, torch.randn(3, 4, 6, 6))
        torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert vm.captures == 2


def doubled(x):
    return x * FACTOR


@dataclasses.dataclass(slots=True)
class Slotted:
    power: int = 1


class Configured(nn.Module):
    shift = 0.0

    def __init__(self):
        super().__init__()
        self.scale, self.terms, self.slotted, self.table = 1.0, [1.0], Slotted(), np.ones(3, np.float32)
        self.config = SimpleNamespace(options={"act": torch.relu}, ids={str(n): n for n in range(200)})
        self.layers, self.tensors = nn.Sequential(nn.Linear(3, 3)), (torch.ones(3),)

    def forward(self, x):
        x = self.layers(x * self.scale + self.shift + sum(self.terms) + self.tensors[0]) * float(self.table[0])
        return doubled(self.config.options["act"](x) ** self.slotted.power) + getattr(
            self, "extra", self.config.ids["7"]
        )


def test_every_place_that_the_model_reads_is_watched(monkeypatch):
    model, x = Configured(), torch.randn(8, 3)
    vm = captured(model, x, max_captures=20)
    changes = {
        "scale": lambda: setattr(model, "scale", 2.0),
        "terms": lambda: model.terms.append(0.5),
        "slotted.power": lambda: setattr(model.slotted, "power", 2),
        "table": lambda: model.table.fill(3),
        r"config.options\['act'\]": lambda: model.config.options.update(act=F.gelu),
        "config.ids": lambda: model.config.ids.update({"7": 8}),
        "Configured.shift": lambda: monkeypatch.setattr(Configured, "shift", 1.0),
        "FACTOR": lambda: monkeypatch.setitem(globals(), "FACTOR", 5.0),
        "'extra'": lambda: setattr(model, "extra", 1),
        "tensors": lambda: setattr(model, "tensors", (torch.zeros(3),)),
        "layers.0.bias": lambda: setattr(model.layers[0], "bias", None),
        "layers .at '1'": lambda: model.layers.append(nn.Tanh()),
        "layers._forward_hooks": lambda: model.layers.register_forward_hook(lambda layer, args, y: -y),
    }
    for name, change in changes.items():
        change()
        vm.recapture = False
        with pytest.raises(kb.vm.GuardError, match=f"{name}.* has changed"):
            vm(x)
        vm.recapture = True
        agree(vm, model, x)
    model.scale = float("2.0")  # another object, but the same number
    vm(x)
    assert vm.captures == 1 + len(changes)


def test_closures_partials_and_methods():
    n, w, model = 1, torch.ones(3), Configured()

    @torch.no_grad()
    def function(x, inner):
        return inner(x) * n + w

    whole = functools.partial(function, inner=model.forward)
    vm = captured(whole, x := torch.randn(2, 3))
    n = 2
    agree(vm, whole, x)
    w = torch.zeros(3)
    agree(vm, whole, x)
    model.scale = 3
    agree(vm, whole, x)


def test_a_function_that_asks_who_requires_gradients():
    w, x = torch.ones(2, requires_grad=True), torch.ones(2)
    vm = kb.vm.capture(lambda x: x + 10 * w.requires_grad + 100 * x.requires_grad, x)
    assert vm(x)[0] == 11
    assert vm(x.requires_grad_())[0] == 111
    w.requires_grad_(False)
    assert vm(x)[0] == 101


def test_a_module_may_hold_its_own_vm_but_a_vm_cannot_be_copied():
    model, x = nn.Linear(2, 2), torch.ones(2, 2)
    model.fast = kb.vm.capture(model, x)
    for _ in range(3):
        agree(model.fast, model, x)
    assert model.fast.captures == 2  # the module has gained an attribute
    with pytest.raises(TypeError, match="cannot be copied or saved"):
        copy.deepcopy(model.fast)


def test_threads_may_share_a_vm():
    model, found = Block(), {}
    vm, inputs = kb.vm.capture(model, torch.randn(2, 4, 5, 5)), [torch.randn(n, 4, 5, 5) for n in range(2, 8)]
    threads = [threading.Thread(target=lambda x=x: found.update({len(x): [vm(x) for _ in range(20)]})) for x in inputs]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    torch.testing.assert_close(found, {len(x): [model(x)] * 20 for x in inputs})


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
        (lambda x: Slotted(x), "the result holds a Slotted"),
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
        ((torch.sin, (Slotted(),)), {}, TypeError, "is a Slotted"),
        ((torch.sin, (np.ones(2),)), {}, TypeError, "is a ndarray"),
        ((torch.sin, torch.eye(2).to_sparse()), {}, TypeError, "sparse"),
        ((torch.sin, torch.ones(2)), {"passes": ["fuse"]}, ValueError, "no pass 'fuse': choose from dead_code"),
        ((torch.sin, torch.ones(2)), {"max_captures": 0}, ValueError, "at least 1"),
    ],
)
def test_bad_arguments(args, options, error, message):
    with pytest.raises(error, match=message):
        kb.vm.capture(*args, **options)
