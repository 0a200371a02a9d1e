"""Starts a new Python like this one."""

import multiprocessing.spawn
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence

from torchferry._compat import cpython
from torchferry._workers import ipc, process_state

# Imports make little garbage, and looking for it takes a fifth of their time. A worker switches `gc` on again.
_PROGRAM = """\
import gc, sys; gc.disable(); sys.path[:] = sys.argv[2:]
from torchferry._workers import ipc; from torchferry._workers.{module} import main
main(*(ipc.adopt(int(n)) for n in sys.argv[1].split(",")))"""


def start_python(
    module: str, ends: Sequence[ipc.Connection], environment: Mapping[str, str]
) -> subprocess.Popen[bytes]:
    """Runs `module.main(*ends)` in a new Python with this one's flags and path. That is the template or a worker."""
    handles = [end.fileno() for end in ends]
    python = os.fsdecode(multiprocessing.spawn.get_executable())
    ours = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    arguments = [",".join(map(str, handles)), *process_state.search_path(), ours]
    command = [python, *cpython.interpreter_flags(), "-c", _PROGRAM.format(module=module), *arguments]
    output = subprocess.DEVNULL if module == "template.server" else None
    if sys.platform == "win32":
        if not process_state.has_other_executable() and (real := cpython.base_executable()) != python:
            # A venv's python.exe starts the real one as a child, whose id and exit code would not be those of ours.
            command[0], environment = real, {**environment, "__PYVENV_LAUNCHER__": python}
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
