"""The drop-ins' rule for a value that a worker also makes itself, by importing its module or running the script.

Under plain `spawn` the worker keeps its own. It still does, unless the parent has changed the value since and the
worker's code only reads it. That makes it a setting, and the parent's value is sent.
"""

import functools
import sys
import types
import weakref
from collections.abc import Iterable

from torchferry import _context
from torchferry._compat import bytecode
from torchferry._devices import rng
from torchferry._graph import digest, ownership, search, variables
from torchferry._graph.variables import Variable
from torchferry._state.inference import effects, sources
from torchferry._state.inference.effects import Effects
from torchferry._state.main_script import Script


class _KnownEffects:
    """Reading source takes milliseconds, and a loader starts its workers again in each epoch."""

    def __init__(self) -> None:
        self.of_functions: weakref.WeakKeyDictionary[types.FunctionType, Effects] = weakref.WeakKeyDictionary()
        self.of_parent: tuple[object, Effects] | None = None
        #: Where the main thread was at the last start of a worker.
        self.running: list[tuple[types.CodeType, dict[str, object]]] = []
        #: What the names that the script rebinds stood for then. They are held weakly: `del model` must free it.
        self.at_start: dict[str, weakref.ref[object] | tuple[object]] = {}


def _known() -> _KnownEffects:
    return _context.process.state(_KnownEffects)


def note_start(script: Script | None) -> None:
    """Remembers what the tasks that are later sent to this worker depend on."""
    known, main = _known(), vars(sys.modules["__main__"])
    known.running, known.at_start = _running(), {}
    for name in script.top_level & script.rebound & main.keys() if script else ():
        try:
            known.at_start[name] = weakref.ref(main[name])
        except TypeError:
            known.at_start[name] = (main[name],)


def at_start(variable: Variable) -> Variable:
    """`variable` as it was bound when the last worker started, if that value still exists."""
    kept = _known().at_start.get(variable.name) if variable.holder is vars(sys.modules["__main__"]) else None
    if isinstance(kept, tuple):
        return variable._replace(value=kept[0])
    return variable if kept is None or (value := kept()) is None else variable._replace(value=value)


def _running() -> list[tuple[types.CodeType, dict[str, object]]]:
    return [(frame.f_code, frame.f_globals) for frame in sources.user_frames()]


class Settings:
    """Judges the variables of one payload."""

    def __init__(self, script: Script | None, *, starting: bool) -> None:
        self._script, self._starting = script, starting
        self._of_workers = Effects()

    def add_worker_code(self, functions: Iterable[types.FunctionType]) -> None:
        known = _known().of_functions
        for function in functions:
            if function not in known:
                known[function] = effects.of_function(function)
            self._of_workers.add(known[function])

    def is_workers_own(self, variable: Variable) -> bool:
        """Whether it is a total, a cache or a generator, of which each worker must keep its own."""
        if self._of_workers.rebinds(variable.key):
            return True
        if not _is_data(variable.value):
            return False
        made = sources.top_level(variable.module)
        is_missing = not made.binds(variable.qualname) and not _of_import(variable.module).rebinds(variable.key)
        if is_missing or made.literals.get(variable.qualname, ...) is None:
            return False  # the worker has nothing, or only a placeholder
        return id(variable.value) in self._of_workers.changed or _advances(variable.value)

    def was_changed(self, variable: Variable) -> bool:
        """Whether the parent has changed it since the top level made it."""
        made, name, value = sources.top_level(variable.module), variable.qualname, variable.value
        if name in made.literals and not _touches(_of_import(variable.module), variable):
            return digest.of(value) != digest.of(made.literals[name])
        # Its top level may give another value in each process, as `os.getpid()` does, so a difference proves nothing.
        if variable.key in self.of_parent.rebound or (_is_data(value) and id(value) in self.of_parent.changed):
            return True
        # The parent may have changed it. That is not enough to replace a value that each process makes for itself.
        if _touches(self.of_parent, variable):
            return name not in made.volatile
        is_new = not made.binds(name) and not _touches(_of_import(variable.module), variable)
        return is_new and type(value) not in variables.METHODS  # a decorator such as `dataclass` adds methods

    @functools.cached_property
    def of_parent(self) -> Effects:
        """What the guarded block, the notebook's cells and the functions that are running may have changed."""
        known, main = _known(), vars(sys.modules["__main__"])
        running, cells = _running() if self._starting else known.running, sources.cells()
        # The effects name values by their ids, so they hold only while the globals keep those values.
        bound = [list(map(id, vars(module).values())) for module in ownership.user_modules().values()]
        case = [code for code, _ in running], len(cells), list(map(id, main.values())), bound
        if known.of_parent is None or known.of_parent[0] != case:
            found = Effects()
            for file in [*cells, str(main.get("__file__", "<string>"))]:
                tree = sources.parse(sources.text_of(file))
                found.add(effects.of_statements(sources.guarded(tree) if self._script else tree.body, main))
            for code, values in running:
                found.add(effects.of_code(code, values))
            known.of_parent = case, found
        return known.of_parent[1]


@functools.cache
def _of_import(module: str) -> Effects:
    return effects.of_statements(sources.top_level(module).statements, vars(sys.modules[module]), binds=False)


def _is_data(value: object) -> bool:
    return not (variables.is_constant(value) or isinstance(value, variables.CODE))


def _touches(done: Effects, variable: Variable) -> bool:
    is_reached = id(variable.value) in done.changed or id(variable.value) in done.handed_over
    return done.rebinds(variable.key) or (is_reached and _is_data(variable.value))


def _advances(value: object) -> bool:
    """Whether using it changes it, because it holds an iterator, a random generator or a closure that counts."""

    def may_advance(cls: type) -> bool:
        return cls is types.FunctionType or rng.makes_generators(cls) or hasattr(cls, "__next__")

    found = search.find(value, may_advance)
    return any(type(each) is not types.FunctionType or bytecode.writes_closure(each.__code__) for each in found)
