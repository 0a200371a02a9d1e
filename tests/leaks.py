"""What a test may not leave behind."""

import contextlib
import gc
import os
import threading
import time

import psutil

from torchferry._workers.template import client, spares


def _templates():
    return [template for template in (client.templates().current, *client.templates().retired) if template is not None]


def processes():
    """The descendants of this process, but for those that rightly last as long as it does."""
    lasting = {template.pid for template in _templates()}
    found = set()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            line = " ".join(process.cmdline())
            helper = "resource_tracker" in line or "forkserver" in line or "torch_shm_manager" in line
            helper |= process.name() == spares.NAME
            if process.pid not in lasting and process.status() != psutil.STATUS_ZOMBIE and not helper:
                found.add(process.pid)
    return found


def descriptors():
    """The kinds of descriptor that torchferry makes: payloads and socket pairs."""
    ends = [end for template in _templates() for end in (template.requests, template.sentinel) if end is not None]
    lasting = {str(end.fileno()) for end in ends if not end.closed}
    found = set()
    for fd in set(os.listdir("/proc/self/fd")) - lasting if os.path.isdir("/proc/self/fd") else ():
        with contextlib.suppress(OSError):
            found.add(os.readlink(f"/proc/self/fd/{fd}"))
    listening = {f"socket:[{line.split()[6]}]" for line in _unix_sockets() if len(line.split()) > 7}
    return {target for target in found - listening if target.startswith(("/memfd:torchferry", "socket:"))}


def _unix_sockets():
    with contextlib.suppress(OSError), open("/proc/net/unix") as table:
        return table.readlines()[1:]
    return []


def threads():
    return {thread for thread in threading.enumerate() if not thread.daemon or thread.name.startswith("torchferry")}


def variables():
    ours = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_", "OMP_", "GLOO_", "NCCL_", "TORCHFERRY_")
    return {item for item in os.environ.items() if item[0].startswith(ours)}


def snapshot():
    return {kind.__name__: kind() for kind in (processes, descriptors, threads, variables)}


def since(before, seconds=5):
    """What has been added since the snapshot `before`, and does not go within `seconds`."""
    deadline = time.monotonic() + seconds
    while True:
        added = {kind: extra for kind, now in snapshot().items() if (extra := now - before[kind])}
        if not added or time.monotonic() > deadline:
            return added
        gc.collect()
        time.sleep(0.02)
