"""What a subclass of `TrainingArguments` derives from the number of ranks, as trl's batch of generations is.

`__post_init__` cannot just run again: it takes what it has filled in for what the user gave. So it runs on two spare
objects that have the constructor's inputs, once in the caller and once in the rank. Where the two differ, and the real
object still has the caller's value, it gets the rank's.
"""

import contextlib
import copy
import dataclasses
import itertools
import logging
import re
import sys
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

from torchferry import _context
from torchferry._compat import bytecode, transformers
from torchferry._graph import code_refs, digest
from torchferry._state.inference import sources
from torchferry._util import objects
from torchferry._util.user_warnings import warn

#: The attributes and functions that tell code which of how many ranks it runs in.
RANK_WORDS = frozenset(
    {"world_size", "num_processes", "process_index", "local_process_index", "get_rank", "get_world_size"}
    | {"is_main_process", "is_local_main_process", "is_world_process_zero", "is_local_process_zero", "should_save"}
    | {"parallel_mode", "device_specific", "RANK", "LOCAL_RANK", "WORLD_SIZE"}
)
#: Without a record, every choice among so many fields is tried.
_MOST_FIELDS = 7
_ABSENT: Any = object()


class _Constructions(dict[int, dict[str, Any]]):
    """What the constructor of each living `TrainingArguments` was given, by its id."""


class _ChangedFields(dict[int, set[str]]):
    """By the id of a `TrainingArguments`: the fields that have another value in this rank than in the caller."""


def changed_fields(arguments: Any) -> set[str]:
    return _context.process.state(_ChangedFields).get(id(arguments), set())


def record_inputs(cls: Any) -> None:
    """Has each new `TrainingArguments` record what its constructor is given. A dataclass keeps no trace of that."""

    def new(subclass: Any, /, *args: object, **kwargs: object) -> object:
        arguments, records = object.__new__(subclass), _context.process.state(_Constructions)
        if (args or kwargs) and _own_post_inits(subclass):  # `copy` and `pickle` pass nothing
            names = (field.name for field in dataclasses.fields(subclass) if field.init and not field.kw_only)
            records[id(arguments)] = _copied(dict(zip(names, args, strict=False)) | kwargs)
            weakref.finalize(arguments, records.pop, id(arguments), None)
        return arguments

    if "__new__" not in vars(cls):
        new.__wrapped__ = cls.__init__  # type: ignore[attr-defined]
        cls.__new__ = staticmethod(new)


def take_over(module: Any, patch: object) -> None:
    """An unedited script never imports `torchferry.huggingface`, which would otherwise start the recording."""
    record_inputs(module.TrainingArguments)


@dataclasses.dataclass
class Derivation:
    """How `__post_init__` went in the caller."""

    inputs: dict[str, Any]
    #: The digest of each attribute that `__post_init__` made of those inputs.
    outputs: dict[str, int | None]
    #: The attributes that the user has changed since, or that it does not make the same each time.
    kept: set[str]

    @classmethod
    def of(cls, arguments: Any) -> "Derivation | None":
        if not (post_inits := _own_post_inits(type(arguments))):
            return None
        dependent = [code for code in post_inits if RANK_WORDS & code_refs.words(code)]
        written = set().union(*map(bytecode.attributes_written, dependent))
        now = _digests(arguments)
        given = _context.process.state(_Constructions).get(id(arguments))
        found = _attempt(arguments, _defaults(arguments) | given, now) if given else None
        found = found or _search(arguments, written, now)
        if found is None and dependent:
            warn(
                f"This {type(arguments).__name__} depends on the number of ranks, and its __post_init__ cannot be "
                "run again, so it keeps the values for one process. Import torchferry.huggingface before you make "
                "it, or make it inside a function for torchferry.launch."
            )
        return found

    def repeat(self, arguments: Any) -> None:
        """In a rank, whose device and process group `arguments` has. Raises what the constructor would."""
        again = _run(arguments, self.inputs, quiet=arguments.process_index > 0)
        changed = {name for name, digest in _digests(again).items() if digest != self.outputs.get(name)} - self.kept
        vars(arguments).update({name: vars(again)[name] for name in changed})
        _context.process.state(_ChangedFields)[id(arguments)] = changed


def _own_post_inits(cls: type) -> list[Any]:
    """Returns the code of the subclasses' `__post_init__` methods. transformers' own derive nothing from the ranks."""
    bases = (base for base in cls.__mro__ if not base.__module__.startswith("transformers."))
    return [code for base in bases if (code := getattr(vars(base).get("__post_init__"), "__code__", None))]


def _copied(values: dict[str, Any]) -> dict[str, Any]:
    return {name: copy.copy(value) if type(value) in (dict, list, set) else value for name, value in values.items()}


def _defaults(arguments: Any) -> dict[str, Any]:
    return {
        field.name: field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        for field in dataclasses.fields(arguments)
        if not (field.default is field.default_factory is dataclasses.MISSING)
    }


def _digests(arguments: Any) -> dict[str, int | None]:
    ignored = {*transformers.DEVICE_ATTRIBUTES, "accelerator_config"}
    return {name: digest.of(value) for name, value in vars(arguments).items() if name not in ignored}


def _run(arguments: Any, inputs: dict[str, Any], *, quiet: bool) -> Any:
    spare = objects.blank(arguments)
    devices = {name: value for name, value in vars(arguments).items() if name in transformers.DEVICE_ATTRIBUTES}
    vars(spare).update(_copied(inputs) | devices)  # or it would set accelerate up anew
    with warnings.catch_warnings(), contextlib.ExitStack() as undo:
        warnings.simplefilter("ignore")  # the caller has had them
        if quiet:
            undo.callback(logging.disable, logging.root.manager.disable)
            logging.disable()
        spare.__post_init__()
    return spare


def _attempt(arguments: Any, inputs: dict[str, Any], now: dict[str, int | None]) -> Derivation | None:
    try:
        outputs = _digests(_run(arguments, inputs, quiet=True))
    except Exception:
        return None
    return Derivation(inputs, outputs, {name for name, digest in now.items() if outputs.get(name, _ABSENT) != digest})


def _search(arguments: Any, written: set[str], now: dict[str, int | None]) -> Derivation | None:
    """Finds the fewest inputs that explain the values of an object that was made before torchferry could record it.

    Taking its present values for the inputs does not work: trl's GRPO would then train on half of the prompts.
    """
    defaults, values = _defaults(arguments), vars(arguments)
    fields = {field.name: values[field.name] for field in dataclasses.fields(arguments) if field.name in values}
    doubtful = [name for name in sorted(written & defaults.keys()) if digest.of(defaults[name]) != now[name]]

    def attempts(count: int) -> Iterator[tuple[tuple[str, ...], Derivation]]:
        for given in itertools.combinations(doubtful[:_MOST_FIELDS], count):
            unset = {name: defaults[name] for name in doubtful[:_MOST_FIELDS] if name not in given}
            if (found := _attempt(arguments, fields | unset, now)) and not found.kept & written:
                yield given, found

    best = next(filter(None, (dict(attempts(count)) for count in range(len(doubtful) + 1))), {})
    named = [given for given in best if all(map(_is_in_program, given))]
    if len(best) > 1 and len(named) != 1:
        choices = " or ".join(sorted(set().union(*best) - set(doubtful).intersection(*best)))
        warn(
            f"This {type(arguments).__name__} does not show whether you set {choices}, which matters on several "
            "ranks. Import torchferry.huggingface before you make it."
        )
    return best[(named or list(best))[0]] if best else None


def _is_in_program(name: str) -> bool:
    files = [*(frame.f_code.co_filename for frame in sources.user_frames()), *sources.cells()]
    return any(re.search(rf"""\b{name}["']?\s*[=:][^=]""", text) for text in map(sources.text_of, files)) or any(
        argument.startswith(f"--{name}") for argument in sys.argv
    )
