import errno
import multiprocessing
import os
import socket

from torchferry._workers import ipc


def test_descriptors_wait_for_room_where_a_full_socket_raises_as_on_macos(monkeypatch, tmp_path):
    refusals, usual = [OSError(errno.EMSGSIZE, "Message too long")] * 3, socket.send_fds

    def send_fds(*args):
        if refusals:
            raise refusals.pop()
        return usual(*args)

    monkeypatch.setattr(socket, "send_fds", send_fds)
    (path := tmp_path / "payload").write_text("weights")
    ours, theirs = multiprocessing.Pipe()
    with ours, theirs, open(path) as file:
        ipc.send(ours, "start", [file.fileno()])
        message, [descriptor] = ipc.receive(theirs)
    with os.fdopen(descriptor) as received:
        assert (message, received.read(), refusals) == ("start", "weights", [])
