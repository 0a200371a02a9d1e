import concurrent.futures
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time

import h5py
import pytest
import torch
import torch.multiprocessing as mp

import torchferry
from tests.support import cross, output_of, run_script


@pytest.fixture
def Point():
    class Point:
        def __init__(self, x):
            self.x = x

    return Point


def test_spawn_calls_with_the_index_and_returns_torchs_context(start):
    seen = torch.zeros(2)
    running = torchferry.spawn(
        lambda index, seen, gain: seen[index].add_(gain + index), (seen, 5), nprocs=2, join=False
    )
    assert isinstance(running, mp.ProcessContext) and len(set(running.pids())) == 2
    while not running.join():
        pass
    assert seen.tolist() == [5, 6]


def test_spawn_raises_torchs_exceptions_and_ends_the_other_workers():
    with pytest.raises(mp.ProcessRaisedException, match=r"(?s)Process 1 terminated.*ZeroDivisionError") as raised:
        torchferry.spawn(lambda index: 1 / 0 if index else time.sleep(60), nprocs=2)
    assert raised.value.error_index == 1
    with pytest.raises(mp.ProcessExitedException) as exited:
        torchferry.spawn(lambda _: os.kill(os.getpid(), signal.SIGKILL))
    assert (exited.value.exit_code, exited.value.signal_name) == (-9, "SIGKILL")
    with pytest.raises(mp.ProcessExitedException, match="exit code 3"):
        torchferry.spawn(lambda _: sys.exit(3))


def test_spawn_leaves_fork_alone():
    parents = torch.zeros(1).share_memory_()
    torchferry.spawn(lambda _: parents.fill_(os.getppid()), start_method="fork")
    assert parents.item() == os.getpid()


def test_a_pool_and_an_executor_carry_closures_and_local_classes_both_ways(Point):
    context, gain = torchferry.get_context(), 3
    with context.Pool(2) as pool:
        points = pool.map(lambda point: Point(point.x * gain), [Point(1), Point(2)])
        assert [(type(point), point.x) for point in points] == [(Point, 3), (Point, 6)]
        assert pool.apply(lambda: lambda x: x + gain)(1) == 4
    with concurrent.futures.ProcessPoolExecutor(2, context) as executor:
        assert type(executor.submit(lambda: Point(gain)).result()) is Point
        with pytest.raises(torchferry.CrossingError):
            executor.submit(list, (n for n in ())).result(timeout=20)


def test_a_batch_that_cannot_cross_is_raised_by_the_loader():
    def collate(rows):
        return {"rows": (row for row in rows) if 2 in rows else rows}

    context = torchferry.get_context()
    batches = iter(
        torch.utils.data.DataLoader(range(6), 2, num_workers=1, collate_fn=collate, multiprocessing_context=context)
    )
    assert next(batches) == {"rows": [0, 1]}
    with pytest.raises(torchferry.CrossingError, match=r"batch\['rows'\] +generator"):
        next(batches)
    assert list(batches) == [{"rows": [4, 5]}]


def test_a_loader_works_where_the_temporary_folder_is_too_long_for_a_socket(tmp_path):
    def total(folder):
        tempfile.tempdir = folder
        return sum(torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="fork", timeout=20))

    (folder := tmp_path / ("deep" * 25)).mkdir()
    assert cross(str(folder), total) == 6


def test_queues_pipes_and_managers_do_too(Point):
    context = torchferry.get_context()
    near, far = context.Pipe()
    with context.Manager() as manager:
        shared, queues = manager.dict(), [context.Queue(), context.JoinableQueue(), context.SimpleQueue()]
        shared["make"] = lambda: Point(1)
        near.send(lambda: Point(2))

        def work():
            shared["made"] = shared["make"]()
            far.send(far.recv()())
            for queue in queues:
                queue.put(lambda: Point(3))

        child = context.Process(target=work)
        child.start()
        points = [near.recv(), *(queue.get()() for queue in queues), shared["made"]]
        child.join()
    assert [(type(point), point.x) for point in points] == [(Point, x) for x in (2, 3, 3, 3, 1)]


def test_a_queue_that_is_dropped_ends_its_thread():
    before, queue = set(threading.enumerate()), torchferry.get_context().Queue()
    queue.put([1])
    assert queue.get(timeout=60) == [1]
    [feeder] = set(threading.enumerate()) - before
    del queue
    feeder.join(20)
    assert not feeder.is_alive()


def test_a_script_that_exits_while_a_queue_frees_its_semaphores_gets_no_warning(tmp_path):
    source = """
        import multiprocessing.resource_tracker as tracker, threading, time, torchferry

        def unregister_slowly(*args, unregister=tracker.unregister):
            if threading.current_thread() is not threading.main_thread() and not is_freeing.is_set():
                is_freeing.set()
                time.sleep(0.05)
            unregister(*args)

        class SlowToSend:
            def __reduce__(self):
                is_dropped.wait()
                return list, ()

        is_dropped, is_freeing, tracker.unregister = threading.Event(), threading.Event(), unregister_slowly
        queue = torchferry.get_context().Queue()
        queue.cancel_join_thread()
        queue.put(SlowToSend())
        del queue
        is_dropped.set()
        assert is_freeing.wait(20)
    """
    done = run_script(tmp_path, source)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_worker_learns_a_class_that_only_its_sibling_was_sent(Point):
    context = torchferry.get_context()
    queue, answers = context.Queue(), context.SimpleQueue()
    children = [
        context.Process(target=lambda queue, answers: answers.put(queue.get().x), args=(queue, answers)),
        context.Process(target=lambda: queue.put(Point(8))),
    ]
    for child in children:
        child.start()
    assert answers.get() == 8
    for child in children:
        child.join()


def test_a_loader_carries_a_lambda_out_and_local_batches_back(Point):
    loader = torch.utils.data.DataLoader(
        range(6),
        batch_size=3,
        num_workers=2,
        collate_fn=lambda rows: Point(torch.tensor(rows)),
        multiprocessing_context=torchferry.get_context(),
    )
    assert [(type(batch), batch.x.tolist()) for batch in loader] == [(Point, [0, 1, 2]), (Point, [3, 4, 5])]


def test_install_takes_over_spawn_and_forkserver_in_workers_too_and_can_be_undone():
    def run(method):
        child = multiprocessing.get_context(method).Process(target=lambda: sys.exit(7))
        child.start()
        child.join()
        return child.exitcode

    stock, finders = mp.start_processes, list(sys.meta_path)
    with torchferry.install():
        torchferry.install()
        assert [run("spawn"), run("forkserver"), cross("spawn", run)] == [7, 7, 7]
        seen = torch.zeros(1)
        mp.spawn(lambda _, seen: seen.add_(1), (seen,))
        assert seen == 1
    assert (mp.start_processes, sys.meta_path) == (stock, finders)
    with pytest.raises(Exception, match="local object"):
        run("spawn")


def test_a_rank_keeps_the_parents_default_start_method():
    before = multiprocessing.get_start_method(allow_none=True)
    assert cross(None, lambda _: multiprocessing.get_start_method(allow_none=True)) == before
    assert multiprocessing.get_start_method(allow_none=True) == before


LOADER_SCRIPT = """
    import multiprocessing, sys, h5py, torch

    class Rows(torch.utils.data.Dataset):
        def __init__(self, path):
            self.file, self.transform = h5py.File(path), lambda row: row * 2

        def __len__(self):
            return len(self.file["rows"])

        def __getitem__(self, index):
            return self.transform(self.file["rows"][index])

    if __name__ == "__main__":
        if sys.version_info < (3, 14) and sys.platform == "linux":
            multiprocessing.set_start_method("forkserver")  # the default from 3.14 on
        print([batch.tolist() for batch in torch.utils.data.DataLoader(Rows(sys.argv[1]), 2, num_workers=2)])
"""


def test_a_loader_script_that_python_314_breaks_runs_unchanged(tmp_path):
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file["rows"] = [1, 2, 3]
    stock = run_script(tmp_path, LOADER_SCRIPT, "rows.h5", ferry=False)
    assert stock.returncode == 1 and "h5py objects cannot be pickled" in stock.stderr
    assert output_of(run_script(tmp_path, LOADER_SCRIPT, "rows.h5")) == "[[2, 4], [6]]\n"


def test_a_worker_ends_when_the_worker_that_started_it_is_killed():
    def wait(line):
        line.send(multiprocessing.parent_process().is_alive())
        time.sleep(300)

    def start_and_wait(line):
        torchferry.get_context().Process(target=wait, args=(line,)).start()
        time.sleep(300)

    context = torchferry.get_context()
    ours, theirs = context.Pipe()
    with theirs:
        child = context.Process(target=start_and_wait, args=(theirs,))
        child.start()
    try:
        assert ours.recv() is True
    finally:
        child.kill()
        child.join()
    with ours, pytest.raises(EOFError):  # the grandchild had the last open end
        ours.recv()
