"""`parallel`, with a device for each process where there are enough."""

import copy
import os
import pathlib
import signal
import subprocess
import sys
import textwrap
import threading
import traceback

import pytest
import torch
from torch import nn

import torchferry
from tests.devices.support import device, module, on_device, on_simulator, where
from tests.parallel import programs, support, test_indexing, test_layers
from tests.support import output_of

#: Their kernels are the same on every device. Each accelerator has its own for recurrent layers.
NAMES = [name for name in test_layers.CASES if not name.startswith(("lstm", "gru"))]


@on_device
def test_layers_give_the_numbers_of_one_device():
    keeps_the_replica = torchferry.parallel(nn.Linear(1, 1).to(device()), nprocs=2, device=where())
    keeps_the_replica(torch.ones(2, 1, device=device()))
    torch.backends.cudnn.allow_tf32 = False
    failed = {}
    for name in NAMES:
        make, *inputs = test_layers.CASES[name]
        batch = [(each if torch.is_tensor(each) else torch.randn(each)).to(device()) for each in inputs]
        with torch.no_grad():
            model = make().to(device())
        try:
            support.assert_splits(model, batch, device=where())
        except Exception as error:
            failed[name] = "".join(traceback.format_exception(error, limit=-3))
    assert not failed, failed


@on_device
def test_a_replica_has_its_own_device_and_draws_what_one_device_does():
    def forward(self, x):
        h = self.body(x) + torch.tensor([1.0], device=self.named) * torch.rand(1, device=x.device)
        return (h + h.new_ones(h.shape, device=self.named)).to(self.named)

    body = nn.Sequential(nn.Linear(4, 64), nn.Dropout())
    model = support.Net(forward, body=body, named=str(device())).to(device())
    together = support.assert_splits(model, [torch.ones(8, 4, device=device())], device=where())
    output = together.train()(torch.ones(8, 4, device=device()))
    assert output.device == device() and support.own_rows(output) == (4, 64)
    assert support.replicas_of(together).devices.each[1] == device(min(1, module().device_count() - 1))
    with pytest.warns(torchferry.NotSplitWarning, match="it computes on cpu"):
        torchferry.parallel(nn.Linear(1, 1), nprocs=2, device=where())(torch.ones(2, 1))


@pytest.mark.slow
@on_device
def test_random_programs_observe_what_they_do_on_one_device():
    keeps_the_replica = torchferry.parallel(nn.Linear(1, 1).to(device()), nprocs=2, device=where())
    keeps_the_replica(torch.ones(2, 1, device=device()))
    # A checkpoint can raise in a backward pass, and torch then aborts on a device that is written in Python.
    split = [programs.check(seed, device(), where(), leaving_out=["checkpoint"], nprocs=2) for seed in range(100)]
    assert sum(split) > 300


@on_simulator
def test_a_model_on_another_device_than_the_current_one_draws_from_its_own_generator():
    def loop(model):
        return model(torch.ones(8, 4, device="sim:1")).cpu(), torch.rand(1, device="sim:0").cpu()

    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), support.Net(lambda self, h: h + torch.randn_like(h)))
    together = support.assert_splits(model.to("sim:1"), loop=loop, device="sim")
    assert support.replicas_of(together).devices.each == (device(1), device(0))


@on_simulator
def test_data_parallel_moves_a_cpu_batch_whichever_is_applied_first():
    layer, rows = nn.Linear(3, 2), torch.randn(4, 3)
    expected = layer(rows).detach()
    on_two = lambda model: torchferry.parallel(model, nprocs=2)
    for wrap in (lambda model: on_two(nn.DataParallel(model)), lambda model: nn.DataParallel(on_two(model))):
        output = wrap(copy.deepcopy(layer).to("sim:0"))(rows)
        assert support.own_rows(output) == (2, 2)
        torch.testing.assert_close(output.cpu(), expected)


@on_simulator
def test_the_caller_outlives_a_replica_that_a_native_collective_waits_for():
    model = torchferry.parallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to("sim:0"), nprocs=2)
    step = lambda: model(torch.randn(6, 4).to("sim:0")).sum().item()
    step()
    [pid] = support.replicas_of(model).pids()
    os.kill(pid, signal.SIGSTOP)
    threading.Timer(0.5, os.kill, [pid, signal.SIGKILL]).start()
    with pytest.raises(torchferry.RankError, match="replica 1 was killed"):
        step()
    assert abs(step()) < 1e-4


@on_simulator
def test_ctrl_c_ends_a_backward_pass_that_waits_for_a_replica():
    def backward(hook):
        (output := model(torch.ones(6, 4).to("sim:0"))).register_hook(lambda _: hook(output))
        output.sum().backward()

    def interrupt(output):
        """It is caught here, since torch aborts if a pass raises on a device that is written in Python."""
        [pid] = support.replicas_of(model).pids()
        os.kill(pid, signal.SIGSTOP)
        threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            output.tolist()
        os.kill(pid, signal.SIGCONT)

    model, threads = nn.Linear(4, 4).to("sim:0"), []
    backward(lambda _: threads.append(threading.get_ident()))
    assert threads != [threading.get_ident()]
    torchferry.parallel(model, nprocs=2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    backward(interrupt)
    assert model.bias.grad.tolist() == [12] * 4


@on_device
def test_a_forward_pass_may_take_gradients():
    def forward(self, x):
        with torch.inference_mode(False), torch.enable_grad():
            energy = self.body(x := x.clone().requires_grad_())
            return energy, torch.autograd.grad(energy.sum(), x, create_graph=True)[0]

    model = support.Net(forward, body=nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1))).to(device())
    support.assert_splits(model, [torch.randn(6, 3).to(device())], device=where())


@on_device
def test_tensors_may_be_made_on_the_default_device():
    torch.set_default_device(device().type)
    model = support.Net(lambda self, x: self.lin(x) * torch.tensor([1.0, 2.0]) + torch.ones(2), lin=nn.Linear(3, 2))
    support.assert_splits(model, [torch.randn(6, 3)], device=where())


@on_simulator
def test_nothing_is_split_while_a_graph_is_captured():
    model, rows = torchferry.parallel(nn.Linear(4, 4).to("sim:0"), nprocs=2), torch.ones(6, 4).to("sim:0")
    assert type(model(rows)) is not torch.Tensor
    torch.sim.is_current_stream_capturing = lambda: True
    assert type(model(rows)) is torch.Tensor


@on_simulator
def test_running_out_of_memory_says_what_has_needed_the_whole_batch():
    model = torchferry.parallel(support.Net(lambda self, x: self.lin(x).cumsum(0), lin=nn.Linear(1, 256)).to("sim:0"))
    torch.sim.runtime.limit = 6 << 10
    with pytest.raises(torch.OutOfMemoryError) as caught:
        model(torch.ones(8, 1).to("sim:0"))
    assert (
        "on one device, because `cumsum` needs all the rows at once, at test_parallel.py" in caught.value.__notes__[0]
    )
    assert len(model(torch.ones(4, 1).to("sim:0")).tolist()) == 4


@on_simulator
def test_replicas_follow_writes_that_no_version_counter_sees():
    model, rows = torchferry.parallel(nn.Linear(1, 1, False).to("sim:0"), nprocs=2), torch.ones(2, 1).to("sim:0")
    weight = model.weight
    writes = [weight.data.fill_, lambda value: torch._foreach_copy_([weight.data], [rows[:1] * value])]
    for value, write in enumerate([*writes, lambda value: setattr(weight, "data", rows[:1] * value)]):
        write(value)
        assert model(rows).tolist() == [[value]] * 2
    view = torch.from_dlpack(torch.utils.dlpack.to_dlpack(weight.detach()))
    for value in (7, 8):
        view.fill_(value)
        assert model(rows).tolist() == [[value]] * 2


HIDES_DEVICES = """
    import os
    os.environ["SIM_VISIBLE_DEVICES"] = "2"
    import torch
    from torchferry._parallel import registry
    model = torch.nn.DataParallel(torch.nn.Linear(4, 4))
    rows = model(torch.ones(6 * torch.sim.device_count() * torch.accelerator.device_count() * len(model.device_ids), 4))
    devices = registry.settings_of(model).replicas.devices
    print(len(rows), len(rows._ferry_storage.local), *devices.each, *devices.variables[0], len(rows.tolist()))
"""


@pytest.mark.min_torch("2.10")
@pytest.mark.parametrize("hides", [True, False], ids=["hides devices", "counts devices"])
def test_a_script_sees_one_device_and_the_replicas_have_the_others(tmp_path, hides):
    source = HIDES_DEVICES if hides else HIDES_DEVICES.replace('"2"', '"0,1,2"').replace("*devices.variables[0], ", "")
    (tmp_path / "script.py").write_text(textwrap.dedent(source))
    start = "import sys, tests.devices.simulator, torchferry._cli; sys.exit(torchferry._cli.main())"
    command = [sys.executable, "-c", start, "run", "--nprocs", "3", tmp_path / "script.py"]
    environment = os.environ | {"SIM_VISIBLE_DEVICES": "0,1,2", "PYTHONPATH": str(pathlib.Path(__file__).parents[2])}
    environment["TORCHFERRY_SPLIT"] = "always"
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=170)
    assert output_of(done) == f"6 2 sim:0 sim:1 sim:2 {'SIM_VISIBLE_DEVICES 2,0,1 ' if hides else ''}6\n"


@on_device
def test_indices_masks_and_rowwise_functions():
    keeps_the_replica = torchferry.parallel(nn.Linear(1, 1).to(device()), nprocs=2, device=where())
    keeps_the_replica(torch.ones(2, 1, device=device()))
    cases = {"rowwise": (lambda h, i: torchferry.rowwise(lambda x: x.sin() * 2)(h[i]), test_indexing.INDICES)}
    cases |= {
        name: (each, test_indexing.INDICES) for name, each in test_indexing.BY_INDEX.items() if "whole" not in name
    }
    cases |= {name: (each, test_indexing.MASKS) for name, each in test_indexing.BY_MASK.items()}
    for function, indices in cases.values():
        for name in ("in order", "few", "many"):
            batch = test_indexing.rows().to(device()), torch.as_tensor(indices[name]).to(device())
            support.compare(test_indexing.after_a_layer(function).to(device()), batch, device=where())
