"""The private parts of ctypes are as torchferry expects."""

import ctypes

import pytest

from torchferry._compat import ctypes_objects


def test_the_base_classes():
    assert issubclass(ctypes.POINTER(ctypes.c_int), ctypes_objects.Pointer)
    assert issubclass(ctypes.CFUNCTYPE(None), ctypes_objects.Function)
    assert all(issubclass(cls, ctypes_objects.Data) for cls in (ctypes.c_int, ctypes.Structure, ctypes_objects.Pointer))


@pytest.mark.parametrize(
    "cls",
    [
        ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_double),
        ctypes.CFUNCTYPE(None, use_errno=True),
        ctypes.PYFUNCTYPE(ctypes.py_object),
    ],
)
def test_a_function_type_is_made_again(cls):
    made = ctypes_objects.function_type(cls._restype_, cls._argtypes_, cls._flags_)
    assert (made._restype_, made._argtypes_, made._flags_) == (cls._restype_, cls._argtypes_, cls._flags_)


def test_a_library_and_its_functions():
    library = ctypes.CDLL(None, use_errno=True)
    assert set(vars(library)) == set(ctypes_objects.LIBRARY_INTERNALS)
    assert ctypes_objects.library_arguments(library) == (None, {"use_errno": True, "use_last_error": False})
    assert ctypes_objects.is_attribute_of(library.abs, library)
    assert not ctypes_objects.is_attribute_of(ctypes.CDLL(None).abs, library)


def test_what_an_object_owns_and_keeps_alive():
    text, memory = b"text", bytearray(4)
    view = ctypes.c_int.from_buffer(memory)
    assert ctypes_objects.owns_memory(ctypes.c_int()) and not ctypes_objects.owns_memory(view)
    assert any(kept is text for kept in ctypes_objects.kept_by(ctypes.pointer(ctypes.c_char_p(text))))
    assert any(kept is memory for kept in ctypes_objects.kept_by(view))
