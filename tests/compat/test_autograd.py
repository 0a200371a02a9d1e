import torch
from torch.utils.checkpoint import checkpoint

from torchferry._compat import autograd


def test_a_wrapper_sees_each_backward_pass(monkeypatch):
    monkeypatch.setattr(torch.autograd, "_engine_run_backward", torch.autograd._engine_run_backward)
    seen, leaf = [], torch.ones((), requires_grad=True)
    autograd.around_backward(lambda run, roots, inputs: seen.append((len(roots), inputs and len(inputs))) or run())
    (leaf * 2).backward()
    assert torch.autograd.grad(leaf * 3, leaf) == (3,) and leaf.grad == 2 and seen == [(1, None), (1, 1)]


def test_the_running_node_is_known():
    def look(_):
        seen.append((autograd.is_in_backward(), autograd.current_node_number() == number, autograd.accumulating_leaf()))

    seen, leaf, number = [], torch.ones((), requires_grad=True), autograd.next_node_number()
    (result := leaf * 2).register_hook(look)
    leaf.register_post_accumulate_grad_hook(look)
    result.backward()
    look(None)
    assert seen == [(True, True, None), (True, False, leaf), (False, False, None)]


def test_a_leafs_hooks_are_seen_until_they_are_removed():
    leaf = torch.ones((), requires_grad=True)
    for register in (leaf.register_hook, leaf.register_post_accumulate_grad_hook):
        with register(print):
            assert autograd.has_hooks(leaf)
        assert not autograd.has_hooks(leaf)


def test_hooks_for_saved_tensors_are_told_apart():
    seen = []
    look = lambda x=None: seen.append((autograd.has_saved_tensor_hooks(), autograd.moves_saved_tensors())) or x
    look()
    with torch.autograd.graph.save_on_cpu():
        look()
    checkpoint(look, torch.ones(1, requires_grad=True), use_reentrant=False)
    is_known = hasattr(torch._C._autograd, "_top_saved_tensors_default_hooks")
    assert seen == [(False, False), (True, True), (True, not is_known)]
