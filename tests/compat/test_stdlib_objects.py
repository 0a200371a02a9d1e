"""The private parts of the standard library's threads and files are as torchferry expects."""

import asyncio
import bz2
import concurrent.futures
import contextlib
import dbm.dumb
import gzip
import io
import logging
import lzma
import multiprocessing.pool
import os
import socket
import tarfile
import tempfile
import threading
import wave
import weakref
import zipfile

import pytest

from tests.support import until
from torchferry._compat import stdlib_objects as private
from torchferry._util import objects


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (threading.Thread, private.THREAD_OPTIONS),
        (concurrent.futures.ThreadPoolExecutor, private.THREAD_EXECUTOR_INTERNALS),
        (concurrent.futures.ProcessPoolExecutor, private.PROCESS_EXECUTOR_INTERNALS),
        (concurrent.futures.Future, private.FUTURE_INTERNALS),
        (threading._PyRLock, private.RLOCK_INTERNALS),
        (weakref.WeakKeyDictionary, private.WEAK_CONTAINER_INTERNALS[:2]),  # the others vary between versions
        (socket.socket, private.SOCKET_INTERNALS),
        (tempfile.TemporaryDirectory, [private.FOLDER_FINALIZER]),
        (lambda: logging.Logger("alone"), [private.LEVEL_CACHE]),
    ],
)
def test_the_listed_attributes_exist(make, names):
    obj = make()
    with obj if hasattr(obj, "__exit__") else contextlib.nullcontext():
        assert set(names) <= objects.attributes(obj).keys()


def test_the_options_of_pools():
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(3, context) as executor:
        assert private.process_executor_options(executor) == (3, context)
    with multiprocessing.pool.ThreadPool(2, id, (1,)) as pool:
        assert private.thread_pool_options(pool) == (2, id, (1,), True)
        assert set(private.THREAD_POOL_INTERNALS) <= vars(pool).keys()
    pool.join()
    assert not private.thread_pool_options(pool)[-1]


def test_inner_locks_and_permits():
    semaphore = threading.BoundedSemaphore(3)
    semaphore.acquire()
    assert private.permits(semaphore) == (2, 3)
    for primitive in (threading.Event(), semaphore, threading.Barrier(1)):
        condition, lock = private.inner_locks(primitive)
        assert isinstance(condition, threading.Condition) and condition.acquire == lock.acquire


def test_waiting_threads_are_left_out():
    barrier = threading.Barrier(2)
    condition, waiter = private.inner_locks(barrier)[0], threading.Thread(target=barrier.wait)
    waiter.start()
    try:
        until(lambda: condition._waiters)
        assert objects.duplicate(barrier, **private.empty_barrier(barrier)).n_waiting == 0 < barrier.n_waiting
        assert not private.without_waiters(condition)["_waiters"]
    finally:
        barrier.wait()
        waiter.join()


def test_an_asyncio_lock_is_freed_of_its_loop_and_its_tasks():
    async def contend():
        async with (lock := asyncio.Lock()):
            waiter = asyncio.create_task(lock.acquire())
            await asyncio.sleep(0)
            assert len(lock._waiters) == 1 and "_loop" in vars(lock)
            found = private.without_loop(lock)
        await waiter
        return found

    state, was_locked = asyncio.run(contend())
    assert was_locked and not any(state.values())


def test_the_function_of_a_weak_method():
    event = threading.Event()
    assert private.function_reference(weakref.WeakMethod(event.set))() is threading.Event.set


@pytest.mark.parametrize("library", [gzip, bz2, lzma])
def test_compressed_files(library):
    with library.open(below := io.BytesIO(), "wb") as writer:
        assert vars(writer).keys() & private.COMPRESSOR
        writer.write(b"data")
    below.seek(0)
    with library.open(below) as file:
        reader = file._buffer.raw
        assert reader.read(4) == b"data" and vars(reader).keys() & private.DECOMPRESSOR
        private.rewind(reader)
        assert reader.read(4) == b"data"


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_members_of_a_zip_archive(method):
    with zipfile.ZipFile(io.BytesIO(), "w", method) as archive:
        archive.writestr("name", b"0123456789")
        with private.lock_of_zip(archive), archive.open("name") as member:
            assert {*private.DECOMPRESSOR, *private.CLOSED_ZIP_MEMBER} <= vars(member).keys()
            member.read(8)
            for name in private.DECOMPRESSOR:
                delattr(member, name)
            private.resume_member(member, 3)
            assert member.read() == b"3456789"
    private.close_empty_member(empty := zipfile.ZipExtFile.__new__(zipfile.ZipExtFile))
    assert empty.closed


@pytest.mark.parametrize("mode", ["w", "w|"])
def test_a_tar_stream(mode):
    with tarfile.open(fileobj=io.BytesIO(), mode=mode) as archive:
        assert private.is_tar_stream(archive) == (mode == "w|")


def test_writers_of_databases_and_sounds(tmp_path):
    for mode in "cr":
        with dbm.dumb.open(str(tmp_path / "db"), mode) as database:
            assert private.is_writing_database(database) == (mode == "c")
            if mode == "c":
                database["key"] = "value"
        assert not private.is_writing_database(database)
    with wave.open(below := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 1, 8000, 0, "NONE", ""))
        assert private.file_of_sound(sound) is below
    assert private.file_of_sound(sound) is None


def test_a_temporary_file_passes_to_another_wrapper(tmp_path):
    with tempfile.NamedTemporaryFile(dir=tmp_path) as first:
        first.write(b"data")
        assert private.will_delete(first) and vars(first).keys() - private.wrapper_internals(first) == {"file", "name"}
        cls, *arguments = private.wrapper_arguments(first, deletes=True)
        private.disown(first)
    with contextlib.closing(cls(*arguments)):
        assert os.path.exists(first.name) and not private.will_delete(first)
    assert not os.path.exists(first.name)


def test_the_reducer_of_sockets():
    assert private.reduce_socket is multiprocessing.reduction.ForkingPickler._extra_reducers[socket.socket]
