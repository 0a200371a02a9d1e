"""Queues, pipes and managers whose messages cross through torchferry.

Each is the standard one, and wraps what it sends in an `Envelope`, which any receiver's `pickle.loads` opens. A
standard queue or pipe becomes one of these, at both ends, when it is handed to a worker: libraries such as
`ProcessPoolExecutor` make theirs without asking the context.
"""

import multiprocessing.connection
import multiprocessing.managers
import multiprocessing.queues
import multiprocessing.reduction
import platform
from typing import Any

from torchferry._compat import processes
from torchferry._diagnosis import CrossingError
from torchferry._pickling.pack_context import Call, PackContext, Reduced, Refusal, Route
from torchferry._pickling.registry import adapter
from torchferry._sending import checked
from torchferry._util import objects


class Envelope:
    """Holds a message. A channel's own pickler then calls `__reduce__`, which packs it through torchferry."""

    def __init__(self, content: Any, is_batch: bool) -> None:
        #: A batch is the pair (number, batch) that a loader's worker sends.
        self.content, self.is_batch = content, is_batch

    def __reduce__(self) -> Reduced:
        roots = {"batch": self.content[1]} if self.is_batch else {"message": self.content}
        try:
            return checked.unpack, (checked.pack_bytes(self.content, Route.MESSAGE, lambda: roots),)
        except CrossingError as error:
            if self.is_batch:  # a queue only prints what it cannot send, and the loader would hang
                return tuple, ([self.content[0], processes.loader_failure(error)],)
            raise


def _wrap(obj: object, is_batch: bool) -> object:
    return obj if type(obj) in objects.SCALARS else Envelope(obj, is_batch)


@objects.cached_by_class
def _converted_class(base: Any) -> Any:
    """Returns the class that `convert` gives an instance of `base`.

    A class with its own `put` or `send` is left as it is, since that method expects the user's objects.
    """
    sender = base.put if hasattr(base, "put") else base.send
    if not sender.__module__.startswith("multiprocessing."):
        return base
    try:
        cls = processes.wrapping_subclass(base, _wrap, lambda obj: obj.content if isinstance(obj, Envelope) else obj)
    except NotImplementedError as error:
        raise Refusal(
            "unsupported",
            f"torchferry cannot send through the {base.__name__} of Python {platform.python_version()}: {error}.",
            "upgrade torchferry, or start these workers with multiprocessing alone",
        ) from None
    cls.__module__, cls.standard_class = __name__, base
    # This lets a worker that plain `multiprocessing` starts be handed one too.
    theirs = processes.REDUCERS.get(base)
    multiprocessing.reduction.register(cls, theirs or (lambda queue: (_make_queue, (base,), queue.__getstate__())))
    return cls


def convert(channel: Any) -> Any:
    """Has a queue or a connection send through torchferry from now on, by changing its class."""
    if (cls := _converted_class(type(channel))) is not type(channel):
        channel.__class__ = cls
    return channel


def _convert_on_commit(channel: Any, ctx: PackContext) -> None:
    _converted_class(type(channel))  # a refusal must come during the packing, which can still give it a path
    ctx.on_commit(lambda: convert(channel))


def _make_queue(base: Any) -> object:
    return convert(base.__new__(base))


@adapter("multiprocessing.queues.Queue", "multiprocessing.queues.SimpleQueue", always=True)
def reduce_queue(queue: Any, ctx: PackContext) -> Reduced:
    if not ctx.route.starts:
        raise Refusal(
            "needs-descriptor",
            f"A multiprocessing queue is shared only as a worker starts, and cannot go {ctx.route.phrase}.",
            "pass it as an argument when the worker starts, or use a manager's queue",
        )
    ctx.keep(queue)
    _convert_on_commit(queue, ctx)
    return _make_queue, (vars(type(queue)).get("standard_class", type(queue)),), queue.__getstate__()


@adapter("multiprocessing.connection.Connection", "multiprocessing.connection.PipeConnection")
def reduce_connection(connection: Any, ctx: PackContext) -> Reduced:
    if ctx.route is Route.BYTES:
        ctx.descriptor(connection.fileno())  # raises the refusal, since bytes cannot carry a descriptor
    _convert_on_commit(connection, ctx)
    reduce = next(processes.REDUCERS[cls] for cls in type(connection).__mro__ if cls in processes.REDUCERS)
    make, arguments = reduce(connection)
    return convert, (Call(make, *arguments),)


class _ManagerListener(multiprocessing.connection.Listener):
    def accept(self) -> Any:
        return convert(super().accept())


def _manager_client(*args: Any, **kwargs: Any) -> Any:
    return convert(multiprocessing.connection.Client(*args, **kwargs))


class _SerializerName(str):
    """The name under which managers look up the listener and the client above.

    A proxy is pickled with this name. Its class makes any receiver import this module, which registers the name.
    """


_SERIALIZER = _SerializerName("torchferry")
multiprocessing.managers.listener_client[_SERIALIZER] = _ManagerListener, _manager_client  # type: ignore[attr-defined]


class ChannelFactories:
    """The methods of a context that make channels."""

    def Pipe(self: Any, duplex: bool = True) -> Any:
        return tuple(map(convert, multiprocessing.connection.Pipe(duplex)))

    def Queue(self: Any, maxsize: int = 0) -> Any:
        return convert(multiprocessing.queues.Queue(maxsize, ctx=self))

    def JoinableQueue(self: Any, maxsize: int = 0) -> Any:
        return convert(multiprocessing.queues.JoinableQueue(maxsize, ctx=self))

    def SimpleQueue(self: Any) -> Any:
        queue: Any = multiprocessing.queues.SimpleQueue(ctx=self)
        convert(processes.writer_of(queue))
        return convert(queue)

    def Manager(self: Any) -> Any:
        manager = multiprocessing.managers.SyncManager(serializer=_SERIALIZER, ctx=self)
        manager.start()
        return manager
