"""A split tensor can go wherever a tensor can, and its aliases stay aliases."""

import copy
import ctypes
import io
import pickle
import subprocess
import sys
import sysconfig

import numpy as np
import pytest
import torch
import torch.utils.cpp_extension
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchferry
from tests.parallel.support import on_two, own_rows
from tests.support import output_of, run_script

ROWS = torch.linspace(-1, 1, 24).view(6, 4)


def outputs(*, requires_grad=False):
    """A plain one and a split one."""
    alone = nn.Linear(4, 4).requires_grad_(requires_grad)
    return alone(ROWS), on_two(copy.deepcopy(alone))(ROWS)


def at_address(address):
    return list((ctypes.c_float * 24).from_address(address))


def saved(value):
    torch.save(value, file := io.BytesIO())
    assert b"torchferry" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()))


def as_buffer(value):
    (module := nn.Module()).register_buffer("state", None)
    module.state = value
    assert type(module.state) is torch.Tensor
    return module.state


def as_data(value):
    (plain := torch.zeros(1)).data = value
    return plain


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "use",
    [
        *(repr, str, lambda y: f"{y.sum():.3f}", lambda y: y.tolist(), lambda y: [float(each[0]) for each in y]),
        *(lambda y: at_address(y.data_ptr()), lambda y: at_address(y.untyped_storage().data_ptr())),
        *(lambda y: type(nn.Parameter(y)), lambda y: type(y.as_subclass(Tagged)), lambda y: y.apply_(abs).tolist()),
        *(lambda y: np.array(y.numpy()).tolist(), lambda y: np.asarray(y).tolist(), lambda y: y.is_shared()),
        *(lambda y: torch.tensor([y.sum(), y.mean()]).round(decimals=3).tolist(), lambda y: y.to_sparse().layout),
        *(
            lambda y: torch.tensor([(y > 0).any(), (y > 9).any()]).tolist(),
            lambda y: torch.tensor([(y > 0).sum()]).item(),
        ),
        *(
            lambda y: torch.asarray(y, copy=True).tolist(),
            lambda y: torch.Tensor(y).tolist(),
            lambda y: y[[(y > 9).sum()]].tolist(),
        ),
        *(
            lambda y: torch.tensor(y).tolist(),
            lambda y: torch.zeros((y > 0).sum()).shape,
            lambda y: torch.nested.nested_tensor([y, y]).size(0),
        ),
        *(lambda y: y.resize_(3).tolist(), lambda y: y.set_(torch.ones(2)).tolist(), lambda y: bool((y > 9).any())),
    ],
)
def test_a_use_gives_what_it_gives_on_one_device(use):
    plain, split = outputs()
    plain.copy_(split.clone())
    assert own_rows(split) == (3, 4) and use(split) == use(plain)


@pytest.mark.min_torch("2.13")
def test_the_read_only_address_is_not_null():
    plain, split = outputs()
    assert at_address(split.const_data_ptr()) == pytest.approx(plain.flatten().tolist(), abs=1e-6)


@pytest.mark.parametrize(
    "alias",
    [
        *(lambda y: torch.from_numpy(y.numpy()), torch.from_dlpack, as_buffer, as_data, nn.Parameter, lambda y: y[:5]),
        *(lambda y: torch.from_dlpack(torch.utils.dlpack.to_dlpack(y)), lambda y: torch.empty(0).set_(y), copy.copy),
        lambda y: y.share_memory_(),
    ],
)
def test_a_write_through_an_alias_reaches_the_views_that_were_split(alias):
    _, split = outputs()
    column = split[:, 1]
    alias(split).data[:5] = 7
    assert column[:5].tolist() == [7] * 5
    assert own_rows(on_two(nn.Linear(4, 2))(split)) == (3, 2)


@pytest.mark.parametrize("send", [saved, copy.deepcopy, lambda value: torchferry.loads(torchferry.dumps(value))])
def test_a_copy_is_plain_and_keeps_aliases_and_attributes(send):
    plain, split = outputs()
    split.label = "scores"
    whole, column = send([split, split[:, 1]])
    assert type(whole) is type(column) is torch.Tensor and vars(whole) == {"label": "scores"}
    torch.testing.assert_close(whole, plain)
    assert not column.zero_().any() and not whole[:, 1].any()


def test_a_result_with_a_graph_is_printed_pickled_and_refused_as_on_one_device():
    plain, split = outputs(requires_grad=True)
    assert repr(split) == repr(plain) and pickle.loads(pickle.dumps(split)).requires_grad
    with pytest.raises(RuntimeError, match="graph leaves"):
        copy.deepcopy(split)
    with pytest.raises(RuntimeError, match="requires grad"):
        split.numpy()


def test_data_can_be_assigned_without_making_anything_whole():
    plain, split = outputs(requires_grad=True)
    split.data = split.data.sign()
    assert own_rows(split) == (3, 4) and split.grad_fn is not None and split.equal(plain.sign())


@pytest.mark.parametrize("context", ["fork", torchferry.get_context()], ids=["fork", "torchferry"])
def test_a_loaders_workers_read_features_that_the_model_has_computed(context):
    plain, split = outputs()
    [[batch]] = DataLoader(TensorDataset(split), 6, num_workers=1, multiprocessing_context=context)
    torch.testing.assert_close(batch, plain)


def test_an_operator_of_the_users_gets_whole_tensors():
    library = torch.library.Library("ferry_tests", "DEF")
    library.define("total(Tensor x) -> float")
    library.impl("total", lambda x: sum(at_address(x.data_ptr())), "CPU")
    plain, split = outputs()
    assert torch.ops.ferry_tests.total(split) == pytest.approx(plain.sum().item(), abs=1e-5)


EXTENSION = """
#include <Python.h>
#include <torch/csrc/autograd/python_variable.h>
static PyObject* last(PyObject*, PyObject* argument) {
    const at::Tensor& tensor = THPVariable_Unpack(argument);
    return PyFloat_FromDouble(static_cast<const float*>(tensor.const_data_ptr())[tensor.numel() - 1]);
}
static PyMethodDef functions[] = {{"last", last, METH_O, nullptr}, {nullptr}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "kernel", nullptr, 0, functions};
PyMODINIT_FUNC PyInit_kernel() { return PyModuleDef_Init(&definition); }
"""
USES_EXTENSION = """
    import sys, torch, torchferry
    if sys.argv[1] == "before":
        from kernel import last
    model = torchferry.parallel(torch.nn.Linear(4, 4), nprocs=2, device="cpu")
    output = model(torch.ones(6, 4))
    if sys.argv[1] == "after":
        from kernel import last
    print(type(output) is torch.Tensor, last(output) == output[-1, -1].item())
    if sys.argv[1] == "after":
        del sys.modules["kernel"]  # as after `cpp_extension.load`
    lasts = torchferry.rowwise(lambda x: torch.tensor([last(row) for row in x]))(output := model(torch.randn(6, 4)))
    print(type(lasts) is torch.Tensor, lasts.equal(output[:, -1]))
"""


@pytest.mark.needs("c++")
@pytest.mark.skipif(sys.platform != "linux", reason="links as on Linux")
@pytest.mark.slow
def test_a_native_extension_reads_the_whole_tensor_or_under_rowwise_its_own_rows(tmp_path):
    (tmp_path / "kernel.cpp").write_text(EXTENSION)
    includes = [*torch.utils.cpp_extension.include_paths(), sysconfig.get_path("include")]
    [libraries, *_] = torch.utils.cpp_extension.library_paths()
    options = ["-std=c++20", "-shared", "-fPIC", *(f"-I{each}" for each in includes), f"-L{libraries}"]
    command = ["g++", *options, "kernel.cpp", "-okernel.so", "-Wl,--no-as-needed", "-ltorch_python", "-lc10"]
    subprocess.run(command, cwd=tmp_path, check=True)
    for moment in ("before", "after"):
        assert output_of(run_script(tmp_path, USES_EXTENSION, moment, ferry=False)) == "False True\n" * 2
