import concurrent.futures
import contextlib
import ctypes
import gc
import multiprocessing
import multiprocessing.shared_memory
import socket
import ssl
import subprocess
import threading

import numpy as np
import pytest
import torch

import torchferry
from tests.adapters.stdlib_cases import Holder
from tests.adapters.test_threads import notes, problems, running
from tests.support import cross, cross_twice, until
from torchferry._compat import multiprocessing_sync

pytestmark = pytest.mark.usefixtures("fork_and_template")

FORK = multiprocessing.get_context("fork")


@pytest.fixture(params=["fork", "spawn"])
def context(request):
    return multiprocessing.get_context(request.param)


class Point(ctypes.Structure):
    _fields_ = (("x", ctypes.c_int), ("y", ctypes.c_double))


def count_to(counter, times):
    for _ in range(times):
        with counter.get_lock():
            counter.value += 1


def test_lock_excludes_ranks_and_threads_of_the_parent(context):
    counter, stop, added = context.Value("i", 0), threading.Event(), []
    count_to(counter, 1)
    torchferry.launch(count_to, counter, 0, nprocs=1, device="cpu")

    def count():
        while not stop.wait(0.001):
            added.append(count_to(counter, 1))

    with running(count, stop.set):
        torchferry.launch(count_to, counter, 3000, nprocs=2, device="cpu")
    assert counter.value == 1 + 6000 + len(added)


def test_everything_stays_shared_through_two_crossings(start):
    with FORK.Manager() as manager:
        shared = Holder(manager=manager, rows=manager.list([0]), ready=FORK.Event(), permits=FORK.Semaphore(2))
        vars(shared).update(text=FORK.Array("c", 4), point=FORK.Value(Point, 1, 2), raw=FORK.RawValue("d", 1))
        vars(shared).update(lock=FORK.Lock(), changed=FORK.Condition(), barrier=FORK.Barrier(2), queue=FORK.Queue())
        shared.queue.put("before")  # its thread now holds the methods of its locks
        assert shared.queue.get() == "before"
        shared.permits.acquire(), shared.lock.acquire()

        def change(shared):
            shared.rows.append(shared.manager.list([1])[0]), shared.ready.set(), shared.barrier.abort()
            shared.text.value, shared.point.y, shared.raw.value = b"abc", 5, 6
            shared.queue.put("after"), shared.manager.shutdown()
            with shared.changed:
                return shared.lock.acquire(False), shared.permits.acquire(False)

        assert cross_twice(shared, change) == (False, True)
        assert (list(shared.rows), shared.ready.is_set(), shared.barrier.broken) == ([0, 1], True, True)
        assert (shared.text.value, shared.point.x, shared.point.y, shared.raw.value) == (b"abc", 1, 5, 6)
        assert (shared.permits.get_value(), shared.queue.get(timeout=10)) == (0, "after")
        shared.lock.release(), shared.queue.put("last")
        assert shared.queue.get(timeout=10) == "last"
        shared.queue.close(), shared.queue.join_thread()


def test_later_fork_shares_the_lock_too():
    ready = FORK.Event()
    assert not cross(ready, lambda ready: ready.is_set())
    child = FORK.Process(target=ready.wait, args=[20])
    child.start()
    cross(ready, lambda ready: ready.set())
    child.join(10)
    assert child.exitcode == 0
    child.close()


def test_fork_lock_is_refused_while_a_forked_child_has_it():
    stop = FORK.Event()
    job = Holder(counter=FORK.Value("i", 3), stop=stop)
    child = FORK.Process(target=stop.wait, args=[60])
    child.start()
    try:
        assert sorted(problems(job)) == [("job.counter", "fork-only"), ("job.stop", "fork-only")]
        assert str(child.pid) in torchferry.explain(job.counter).problems[0].reason
        assert torchferry.explain([FORK.Lock(), torchferry.get_context().Lock()]).ok
        assert problems(child) == [("job", "running-thread")]
    finally:
        stop.set(), child.join(), child.close()
    assert cross(job, lambda job: job.counter.value) == 3


def test_fork_semaphore_is_refused_while_a_thread_waits_on_it():
    permits = FORK.Semaphore(0)
    with running(permits.acquire, permits.release):
        assert until(lambda: problems(permits)) == [("job", "fork-only")]
    assert not problems(permits)


@pytest.mark.usefixtures("without_forks")
def test_failed_crossing_leaves_the_lock_alone():
    lock = FORK.RLock()
    handle = lock._semlock.handle
    with lock, pytest.raises(torchferry.CrossingError):
        cross((lock, (n for n in "a")), id)
    assert notes(lock) == [("job", "shared")]
    assert (lock._semlock.handle, multiprocessing_sync.name_of(lock)) == (handle, None)


def test_lock_that_the_parent_holds_is_released_as_usual():
    lock = FORK.RLock()
    with lock, lock:
        assert not cross(lock, lambda lock: lock.acquire(False))
    assert cross(lock, lambda lock: lock.acquire(False))


def test_value_comes_back_as_the_same_one(context):
    counter = context.Value("i", 1)
    back = cross(counter, lambda counter: counter)
    assert back.get_lock() is counter.get_lock()
    del counter
    gc.collect()
    others = [context.Value("i", 9) for _ in range(4)]
    assert (back.value, others[0].value) == (1, 9)


def test_value_made_in_a_rank_can_cross_again():
    counter = cross(None, lambda _: torchferry.get_context().Value("i", 4))
    torchferry.launch(count_to, counter, 1, nprocs=2, device="cpu")
    assert counter.value == 6


@pytest.mark.parametrize("make", [FORK.Lock, FORK.Event, lambda: FORK.Value("i"), lambda: FORK.RawArray("i", 2)])
def test_bytes_never_hold_a_copy(make):
    with pytest.raises(torchferry.CrossingError) as caught:
        torchferry.dumps(make())
    assert [problem.code for problem in caught.value.report.problems] == ["needs-descriptor"]


def test_arrays_and_tensors_over_shared_memory_stay_shared():
    memory = multiprocessing.shared_memory.SharedMemory(create=True, size=16)
    try:
        raw, locked = FORK.RawArray("f", 4), FORK.Array("f", 4)
        views = [np.frombuffer(raw, "f4")[1:], np.ctypeslib.as_array(locked.get_obj()), np.ndarray(4, "f4", memory.buf)]
        views.append(torch.from_numpy(np.frombuffer(FORK.RawArray("f", 4), "f4")))

        def write(held):
            for view in held[0]:
                view[1] = 7
            held[1].buf[0] = 1

        cross_twice((views, memory), write)
        assert [raw[2], locked[1], views[2][1], views[3][1], memory.buf[0]] == [7, 7, 7, 7, 1]
        views.clear()
    finally:
        memory.close(), memory.unlink()


def test_proxies_made_in_a_rank():
    with FORK.Manager() as manager:
        assert dict(cross(manager, lambda manager: manager.dict(a=1))) == {"a": 1}
    with pytest.raises(Exception, match="manager was started by this rank"):
        cross(None, lambda _: FORK.Manager().dict())


def test_running_programs_and_pools_are_refused():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as program, FORK.Pool(1) as pool:
        found = problems(Holder(program=program, pool=pool))
        assert sorted(found) == [("job.pool", "running-thread"), ("job.program", "running-thread")]
    pool.join()


def test_connected_socket_is_refused_and_not_read():
    ours, theirs = socket.socketpair()
    with ours, theirs, ours.makefile() as text, ours.makefile("rwb") as both:
        theirs.send(b"reply\n")
        for held in (ours, text, both):
            assert problems(held) == [("job", "connection")]
        assert text.readline() == "reply\n"


def test_encrypted_socket_is_refused():
    with ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_socket(socket.socket(), server_hostname="localhost") as sock:
        assert problems(sock) == [("job", "connection")]


def test_listening_and_datagram_sockets_are_shared():
    def serve(held):
        server, metrics = held
        with server.accept()[0] as connection:
            connection.send(b"hello")
        return metrics.send(b"loss:1"), server.gettimeout()

    with contextlib.ExitStack() as stack:
        server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        client = stack.enter_context(socket.create_connection(server.getsockname(), 10))
        metrics, collector = map(stack.enter_context, socket.socketpair(type=socket.SOCK_DGRAM))
        server.settimeout(10)
        assert cross_twice((server, metrics), serve) == (6, 10)
        assert (client.recv(9), collector.recv(9)) == (b"hello", b"loss:1")


def test_drop_ins_hand_a_connected_socket_over_as_multiprocessing_does():
    ours, theirs = socket.socketpair()
    with ours, theirs, concurrent.futures.ProcessPoolExecutor(1, torchferry.get_context()) as pool:
        worker = torchferry.get_context().Process(target=lambda: theirs.send(b"a"))
        worker.start(), worker.join(), worker.close()
        assert pool.submit(lambda sock: sock.send(b"b"), theirs).result() == 1
        assert ours.recv(2) == b"ab"
    multiprocessing.resource_sharer.stop()
