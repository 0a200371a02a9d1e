"""Where a launch must suit the habits of CUDA, NCCL, torchrun and Slurm. The simulator has those habits."""

import datetime
import math
import os
import sys
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import torchferry
from tests.cluster.support import as_tasks
from tests.devices.support import on_simulator
from tests.support import until
from torchferry import launch, rank
from torchferry._compat import distributed
from torchferry._context import RankInfo
from torchferry._devices import accelerator
from torchferry._launch import devices, groups, supervisor


def ones(size=1):
    return torch.ones(size, device=torchferry.device())


def minutes():
    return distributed.timeout_of(distributed.default_backends()[0]) / datetime.timedelta(minutes=1)


@on_simulator
def test_the_simulator_is_as_awkward_as_cuda():
    assert not torch.sim.is_initialized() and not accelerator.would_spoil_a_fork()
    first, second = torch.ones(2, device="sim:0"), torch.ones(2, device="sim:1")
    assert type(first) is torch.Tensor and not first.is_cpu
    for other in (second, torch.ones(2)):
        with pytest.raises(RuntimeError, match="same device"):
            first + other
    if (pid := os.fork()) == 0:
        try:
            first + 1
        finally:
            os._exit(int("forked subprocess" in str(sys.exc_info()[1])))
    assert os.waitpid(pid, 0)[1] != 0
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        launch(lambda: dist.all_reduce(torch.ones(1)))


@on_simulator
def test_a_rank_uses_only_its_own_device():
    def work(model):
        torchferry.ddp(model)(ones(2)).sum().backward()
        dist.barrier()
        return torchferry.gather([sorted(torch.sim.runtime.contexts)])

    assert launch(work, nn.Linear(2, 2).to("sim:0"))[0] == [[0], [1]]


@on_simulator
def test_a_rank_that_ends_on_a_collective_waits_for_a_late_peer():
    def work():
        time.sleep(rank() * (groups.LINGER + 0.5))
        dist.all_reduce(total := ones())
        return rank() and total.item()

    assert launch(work, timeout=20) == [0, 2]


def leave_early():
    if rank() == 1:
        dist.all_reduce(total := ones())
        total.item()


@pytest.mark.parametrize("is_local", [True, False], ids=["local", "srun"])
@on_simulator
def test_a_rank_that_returns_while_another_waits_is_blamed_and_all_groups_are_aborted(is_local):
    def script():
        supervisor.PATIENCE = 2.4
        with pytest.raises(torchferry.RankError, match=r"rank 0 returned while rank 1 was waiting(.|\n)*total\.item"):
            launch(leave_early, timeout=20)
        return launch(rank)

    assert (script() if is_local else as_tasks(script)[1]) == [0, 1]


@on_simulator
def test_the_groups_timeout_is_at_least_gloos_and_can_be_raised():
    assert [launch(minutes, timeout=seconds)[0] for seconds in (None, 60, 7200)] == [30, 30, 120]
    assert launch(minutes, timeout=math.inf)[0] > 100_000
    assert as_tasks(lambda: launch(minutes, timeout=7200)) == [[120, 120]] * 2


@on_simulator
def test_results_open_no_device_that_nobody_chose():
    [result] = launch(ones, nprocs=1, device="sim:1")
    assert str(result.device) == "sim:1"
    assert [str(each.device) for each in launch(torch.clone, result)] == ["sim:1"] * 2
    assert torch.sim.runtime.contexts == {1}
    torch.sim.set_device(1)
    assert [str(each.device) for each in launch(ones)] == ["sim:1"] * 2


@on_simulator
def test_a_result_that_does_not_fit_is_kept_on_the_cpu():
    torch.sim.runtime.limit = 1000

    def work():
        torch.sim.runtime.limit = None
        return ones(2), ones(1000)

    with pytest.warns(torchferry.FerryWarning, match="sim:0 has no room"):
        small, large = launch(work, nprocs=1)[0]
    assert (small.device.type, large.device.type, large.sum()) == ("sim", "cpu", 1000)


@on_simulator
def test_a_group_that_the_script_made_has_no_backend_for_the_cpu():
    def script():
        os.environ.update(MASTER_ADDR="127.0.0.1", RANK=os.environ["SLURM_PROCID"], WORLD_SIZE="2")
        dist.init_process_group()
        model = nn.Linear(1, 1, bias=False)
        launch(lambda model: model.weight.data.fill_(3).item(), model, write_back=True)
        return dist.get_backend_config(), model.weight.item(), torchferry.gather([rank()])

    assert as_tasks(script, GLOO_SOCKET_IFNAME="lo") == [("sim:simccl", 3, [0, 1])] * 2


@pytest.mark.parametrize(
    ("binding", "backend"),
    [
        ({"SLURM_GPUS_PER_TASK": 1}, "simccl"),
        ({"SLURM_TRES_BIND": "gres/gpu:single:1"}, "simccl"),
        ({"SLURM_TRES_PER_TASK": "gres/gpu=1"}, "simccl"),
        ({"SLURM_NTASKS_PER_GPU": 1}, "simccl"),
        ({"SLURM_NTASKS_PER_GPU": 2}, "cpu:gloo,sim:gloo"),
    ],
    ids=str,
)
@on_simulator
def test_slurm_may_show_each_task_one_device(binding, backend):
    found = as_tasks(
        lambda: launch(lambda: (str(ones().device), dist.get_backend())), SIM_VISIBLE_DEVICES=[0, 1], **binding
    )
    assert found == [[("sim:0", backend)] * 2] * 2


@on_simulator
def test_so_may_torchrun_or_the_script_but_too_few_devices_for_all_are_refused():
    here = RankInfo(1, 0, 2, 2)
    os.environ.update(TORCHELASTIC_RUN_ID="none", RANK="1", WORLD_SIZE="2", SIM_VISIBLE_DEVICES="1")
    assert devices.of_node(here, None, None) == ([torch.device("sim:0")] * 2, "simccl")
    del os.environ["TORCHELASTIC_RUN_ID"]
    assert devices.of_node(here, None, None) == ([torch.device("sim:0")] * 2, "simccl")
    del os.environ["SIM_VISIBLE_DEVICES"]
    with pytest.raises(ValueError, match="needs a sim device for each rank"):
        devices.of_node(RankInfo(1, 1, 64, 64), None, None)


@on_simulator
def test_the_visible_devices_may_change_between_launches():
    assert launch(torch.sim.device_count) == [2, 2]
    os.environ["SIM_VISIBLE_DEVICES"] = "1"
    assert launch(torch.sim.device_count) == [1]
    os.environ["SIM_VISIBLE_DEVICES"] = ""
    assert launch(lambda: str(torchferry.device())) == ["cpu"]


@on_simulator
def test_a_drop_in_gets_a_copy_on_the_same_device():
    with torchferry.get_context().Pool(1) as pool:
        doubled = pool.apply(lambda values: values * 2, [torch.ones(2, device="sim:1")])
    assert (str(doubled.device), doubled.tolist()) == ("sim:1", [2, 2])


@on_simulator
def test_a_failure_is_heard_although_an_abort_waits_for_all_ranks(tmp_path):
    def work():
        def abort(group, usual=dist.ProcessGroup.abort):
            (tmp_path / str(rank())).touch()
            usual(group)
            until(lambda: len(list(tmp_path.iterdir())) == 2, 60)

        dist.ProcessGroup.abort = abort
        dist.all_reduce(total := ones() / (rank() or {}["typo"]))
        total.item()

    with torchferry.Ranks(timeout=30) as ranks:
        kept = ranks.keep(os.getenv, "TORCH_NCCL_ASYNC_ERROR_HANDLING")
        with pytest.raises(KeyError):
            ranks.run(work)
        assert ranks.run(str, kept) == ["0", "0"]


@on_simulator
def test_weights_that_an_aborted_collective_may_have_spoiled_do_not_come_back():
    def work(model):
        model.weight.data.fill_(1)
        if rank() == 1:
            raise KeyError
        dist.all_reduce(total := ones())
        try:
            total.item()
        finally:  # as the kernels that were queued behind it would
            model.weight.data.fill_(math.nan)

    with pytest.raises(KeyError):
        launch(work, model := nn.Linear(1, 1).to("sim:0"))
    assert model.weight.item() == 1


@on_simulator
def test_a_rank_whose_device_has_failed_is_started_again():
    def fail(*_):
        raise RuntimeError("CUDA error: device-side assert triggered")

    def work():
        if rank() == 1:
            torch.sim.synchronize = fail

    with torchferry.Ranks() as ranks:
        before = ranks.run(os.getpid)
        with pytest.raises(RuntimeError, match="device-side assert"):
            ranks.run(work)
        assert [one == other for one, other in zip(before, ranks.run(os.getpid), strict=True)] == [True, False]


@on_simulator
def test_cores_are_no_binding_and_a_task_may_choose_its_own_device():
    here = RankInfo(1, 1, 4, 4)
    os.environ["SLURM_TRES_PER_TASK"] = "cpu=4"
    with pytest.raises(ValueError, match="needs a sim device for each rank"):
        devices.of_node(here, None, None)
    assert devices.advice_on(error := RuntimeError("NCCL error in: ProcessGroupNCCL.cpp")) is None
    os.environ["SIM_VISIBLE_DEVICES"] = "1"
    assert devices.of_node(here, None, None) == ([torch.device("sim:0")] * 4, "simccl")
    os.environ["SLURM_GPUS_PER_TASK"] = "1"
    assert "--gpus-per-node" in devices.advice_on(error)
