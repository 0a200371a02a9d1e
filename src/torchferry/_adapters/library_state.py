"""State that a library keeps for the whole process, and has its own way to read and to set.

Comparing a library's variables with a rank's does not reach state that a singleton, a Cython class or C holds. Where
the library can give that state out and take it back, a hook does so. Other packages add theirs as entry points.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

from torchferry import _context
from torchferry._adapters import trial
from torchferry._compat import import_hooks
from torchferry._pickling import registry
from torchferry._pickling.pack_context import Call, PackContext, Route
from torchferry._util.user_warnings import warn

#: Returns a function and the arguments with which a rank is to call it, or None if there is nothing to carry.
Hook = Callable[[], tuple[Callable[..., object], tuple[Any, ...]] | None]
#: By the module whose state they carry. One is asked only if the caller has imported that.
HOOKS: dict[str, Hook] = {}


def _offer(ctx: PackContext) -> list[object]:
    found: list[object] = []
    for module, hook in HOOKS.items() if ctx.route is Route.LAUNCH and not ctx.inherits_all else ():
        try:
            state = hook() if module in sys.modules else None
            problem = None if trial.crosses(state, ctx.route) else "A part of it cannot be sent."
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
        if problem:
            text = f"The ranks do not get the state of {module}, so set it inside the launched function. {problem}"
            ctx.on_commit(functools.partial(warn, text))
        elif state is not None:
            found.append(Call(_restore, module, *state))
    return found


registry.AMBIENT.append(_offer)


class _Waiting(dict[str, Callable[[], object]]):
    """For each module, how to call off the last restoring of its state."""


def _restore(module: str, function: Callable[..., object], args: tuple[object, ...]) -> None:
    """It waits for the import, so that a rank does not pay for a library that it never uses."""
    waiting = _context.process.state(_Waiting)
    waiting.get(module, bool)()
    waiting[module] = import_hooks.watch([module], lambda _: function(*args))


def _of_hydra() -> Any:
    """hydra's own launchers carry its singletons, with the running job's configuration and OmegaConf's resolvers."""
    singleton = sys.modules["hydra.core.singleton"].Singleton
    return singleton.set_state, (singleton.get_state(),)


def _of_spacy() -> Any:
    """`nlp.pipe` carries the extensions of documents, spans and tokens to its own workers in this way."""
    state = sys.modules[name := "spacy.tokens.underscore"].Underscore.get_state()
    return _set_spacy, (name, state)


def _set_spacy(module: str, state: tuple[dict[str, object], ...]) -> None:
    for own, given in zip(sys.modules[module].Underscore.get_state(), state, strict=True):
        own.update(given)


def _of_matplotlib() -> Any:
    """The backend is left out: the caller's may need its screen or its notebook."""
    settings = {name: value for name, value in dict.items(sys.modules["matplotlib"].rcParams) if name != "backend"}
    return _set_matplotlib, (settings,)


def _set_matplotlib(settings: dict[str, object]) -> None:
    """Sets only those that differ. matplotlib validates each one, which would take a millisecond in every call."""
    own = importlib.import_module("matplotlib").rcParams
    own.update({name: value for name, value in settings.items() if dict.get(own, name) != value})


def _of_csv() -> Any:
    csv = sys.modules["csv"]
    added = {name: csv.get_dialect(name) for name in set(csv.list_dialects()) - {"excel", "excel-tab", "unix"}}
    return (_set_csv, (added,)) if added else None


def _set_csv(dialects: dict[str, object]) -> None:
    for name, dialect in dialects.items():
        sys.modules["csv"].register_dialect(name, dialect)


HOOKS["hydra.core.singleton"] = _of_hydra
HOOKS["spacy.tokens.underscore"] = _of_spacy
HOOKS["matplotlib"] = _of_matplotlib
HOOKS["csv"] = _of_csv
