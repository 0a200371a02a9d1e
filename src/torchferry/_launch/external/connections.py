"""The connection between the coordinator and a rank.

Anyone on the network can reach the coordinator's port, and unpickling what they send would run their code. So both ends
first prove that they have the job's key, and then sign every message.

    rank -- greeting, nonce --> coordinator -- nonce --> rank -- proof --> coordinator -- proof or refusal --> rank
"""

import hmac
import itertools
import multiprocessing.connection
import os
import pickle
import socket
from typing import Any

from torchferry._sending import signing
from torchferry._workers import ipc

#: The seconds that a peer gets for each line of the greeting.
PATIENCE = 10.0
_GREETING, _REFUSAL = b"torchferry 1".ljust(signing.SIZE), b"another key".ljust(signing.SIZE)


class SignedConnection(multiprocessing.connection.Connection):
    """`send` and `recv` are signed. A message whose signature is wrong counts as the end of the connection."""

    def __init__(self, connected: socket.socket, nonces: bytes, *, is_coordinator: bool) -> None:
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connected.setblocking(True)
        super().__init__(connected.detach())
        ipc.private(self)
        # One end has the even numbers and the other the odd, so no message can be repeated or sent back.
        numbers = itertools.count(is_coordinator, 2), itertools.count(not is_coordinator, 2)
        self._sent, self._received = ((b"%b %d" % (nonces, number) for number in each) for each in numbers)

    def send(self, obj: Any) -> None:
        self.send_pickled(pickle.dumps(obj, pickle.HIGHEST_PROTOCOL))

    def send_pickled(self, data: bytes) -> None:
        self.send_bytes(signing.signed(next(self._sent), data))

    def recv(self) -> Any:
        return pickle.loads(self.recv_pickled())

    def recv_pickled(self) -> memoryview:
        try:
            return signing.verified(next(self._received), self.recv_bytes())
        except signing.SignatureError as error:
            raise ConnectionError(error) from None

    def own_address(self) -> str:
        """Returns the address of this end, which is one at which the other machine can reach this one."""
        with ipc.borrowed_socket(self.fileno()) as own:
            return str(own.getsockname()[0]).removeprefix("::ffff:")

    def end_after_silence(self, seconds: int) -> None:
        """Has the system probe an idle connection, and end it once the other machine has not answered for so long.

        The system answers for a process that is busy or stands at a breakpoint, which a heartbeat of ours could not.
        """
        probes = {"TCP_KEEPIDLE": seconds // 4, "TCP_KEEPALIVE": seconds // 4}  # the second is macOS's name
        probes |= {"TCP_KEEPINTVL": seconds // 4, "TCP_KEEPCNT": 3}
        with ipc.borrowed_socket(self.fileno()) as own:
            for name in probes.keys() & vars(socket).keys():
                own.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), probes[name])


def _read(peer: socket.socket) -> bytes:
    heard = b""
    while len(heard) < signing.SIZE:
        if not (more := peer.recv(signing.SIZE - len(heard))):
            raise ConnectionError("The peer has left in the middle of the greeting.")
        heard += more
    return heard


def admit(peer: socket.socket) -> SignedConnection:
    """The coordinator's side of the greeting. Raises `SignatureError` for another key, and `OSError` for a stranger."""
    peer.settimeout(PATIENCE)
    if _read(peer) != _GREETING:
        raise ConnectionError("The peer is not a rank.")
    nonces = _read(peer) + (own := os.urandom(signing.SIZE))
    peer.sendall(own)
    if not hmac.compare_digest(_read(peer), signing.signature(b"rank " + nonces)):
        peer.sendall(_REFUSAL)
        raise signing.SignatureError
    peer.sendall(signing.signature(b"coordinator " + nonces))
    return SignedConnection(peer, nonces, is_coordinator=True)


def greet(coordinator: socket.socket) -> SignedConnection:
    """The rank's side of the greeting. It raises the same exceptions as `admit`."""
    coordinator.sendall(_GREETING + (own := os.urandom(signing.SIZE)))
    nonces = own + _read(coordinator)
    coordinator.sendall(signing.signature(b"rank " + nonces))
    if (answer := _read(coordinator)) == _REFUSAL:
        raise signing.SignatureError
    if not hmac.compare_digest(answer, signing.signature(b"coordinator " + nonces)):
        raise ConnectionError("The peer is not the coordinator.")
    return SignedConnection(coordinator, nonces, is_coordinator=False)
