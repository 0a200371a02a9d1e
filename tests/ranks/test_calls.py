"""`run`, `keep` and `fetch`: what stays in the ranks, what follows the caller, and what is freed."""

import concurrent.futures
import contextlib
import copy
import functools
import gc
import importlib
import io
import logging
import multiprocessing
import os
import pickle
import sys
import warnings
import weakref

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import torchferry
from tests.cluster.support import as_tasks
from tests.ranks.support import ROWS, assert_as_one_process, build, steps
from tests.support import alone, is_gone, output_of, run_script, until
from torchferry import rank

pytestmark = pytest.mark.filterwarnings("error::torchferry.FerryWarning")


def test_calls_run_in_the_same_processes_and_train_a_kept_model(ranks, start):
    pids, state = ranks.run(os.getpid), ranks.keep(build)
    for _ in range(3):
        ranks.run(steps, state, 2)
    assert_as_one_process(state, 6)
    assert ranks.run(os.getpid) == pids
    assert all(f"{pid}" in repr(ranks) and f"<td>{pid}</td>" in ranks._repr_html_() for pid in pids)
    assert repr(ranks).count("MiB  tuple") == 2
    ranks.close()
    ranks.close()
    assert all(map(is_gone, pids))
    for call in (lambda: ranks.run(rank), state.fetch, lambda: ranks.map(abs, [1])):
        with pytest.raises(RuntimeError, match="have been closed"):
            call()


def test_a_handle_stands_for_its_value_anywhere(ranks, monkeypatch):
    seen = ranks.keep(lambda: [rank()])
    monkeypatch.setitem(globals(), "SEEN", seen)
    ranks.run(lambda holder: holder["a"][0].append("argument"), {"a": (seen,)})
    ranks.run(lambda: seen.append("closure"))
    ranks.run(lambda: SEEN.append("global"))  # noqa: F821
    ranks.run(ranks.keep(lambda: seen.append), "called")
    assert copy.deepcopy(seen).fetch(1) == [1, "argument", "closure", "global", "called"]


def test_write_back_and_shares_work_in_every_call(ranks):
    def fit(model, loader):
        wrapped, optimizer = torchferry.ddp(model), torch.optim.SGD(model.parameters(), lr=0.1)
        for rows in torchferry.shard(loader):
            optimizer.zero_grad()
            wrapped(rows).square().mean().backward()
            optimizer.step()
        return torchferry.gather([int(n) for n in torchferry.shard(DataLoader(range(5), shuffle=True), uneven="exact")])

    expected = copy.deepcopy(model := nn.Linear(2, 1))
    bare = ranks.keep(lambda model: model, model)
    for _ in range(2):
        fit(expected, DataLoader(ROWS, 4))
        assert sorted(ranks.run(fit, model, DataLoader(ROWS, 2), write_back=True)[0]) == [0, 1, 2, 3, 4]
        ranks.run(fit, bare, DataLoader(ROWS, 2))
    for trained in (model, bare.fetch(1)):
        torch.testing.assert_close(trained.state_dict(), expected.state_dict())


@pytest.mark.min_torch("2.13")
def test_an_fsdp2_model_is_built_and_trained_in_the_ranks_and_fetched_whole(ranks):
    def build_sharded(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 5), nn.Linear(5, 1))
        for module in (*model, model):
            wrap(module)
        return model, torch.optim.Adam(model.parameters(), lr=0.1)

    def fail_midway(state):
        with state[0][1].register_forward_pre_hook(lambda *_: None if rank() else 1 / 0, prepend=True):
            steps(state, 1)

    state = ranks.keep(build_sharded, fully_shard)
    ranks.run(steps, state, 2)
    with pytest.raises(ZeroDivisionError):
        ranks.run(fail_midway, state)
    state.fetch()
    ranks.run(steps, state, 2)
    steps(alone := build_sharded(id), 4)
    model, optimizer = state.fetch(1)
    assert type(model) is nn.Sequential
    torch.testing.assert_close(model.state_dict(), alone[0].state_dict())
    torch.testing.assert_close(optimizer.state_dict()["state"], alone[1].state_dict()["state"])


def test_code_and_globals_follow_a_script(tmp_path):
    source = """
        import torchferry, warnings
        ranks = torchferry.Ranks(2)
        SCALE, TABLE = 2, [1]
        def helper(): return SCALE * TABLE[0]
        class Net:
            bias = 0
            def forward(self): return helper() + self.bias
        net = ranks.keep(Net)
        call = lambda: print(ranks.run(lambda net: net.forward(), net))
        call()
        SCALE, TABLE[0], Net.bias = 3, 10, 1
        call()
        def helper(): return -SCALE
        call()
        Net.forward = lambda self: "patched"
        call()
        class Net:
            def forward(self): return "new"
        with warnings.catch_warnings(record=True) as caught:
            call()
        print(caught[0].message)
        del SCALE
        try:
            ranks.run(helper)
        except NameError as error:
            print(error)
    """
    *results, warning, error = output_of(run_script(tmp_path, source, ferry=False)).splitlines()
    assert results == ["[2, 2]", "[31, 31]", "[-2, -2]", "['patched', 'patched']", "['patched', 'patched']"]
    assert warning.startswith("`Net` has been defined again") and error == "name 'SCALE' is not defined"


def test_a_module_is_reloaded_in_the_ranks_when_it_is_in_the_caller(ranks, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (file := tmp_path / "edited.py").write_text("LR = 1\ndef answer(): return 'one', LR")
    module = importlib.import_module("edited")
    try:
        assert ranks.run(module.answer)[1] == ("one", 1)
        file.write_text("LR = 1\ndef answer(): return 'other', LR")
        module.LR = 5
        assert ranks.run(module.answer)[1] == ("one", 5)
        assert ranks.run(importlib.reload(module).answer)[1] == ("other", 1)
    finally:
        del sys.modules["edited"]


def test_the_process_and_its_libraries_follow_the_caller(ranks, tmp_path, caplog):
    def look():
        logging.getLogger("follows").info("heard")
        print("printed")
        settings = os.environ.get("FOLLOWS"), os.getcwd(), torch.get_default_dtype(), torch.is_grad_enabled()
        return settings, nn.Tanh()(torch.zeros(1)).item()

    usual = look()
    assert ranks.run(look) == [usual] * 2
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("FOLLOWS", "yes")
        patch.chdir(tmp_path)
        patch.setattr(nn.Tanh, "forward", lambda self, x: x + 7)
        torch.set_default_dtype(torch.float64)
        stack.callback(torch.set_default_dtype, torch.float32)
        for context in (
            torch.no_grad(),
            caplog.at_level("INFO", "follows"),
            contextlib.redirect_stdout(text := io.StringIO()),
        ):
            stack.enter_context(context)
        assert ranks.run(look) == [(("yes", str(tmp_path), torch.float64, False), 7)] * 2
    assert ranks.run(look) == [usual] * 2
    assert (text.getvalue(), caplog.messages) == ("printed\n" * 2, ["heard"] * 2)
    with warnings.catch_warnings(), pytest.raises(UserWarning, match="as an error"):
        warnings.simplefilter("error")
        ranks.run(warnings.warn, "as an error")


def test_values_and_ranks_are_freed_with_their_last_reference(tmp_path):
    def make():
        weakref.finalize(model := nn.Linear(1, 1), (tmp_path / str(rank())).touch)
        model.cycle = [model]
        return model

    ranks = torchferry.Ranks(2, device="cpu")
    pids, handle, other = ranks.run(os.getpid), ranks.keep(make), ranks.keep(rank)
    ranks.run(id, handle)
    del handle
    until(lambda: len(list(tmp_path.iterdir())) == 2)
    del ranks
    assert other.fetch(1) == 1
    del other
    assert all(map(is_gone, pids))


@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)"])
def test_ranks_end_with_their_caller(tmp_path, ending):
    source = f"""
        import os, torchferry
        ranks = torchferry.Ranks(2)
        log = ranks.keep(lambda: open(f"{{torchferry.rank()}}.log", "w"))
        print(*ranks.run(lambda: log.write("whole") and os.getpid()), flush=True)
        {ending}
    """
    pids = list(map(int, run_script(tmp_path, source, ferry=False).stdout.split()[-2:]))
    until(lambda: all(map(is_gone, pids)))
    assert ending != "pass" or (tmp_path / "1.log").read_text() == "whole"


@pytest.mark.parametrize("count", [100, pytest.param(10_000, marks=pytest.mark.soak)])
@pytest.mark.slow
def test_memory_and_descriptors_are_flat(ranks, count):
    def usage():
        ranks.run(int)  # by now they have freed what was dropped
        return [(each.num_fds(), each.memory_info().rss >> 20) for each in map(psutil.Process, [None, *pids])]

    def calls(count):
        for number in range(count):
            ranks.run(lambda rows: rows + len(kept), torch.ones(1 << 14 * (number % 2)))
            if number % 100 == 0:
                ranks.keep(torch.ones, 1 << 20)
                list(ranks.map(abs, range(3)))

    pids, kept = ranks.run(os.getpid), ranks.keep(list)
    calls(102)
    before = usage()
    calls(count)
    for (descriptors, memory), (earlier_descriptors, earlier_memory) in zip(usage(), before, strict=True):
        assert descriptors == earlier_descriptors and memory <= earlier_memory + 5


def test_threads_take_turns(ranks):
    def total(number):
        dist.all_reduce(value := torch.tensor(number))
        return value.item()

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert list(threads.map(functools.partial(ranks.run, total), range(40))) == [[2 * n] * 2 for n in range(40)]


def test_bad_input(ranks):
    handle = ranks.keep(rank)
    with (
        torchferry.Ranks(1) as other,
        pytest.raises(torchferry.CrossingError, match=r"model(.|\n)*Ranks that keeps it"),
    ):
        other.run(lambda model: model, handle)
    for error, message, call in [
        (TypeError, r"keep\(\) takes a function", lambda: ranks.keep(3)),
        (TypeError, "not iterable", lambda: ranks.map(abs, 3)),
        (ValueError, "from 0 to 1, not 2", lambda: handle.fetch(2)),
        (ValueError, "timeout must be", lambda: ranks.run(rank, timeout=0)),
        (AttributeError, r"fetch\(\)", lambda: handle.weight),
        (TypeError, r"fetch\(\)", lambda: pickle.dumps(handle)),
        (torchferry.CrossingError, "only the process that made it", lambda: ranks.run(lambda: ranks)),
        (RuntimeError, "cannot take another", lambda: ranks.run(torchferry.proxy(lambda: ranks.run(rank)))),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert handle.fetch(1) == 1


@alone
def test_only_the_first_call_can_fork_to_inherit():
    with torchferry.Ranks(2) as ranks:
        numbers = ranks.keep(lambda numbers: numbers, (n for n in range(9)))
        assert [ranks.run(next, numbers) for _ in range(2)] == [[0, 0], [1, 1]]
        with pytest.raises(torchferry.CrossingError, match="running already"):
            ranks.run(next, (n for n in range(9)))


def test_under_srun_each_rank_keeps_its_own():
    def script():
        with torchferry.Ranks() as ranks:
            state, weight = ranks.keep(build), torch.zeros(1)
            ranks.run(steps, state, 2)
            ranks.run(lambda: steps(state, 1))
            sums = list(ranks.map(lambda item, weight: weight.add_(item), range(5), weight))
            return state.fetch(1)[0].weight.tolist(), [each.item() for each in sums], weight.item()

    steps(alone := build(), 3)
    for weights, sums, weight in as_tasks(script):
        torch.testing.assert_close(torch.tensor(weights), alone[0].weight.data)
        assert (sums, weight) == ([0, 1, 2, 3, 4], 0)


def test_a_fork_does_not_collect_the_group_of_a_failed_call():
    def fail():
        gc.disable()
        cycle = [dist.group.WORLD]
        cycle.append(cycle)
        raise ValueError("on purpose")

    def collect_in_a_fork():
        (fork := multiprocessing.get_context("fork").Process(target=gc.collect, daemon=True)).start()
        fork.join(20)
        return fork.exitcode

    with torchferry.Ranks(2, device="cpu") as ranks:
        with pytest.raises(ValueError, match="on purpose"):
            ranks.run(fail)
        assert ranks.run(collect_in_a_fork) == [0, 0]
