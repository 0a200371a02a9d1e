"""Workers that are forked ahead."""

import contextlib
import os

import psutil
import pytest

import torchferry
from tests.support import cross, is_gone, until
from torchferry._workers.template import client, spares

pytestmark = pytest.mark.usefixtures("without_forks")


def waiting():
    """The spares, once the template is idle and every child of it is one."""
    with contextlib.suppress(psutil.NoSuchProcess):
        template = psutil.Process(client.templates().current.pid)
        children = template.children()
        is_idle = all(each.status() == psutil.STATUS_SLEEPING for each in (template, *children))
        if is_idle and all(child.name() == spares.NAME for child in children) and children == template.children():
            return {child.pid for child in children}
    return set()


def surroundings(_):
    return os.getpid(), os.environ.get("SET_SINCE"), os.getcwd(), psutil.Process().name()


def replacement():
    """Has a worker end, and returns the spares once the template has forked one for it."""
    cross(None, surroundings)  # so that there is a template, with all that this worker needs
    before = until(waiting)
    cross(None, surroundings)
    return until(lambda: (found := waiting()) - before and found)  # ids wrap around, so a new one may be lower


def test_a_spare_becomes_the_next_worker_and_has_the_state_of_that_call(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    ready = replacement()
    monkeypatch.setenv("SET_SINCE", "1")
    pid, *seen = cross(None, surroundings)
    assert pid in ready and seen[:2] == ["1", str(tmp_path)] and seen[2] != spares.NAME


def test_a_spare_has_one_thread_and_little_memory_of_its_own():
    client.templates().retire()
    with torchferry.Ranks(1, device="cpu") as ranks:  # so that a spare is forked before the heap can be moved
        ranks.run(int)
        cross(None, surroundings)
        template = psutil.Process(client.templates().current.pid)
        until(lambda: len(template.children()) == 2 and spares.NAME in map(psutil.Process.name, template.children()))
    for spare in map(psutil.Process, until(lambda: len(found := waiting()) == 2 and found)):
        assert spare.num_threads() == 1 and spare.memory_full_info().uss < 16 << 20


def test_a_spare_that_was_killed_is_not_missed():
    for pid in replacement():
        psutil.Process(pid).kill()
        until(lambda pid=pid: is_gone(pid))
    assert torchferry.launch(torchferry.rank, nprocs=2, device="cpu") == [0, 1]


def test_a_spare_does_not_stand_in_for_a_worker_that_needs_later_imports():
    before = replacement()
    torchferry.warm("wave")
    assert cross(None, lambda _: "wave" in __import__("sys").modules)
    until(lambda: all(map(is_gone, before)))


def test_there_are_never_more_than_a_few():
    with torchferry.get_context().Pool(spares.MOST + 2) as pool:
        pool.close()
        pool.join()
    until(lambda: len(waiting()) == spares.MOST)
    assert len(replacement()) <= spares.MOST


@pytest.mark.slow
def test_they_end_with_their_template():
    ready = replacement()
    psutil.Process(client.templates().current.pid).kill()
    until(lambda: all(map(is_gone, ready)))
