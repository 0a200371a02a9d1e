"""What the pickler knows of CPython's insides. tests/compat/test_python_pickling.py checks it."""

import abc
import copyreg
import pickle
from typing import Any

#: The pickler that is written in Python. Unlike the one in C, it calls its `save` method for every object.
PythonPickler: Any = pickle._Pickler
#: `new_object(cls, *args)` is `cls.__new__(cls, *args)`, for which pickle has an opcode.
new_object: Any = copyreg.__newobj__  # type: ignore[attr-defined]
#: What Python keeps in a class's dictionary for its own use, and makes again for a new class.
INTERNALS = {"__dict__", "__weakref__", "_abc_impl", "__annotate_func__", "__annotations_cache__", "__slotnames__"}
HEAP_TYPE, IMMUTABLE_TYPE = 1 << 9, 1 << 8


def is_being_imported(spec: object) -> bool:
    return getattr(spec, "_initializing", False)


def virtual_subclasses(cls: type) -> list[type]:
    """Returns the classes that were registered with an abstract base class."""
    references = abc._get_dump(cls)[0] if isinstance(cls, abc.ABCMeta) else ()  # type: ignore[attr-defined]
    return [subclass for reference in references if (subclass := reference())]


def enum_parts(member: Any) -> tuple[Any, str, object]:
    """Returns the type that a member's class mixes in, and its name and value, whatever properties the class has."""
    return type(member)._member_type_, member._name_, member._value_


def name_enum_member(member: object, name: str, value: object) -> None:
    vars(member).update(_name_=name, _value_=value)


def duplicate_handle(pid: int, handle: int) -> int:
    """On Windows: returns a handle of this process for what `handle` is in process `pid`."""
    api: Any = __import__("_winapi")
    source = api.OpenProcess(api.PROCESS_DUP_HANDLE, False, pid)
    try:
        return int(api.DuplicateHandle(source, handle, api.GetCurrentProcess(), 0, False, api.DUPLICATE_SAME_ACCESS))
    finally:
        api.CloseHandle(source)


def is_native(cls: type) -> bool:
    """Whether `cls` is written in C."""
    has_native_new = getattr(vars(cls).get("__new__"), "__self__", None) is cls
    # A `class` statement gives instances a dictionary or slots. SWIG's pointer type has no other sign of being C's.
    is_bare = not cls.__dictoffset__ and "__slots__" not in vars(cls)
    return has_native_new or is_bare or not cls.__flags__ & HEAP_TYPE or bool(cls.__flags__ & IMMUTABLE_TYPE)
