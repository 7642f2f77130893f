"""PyTorch's own layers and Python's own habits, which do more than they show."""

import collections
import contextvars
import functools
import itertools
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType, ModuleType

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import kernelbook as kb
from kernelbook.refimpl.vm.objects import is_users
from tests.vm.helpers import agree, captured


def test_an_encoder_that_would_zero_its_padding_is_refused_until_told_not_to():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 4, 8), torch.arange(4) >= torch.tensor([[2], [4]])
    for function in (encoder, encoder.forward):
        with pytest.raises(kb.vm.CaptureError, match="enable_nested_tensor=False"):
            kb.vm.capture(function, (x, None, padding))
    encoder.use_nested_tensor = False
    captured(encoder, x, None, padding)


@pytest.mark.parametrize("size", [lambda x: 4, lambda x: x.shape[1]], ids=["fixed", "from the input"])
def test_a_trace_leaves_no_fake_tensor_in_an_lru_cache(size):
    @functools.lru_cache
    def table(n):
        return torch.arange(float(n))

    def function(x):
        return x + table(size(x))

    vm = kb.vm.capture(function, torch.zeros(2, 4))
    assert function(torch.zeros(1, 4)).tolist() == [[0, 1, 2, 3]]
    agree(vm, function, torch.randn(3, 4))


def test_random_numbers_in_an_lru_cache_are_not_drawn_again():
    projection = functools.cache(lambda: torch.randn(4, 4))

    def function(x):
        return x @ projection()

    with pytest.raises(kb.vm.CaptureError, match="fills the cache of projection"):
        kb.vm.capture(function, torch.ones(2, 4))
    function(torch.ones(2, 4))
    captured(function, torch.ones(2, 4))


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize(
    "wrap", [nn.utils.weight_norm, nn.utils.spectral_norm, lambda layer: prune.l1_unstructured(layer, "weight", 0.5)]
)
def test_a_weight_that_a_hook_recomputes(wrap):
    layer = wrap(nn.Linear(4, 4)).eval()
    weight = layer.weight
    vm = kb.vm.capture(layer, torch.randn(2, 4))
    assert layer.weight is weight
    for _ in range(2):
        agree(vm, layer, torch.randn(3, 4))
        for w in layer.parameters():
            w.data.add_(1)
    assert vm.captures == 1
    with pytest.raises(kb.vm.CaptureError, match="weight"):  # that of the call before, which the VM does not keep
        kb.vm.capture(lambda x: layer(x @ layer.weight), torch.randn(2, 4))


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, nn.ModuleDict])
def test_the_order_of_a_dict_is_watched(kind):
    layers = kind({"first": nn.ReLU(), "second": nn.Sigmoid()})

    def function(x):
        return functools.reduce(lambda x, layer: layer(x), layers.values(), x)

    vm = captured(function, -torch.ones(3))
    layers["first"] = layers.pop("first")
    agree(vm, function, -torch.ones(3))


@pytest.mark.parametrize("op", [torch.add, torch.sub, torch.mul, torch.div])
def test_arithmetic_into_a_given_tensor(op):
    captured(lambda x, y, out: op(x, y, out=out), torch.randn(3), torch.randn(3), torch.zeros(3))


class Options(dict):
    def keys(self):  # not a set, as in the registries of transformers
        return list(self)


def follows(function, change):
    """The function multiplies by a setting, which `change` takes from 2 to 3."""
    vm = kb.vm.capture(function, torch.ones(1))
    assert (vm(torch.ones(1)).item(), vm.captures) == (2, 1)
    change()
    assert vm(torch.ones(1)).item() == 3


@pytest.mark.parametrize(
    "make", [lambda: lambda: None, lambda: torch.ones(1), Options, threading.local, lambda: ModuleType("settings")]
)
def test_an_attribute_is_watched_on_whatever_holds_it(make):
    holder = make()
    holder.scale = 2
    follows(lambda x: x * holder.scale, lambda: setattr(holder, "scale", 3))


@pytest.mark.parametrize("wrap", [MappingProxyType, collections.ChainMap, collections.UserDict])
def test_other_mappings_are_watched(wrap):
    plain = {"scale": 2}
    settings = wrap(plain)
    follows(lambda x: x * settings["scale"], lambda: getattr(settings, "data", plain).update(scale=3))


def test_context_variables_weak_references_and_counters_are_watched():
    variable, parent, counter = contextvars.ContextVar("scale", default=2), nn.Linear(2, 2), itertools.count()
    reference = weakref.ref(parent)
    follows(lambda x: x * variable.get(), lambda: variable.set(3))
    follows(lambda x: x * reference().in_features, lambda: setattr(parent, "in_features", 3))
    with pytest.raises(kb.vm.CaptureError, match="changes counter"):
        kb.vm.capture(lambda x: x * next(counter), torch.ones(1))


@pytest.mark.parametrize(
    "body",
    [
        "return x * project.config.SCALE",
        "from project.config import SCALE; return x * SCALE",
        "from . import config; return x * config.SCALE",
    ],
)
def test_a_setting_in_a_package_is_watched(body, monkeypatch):
    project, config = ModuleType("project"), ModuleType("project.config")
    project.config, config.SCALE = config, 2
    for module in (project, config):
        monkeypatch.setitem(sys.modules, module.__name__, module)
    namespace = {"__name__": "project.model", "__package__": "project", "project": project}
    exec(f"def function(x): {body}", namespace)
    follows(namespace["function"], lambda: setattr(config, "SCALE", 3))


def test_pytorch_is_a_library_wherever_it_is_installed(monkeypatch):
    monkeypatch.setattr(nn.modules.linear, "__file__", "/checkout/torch/nn/modules/linear.py")
    assert not is_users(nn.Linear.__module__)


def test_another_thread_may_seed_during_a_trace():
    with ThreadPoolExecutor(1) as pool:

        def function(x):
            pool.submit(torch.manual_seed, 123).result()
            return x + 1

        kb.vm.capture(function, torch.ones(2))
    assert torch.initial_seed() == 123
