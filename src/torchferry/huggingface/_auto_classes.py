"""transformers marks a class as it loads it with `trust_remote_code`. A worker imports the class without that mark."""

import functools
import sys

from torchferry._pickling import names, unpack_context
from torchferry._pickling.pack_context import Call

#: Without it, `save_pretrained` leaves the model's code out, and the checkpoint cannot be loaded.
_MARK = "_auto_class"

#: For a module's name and a class's, the name of the `Auto` class that it is registered for.
Marks = dict[tuple[str, str], str]


def marks() -> list[object]:
    found = {
        (module_name, name): vars(value)[_MARK]
        for module_name, module in names.user_modules().items()
        for name, value in list(vars(module).items())
        if issubclass(type(value), type) and isinstance(vars(value).get(_MARK), str)
    }
    return [Call(_arrive, found)] if found else []


def _arrive(marks: Marks) -> None:
    unpack_context.current().afterwards.append(functools.partial(_mark, marks))


def _mark(marks: Marks) -> None:
    """Only what the payload has imported: a worker should not run the code of a model that it was not sent."""
    for (module, name), auto_class in marks.items():
        if isinstance(cls := getattr(sys.modules.get(module), name, None), type):
            setattr(cls, _MARK, auto_class)
