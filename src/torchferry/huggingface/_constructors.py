"""What the constructor of a trainer's subclass derives from the rank, as trl's seed for each device is.

The whole constructor cannot run again: its arguments are gone, and it may load models and tokenize a dataset. So a
rank repeats just the statements that depend on the rank, where those only compute a value or seed the generators.
Any other such attribute is named in a warning.
"""

import ast
import contextlib
import functools
import inspect
import types
import weakref
from collections.abc import Iterator, Set
from typing import Any, NamedTuple

import torch

from torchferry import _context
from torchferry._devices import rng
from torchferry._graph import code_refs, digest
from torchferry._launch.integrations import warn_caller
from torchferry._state.inference import sources
from torchferry.huggingface._arguments import RANK_WORDS, changed_fields

_SEEDING = frozenset({"set_seed", "seed", "manual_seed", "manual_seed_all", "seed_everything"})
#: Calling a function with one of these names changes nothing, so a rank may repeat it.
_PURE = {*RANK_WORDS, "int", "float", "bool", "str", "len", "min", "max", "abs", "round", "range", "divmod"}
_PURE |= {"list", "tuple", "dict", "set", "deque", "defaultdict", "ceil", "floor", "sqrt", "format", "join", "Path"}
_PURE |= {"get", "getenv", "is_initialized", "is_available", "rank", "local_rank"}


class _Statement(NamedTuple):
    node: ast.stmt
    #: The attribute of the trainer that it assigns, if any.
    attribute: str | None
    words: Set[str]
    is_seeding: bool
    is_repeatable: bool


class UnseededTrainers(weakref.WeakSet[Any]):
    """The trainers that were built for one process, and have yet to run in this rank."""


def unchanged_attributes(trainer: Any) -> dict[str, bool]:
    """Returns, for each attribute that a rank could make again, whether it is still as the constructor left it.

    It runs in the caller. A value that the user has set since must not be replaced in the ranks.
    """
    now = vars(trainer).get
    return {
        name: value is now(name) or digest.of(value) == digest.of(now(name)) for name, value in _run(trainer).items()
    }


def repeat(trainer: Any, unchanged: dict[str, bool]) -> None:
    """Remakes the attributes that depend on the rank. The trainer's arguments and accelerator must be the rank's."""
    fields = changed_fields(trainer.args)
    dependent = {each.attribute for each in _dependent(trainer, RANK_WORDS | fields) if each.attribute}
    values = _run(trainer) if dependent else {}
    vars(trainer).update({name: values[name] for name in dependent & values.keys() if unchanged.get(name)})
    _context.process.state(UnseededTrainers).add(trainer)
    stale = [name for name in sorted(dependent - values.keys()) if vars(trainer).get(name) is not None]
    if stale and trainer.args.world_size > 1 and trainer.args.process_index == 0:
        warn_caller(
            f"The constructor of {type(trainer).__name__} made `{'`, `'.join(stale)}` for one process, and a rank "
            "cannot make that again. Build the trainer inside a function for torchferry.launch."
        )


def seed_by_rank(trainer: Any) -> None:
    """Gives the rank its own seed before a trainer's first run there, if the constructor would have."""
    unseeded = _context.process.state(UnseededTrainers)
    if trainer not in unseeded:
        return
    unseeded.discard(trainer)
    if (rank := trainer.args.process_index) and any(each.is_seeding for each in _dependent(trainer, RANK_WORDS)):
        seed = torch.initial_seed()
        if torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(seed).get_state()):
            _run(trainer, seeds=True)
        # The caller has drawn numbers since it was seeded. Repeating that seed would make a second run draw them again.
        if torch.initial_seed() == seed:
            rng.seed_by_rank(rank)


def _dependent(trainer: Any, words: Set[str]) -> Iterator[_Statement]:
    """Yields the constructors' statements that read one of these words, or a value that was made from one."""
    derived = set(words)
    for constructor in _constructors(type(trainer)):
        variables: set[str] = set()
        for statement in _statements(constructor.__code__):
            if statement.words & (derived | variables):
                derived |= {statement.attribute} if statement.attribute and statement.is_repeatable else set()
                variables |= {f"<{each.id}>" for each in _targets(statement.node) if isinstance(each, ast.Name)}
                yield statement


def _run(trainer: Any, *, seeds: bool = False) -> dict[str, Any]:
    """Repeats the constructors' harmless statements on a copy, and returns the attributes that it could make."""

    class Overlay:
        """Stands for `self` in the statements. It reads the trainer's attributes, and keeps what is assigned."""

        def __getattr__(self, name: str) -> Any:
            return getattr(trainer, name)

    spare = Overlay()
    for constructor in _constructors(type(trainer)):
        code = constructor.__code__
        variables = constructor.__globals__ | code_refs.cell_values(constructor)
        variables = {name: value for name, value in variables.items() if name not in code.co_varnames}
        variables |= {code.co_varnames[0]: spare, "args": trainer.args}
        for statement in _statements(constructor.__code__):
            names = [each.id for each in _targets(statement.node) if isinstance(each, ast.Name) and each.id != "args"]
            is_wanted = seeds if statement.is_seeding else names or statement.attribute not in (None, "args")
            if is_wanted and statement.is_repeatable:
                with contextlib.suppress(Exception):  # it needs an argument of the constructor
                    exec(compile(ast.Module([statement.node], []), code.co_filename, "exec"), variables)
                    continue
            vars(spare).pop(statement.attribute or "", None)
            for name in names:
                variables.pop(name, None)
    return vars(spare)


def _constructors(cls: type) -> list[types.FunctionType]:
    """Returns the subclasses' constructors, a base's first. What transformers' own did is redone by `_trainers`."""
    own = (vars(base).get("__init__") for base in cls.__mro__[::-1] if not base.__module__.startswith("transformers."))
    return [each for each in map(inspect.unwrap, filter(None, own)) if type(each) is types.FunctionType]


def _targets(node: ast.stmt) -> list[ast.expr]:
    if isinstance(node, (ast.AugAssign, ast.AnnAssign)):
        return [node.target]
    return node.targets if isinstance(node, ast.Assign) else []


@functools.lru_cache(64)
def _statements(code: types.CodeType) -> list[_Statement]:
    found = []
    for definition in sources.definitions(code, sources.text_of(code.co_filename)):
        body: Any = definition.body
        for node in sources.same_scope(body):
            if not isinstance(node, (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr)) or node.value is None:
                continue
            parts, targets = list(ast.walk(node.value)), _targets(node)
            words = {each.attr for each in parts if isinstance(each, ast.Attribute)}
            words |= {f"<{each.id}>" for each in parts if isinstance(each, ast.Name)}
            words |= {each.arg for each in parts if isinstance(each, ast.keyword) and each.arg == "device_specific"}
            words |= {each.value for each in parts if isinstance(each, ast.Constant) and each.value in RANK_WORDS}
            calls = {ast.unparse(each.func).rpartition(".")[2] for each in parts if isinstance(each, ast.Call)}
            owner, _, name = ast.unparse(targets[0]).partition(".") if len(targets) == 1 else ("", "", "")
            attribute = name if owner == code.co_varnames[0] and name.isidentifier() else None
            is_seeding = not targets and bool(calls & _SEEDING)
            is_simple = is_seeding or bool(attribute) or all(isinstance(each, ast.Name) for each in targets)
            # A statement under an `if` or in a loop may never have run, so it is not repeated. Nor is `+=`, which would
            # change a list that the real trainer holds too.
            is_repeatable = is_simple and node in body and not isinstance(node, ast.AugAssign)
            is_repeatable &= calls <= _PURE | (_SEEDING if is_seeding else set())
            found.append(_Statement(node, attribute, words | calls, is_seeding, is_repeatable))
    return found
