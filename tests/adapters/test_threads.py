import asyncio
import concurrent.futures
import contextlib
import contextvars
import gc
import multiprocessing
import queue
import threading
import weakref

import pytest
import torch
from torch.utils.weak import WeakIdKeyDictionary, WeakIdRef

import torchferry
from tests.adapters.stdlib_cases import PHASE, Holder, Thing
from tests.support import cross, until

pytestmark = pytest.mark.usefixtures("fork_and_template")


def copied(obj):
    return torchferry.loads(torchferry.dumps(obj))


def notes(obj):
    return [(note.path, note.code) for note in torchferry.explain(obj, name="job").notes]


def problems(obj):
    return [(problem.path, problem.code) for problem in torchferry.explain(obj, name="job").problems]


@contextlib.contextmanager
def running(target, stop):
    thread = threading.Thread(target=target, name="prefetch")
    thread.start()
    try:
        yield thread
    finally:
        stop()
        thread.join()


@pytest.mark.parametrize("make", [threading.Lock, threading.RLock, threading._PyRLock, threading.Condition])
def test_held_lock_is_noted_and_arrives_free(make):
    lock = make()
    assert [code for _, code in notes(lock)] == ["renewed"]
    with lock:
        assert [code for _, code in notes(lock)] == ["held"]
        assert cross(lock, lambda lock: lock.acquire(blocking=False))
        with concurrent.futures.ThreadPoolExecutor(1) as other:
            assert not other.submit(lock.acquire, blocking=False).result()


def test_object_made_of_locks_has_one_note():
    job = Holder(ready=threading.Event(), jobs=queue.Queue(), permits=threading.BoundedSemaphore(2))
    job.permits.acquire()
    assert sorted(notes(job)) == [("job.jobs", "renewed"), ("job.permits", "held"), ("job.ready", "renewed")]


def test_waiters_stay_behind():
    barrier = threading.Barrier(2)

    def pass_with_a_thread(barrier):
        waiting = barrier.n_waiting
        with running(barrier.wait, lambda: None):
            barrier.wait(10)
        return waiting

    with running(barrier.wait, barrier.wait):
        until(lambda: barrier.n_waiting)
        assert cross(barrier, pass_with_a_thread) == 0


def test_queue_crosses_while_a_thread_fills_it():
    waiting, stop = queue.Queue(), threading.Event()
    for number in range(3000):
        waiting.put(Thing(number))

    def rotate():
        while not stop.is_set():
            waiting.put(waiting.get())

    with running(rotate, stop.set):
        assert all(copied(waiting).qsize() >= 2999 for _ in range(3))


def test_what_is_running_is_refused():
    stop = threading.Event()
    with running(stop.wait, stop.set) as thread, contextlib.closing(asyncio.new_event_loop()) as loop:
        job = Holder(thread=thread, loop=loop, pending=concurrent.futures.Future(), task=loop.create_future())
        assert sorted(problems(job)) == [(f"job.{name}", "running-thread") for name in sorted(vars(job))]
        with pytest.raises(torchferry.CrossingError, match="'prefetch' is running"):
            cross(job, id)


def test_finished_thread_cannot_be_started_again():
    thread = threading.Thread()
    thread._handle_of_the_user = 3
    thread.start(), thread.join()
    arrived = copied(thread)
    assert arrived._handle_of_the_user == 3
    with pytest.raises(RuntimeError, match="once"):
        arrived.start()


def test_submitted_work_runs_once():
    ran, go = [], threading.Event()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(go.wait), pool.submit(ran.append, "queued")
        try:
            assert cross((pool, ran), lambda held: (held[0].submit(abs, -1).result(), held[1])) == (1, [])
        finally:
            go.set()
    assert ran == ["queued"]


@pytest.mark.parametrize("context", [lambda: multiprocessing.get_context("fork"), torchferry.get_context])
def test_process_executor_is_renewed(context):
    def use(pool):
        with pool:
            return pool.submit(abs, -2).result(), pool._max_workers

    with concurrent.futures.ProcessPoolExecutor(1, context()) as pool:
        pool.submit(abs, -1).result()
        assert cross(pool, use) == use(pool) == (2, 1)


@pytest.mark.usefixtures("without_forks")
def test_thread_local_with_a_value_that_cannot_cross_arrives_as_new():
    class Client(threading.local):
        def __init__(self, retries):
            self.retries, self.stream = retries, None

    client = Client(3)
    client.stream = (row for row in "ab")
    assert "stream" in torchferry.explain(client).notes[0].reason
    assert cross(client, vars) == {"retries": 3, "stream": None}
    assert next(client.stream) == "a"


def test_context_variable_goes_out_with_its_value_and_comes_back_without():
    def in_rank(variable):
        seen = PHASE.get()
        variable.set("changed in the rank")
        return seen, variable

    def in_parent():
        PHASE.set("validate")
        return cross(PHASE, in_rank), PHASE.get()

    assert contextvars.copy_context().run(in_parent) == (("validate", PHASE), "validate")


def test_weak_references_stay_weak():
    thing = Thing()
    weak = weakref.ref(thing), weakref.WeakSet([thing]), weakref.WeakValueDictionary(a=thing)
    held = copied(Holder(weak=(*weak, weakref.WeakKeyDictionary({thing: 1})), strong=[thing]))
    assert held.weak[0]() is held.strong[0]
    held.strong.clear()
    assert [held.weak[0](), *map(len, held.weak[1:])] == [None, 0, 0, 0]


def test_target_that_is_held_elsewhere_lives_as_long_as_the_reference():
    owner = Thing()
    owner.child = Holder(owner=weakref.ref(owner))
    child = copied(owner.child)
    gc.collect()
    assert child.owner().child is child
    watch = weakref.ref(child.owner())
    del child
    gc.collect()
    assert watch() is None


def test_weak_proxy_runs_no_code_of_its_target():
    class Greedy:
        def __radd__(self, other):
            raise AssertionError

        __add__ = __radd__

    greedy = Greedy()
    proxy, target = copied((weakref.proxy(greedy), greedy))
    target.mark = 1
    assert proxy.mark == 1


@pytest.mark.usefixtures("without_forks")
def test_clean_up_stays_with_the_parent(tmp_path):
    path, thing = tmp_path / "cache", Thing()
    path.touch()
    thing.finalizer, thing.ref = weakref.finalize(thing, path.unlink), weakref.ref(thing, lambda _: path.unlink())
    assert sorted(notes(thing)) == [("job.finalizer", "left-behind"), ("job.ref", "left-behind")]
    assert cross(thing, lambda thing: (thing.finalizer(), thing.ref.__callback__(None))) == (None, None)
    assert path.exists()
    del thing.ref
    thing.finalizer()
    assert not path.exists()


def test_tensors_as_weak_keys():
    weight = torch.ones(2)
    held = WeakIdKeyDictionary({weight: "decay"}), WeakIdRef(weight), weight
    assert cross(held, lambda held: (held[0][held[2]], hash(held[1]) == id(held[2]))) == ("decay", True)
