"""The special methods that a stand-in must pass on to its object, which is in another process or not yet built."""

import operator
from collections.abc import Callable
from typing import Any


def _method(name: str) -> Callable[..., Any]:
    return lambda obj, /, *args, **kwargs: getattr(obj, name)(*args, **kwargs)


def _reflected(operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda obj, other: operation(other, obj)


_ARITHMETIC = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_OPERATORS = ("getitem", "setitem", "delitem", "contains", "neg", "eq", "lt", "le", "gt", "ge", "index")

#: Python looks these up on the class, where `__getattr__` cannot supply them.
SPECIAL: dict[str, Callable[..., Any]] = {
    **{f"__{name}__": getattr(operator, f"__{name}__") for name in (*_ARITHMETIC, *_OPERATORS)},
    **{f"__r{name}__": _reflected(getattr(operator, f"__{name}__")) for name in _ARITHMETIC},
    **{f"__{builtin.__name__}__": builtin for builtin in (len, iter, next, reversed, bool, int, float, str)},
    "__call__": lambda obj, /, *args, **kwargs: obj(*args, **kwargs),
    "__enter__": _method("__enter__"),
    "__exit__": _method("__exit__"),
}
