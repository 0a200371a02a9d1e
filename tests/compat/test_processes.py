"""The insides of `multiprocessing` that `_compat.processes` uses. What changes a process for good runs in a new one."""

import multiprocessing.connection
import multiprocessing.queues
import pickle
import queue
import sys

import pytest

from tests.compat.test_cpython import run
from tests.support import output_of, run_script
from torchferry._compat import processes
from torchferry._dropins import channels
from torchferry._pickling.pack_context import Refusal

SPAWN = multiprocessing.get_context("spawn")
IMPORTS = """
        import multiprocessing, os, types
        from torchferry._compat import processes"""


def test_a_process_tells_its_call_and_its_start_method():
    process = SPAWN.Process(target=print, args=(1,), kwargs={"end": ""})
    assert processes.call_of(process) == (print, (1,), {"end": ""})
    assert processes.start_method_of(process) == "spawn"


def test_a_start_is_refused_only_while_the_main_script_runs():
    with processes.running_main(), pytest.raises(RuntimeError, match="bootstrapping phase"):
        processes.refuse_while_running_main()
    processes.refuse_while_running_main()


def test_an_identity_survives_plain_pickle():
    first, second = processes.WorkerProcess(name="first", daemon=True), processes.WorkerProcess()
    first.authkey = b"key"
    identity = pickle.loads(pickle.dumps(processes.identity_of(first)))
    processes.set_identity(second, identity, whole=False)
    assert (second.name, second.authkey, second.daemon) == ("first", b"key", False)
    processes.set_identity(second, identity, whole=True)
    assert second.daemon


def test_a_process_takes_a_worker_that_something_else_has_started():
    source = """
        def popen(pid):
            return types.SimpleNamespace(pid=pid, sentinel=0, poll=lambda: 0)
        class Child(processes.WorkerProcess): pass
        processes.start_with(Child, lambda child: popen(1))
        first, second = Child(), Child()
        first.start()
        processes.mark_started(second, popen(2))
        print(first.pid, second.pid)
    """
    assert run(IMPORTS + source) == ["1", "2"]


def test_bootstrap_runs_a_process_here_and_keeps_the_finalizers_that_exist():
    source = """
        multiprocessing.util.Finalize(None, print, ["finalized"], exitpriority=0)
        def target():
            print(multiprocessing.current_process().name, multiprocessing.parent_process().sentinel)
            raise SystemExit(3)
        print(processes.bootstrap(processes.WorkerProcess(target=target, name="child"), 7))
    """
    # From 3.13 on, Python leaves the finalizers to `atexit`.
    ending = ["3", "finalized"] if sys.version_info >= (3, 13) else ["finalized", "3"]
    assert run(IMPORTS + source) == ["child", "7", *ending]


def test_the_resource_tracker_is_reached_through_the_given_descriptor():
    source = """
        reader, writer = os.pipe()
        processes.use_resource_tracker(writer)
        print(multiprocessing.resource_tracker.getfd() == writer, flush=True)
        os._exit(0)
    """
    assert run(IMPORTS + source) == ["True"]


def test_the_default_start_method_changes_and_can_still_be_chosen():
    source = """
        processes.default_to_forkserver()
        print(multiprocessing.get_start_method(allow_none=True), multiprocessing.get_start_method() != "fork")
    """
    assert run(IMPORTS + source) == ["None", "True"]


def test_a_listeners_socket_goes_into_the_folder_that_is_made_once_and_removed_at_exit(tmp_path):
    source = """
        from multiprocessing.connection import arbitrary_address
        processes.name_temp_folders("named-", os.getcwd)
        print(*(os.path.dirname(arbitrary_address("AF_UNIX")) for _ in range(2)))
    """
    first, second = run(IMPORTS + source, cwd=tmp_path)
    assert first == second
    assert first.startswith(str(tmp_path / "named-"))
    assert not list(tmp_path.iterdir())


def test_connections_have_a_registered_reducer():
    assert multiprocessing.connection.Connection in processes.REDUCERS


def _wrapping(base):
    return processes.wrapping_subclass(base, lambda obj, is_batch: [obj], lambda wrapped: wrapped[0])


def test_a_live_queue_and_the_connection_under_it_can_change_their_class():
    simple = SPAWN.SimpleQueue()
    writer = processes.writer_of(simple)
    simple.__class__, writer.__class__ = _wrapping(type(simple)), _wrapping(type(writer))
    simple.put(1)
    writer.send(2)
    assert [simple.get(), simple.get()] == [[1], [2]]
    simple.close()


def test_a_queue_reports_the_users_object_when_it_cannot_send_it():
    failed, unpicklable = queue.SimpleQueue(), lambda: None

    class Reporting(multiprocessing.queues.Queue):
        def _on_queue_feeder_error(self, error, obj):
            failed.put(obj)

    sender = _wrapping(Reporting)(ctx=SPAWN)
    sender.put(unpicklable)
    assert failed.get(timeout=60) is unpicklable
    sender.close()
    sender.join_thread()


def test_a_queue_that_is_built_in_another_way_is_refused_and_keeps_its_class():
    class Moved:
        def __get__(self, *_):
            raise AttributeError

    class Changed(multiprocessing.queues.Queue):
        _on_queue_feeder_error = Moved()

    changed = Changed.__new__(Changed)
    with pytest.raises(Refusal, match="it has no _on_queue_feeder_error"):
        channels.convert(changed)
    assert type(changed) is Changed


def test_a_loader_raises_the_failure_that_its_worker_sends():
    from torch.utils.data._utils import worker

    assert worker._worker_loop.__module__ == processes.LOADER_WORKER_MODULE
    with pytest.raises(ValueError, match=r"(?s)in a DataLoader worker.*no batch"):
        processes.loader_failure(ValueError("no batch")).reraise()


def test_an_interrupt_in_spawn_ends_as_under_torch(tmp_path):
    source = """
        import torch.multiprocessing, torchferry
        def interrupted(index):
            raise KeyboardInterrupt
        def outcome(start):
            try:
                start(interrupted, start_method="fork")
            except Exception as error:
                return type(error)
        print(outcome(torch.multiprocessing.start_processes) is outcome(torchferry.spawn))
    """
    assert output_of(run_script(tmp_path, source, ferry=False)) == "True\n"
