"""Queues, pipes and managers whose messages cross through torchferry.

Each is the stock one, and wraps what it sends in an `Envelope`, which any receiver's `pickle.loads` opens. A stock
queue or pipe becomes one of these, at both ends, when it is handed to a worker: libraries such as
`ProcessPoolExecutor` make theirs without asking the context.
"""

from __future__ import annotations

import functools
import multiprocessing.connection
import multiprocessing.managers
import multiprocessing.queues
import multiprocessing.reduction
import sys
from typing import Any

from torchferry._diagnosis import CrossingError
from torchferry._pickling.pack_context import PackContext, Reduced, Refusal, Route
from torchferry._pickling.registry import adapter
from torchferry._transport import checked


class Envelope:
    __slots__ = ("content",)

    def __init__(self, content: Any) -> None:
        self.content = content

    def __reduce__(self) -> Reduced:
        return _reduce(self.content, {"message": self.content})


class _Batch(Envelope):
    """A loader worker's (number, batch). A queue only prints what it cannot send, and the loader would hang."""

    __slots__ = ()

    def __reduce__(self) -> Reduced:
        from torch._utils import ExceptionWrapper

        number, batch = self.content
        try:
            return _reduce(self.content, {"batch": batch})
        except CrossingError as error:
            failure = ExceptionWrapper((type(error), error.with_traceback(None), None), "in a DataLoader worker")
            return tuple, ([number, failure],)


def _reduce(content: object, roots: dict[str, object]) -> Reduced:
    payload = checked.pack(content, Route.MESSAGE, lambda: roots)
    payload.close()
    return checked.unpack, (payload.data,)


def _wrap(obj: object) -> object:
    return obj if type(obj) in (str, bytes, int, float, bool, type(None)) else Envelope(obj)


@functools.cache
def _carrying(stock: type) -> type:
    def put(self: Any, obj: object, *args: Any, **kwargs: Any) -> None:
        is_batch = sys._getframe(1).f_globals.get("__name__") == "torch.utils.data._utils.worker"
        super(cls, self).put(_Batch(obj) if is_batch else _wrap(obj), *args, **kwargs)

    def send(self: Any, obj: object) -> None:
        super(cls, self).send(_wrap(obj))

    def on_error(self: Any, error: Exception, obj: object) -> None:
        """An executor looks at the object to learn which future has failed."""
        super(cls, self)._on_queue_feeder_error(error, obj.content if isinstance(obj, Envelope) else obj)

    methods = {"put": put, "send": send, "_on_queue_feeder_error": on_error}
    members = {name: method for name, method in methods.items() if hasattr(stock, name)}
    cls: Any = type(stock.__name__, (stock,), members | {"__module__": __name__, "stock": stock})
    if theirs := _reducers().get(stock):  # so that a stock worker can be handed one too
        multiprocessing.reduction.register(cls, theirs)
    else:
        multiprocessing.reduction.register(cls, lambda queue: (_make_queue, (stock,), queue.__getstate__()))
    return cls  # type: ignore[no-any-return]


def _reducers() -> dict[type, Any]:
    return multiprocessing.reduction.ForkingPickler._extra_reducers  # type: ignore[attr-defined, no-any-return]


def carry(channel: Any) -> Any:
    """Switches a queue or a connection over, in place. A subclass with its own `put` must see the user's objects."""
    cls: Any = type(channel)
    sender = cls.put if hasattr(cls, "put") else cls.send
    if "stock" not in vars(cls) and sender.__module__.startswith("multiprocessing."):
        channel.__class__ = _carrying(cls)
    return channel


def _make_queue(stock: Any) -> object:
    return carry(stock.__new__(stock))


def _make_connection(make: Any, arguments: tuple[object, ...]) -> object:
    return carry(make(*arguments))


@adapter("multiprocessing.queues.Queue", "multiprocessing.queues.SimpleQueue", always=True)
def reduce_queue(queue: Any, ctx: PackContext) -> Reduced:
    if not ctx.route.starts:
        raise Refusal(
            "needs-descriptor",
            f"A multiprocessing queue is shared only as a worker starts, and cannot go {ctx.route.phrase}.",
            "pass it as an argument when the worker starts, or use a manager's queue",
        )
    ctx.keep(queue)
    ctx.on_commit(lambda: carry(queue))
    return _make_queue, (vars(type(queue)).get("stock", type(queue)),), queue.__getstate__()


@adapter("multiprocessing.connection.Connection", "multiprocessing.connection.PipeConnection")
def reduce_connection(connection: Any, ctx: PackContext) -> Reduced:
    if ctx.route is Route.BYTES:
        ctx.descriptor(connection.fileno())  # refuses
    ctx.on_commit(lambda: carry(connection))
    reduce = next(_reducers()[cls] for cls in type(connection).__mro__ if cls in _reducers())
    return _make_connection, reduce(connection)


class _Listener(multiprocessing.connection.Listener):
    def accept(self) -> Any:
        return carry(super().accept())


def _client(*args: Any, **kwargs: Any) -> Any:
    return carry(multiprocessing.connection.Client(*args, **kwargs))


class _Serializer(str):
    """The name under which managers find those two. A proxy takes it along, which makes a stock worker load them."""


_SERIALIZER = _Serializer("torchferry")
multiprocessing.managers.listener_client[_SERIALIZER] = _Listener, _client  # type: ignore[attr-defined]


class Factories:
    """The methods of a context that make channels."""

    def Pipe(self: Any, duplex: bool = True) -> Any:
        return tuple(map(carry, multiprocessing.connection.Pipe(duplex)))

    def Queue(self: Any, maxsize: int = 0) -> Any:
        return carry(multiprocessing.queues.Queue(maxsize, ctx=self))

    def JoinableQueue(self: Any, maxsize: int = 0) -> Any:
        return carry(multiprocessing.queues.JoinableQueue(maxsize, ctx=self))

    def SimpleQueue(self: Any) -> Any:
        queue: Any = multiprocessing.queues.SimpleQueue(ctx=self)
        carry(queue._writer)  # a pool sends its tasks straight through this
        return carry(queue)

    def Manager(self: Any) -> Any:
        manager = multiprocessing.managers.SyncManager(serializer=_SERIALIZER, ctx=self)
        manager.start()
        return manager
