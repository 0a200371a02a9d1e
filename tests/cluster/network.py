"""Two machines on one: network namespaces of our own, joined by a link that can have a delay, and can be cut."""

import collections
import contextlib
import fcntl
import os
import secrets
import select
import struct
import subprocess
import sys
import threading
import time

import psutil

ADDRESSES = ("10.77.0.1", "10.77.0.2")
HOSTS = ("first", "second")
_TUNSETIFF, _TUN_WITHOUT_HEADER, _MTU = 0x400454CA, 0x1001, 65000


def _ip(*arguments):
    subprocess.run(["ip", *map(str, arguments)], check=True)


class Network:
    def __init__(self, delay=0.0):
        """`delay` is the seconds that a packet takes in each direction."""
        self._delay, self._is_closed = delay, False
        self.names = [f"tf{secrets.token_hex(4)}" for _ in ADDRESSES]

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            for name in self.names:
                _ip("netns", "add", name)
                stack.callback(_ip, "netns", "delete", name)
            if self._delay:
                self._add_slow_link(stack)
            else:
                _ip(
                    "-n", self.names[0], "link", "add", "link0", "type", "veth", "peer", "link0", "netns", self.names[1]
                )
            for name, address in zip(self.names, ADDRESSES, strict=True):
                _ip("-n", name, "address", "add", f"{address}/24", "dev", "link0")
                for device in ("lo", "link0"):
                    _ip("-n", name, "link", "set", device, "up")
            stack.callback(self._end_processes)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _add_slow_link(self, stack):
        """Not every kernel has netem. So each end is a TUN device, and a thread carries the packets between them."""
        ends = []
        for name in self.names:
            ends.append(os.open("/dev/net/tun", os.O_RDWR))
            stack.callback(os.close, ends[-1])
            fcntl.ioctl(ends[-1], _TUNSETIFF, struct.pack("16sH", name.encode(), _TUN_WITHOUT_HEADER))
            _ip("link", "set", name, "netns", name, "name", "link0", "mtu", _MTU, "up")
        (carrier := threading.Thread(target=self._carry, args=ends)).start()
        stack.callback(carrier.join)
        stack.callback(setattr, self, "_is_closed", True)

    def _carry(self, one, other):
        flying = collections.deque()
        while not self._is_closed:
            timeout = max(0, flying[0][0] - time.monotonic()) if flying else 0.1
            for end in select.select([one, other], [], [], timeout)[0]:
                flying.append((time.monotonic() + self._delay, other if end == one else one, os.read(end, _MTU)))
            while flying and flying[0][0] <= time.monotonic():
                os.write(*flying.popleft()[1:])

    def cut(self):
        """Has the second node drop all that comes, so that the first hears nothing, and not even an error."""
        _ip("-n", self.names[1], "address", "flush", "dev", "link0")

    def processes(self, node):
        """Those in a node's namespace, which only this object can have started."""
        found = []
        for pid in subprocess.check_output(["ip", "netns", "pids", self.names[node]], text=True).split():
            with contextlib.suppress(psutil.NoSuchProcess):
                found.append(psutil.Process(int(pid)))
        return found

    def kill(self, node):
        for process in self.processes(node):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def _end_processes(self):
        for node in range(len(self.names)):
            self.kill(node)

    def start(self, node, *command, **options):
        """Starts a command on a node, which has its own host name too."""
        named = ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', HOSTS[node]]
        return subprocess.Popen(
            ["ip", "netns", "exec", self.names[node], *named, *map(str, command)], text=True, **options
        )

    def torchrun(self, node, *arguments, ranks=1, **options):
        common = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--nproc-per-node={ranks}"]
        common += [f"--master-addr={ADDRESSES[0]}", f"--node-rank={node}", f"--local-addr={ADDRESSES[node]}"]
        return self.start(node, *common, *arguments, **options)
