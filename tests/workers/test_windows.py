"""What Windows does differently, as far as Linux can imitate it."""

import os
import time

import torchferry
from tests.support import is_gone, output_of, run_script, until
from torchferry._launch import groups

PIPES = '''
"""As on Windows, `poll` raises once the far end is closed and nothing is left to read."""
import multiprocessing.connection, os, socket

def poll(connection, timeout=0.0):
    if not multiprocessing.connection.wait([connection], timeout):
        return False
    with socket.socket(fileno=os.dup(connection.fileno())) as duplicate:
        if not duplicate.recv(1, socket.MSG_PEEK):
            raise BrokenPipeError(32, "The pipe has been ended")
    return True

multiprocessing.connection.Connection.poll = poll
'''


def test_a_launch_and_a_process_end_cleanly_where_poll_raises(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(PIPES)
    source = """
        import torchferry
        process = torchferry.get_context().Process(target=int)
        process.start()
        print(torchferry.launch(torchferry.rank, nprocs=1), process.join(), process.exitcode)
    """
    search_path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    done = run_script(tmp_path, source, ferry=False, env={"TORCHFERRY_START": "fresh", "PYTHONPATH": search_path})
    assert (output_of(done), done.stderr) == ("[0] None 0\n", "")


def test_a_rank_stays_until_a_busy_caller_has_taken_its_result(tmp_path):
    """On Windows, the caller takes the result's file out of the rank's process."""
    was_gone = []

    def keep_caller_busy(pid):
        (tmp_path / "busy").touch()
        time.sleep(groups.LINGER + 1)
        was_gone.append(is_gone(pid))

    def work(busy):
        pids = torchferry.gather([os.getpid()])
        if torchferry.rank() == 1:
            busy(pids[0])
        until((tmp_path / "busy").exists)

    torchferry.launch(work, torchferry.proxy(keep_caller_busy), nprocs=2)
    assert was_gone == [False]
