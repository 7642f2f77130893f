"""What happens to weights that change after capture, and to gradients."""

import copy
import ctypes
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import kernelbook as kb
from kernelbook.refimpl.vm import writes
from tests.vm.helpers import DEVICES, Block, agree, captured, ops


def fused_step(model, x):
    model(x).sum().backward()
    torch.optim.SGD(model.parameters(), 0.01, fused=True).step()


WRITES = {
    "in place": lambda model, x: model.conv.bias.detach().mul_(2),
    "through .data, which no version counts": lambda model, x: model.norm.weight.data.mul_(2),
    "a state dict": lambda model, x: model.load_state_dict(Block().state_dict()),
    "a fused optimizer": fused_step,
    "many tensors at once": lambda model, x: torch._foreach_mul_([w.detach() for w in model.parameters()], 0.5),
    "statistics, in an eager call": lambda model, x: (model.train()(x), model.eval()),
}
REPLACEMENTS = {
    "new data": lambda model, x: setattr(model.norm.bias, "data", torch.randn(4)),
    "a transposed view": lambda model, x: setattr(model.conv.weight, "data", model.conv.weight.data.mT),
    "a new parameter": lambda model, x: model.load_state_dict(Block().state_dict(), assign=True),
}


@pytest.fixture(params=["marked", "compared"])
def either_watch(request, monkeypatch):
    """These weights are so small that on the CPU they would only ever be compared with a copy."""
    if request.param == "marked":
        monkeypatch.setattr(writes, "_SMALL", 0)


@pytest.mark.parametrize("device", DEVICES)
def test_a_write_to_a_folded_weight_is_seen_by_every_vm_with_no_new_capture(device, either_watch, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, x = Block().to(device), torch.randn(2, 4, 5, 5, device=device)
    vms = captured(model, x), captured(model, x, passes=["batch_norm"])
    assert all("batch_norm" not in ops(vm) for vm in vms)
    for write in WRITES.values():
        write(model, x)
        for vm in vms:
            agree(vm, model, x)
    assert [vm.captures for vm in vms] == [1, 1]


def test_a_weight_that_is_replaced_is_captured_again_and_the_old_one_is_let_go():
    model, x = Block(), torch.randn(2, 4, 5, 5)
    vm, old = captured(model, x), weakref.ref(model.conv.weight.untyped_storage())
    for replace in REPLACEMENTS.values():
        replace(model, x)
        agree(vm, model, x)
    agree(vm, model.double(), x.double())
    gc.collect()
    assert old() is None
    assert len(vm._cache) == 1


@pytest.mark.parametrize("shared_before", [True, False])
def test_a_weight_that_numpy_can_write(shared_before, either_watch):
    w, x = torch.ones(3), torch.ones(3)
    array = w.numpy() if shared_before else None
    vm = captured(lambda x: x * w.exp(), x)
    array = w.numpy() if array is None else array
    for value in (2, 3):
        array[0] = value
        torch.testing.assert_close(vm(x), w.exp())
    assert ops(vm) == ["mul"]


def test_a_watched_weight_is_none_the_worse(either_watch):
    model, x, file = Block(), torch.randn(2, 4, 5, 5), io.BytesIO()
    address = model.conv.weight.data_ptr()
    vm = captured(model, x)
    vm(x), torch.save(model.state_dict(), file), vm(x)
    torch.testing.assert_close(copy.deepcopy(model)(x), vm(x))
    assert model.conv.weight.data_ptr() == address
    vm(x), model.share_memory()
    agree(vm, model, x)


def test_refresh_is_for_writes_that_nothing_notes(either_watch):
    w = torch.ones(3)
    address = w.data_ptr()
    vm = captured(lambda x: x * w.exp(), torch.ones(3))
    vm(torch.ones(3))
    ctypes.memset(address, 0, 12)
    vm.refresh()
    assert vm(torch.ones(3)).tolist() == [1, 1, 1]


def test_a_weight_that_is_resized():
    w, x = torch.ones(4), torch.ones(2)
    vm = captured(lambda x: x * w.sum(), x)
    w.resize_(4000).fill_(1)
    torch.testing.assert_close(vm(x), x * 4000)


def test_captures_share_folded_weights():
    model = Block()
    vm = captured(model, torch.randn(2, 4, 5, 5))
    agree(vm, model, torch.randn(1, 4, 5, 5))
    assert (vm.captures, vm.folded_bytes) == (2, 4 * (4 * 4 * 3 * 3 + 4))


def test_a_buffer_that_the_model_writes_is_not_frozen_and_capture_leaves_it_alone():
    class Summing(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))
            self.first = self.total[:1]

        def forward(self, x):
            self.total += x
            self.total.data.mul_(2)
            return self.first * 10

    model = Summing()
    vm = kb.vm.capture(model, torch.ones(3))
    assert model.total.tolist() == [0, 0, 0]
    assert [vm(torch.ones(3)).item() for _ in range(3)] == [20, 60, 140]


def test_an_input_that_is_a_view_of_a_weight():
    w = torch.ones(3)
    vm = kb.vm.capture(lambda x: x.add_(1) * (w * 2), torch.ones(3))
    assert vm(w.view(3)).tolist() == [8, 8, 8]


def test_a_tensor_that_no_name_leads_to_is_still_read_and_not_written_by_capture():
    w = torch.ones(3)
    reference = weakref.ref(w)
    vm = kb.vm.capture(lambda x: x * reference().add_(1), torch.ones(3))
    assert (w.tolist(), vm(torch.ones(3)).tolist(), w.tolist()) == ([1] * 3, [2] * 3, [2] * 3)


def test_a_result_never_drops_out_of_a_backward_pass_in_silence():
    model, x = Block(), torch.randn(2, 4, 5, 5)
    vm = kb.vm.capture(model, x)
    with pytest.raises(RuntimeError, match="the VM is for inference"):
        (vm(x).mul_(2).sum() + model(x).sum()).backward()
    with torch.no_grad():
        assert not vm(x).requires_grad
    model.requires_grad_(False)
    assert not vm(x).requires_grad
    with pytest.raises(RuntimeError, match="the VM is for inference"):
        vm(x.requires_grad_()).sum().backward()
    with pytest.raises(RuntimeError, match="will not change an input in place"):
        kb.vm.capture(torch.relu_, x)(x * 1)


@pytest.mark.parametrize("function", [lambda x: x.mul_(2), lambda x: x[:2]], ids=["inside", "to a returned view"])
def test_a_write_to_an_input_is_one_that_autograd_can_see(function):
    w, x = torch.ones(3, requires_grad=True), torch.ones(3)
    loss = (w * x).sum()
    result = kb.vm.capture(function, x)(x)
    if result is not x:
        result.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_tools_that_follow_pytorch_s_ops_see_them_all():
    def function(x):
        return ((x @ x) * 2 + 1).tanh()

    x = torch.randn(4, 4)
    with kb.backend("sim"):
        vm = kb.vm.capture(function, x)
        torch.testing.assert_close(torch.func.jvp(vm, (x,), (x,)), torch.func.jvp(function, (x,), (x,)))
        torch.testing.assert_close(torch.vmap(vm)(xs := torch.randn(3, 4, 4)), function(xs))
        with FlopCounterMode(display=False) as counter:
            vm(x)
    assert counter.get_total_flops() == 2 * 4**3
