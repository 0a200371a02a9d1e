"""Finds the globals that a top level computes from the rank, such as `SEED = 42 + int(os.environ["RANK"])`.

A rank gets the caller's globals, but the caller's `SEED` would give every rank the same seed. Names do not show which
globals those are: `LORA["RANK"]` is not the rank, and `from torchferry import rank as me` is. So a rank *observes* on
which lines the top level really asks for the rank, and `rank_flow` follows the answer through the later statements.

A fork of the caller runs no top level, and so would keep the caller's value. The caller could observe nothing, since
its top level has run already. It therefore *suspects* each statement that looks as if it may ask, and does not fork if
the launch reaches such a value. A wrong suspicion only costs the slower start, which then observes.
"""

import ast
import functools
import inspect
import itertools
import logging
import re
import sys
import types
from collections.abc import Iterable
from typing import Any

from torchferry import _context
from torchferry._devices import rng
from torchferry._graph import code_refs, edges, ownership, variables
from torchferry._state import main_script
from torchferry._state.inference import effects, rank_flow, settings, sources
from torchferry._util import objects, user_warnings

VARIABLES = frozenset({"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"})
_ASKING = (_context.rank, _context.local_rank, _context.world_size, _context.device)
#: How libraries name the functions that tell the rank, and the attributes that hold it.
_FUNCTION = re.compile(r"(.*_)?(rank|world_size|main_process)|device")
_ATTRIBUTE = re.compile(r"(local|global)_rank|world_size|(local_)?process_index|num_processes|is_(local_)?main_process")
_LOOKUP = re.compile(r"""(os\.)?(environ\[|environ\.get\(|getenv\()['"](LOCAL_)?RANK['"]""")
_CLASSES = ("Accelerator", "PartialState")
#: A source without any of these words cannot ask by itself.
_HINT = re.compile(r"(?i:rank)|WORLD_SIZE|world_size|process_index|_process|torchferry|Accelerator|PartialState")
#: The names under which a library may keep what it read as it was imported.
_KEPT_AS = frozenset({form for name in VARIABLES for each in (name, name.lower()) for form in (each, f"_{each}")})

#: How objects name their rank and the number of ranks, with the values that those have outside a launch.
_OF_ONE_PROCESS = {"rank": (0, -1), "local_rank": (0, -1), "world_size": (1,), "num_replicas": (1,)}


def can_stay(value: object) -> bool:
    """Whether a rank may keep its own value of this kind. A model that was moved to the rank's device must not stay."""
    if isinstance(value, variables.CODE):
        return not isinstance(value, types.ModuleType)
    is_plain = variables.is_value(type(value)) or (type(value) is not dict and variables.is_plain(value))
    return is_plain or rng.is_generator(value)


# In a rank


class _Observed(rank_flow.Flows):
    def __init__(self) -> None:
        #: By module, by whether they are inside a function, and by line: where the expressions that have asked end.
        #: Python 3.10 does not tell that, and gives None.
        self.asking: dict[tuple[str, bool, int], set[tuple[int, int] | None]] = {}

    def asks(self, module: str, node: Any, is_inside: bool, *, is_part: bool = False) -> bool:
        values = objects.namespace(sys.modules.get(module))
        if any(key in VARIABLES and _is_environment(values.get(name)) for name, key in rank_flow.globals_read(node)):
            return True
        lines = {each.lineno for each in ast.walk(node) if isinstance(each, ast.expr)}
        ends = {end for line in lines for end in self.asking.get((module, is_inside, line), ())}
        if not is_part:
            return bool(ends)
        first, last = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
        return any(end is None or first < end <= last for end in ends)


def _is_environment(value: Any) -> bool:
    """Whether it is a copy of `os.environ`, in which no lookup can be observed."""
    return type(value) is dict and all(type(value.get(name)) is str for name in VARIABLES)


def note_question(frames: Iterable[types.FrameType]) -> None:
    """Records that these frames, of a top level and of the user's code that it has called, are asking for the rank."""
    (observed := _context.process.state(_Observed)).clear()
    for frame in frames:
        is_inside = bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)
        place = variables.Variable(frame.f_globals, "", None).module, is_inside, frame.f_lineno
        at = getattr(inspect.getframeinfo(frame, context=0), "positions", None)
        end = (at.end_lineno, at.end_col_offset) if at and at.end_col_offset else None
        observed.asking.setdefault(place, set()).add(end)


def _observed(module: str) -> rank_flow.Flow | None:
    """Returns None if no top level has asked. Most never do, and their source is then not read."""
    observed = _context.process.state(_Observed)
    return observed[module] if observed.asking or _copies_environment(module) else None


@functools.cache
def _copies_environment(module: str) -> bool:
    return any(map(_is_environment, list(objects.namespace(sys.modules.get(module)).values())))


def depends_on_rank(module: str, line: int) -> bool:
    return (flow := _observed(module)) is not None and line in flow.lines


def own_parts(module: str, qualname: str) -> list[list[str]]:
    """Returns what this rank has computed from its rank in a variable, and the caller has not assigned since.

    Each part is given by the keys that lead to it. Without any, it is the whole variable.
    """
    flow, parent = _observed(module), _context.process.parent
    if flow is None or parent is None:
        return []
    own = (path for path in flow.below(qualname) if flow.value_at(path) is not rank_flow.MISSING)
    own = (path for path in own if parent.ask(_context.process.ancestors[0], _is_left_to_ranks, (module, path)))
    return [path.removeprefix(qualname).split(".")[1:] for path in own]


# In the caller


def _is_left_to_ranks(module: str, path: str) -> bool:
    script, (name, *keys) = main_script.current(starting=False), path.split(".")
    values = objects.namespace(sys.modules.get(module))
    if module == "__main__" and (script is None or name in script.rebound_by_script):
        return False
    done, root = settings.Settings(script, starting=True).of_parent, values.get(name, rank_flow.MISSING)
    places, value, shown = {(id(values), name)}, root, f"{module}.{path}".removeprefix("__main__.")
    for key in keys:
        places |= {(id(value), key), (id(root), key)}
        value = rank_flow.find(value, [key])
    if value is rank_flow.MISSING or places & done.rebound:
        return False
    if not can_stay(value):
        _warn_if_it_holds_a_rank(shown, value)
        return False
    # After `CONFIG.update(...)` or `parse_args(namespace=args)`, any entry may be the caller's choice.
    may_be_set = (id(root), effects.ANY_NAME) in done.rebound or id(root) in done.handed_over
    if keys and may_be_set and not isinstance(root, variables.CODE) and not _is_of_one_process(keys[-1], value):
        user_warnings.warn(
            f"`{shown}` is computed from the rank on import, but the caller may have set it since, so every rank gets "
            "the caller's value. If each is to have its own, compute it inside the launched function."
        )
        return False
    logging.getLogger("torchferry").debug("Each rank computes its own %s.%s.", module, path)
    return True


def _is_of_one_process(name: str, value: object) -> bool:
    return type(value) is int and value in _OF_ONE_PROCESS.get(name.lower(), ())


def _warn_if_it_holds_a_rank(path: str, value: object) -> None:
    """What a constructor has derived from the rank is unknown, so no part of its object can be left to the ranks."""
    for part in variables.nearest(value):
        stored = dict(dict.items(part)) if isinstance(part, dict) else objects.attributes(part)
        is_renewed = objects.package_of(type(part)) in ("accelerate", "transformers", "torchferry")
        for name in () if is_renewed or isinstance(part, variables.CODE) else _OF_ONE_PROCESS:
            if _is_of_one_process(name, stored.get(name)):
                return user_warnings.warn(
                    f"`{path}` is made from the rank on import, but every rank gets the caller's object, in which "
                    f"`{name}` is {stored[name]}. Make it inside the launched function."
                )


class _Suspected(rank_flow.Flows):
    def asks(self, module: str, node: Any, is_inside: bool, *, is_part: bool = False) -> bool:
        values = objects.namespace(sys.modules.get(module))
        return any(_looks_like_asking(each, values) for each in ast.walk(node))


def _looks_like_asking(node: ast.AST, values: dict[str, Any]) -> bool:
    if isinstance(node, ast.Name):
        return any(values.get(node.id) is each for each in _ASKING)
    if isinstance(node, ast.Attribute):
        return bool(_ATTRIBUTE.fullmatch(node.attr))
    if isinstance(node, ast.Call):
        name = sources.last_name(node.func)
        return name in _CLASSES or (not node.args and bool(_FUNCTION.fullmatch(name)))
    return isinstance(node, ast.Constant) and node.value in VARIABLES


class _LookedUp(rank_flow.Flows):
    """Counts only a plain lookup in `os.environ`, which is sure to have given the caller's value."""

    def asks(self, module: str, node: Any, is_inside: bool, *, is_part: bool = False) -> bool:
        lookups = (each for each in sources.same_scope([node]) if isinstance(each, (ast.Call, ast.Subscript)))
        return module == "__main__" and any(_LOOKUP.match(ast.unparse(each)) for each in lookups)


def warn_of_unguarded_script() -> None:
    """Without a guard no rank runs the script's top level, so none can compute its own value."""
    file = ownership.source_file(sys.modules["__main__"])
    if file is None or main_script.current(starting=False) or not _LOOKUP.search(sources.text_of(file)):
        return
    flow, nodes = _context.process.state(_LookedUp)["__main__"], ast.walk(sources.parse(sources.text_of(file)))
    read = {name for node in nodes if isinstance(node, sources.Function) for name, _ in rank_flow.globals_read(node)}
    if paths := [path for name in sorted(read) for path in flow.below(name) if can_stay(flow.value_at(path))]:
        user_warnings.warn(
            f"`{paths[0]}` is computed from the rank at the top level, and every rank gets the caller's value. "
            'Compute it inside the launched function, or launch under `if __name__ == "__main__":`.'
        )


def may_be_asked_by(function: types.FunctionType) -> bool:
    """Whether the function's result may depend on the rank, so that a rank must not get what the caller has cached."""
    flow = _context.process.state(_Suspected)[variables.Variable(function.__globals__, "", None).module]
    found = sources.definitions(function.__code__, sources.text_of(function.__code__.co_filename))
    return any(flow.depends(each, set()) for each in found) or bool(VARIABLES & code_refs.words(function.__code__))


def first_suspect(reached: Iterable[Any] | None) -> str | None:
    """Names a variable whose value a fork would have wrong.

    Args:
        reached: The functions and classes that the ranks can run. None stands for all, as later calls may bring any.
    """
    modules = [*ownership.user_modules(), *(["__main__"] if main_script.current(starting=False) else [])]
    suspected = _context.process.state(_Suspected)
    modules = _may_depend(modules)
    if changed := [name for module in modules for name in suspected[module].environment]:
        return f"os.environ[{min(changed)!r}]"
    candidates = {(module, path) for module in modules for path in suspected[module].derived}
    if candidates and reached is not None:
        used = {(each.module, each.qualname) for code in reached for each in _variables_of(code)}
        candidates = {(module, path) for module, path in candidates if not used.isdisjoint(holders(module, path))}
    found = (f"{module}.{name}" for module, name in sorted(candidates) if _is_left_to_ranks(module, name))
    return next(found, "").removeprefix("__main__.") or _in_libraries(len(sys.modules))


def holders(module: str, path: str) -> list[tuple[str, str]]:
    """Returns the variables that a path may lie in: a global, a class attribute, or the path itself."""
    return [(module, each) for each in itertools.accumulate(path.split("."), "{}.{}".format)]


def _may_depend(modules: list[str]) -> list[str]:
    """Returns the modules that may ask, or that name a value of one that does. Parsing all would take seconds."""
    suspected = _context.process.state(_Suspected)
    unread = {module: _words(str(ownership.source_file(sys.modules[module]))) for module in modules}
    found = latest = [module for module, (has_hint, _) in unread.items() if has_hint]
    while latest:
        unread = {module: words for module, words in unread.items() if module not in latest}
        carriers = set().union(*(suspected[module].carriers for module in latest if module != "__main__"))
        carriers |= {"*"} if carriers else set()
        latest = [module for module, (_, words) in unread.items() if not words.isdisjoint(carriers)]
        found = found + latest
    return found


@functools.lru_cache(4096)
def _words(file: str) -> tuple[bool, frozenset[str]]:
    """Returns whether the file may ask for the rank by itself, and its words, with "*" if it imports all names."""
    text = sources.text_of(file)
    return bool(_HINT.search(text)), frozenset(re.findall(r"\w+|(?<=import )\*", text))


def _variables_of(code: Any) -> list[variables.Variable]:
    if not ownership.is_user_code(code):
        return []
    if isinstance(code, type):
        return variables.of_class(code) + variables.of_fields(code)
    used = [variables.Variable(values, name, None) for values, name in edges.globals_of(code).values()]
    return used + variables.of_function(code)


@functools.lru_cache(1)
def _in_libraries(module_count: int) -> str | None:
    """A library may read the rank as it is imported, as ultralytics does. Only a new import gives it the rank's.

    The answer holds for as long as the number of loaded modules stays the same.
    """
    for name, module in sys.modules.copy().items():
        values = objects.namespace(module)
        kept = [key for key in _KEPT_AS if key in values and type(values[key]) in objects.SCALARS]
        if kept and not ownership.is_users(name):
            (flow := rank_flow.Flow(name, _Suspected())).read()
            if derived := flow.derived.intersection(kept):
                return f"{name}.{min(derived)}"
    return None
