"""A hook on a few operators, such as `matmul`, that costs all the others nothing.

A dispatch mode or a function mode would send every operator through Python, the optimizer's and the loader's too. So
the hook is a kernel for a dispatch key of its own, which a thread switches on and all other operators fall through.
torch has no spare key for libraries. This one is above autocast and autograd, and only torch's C++ tests use it.
"""

import atexit
import functools
import operator
import os
from collections.abc import Callable, Iterable
from typing import Any

import torch

from torchferry._compat import dispatch

_C: Any = torch._C
_ops: Any = torch._ops
_NAME = "TESTING_ONLY_GenericMode"
_KEY = _C._dispatch_key_parse(_NAME)
#: torch removes the kernels once their libraries are dropped.
_LIBRARIES: list[torch.library.Library] = []

#: Returns a context in which this thread's operators pass the hook by.
paused: Callable[[], Any] = functools.partial(_C._ExcludeDispatchKeyGuard, _C.DispatchKeySet(_KEY))
#: `set_paused(True)` does the same until it is undone, in a fifth of the time.
set_paused: Callable[[bool], None] = functools.partial(_C._dispatch_tls_set_dispatch_key_excluded, _KEY)


def install(names: Iterable[str], hook: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> None:
    """Has these overloads, such as "mm.default", return `hook(kernel, args, kwargs)`. The hook runs `paused`."""

    @dispatch.never_compile
    def kernel(usual: Any, /, *args: Any, **kwargs: Any) -> Any:
        with paused():
            return hook(usual, args, kwargs)

    _LIBRARIES.extend((others := torch.library.Library("_", "IMPL"), hooked := torch.library.Library("aten", "IMPL")))
    others.fallback(torch.library.fallthrough_kernel, _NAME)
    for name in names:
        overload = operator.attrgetter(name)(torch.ops.aten)
        hooked.impl(overload, functools.partial(kernel, dispatch.native_call(overload)), _NAME)
    # Operators such as `torch.cond` are dispatched in Python, which has its own lists of the keys that fall through.
    _ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(_KEY)
    for each in _ops._higher_order_ops.values():
        each.fallthrough(_KEY)
    # torch drops its libraries at exit. With the key on and no fallthrough, every later operator would raise.
    atexit.register(switch, is_on=False)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=functools.partial(switch, is_on=False))


def switch(*, is_on: bool) -> None:
    """Switches the hook on or off, for this thread."""
    _C._dispatch_tls_set_dispatch_key_included(_KEY, is_on and bool(_LIBRARIES))


def is_called_by_python() -> bool:
    """Whether the operator is the program's own, and not one that a kernel or a transform such as `vmap` calls.

    Those run below autograd. So does everything in inference mode, where it cannot be told.
    """
    is_below_autograd = _C._dispatch_tls_is_dispatch_key_excluded(_C.DispatchKey.AutogradFunctionality)
    return not (is_below_autograd or dispatch.is_transforming())
