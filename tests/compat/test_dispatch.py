import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from torchferry._compat import dispatch

aten = torch.ops.aten


def test_schemas():
    add, view = dispatch.schema_of(aten.add_.Tensor), dispatch.schema_of(aten.split.Tensor)
    assert (add.name, add.arguments, add.defaults["alpha"]) == ("add_", ["self", "other", "alpha"], 1)
    assert (add.written, add.is_view, view.written, view.is_view) == (["self"], False, [], True)


def test_a_wrapper_has_a_shape_and_no_address():
    class Wrapper(torch.Tensor):
        __torch_function__ = dispatch.NO_TORCH_FUNCTION
        __torch_dispatch__ = classmethod(lambda *_: None)

    wrapper = dispatch.make_wrapper(Wrapper, (2, 3), (1, 2), torch.ones(1))
    with dispatch.no_dispatch():
        wrapper.t_()
    assert (wrapper.shape, wrapper.stride()) == ((3, 2), (2, 1))
    with pytest.raises(RuntimeError):
        wrapper.data_ptr()
    rows = torch.ones(2)
    assert dispatch.storage_id(rows) == dispatch.storage_id(rows.data[1:]) != dispatch.storage_id(rows.clone())


def test_what_watches_the_operations_is_noticed():
    class Mode(dispatch.EagerMode):
        pass

    seen, look = [], lambda x: seen.append(dispatch.is_intercepted()) or x
    look(rows := torch.ones(1, requires_grad=True))
    torch.vmap(look)(rows)
    checkpoint(look, rows, use_reentrant=False)
    with Mode():
        look(None)
    assert seen == [False, True, True, True]


def test_a_modules_calls_and_hooks():
    module = nn.Identity()
    vars(module)[dispatch.CALL_OVERRIDE] = lambda x: "taken"
    module.register_forward_hook(forward := lambda *_: "hooked")
    assert (module(1), copy.deepcopy(module)(1), dispatch.call_directly(module, (1,), {})) == (
        "taken",
        "hooked",
        "hooked",
    )
    with nn.modules.module.register_module_forward_pre_hook(print), module.register_full_backward_hook(repr):
        assert (dispatch.forward_hooks([module]), dispatch.backward_hooks([module])) == ([forward, print], [repr])


def test_the_graph():
    seen, leaf = [], torch.ones((), requires_grad=True)
    leaf.register_hook(lambda _: seen.append(dispatch.retains_graph()))
    leaf.register_post_accumulate_grad_hook(lambda _: seen.append("accumulated"))
    earlier, first, later = leaf * 2, dispatch.next_node_number(), leaf * 3
    assert dispatch.node_number(earlier.grad_fn) < first <= dispatch.node_number(later.grad_fn)
    with dispatch.without_gradient_hooks([leaf]):
        earlier.backward()
    for retain in (True, False):
        later.backward(retain_graph=retain)
    assert seen == [True, "accumulated", False, "accumulated"]
