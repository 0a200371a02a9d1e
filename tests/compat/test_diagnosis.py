"""Each fact about another library's insides that `torchferry._compat.diagnosis` relies on."""

import multiprocessing
import sys

import pytest
import torch
from torch.multiprocessing import reductions

from torchferry._compat import diagnosis, processes


def test_where_a_module_keeps_its_members():
    module = torch.nn.Module()
    module.child, module.weight = torch.nn.ReLU(), torch.nn.Parameter(torch.ones(1))
    module.register_buffer("count", torch.zeros(1))
    assert [list(vars(module)[table]) for table in diagnosis.MODULE_TABLES] == [["child"], ["weight"], ["count"]]
    assert list(vars(module)[diagnosis.SUBMODULES]) == ["child"]


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_where_a_tensor_keeps_its_hooks(register):
    tensor = torch.ones(1, requires_grad=True)
    assert not diagnosis.has_hooks(tensor)
    getattr(tensor, register)(print)
    assert diagnosis.has_hooks(tensor)
    assert (print in (getattr(tensor, diagnosis.HOOKS) or {}).values()) == (register == "register_hook")


def test_only_the_fork_contexts_locks_have_no_name():
    assert not diagnosis.is_fork_only(object())
    assert not diagnosis.is_fork_only(multiprocessing.get_context("spawn").Lock())
    assert sys.platform == "win32" or diagnosis.is_fork_only(multiprocessing.get_context("fork").Lock())


def test_where_multiprocessing_keeps_its_reducers():
    assert processes.REDUCERS.get(torch.Tensor) is reductions.reduce_tensor
    assert processes.REDUCERS.get(object) is None
