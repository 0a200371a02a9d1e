"""What the variables of torchrun and Slurm mean, without starting anything."""

import pytest
import torch

import torchferry
from torchferry import _context
from torchferry._context import RankInfo
from torchferry._devices import accelerator
from torchferry._launch import devices
from torchferry._launch.external import rendezvous

TASK = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 7, "SLURM_PROCID": 6, "SLURM_LOCALID": 0}
TASK |= {"SLURM_STEP_TASKS_PER_NODE": "3(x2),1", "SLURM_NODEID": 2, "SLURM_STEP_NODELIST": "gpu[08-10]"}
WORKER = {"TORCHELASTIC_RUN_ID": "none", "RANK": 5, "LOCAL_RANK": 1, "WORLD_SIZE": 8, "LOCAL_WORLD_SIZE": 4}


@pytest.fixture
def given(monkeypatch):
    def set_all(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return set_all


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        (TASK, RankInfo(6, 0, 7, 1)),
        (TASK | {"SLURM_NODEID": 1, "SLURM_PROCID": 4, "SLURM_LOCALID": 1}, RankInfo(4, 1, 7, 3)),
        (WORKER, RankInfo(5, 1, 8, 4)),
        (TASK | WORKER, RankInfo(5, 1, 8, 4)),  # srun torchrun
        ({"SLURM_JOB_ID": 7, "SLURM_PROCID": 0, "SLURM_NTASKS": 4}, None),  # a batch script
        (TASK | {"SLURM_STEP_NUM_TASKS": 1, "SLURM_NTASKS": 7}, None),
        (TASK | {"SLURM_STEP_ID": 4294967290}, None),  # salloc's shell
        (TASK | {"SLURM_STEP_ID": -6}, None),
        (TASK | {"SLURM_PTY_PORT": 4000}, None),
        ({"RANK": 1, "WORLD_SIZE": 2}, None),
    ],
)
def test_place(given, variables, place):
    given(variables)
    assert _context.external_rank() == place
    place = place or RankInfo()
    assert (torchferry.rank(), torchferry.local_rank()) == (place.rank, place.local_rank)
    assert torchferry.world_size() == place.world_size


def test_between_launches_a_share_is_the_whole_loader(given):
    given(WORKER)
    assert list(torchferry.shard(range(9))) == list(range(9))


def test_a_garbled_variable_is_named(given):
    given(WORKER | {"WORLD_SIZE": "eight"})
    with pytest.raises(ValueError, match="WORLD_SIZE must be a whole number, not 'eight'"):
        torchferry.launch(print)


@pytest.mark.parametrize(
    ("variables", "text"), [(WORKER, "torchrun, which has started 8"), (TASK, "srun, which has started 7")]
)
def test_nprocs_must_agree_with_the_launcher(given, variables, text):
    given(variables)
    with pytest.raises(ValueError, match=f"nprocs=4 contradicts {text} ranks in all. Leave nprocs out"):
        torchferry.launch(print, nprocs=4)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("a", "a"),
        ("a,b", "a"),
        ("gpu[007-012,3],b", "gpu007"),
        ("r[2,4]-n[10-11]x,b[1-2]", "r2-n10x"),
        ("a,b[1-2]", "a"),
    ],
)
def test_first_host(nodes, first):
    assert rendezvous.first_host(nodes) == first


def test_address(given):
    given(TASK)
    place = _context.external_rank()
    host, port = rendezvous.address(place)
    assert (host, rendezvous.loopback(place)) == ("gpu08", None)
    given({"SLURM_STEP_ID": 1})
    assert rendezvous.address(place)[1] != port
    given({"SLURM_STEP_RESV_PORTS": "12001-12004"})
    assert rendezvous.address(place) == ("gpu08", 12001)
    given({"MASTER_ADDR": "head", "MASTER_PORT": 999})
    assert rendezvous.address(place) == ("head", 999)
    given({"MASTER_PORT": "http"})
    with pytest.raises(ValueError, match="MASTER_PORT must be a number"):
        rendezvous.address(place)


def own_device(nprocs=None, device=None):
    here = _context.external_rank()
    return devices.of_node(here, nprocs, device)[0][here.local_rank]


def test_which_gpu(given, monkeypatch):
    """Only the count of GPUs is made up: choosing touches none."""
    given(TASK | {"SLURM_NODEID": 1, "SLURM_LOCALID": 2})
    monkeypatch.setattr(accelerator, "kind", lambda: "cuda")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert own_device() == torch.device("cuda:2")
    assert own_device(7, "cpu") == torch.device("cpu")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(ValueError, match="1 GPU is visible"):
        own_device()
    given({"SLURM_GPUS_PER_TASK": 1})
    assert own_device() == torch.device("cuda:0")
