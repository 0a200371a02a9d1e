"""The private parts of `multiprocessing`, and the C library's semaphore, are as torchferry expects."""

import multiprocessing
import multiprocessing.util
import platform
import threading

import pytest

import torchferry
from tests.support import until
from torchferry._compat import multiprocessing_sync as sync

FORK, SPAWN = multiprocessing.get_context("fork"), multiprocessing.get_context("spawn")


def test_a_named_semaphore_is_made_and_opened():
    model = SPAWN.BoundedSemaphore(3)
    model.acquire()
    kind, value, highest = sync.arguments_of(model)
    made = sync.make_named(type(model), kind, value, highest)
    opened = sync.open_named(type(model), kind, highest, sync.name_of(made))
    opened.acquire()
    assert (value, highest, made.get_value(), model.get_value()) == (2, 3, 1, 2)


def test_a_semaphore_gets_a_name_and_keeps_its_bound_methods():
    semaphore = FORK.Semaphore(2)
    acquire, (kind, _, highest) = semaphore.acquire, sync.arguments_of(semaphore)
    assert sync.name_of(semaphore) is None and sync.handle_field(semaphore).value == semaphore._semlock.handle
    opened = sync.open_named(type(semaphore), kind, highest, sync.give_name(semaphore))
    acquire()
    assert opened.get_value() == 1


def test_waiters_are_seen():
    semaphore = FORK.Semaphore(0)
    waiter = threading.Thread(target=semaphore.acquire)
    assert not sync.has_waiters(semaphore) and not sync.has_waiters(FORK.Semaphore(5))
    waiter.start()
    try:
        assert until(lambda: sync.has_waiters(semaphore))
    finally:
        semaphore.release()
        waiter.join()
    assert not sync.has_waiters(semaphore)


@pytest.mark.parametrize("version", ["2.17", "3.0"])
def test_an_unknown_c_library_is_refused_only_where_its_structure_is_needed(version, monkeypatch):
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", version))
    [problem] = torchferry.explain(FORK.Lock()).problems
    assert problem.code == "unsupported" and f"the C library (glibc {version} " in problem.reason
    assert torchferry.explain(SPAWN.Lock()).ok


def test_the_shared_heap():
    value = FORK.Value("i")
    assert sync.is_on_shared_heap(value.get_obj()) and not sync.is_on_shared_heap(type(value.get_obj())())


def test_managers_and_processes():
    manager = FORK.Manager()
    with manager:
        proxy = manager.list()
        assert sync.manager_of(proxy) is manager and sync.release_of(proxy).still_active()
        assert sync.started_its_server(manager) and sync.WITHOUT_SERVER.keys() <= vars(manager).keys()
        assert not sync.started_its_server(type(manager)(manager.address))
        assert sync.has_started(manager._process) and not sync.has_started(FORK.Process())
        del proxy


def test_a_spent_finalizer():
    finalizer = multiprocessing.util.Finalize(threading.current_thread(), print)
    finalizer.cancel()
    assert sync.SPENT_FINALIZER.items() <= vars(finalizer).items()
