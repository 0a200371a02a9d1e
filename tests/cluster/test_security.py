"""Nothing is unpickled from the network unless it is signed with a key that only the job's user has."""

import datetime
import os
import pickle
import socket
import threading

import optuna
import psutil
import pytest
import torch.distributed as dist

import torchferry
from tests.cluster.support import as_tasks, free_port
from tests.support import until
from torchferry import launch, rank
from torchferry._launch.external import connections
from torchferry._sending import signing


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_shared_home_needs_no_set_up_and_its_key_is_private(tmp_path):
    assert as_tasks(lambda: launch(rank), HOME=tmp_path) == [[0, 1]] * 2
    (key := tmp_path / ".config/torchferry/key").chmod(mode := key.stat().st_mode | 0o040)
    [error, _] = as_tasks(lambda: launch(rank), HOME=tmp_path, raises=True)
    assert mode & 0o777 == 0o640 and "Another user could know the key" in str(error)


def test_with_other_homes_every_rank_says_what_to_set(tmp_path):
    def script():
        connections.PATIENCE = 1
        return launch(rank)

    homes = [tmp_path / "one", tmp_path / "other"]
    assert all("set TORCHFERRY_KEY" in str(each) for each in as_tasks(script, HOME=homes, raises=True))
    assert as_tasks(script, HOME=homes, TORCHFERRY_KEY="long enough to be a secret") == [[0, 1]] * 2


def test_a_stranger_who_reads_the_store_is_not_unpickled_and_does_not_stop_the_job(tmp_path):
    port, has_tried = free_port(), tmp_path / "tried"

    def stranger():
        store = dist.TCPStore("127.0.0.1", port, timeout=datetime.timedelta(seconds=30))
        posted = store.get(f"torchferry/{os.getpid()}.0/coordinator")
        with socket.create_connection(("127.0.0.1", int(posted))) as peer:
            trap = pickle.dumps(Trap(tmp_path / "opened"))
            peer.sendall(len(trap).to_bytes(4, "big") + trap)
        has_tried.touch()

    (thread := threading.Thread(target=stranger)).start()
    found = as_tasks(lambda: (rank() and until(has_tried.exists), launch(rank))[1], MASTER_PORT=port)
    thread.join()
    assert found == [[0, 1]] * 2 and not (tmp_path / "opened").exists()


def test_gather_opens_nothing_that_has_another_signature(tmp_path):
    def work():
        if rank() == 1:
            torchferry._context.process.state(signing.JobKey).value = b"that of a stranger"
        with pytest.raises(signing.SignatureError):
            torchferry.gather([Trap(tmp_path / "opened")])

    launch(work, nprocs=2)
    assert not (tmp_path / "opened").exists()


def test_one_machine_listens_on_loopback_whatever_the_script_calls_it():
    def listening():
        return {each.laddr.ip for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN}

    assert as_tasks(lambda: launch(listening), MASTER_ADDR="node07.invalid")[0] == [{"127.0.0.1"}] * 2


def test_the_tasks_of_a_job_share_each_trial():
    def fit(trial):
        rate, kind = trial.suggest_float("rate", 1e-5, 1, log=True), trial.suggest_categorical("kind", [*"abcdef"])
        trial.report(rank(), 0)
        return rate, kind, trial.should_prune()

    def script():
        study, found = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=0.5)), []
        study.optimize(lambda trial: found.append(launch(fit, trial)) or 0, n_trials=2)
        with pytest.raises(ValueError, match="another 'width' in each process"):
            study.optimize(lambda trial: launch(float, trial.suggest_float("width", 0, 1)), n_trials=1)
        return found, [(*each.params.values(), False) for each in study.trials[:2]]

    first, second = as_tasks(script)
    assert first == second and first[0] == [[each] * 2 for each in first[1]]
