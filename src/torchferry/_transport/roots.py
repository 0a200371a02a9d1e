"""The names that a user knows the parts of a payload by."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import Iterable, Mapping
from typing import Any


def argument_roots(
    fn: object, args: Iterable[object], kwargs: Mapping[str, object] | None = None, skip: int = 0
) -> dict[str, object]:
    """The arguments under `fn`'s parameter names, then `fn` under its own. The worker supplies the first `skip`."""
    positional, keywords = tuple(args), dict(kwargs or {})
    parameters = _parameters(fn)
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    starred = {p.kind: p.name for p in parameters}
    roots = dict(zip(names[skip:], positional, strict=False))
    if rest := positional[len(roots) :]:
        # Inside the function, what the worker supplied comes first in `*args` too.
        supplied = (None,) * max(0, skip - len(names))
        _add(roots, starred.get(inspect.Parameter.VAR_POSITIONAL, "args"), supplied + rest)
    for name in [p.name for p in parameters if p.name in keywords and p.kind is not p.VAR_KEYWORD]:
        _add(roots, name, keywords.pop(name))
    if keywords:
        _add(roots, starred.get(inspect.Parameter.VAR_KEYWORD, "kwargs"), keywords)

    function: Any = fn
    if type(function) is types.MethodType:
        _add(roots, "cls" if isinstance(function.__self__, type) else "self", function.__self__)
        function = function.__func__
    name = function.__name__ if issubclass(type(function), (types.FunctionType, type)) else ""
    _add(roots, name if name.isidentifier() else "fn", fn)
    return roots


def _add(roots: dict[str, object], name: str, value: object) -> None:
    while name in roots and roots[name] is not value:
        name += "_"
    roots[name] = value


def _parameters(fn: Any) -> list[inspect.Parameter]:
    torch = sys.modules.get("torch")
    if torch is not None and issubclass(type(fn), torch.nn.Module):  # whose `__call__` takes `*args`
        fn = functools.partial(type(fn).forward, fn)
    try:
        return list(inspect.signature(fn).parameters.values())
    except Exception:  # a builtin, or a callable whose `__getattr__` objects to being asked
        return []
