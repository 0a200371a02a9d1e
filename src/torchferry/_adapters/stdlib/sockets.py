"""Sockets. Ranks can share one that takes whole messages or whole connections, but not a stream."""

import os
import socket

from torchferry._adapters._parts import initialized, note, state_of, with_state
from torchferry._compat import stdlib_objects
from torchferry._pickling.pack_context import PackContext, Reduced, Refusal, Route
from torchferry._pickling.registry import adapter

_CONNECT_THERE = (
    "connect in the worker, for example with `torchferry.per_process(factory)`, "
    "or leave its owner behind with `torchferry.proxy(obj)`"
)


@adapter("socket.socket", "_socket.socket")
def reduce_socket(sock: socket.socket, ctx: PackContext) -> Reduced:
    state = state_of(sock, stdlib_objects.SOCKET_INTERNALS)
    base = socket.socket if isinstance(sock, socket.socket) else socket.SocketType
    arguments, timeout = (base, sock.family, sock.type, sock.proto), (base.settimeout, sock.gettimeout())
    if sock.fileno() < 0:
        return with_state(sock, state, initialized, *arguments, then=[(base.close,)])
    # A drop-in has one receiver, to which `multiprocessing` hands any socket as it is.
    if ctx.route is Route.MESSAGE or (ctx.route is Route.PROCESS and os.name == "nt"):
        return stdlib_objects.reduce_socket(sock)
    ctx.keep(sock)
    if ctx.route is not Route.PROCESS and _is_unused(sock):
        note(ctx, sock, "renewed", "Each process gets a new socket, with the same timeout and no other options.")
        return with_state(sock, state, initialized, *arguments, then=[timeout])
    if os.name == "nt" or not (ctx.route in (Route.PROCESS, Route.RESULT) or _can_be_shared(sock)):
        raise Refusal(
            "connection",
            "It is one end of a stream. Processes that shared it would mix up their requests and replies.",
            _CONNECT_THERE,
        )
    note(ctx, sock, "shared", "All processes use the same socket. What comes in goes to whichever asks first.")
    return with_state(sock, state, initialized, *arguments, ctx.descriptor(sock.fileno()), then=[timeout])


def _is_unused(sock: socket.socket) -> bool:
    """Whether the socket is neither connected nor bound."""
    try:
        sock.getpeername()
    except OSError:
        address = sock.getsockname()
        return not (address[1] if isinstance(address, tuple) else address)
    return False


def _can_be_shared(sock: socket.socket) -> bool:
    return sock.type == socket.SOCK_DGRAM or bool(sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))


@adapter("ssl.SSLSocket", "ssl.SSLObject", always=True)
def refuse_encrypted(sock: object, ctx: PackContext) -> Reduced:
    raise Refusal("connection", "The state of an encrypted connection cannot be copied or shared.", _CONNECT_THERE)


@adapter("_io.BufferedRWPair")
def refuse_two_way_file(file: object, ctx: PackContext) -> Reduced:
    raise Refusal("connection", "It reads from and writes to a stream, which cannot be shared.", _CONNECT_THERE)


@adapter("selectors.BaseSelector", "select.epoll", "select.poll", "select.kqueue")
def refuse_selector(selector: object, ctx: PackContext) -> Reduced:
    raise Refusal("connection", "It watches the descriptors of this process.", _CONNECT_THERE)
