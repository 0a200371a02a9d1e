"""Starts a new Python like this one: for the template, and for each worker of the portable start."""

import multiprocessing.spawn
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence

from torchferry._compat import cpython
from torchferry._workers import ipc

_PROGRAM = """\
import sys; sys.path[:] = sys.argv[2:]
from {module} import main; main(*map(int, sys.argv[1].split(",")))"""


def search_path() -> list[str]:
    return [os.path.abspath(entry) if entry == "" else entry for entry in sys.path if isinstance(entry, str)]


def start(
    module: str, connections: Sequence[ipc.Connection], environment: Mapping[str, str], *, quiet: bool = False
) -> subprocess.Popen[bytes]:
    """Runs `module.main` with the handles of `connections`."""
    handles = [connection.fileno() for connection in connections]
    python = os.fsdecode(multiprocessing.spawn.get_executable())
    ours = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    arguments = [",".join(map(str, handles)), *search_path(), ours]
    command = [python, *cpython.interpreter_flags(), "-c", _PROGRAM.format(module=module), *arguments]
    output = subprocess.DEVNULL if quiet else None
    if sys.platform == "win32":
        for handle in handles:
            os.set_handle_inheritable(handle, True)
        info = subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles})
        return subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, startupinfo=info)
    # The mask is inherited. Without it, Ctrl-C during the imports would print a traceback from each process.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        return subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output, pass_fds=handles
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
