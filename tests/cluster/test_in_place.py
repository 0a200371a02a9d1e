"""A launch in place behaves as a local one does. The ranks are real processes, with the variables of Slurm's manual."""

import dataclasses
import json
import multiprocessing
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import warnings

import numpy
import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import torchferry
from tests.cluster.support import as_tasks, free_port
from torchferry import launch, rank
from torchferry._launch.external import client
from torchferry._workers import threads

HOST = socket.gethostname()


def total():
    value = torch.tensor(rank() + 1)
    dist.all_reduce(value)
    return value.item()


def test_runs_in_place_several_times_and_leaves_nothing():
    def script():
        before = dict(os.environ), threading.active_count(), sys.excepthook
        unsendable = (number for number in range(9))
        pids = launch(lambda numbers: (os.getpid(), next(numbers), str(torchferry.device())), unsendable, nprocs=3)
        descriptors = psutil.Process().num_fds()

        def tidy():
            try:
                return total()
            finally:
                dist.destroy_process_group()

        sums = [launch(total), launch(tidy), launch(total)]
        assert (dict(os.environ), threading.active_count(), sys.excepthook) == before
        assert psutil.Process().num_fds() <= descriptors and not dist.is_initialized()
        return pids, sums, os.getpid(), rank()

    answers = as_tasks(script, 3)
    for index, (pids, sums, _, number) in enumerate(answers):
        assert pids == [(answer[2], 0, "cpu") for answer in answers]
        assert (sums, number) == ([[6, 6, 6]] * 3, index)


def test_results_are_whole_and_of_the_receivers_own_classes():
    def script():
        @dataclasses.dataclass
        class Score:
            value: int

        def work():
            return Score(rank()), torch.full((5_000_000,), rank()), torch.ones(2).share_memory_()

        scores, large, shared = zip(*launch(work), strict=True)
        return scores == (Score(0), Score(1)), [int(each.sum()) for each in large], [each.tolist() for each in shared]

    assert as_tasks(script) == [(True, [0, 5_000_000], [[1, 1], [1, 1]])] * 2


def test_shard_and_gather():
    def work(loader):
        return torchferry.gather([batch.tolist() for batch in torchferry.shard(loader, uneven="exact")])

    [first, _] = as_tasks(lambda: launch(work, torch.utils.data.DataLoader(range(5), 2)))
    assert first == [[[0, 1], [2, 3], [4]]] * 2


def test_ranks_start_alike_and_the_callers_random_state_is_kept():
    def draw():
        return random.random(), numpy.random.rand(), torch.rand(()).item()

    def seed():
        for set_seed in (random.seed, numpy.random.seed, torch.manual_seed):
            set_seed(rank())

    def script():
        seed()
        model = nn.Linear(2, 2).bfloat16()
        own = model.weight.tolist()
        seen = launch(lambda model: (model.weight.tolist(), draw()), model, write_back=False)
        after = draw()
        seed()
        nn.Linear(2, 2), torch.randint(2**32, ())
        return own, seen, model.weight.tolist() == own and after == draw()

    (own, seen, kept), (other, _, also_kept) = as_tasks(script)
    assert own != other and seen[0] == seen[1] and seen[0][0] == own
    assert kept and also_kept


def _step(model, optimizer, schedule):
    model(torch.full((4, 2), rank() + 1.0).cumsum(0)).square().sum().backward()
    optimizer.step()
    schedule.step()
    model.eval()
    return model


def _after_launches(**options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    returned = [launch(_step, model, optimizer, schedule, nprocs=2, **options) for _ in range(2)]
    states = [each.state_dict() for each in (model, *returned[0], *returned[1])]
    grads = [weight.grad for weight in model.parameters()]
    return states, optimizer.state_dict()["state"], schedule.get_last_lr(), schedule.last_epoch, grads, model.training


@pytest.mark.parametrize("write_back", [False, True])
def test_the_callers_objects_end_as_after_a_local_launch(write_back):
    local = _after_launches(write_back=write_back)
    assert local[3] == 2 * write_back
    for answer in as_tasks(lambda: torchferry.dumps(_after_launches(write_back=write_back))):
        torch.testing.assert_close(torchferry.loads(answer), local)


def test_every_rank_is_warned_if_the_ranks_have_not_trained_together():
    def step(model, wrap):
        wrapped = wrap(model)
        wrapped(torch.full((1,), rank() + 1.0)).sum().backward()
        torch.optim.SGD(model.parameters(), lr=1).step()

    def warned(wrap):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            launch(step, nn.Linear(1, 1), wrap, write_back=True)
        return any("ended with different weights" in str(each.message) for each in caught)

    wraps = [lambda model: model, nn.parallel.DistributedDataParallel]
    assert as_tasks(lambda: list(map(warned, wraps))) == [[True, False]] * 2


@pytest.mark.parametrize(("write_back", "layers"), [(None, 1), (False, 0)])
def test_a_change_of_structure_is_kept_or_undone(write_back, layers):
    def script():
        model = nn.Sequential()
        return launch(lambda model: len(model.append(nn.Linear(1, 1))), model, write_back=write_back), len(model)

    assert as_tasks(script) == [([1, 1], layers)] * 2


def test_a_result_that_cannot_be_sent_is_named():
    for error in as_tasks(lambda: launch(lambda: {"rows": (row for row in range(3))}), raises=True):
        assert isinstance(error, torchferry.CrossingError) and "result['rows']" in str(error)
        assert "dumps" not in str(error)


def test_write_back_refuses_models_that_differ_by_rank_before_the_call():
    def script():
        return launch(pytest.fail, nn.Linear(1, 1 + torchferry.rank()), write_back=True)

    assert all("different shapes" in str(error) for error in as_tasks(script, raises=True))


@pytest.mark.parametrize(("write_back", "expected"), [(True, [2, 3, 4]), (False, [1, 2, 3])])
def test_a_model_that_the_script_has_sharded_stays_sharded(write_back, expected):
    def script():
        dist.init_process_group("gloo", "file://" + os.environ["STORE"], rank=torchferry.rank(), world_size=2)
        model = nn.Linear(1, 3, bias=False)
        model.weight.data = torch.tensor([[1.0], [2.0], [3.0]])
        launch(lambda model: model.weight.data.add_(1).ndim, fully_shard(model), write_back=write_back)
        return model.weight.full_tensor().flatten().tolist()

    with tempfile.TemporaryDirectory() as folder:
        assert as_tasks(script, STORE=f"{folder}/store") == [expected] * 2


class Trouble(Exception):
    pass


def _busy():
    while True:
        pass


@pytest.mark.parametrize(
    "meanwhile", [total, lambda: time.sleep(600), _busy, int], ids=["collective", "sleep", "loop", "done"]
)
def test_every_rank_raises_the_failure_and_can_go_on(meanwhile):
    def work(model):
        nn.init.zeros_(model.weight)
        if rank() == 1:
            raise Trouble("no luck")
        meanwhile()

    def script():
        model = nn.Linear(1, 1)
        with pytest.raises(Trouble) as caught:
            launch(work, model, write_back=True)
        return (
            str(caught.value),
            caught.value.__notes__,
            caught.traceback[-1].name,
            model.weight.item() == 0,
            launch(total),
        )

    notes = ["Raised in rank 1.", f"Rank 1 ran on {HOST}."]
    assert as_tasks(script) == [("no luck", notes, "work", True, [3, 3])] * 2


@pytest.mark.parametrize("victim", [0, 2])
def test_a_death_is_named_in_the_other_ranks(victim):
    def work():
        total()
        os.kill(os.getpid(), signal.SIGKILL) if rank() == victim else time.sleep(600) if rank() == 1 else total()

    errors = as_tasks(lambda: launch(work), 3, raises=True)
    assert errors.pop(victim) is None
    for error in errors:
        assert isinstance(error, torchferry.RankError) and error.rank == victim, error.text
        assert f"Rank {victim} ran on {HOST}" in error.text


def test_exit_is_an_error():
    for error in as_tasks(lambda: launch(lambda: sys.exit(0) if rank() else total()), raises=True):
        assert isinstance(error, torchferry.RankError) and "rank 1 called sys.exit(0)" in str(error)


def test_a_rank_that_returns_early_is_blamed():
    for error in as_tasks(lambda: launch(lambda: rank() and total()), raises=True):
        assert "rank 0 returned while rank 1 was waiting in all_reduce" in str(error)


def test_a_result_that_cannot_cross_is_named():
    for error in as_tasks(lambda: launch(lambda: {"rows": (row for row in ()) if rank() else None}), raises=True):
        assert isinstance(error, torchferry.CrossingError) and "result['rows']" in str(error)


def test_timeout_shows_where_each_rank_is():
    for error in as_tasks(lambda: launch(lambda: time.sleep(600) if rank() else total(), timeout=1), raises=True):
        assert isinstance(error, TimeoutError)
        assert (
            f"rank 1 on {HOST} is at:" in str(error) and "time.sleep(600)" in str(error) and "all_reduce" in str(error)
        )


class SlowOptimizer(torch.optim.Optimizer):
    """Adds 1 to each weight, and calls `midway` between the first weight and the second."""

    def __init__(self, parameters, midway=int):
        super().__init__(parameters, {})
        self.midway = midway

    @torch.no_grad()
    def step(self):
        for index, parameter in enumerate(self.param_groups[0]["params"]):
            if index == 1:
                self.midway()
            parameter.add_(1)


@pytest.mark.parametrize("cause", ["failure", "failure between two optimizers", "ctrl-c"])
def test_a_rank_is_stopped_at_a_whole_step(cause):
    def midway():
        dist.barrier()
        if cause == "ctrl-c":
            os.kill(os.getpid(), signal.SIGINT)
        time.sleep(1.3)

    def work(model):
        if rank() == 1:
            dist.barrier()
            if cause == "ctrl-c":
                time.sleep(600)
            raise Trouble
        if cause != "failure between two optimizers":
            SlowOptimizer(model.parameters(), midway).step()
            time.sleep(600)
        first, second = SlowOptimizer([model.weight]), SlowOptimizer([model.bias])
        time.sleep(1.3)  # A rank judges from this how long it may take to reach its next step.
        first.step()
        midway()
        second.step()
        first.step()

    def script():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        model = nn.Linear(1, 1)
        nn.utils.vector_to_parameters(torch.zeros(2), model.parameters())
        with pytest.raises(KeyboardInterrupt if cause == "ctrl-c" else Trouble):
            launch(work, model, write_back=True)
        return model.weight.item(), model.bias.item(), launch(total)

    assert as_tasks(script) == [(1, 1, [3, 3])] * 2


def test_a_rank_that_will_not_stop_is_ended():
    def work():
        while rank() == 0:
            try:
                time.sleep(600)
            except BaseException:
                continue
        raise Trouble

    def script():
        client.GRACE = 0.3
        launch(work)

    stubborn, error = as_tasks(script, raises=True)
    assert stubborn is None and isinstance(error, Trouble)


def test_a_rank_that_never_comes_is_named():
    def script():
        torchferry._launch.external.session._TIME_TO_COME /= 1800
        return launch(total) if rank() == 0 else None

    error, _ = as_tasks(script, raises=True)
    assert "rank 1 did not come in 1 s" in str(error) and "every rank must make the same launches" in str(error)


def test_a_taken_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        error, _ = as_tasks(lambda: rank() or launch(total), raises=True, MASTER_PORT=port)
    assert f"Port {port} on {HOST} is in use. Set MASTER_PORT" in str(error)


def test_one_machine_listens_on_loopback_only():
    def listening():
        return {each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"}

    assert as_tasks(lambda: launch(listening))[0] == [{"127.0.0.1"}] * 2


def test_the_scripts_own_group_is_used_and_left():
    port = free_port()

    def script():
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank(), world_size=2)
        return launch(lambda model: total(), nn.Linear(1, 1), write_back=True), total()

    assert as_tasks(script, MASTER_PORT=port) == [([3, 3], 3)] * 2


def test_what_a_rank_starts_is_not_a_rank_of_torchrun():
    def work():
        probe = "import os; print(os.environ['TORCHFERRY_INSIDE_LAUNCH'])"
        marked = subprocess.run([sys.executable, "-c", probe], capture_output=True, check=True).stdout
        return bool(marked), launch(total, nprocs=3) if rank() else None, total()

    assert as_tasks(lambda: launch(work))[0] == [(True, None, 3), (True, [6, 6, 6], 3)]


def _threads():
    return torch.get_num_threads(), os.environ["OMP_NUM_THREADS"]


def test_threads(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    cores = threads.usable_cores()
    chosen = multiprocessing.cpu_count() + 1

    def script():
        before, shared = torch.get_num_threads(), launch(_threads)
        assert torch.get_num_threads() == before
        torch.set_num_threads(chosen)
        return shared[0], launch(_threads)[0]

    half = max(1, cores // 2)
    assert as_tasks(script)[0] == ((half, str(half)), (chosen, str(chosen)))
    apart = {
        "SLURM_NODEID": [0, 1],
        "SLURM_LOCALID": 0,
        "SLURM_STEP_TASKS_PER_NODE": "1(x2)",
        "MASTER_ADDR": "127.0.0.1",
    }
    assert as_tasks(script, **apart)[0][0] == (cores, str(cores))
    assert as_tasks(script, **apart, SLURM_CPUS_PER_TASK=1)[0][0] == (1, "1")


def test_a_failure_that_was_dealt_with_is_not_left_for_torchrun(tmp_path):
    def script():
        path = tmp_path / f"{rank()}.json"
        os.environ["TORCHELASTIC_ERROR_FILE"] = str(path)
        with pytest.raises(ZeroDivisionError):
            launch(lambda: 1 / (1 - rank()))
        message = json.loads(path.read_text())["message"]["message"]
        launch(total)
        return message, path.exists()

    assert as_tasks(script) == [(f"Rank 1 on {HOST} failed: ZeroDivisionError: division by zero", False)] * 2
