"""The folder that `multiprocessing` makes for its sockets, as in each loader worker. A killed process would leave it.

Within a worker and its forks, such folders are named after the worker, so that whoever outlives it can remove them.
"""

import multiprocessing.util
import os
import pathlib
import shutil
import tempfile

from torchferry._compat import processes

#: A socket's path may have 103 bytes on macOS. The folder's and the socket's names take 40 at most.
_LONGEST_BASE = 63


def _base() -> str:
    usual = tempfile.gettempdir()
    return "/tmp" if os.name == "posix" and len(os.fsencode(usual)) > _LONGEST_BASE else usual


def name_after_this_process() -> None:
    prefix = f"pymp-{os.getpid()}-"

    def make() -> str:
        folder = tempfile.mkdtemp(prefix=prefix, dir=_base())
        multiprocessing.util.Finalize(None, shutil.rmtree, (folder, True), exitpriority=-100)
        return folder

    processes.make_temp_dirs_with(make)


def remove(pid: int) -> None:
    for folder in pathlib.Path(_base()).glob(f"pymp-{pid}-*"):
        shutil.rmtree(folder, ignore_errors=True)
