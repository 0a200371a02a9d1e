import os
import warnings

import pytest
import torch
from torch import nn

from tests.support import cross
from torchferry._compat import torch_pickling

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def test_a_dense_tensor_is_made_with_its_class_and_bits():
    source = torch.tensor([1j, 2j, 3j])
    made = torch_pickling.make_dense(
        nn.Parameter, True, source.untyped_storage(), source.dtype, True, True, 1, [2], [1]
    )
    assert (type(made), made.requires_grad, made.is_conj(), made.is_neg()) == (nn.Parameter, True, True, True)
    assert made.tolist() == [2j, 3j]
    assert torch_pickling.view_base(source[1:]) is source and torch_pickling.view_base(source) is None


def test_the_parts_of_a_sparse_tensor_that_is_not_coalesced():
    sparse = torch.sparse_coo_tensor([[0, 0]], [1, 2], check_invariants=True)
    assert [part.tolist() for part in torch_pickling.coo_parts(sparse)] == [[[0, 0]], [1, 2]]


def test_a_subclass_is_not_asked_inside_the_block():
    class Nosy(torch.Tensor):
        __torch_function__ = classmethod(lambda *_, **__: "asked")

    tensor = torch.ones(2).as_subclass(Nosy)
    with torch_pickling.without_torch_function():
        inside = tensor.numel()
    assert (inside, tensor.numel()) == (2, "asked")


@pytest.mark.parametrize("on_leaf", [True, False])
def test_hooks_run_on_the_tensor_that_they_are_moved_to(on_leaf):
    old, leaf, seen = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True), []
    assert torch_pickling.gradient_hooks(old) == (None, None)
    old.register_hook(lambda grad: 3 * grad)
    old.register_post_accumulate_grad_hook(lambda tensor: seen.append(tensor.grad.item()))
    hooks, after_hooks = torch_pickling.gradient_hooks(old)
    torch_pickling.set_gradient_hooks(new := leaf if on_leaf else leaf + 0, hooks, None)
    torch_pickling.set_gradient_hooks(leaf, None, after_hooks)
    new.sum().backward()
    assert seen == [3]


@pytest.mark.parametrize("strategy", sorted(torch.multiprocessing.get_all_sharing_strategies()))
def test_a_shared_storage_opens_by_its_handle(strategy):
    def probe(_):  # in a rank, which takes torch's manager of shared files with it when it ends
        torch.multiprocessing.set_sharing_strategy(strategy)
        storage = torch_pickling.new_shared(2).fill_(0)
        handle = torch_pickling.shared_handle(storage)
        torch_pickling.open_shared(os.dup(handle) if isinstance(handle, int) else handle, 2).fill_(7)
        return storage.tolist(), isinstance(handle, int)

    assert cross(None, probe) == ([7, 7], strategy == "file_descriptor")


def test_a_parametrized_module():
    assert torch_pickling.is_parametrized(nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2)))
    assert not torch_pickling.is_parametrized(nn.Linear(2, 2))


def test_a_scheduler_accepts_a_step_that_was_wrapped_again():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    assert not torch_pickling.counts_steps(optimizer)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert torch_pickling.counts_steps(optimizer)
    torch_pickling.count_steps(optimizer)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        optimizer.step()
        scheduler.step()


def test_the_native_part_of_a_scripted_module():
    scripted, bias = torch.jit.script(nn.Linear(1, 1)), nn.Parameter(torch.ones(1))
    torch_pickling.native_module(scripted).setattr("bias", bias)
    assert scripted(torch.zeros(1)) == 1 and torch_pickling.native_module(scripted).save_to_buffer()


def test_a_compiled_module_is_made_again_from_its_options():
    module = torch.compile(inner := nn.ReLU(), backend="eager", fullgraph=True, dynamic=True)
    backend, *options = torch_pickling.compiler_options(module.dynamo_ctx)
    assert options == [True, True] or torch.__version__ < "2.13"
    again = torch_pickling.make_compiler(backend, *options)
    assert torch_pickling.uncompiled(again(function := lambda x: x)) is function
    assert torch_pickling.uncompiled(function) is None

    for name in torch_pickling.COMPILED:
        vars(module).pop(name, None)
    torch_pickling.recompile(module)
    assert "forward" in vars(module)
    inner.compile(backend="eager")
    assert vars(inner)[torch_pickling.COMPILED_CALL]


def test_a_path_that_torch_opens_in_native_code_is_heard(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.serialization, "_open_zipfile_writer", torch.serialization._open_zipfile_writer)
    torch_pickling.before_native_save((heard := []).append)
    torch.save(1, path := str(tmp_path / "model.pt"))
    assert heard == [path] and torch.load(path) == 1
