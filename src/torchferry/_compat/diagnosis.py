"""What the diagnosis knows of the insides of torch and multiprocessing. tests/compat/test_diagnosis.py checks it."""

import sys
from typing import Any

#: The dictionaries in which a torch module keeps what its `__getattr__` finds.
MODULE_TABLES = (SUBMODULES := "_modules", "_parameters", "_buffers")
#: The attribute of a tensor that holds what `register_hook` was given.
HOOKS = "_backward_hooks"


def has_hooks(tensor: Any) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def is_fork_only(obj: Any) -> bool:
    """Whether `obj` is a lock or a semaphore of the fork context, which has no name to open it by."""
    is_lock = issubclass(type(obj), getattr(sys.modules.get("multiprocessing.synchronize"), "SemLock", ()))
    return is_lock and obj._semlock.name is None and sys.platform != "win32"
