"""What is read from C structures is right, and a structure that is not as expected is refused."""

import contextlib
import ctypes
import io
import mmap
import os
import sqlite3
import sys

import pytest

import torchferry
from torchferry._compat import raw_memory


def test_read_gives_mapped_memory_and_survives_the_rest():
    data = b"eight by"
    assert raw_memory.read(raw_memory.address_of(data), 8) == data
    assert raw_memory.read(8, 1) is None and raw_memory.read(-1, 1) is None


def test_address_of_takes_a_view_that_is_neither_writable_nor_dense():
    data = ctypes.create_string_buffer(8)
    assert raw_memory.address_of(memoryview(data).toreadonly()[2::2]) == ctypes.addressof(data) + 2


def test_fields_finds_what_an_object_points_to_in_order():
    first, second = [], {}
    assert list(map(id, raw_memory.fields(slice(first, 1, second), list, dict))) == [id(first), id(second)]


def test_descriptor_of_a_mapping(tmp_path):
    (path := tmp_path / "data").write_bytes(b"data")
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as mapping, mmap.mmap(-1, 1) as anonymous:
        assert os.path.samestat(os.fstat(raw_memory.descriptor_of(mapping)), path.stat())
        assert raw_memory.descriptor_of(anonymous) == -1


@pytest.mark.parametrize("newline", [None, "", "\n", "\r", "\r\n"])
def test_newline_and_unread_characters_of_a_text_file(newline):
    file = io.TextIOWrapper(io.BytesIO("äbcdefg".encode()), "utf-8", newline=newline)
    assert raw_memory.unread_characters(file) == 0
    file.read(3)
    assert (raw_memory.newline_of(file), raw_memory.unread_characters(file)) == (newline, 4)


@pytest.mark.parametrize("flags", [0, sqlite3.PARSE_DECLTYPES | sqlite3.PARSE_COLNAMES])
def test_detect_types_of_a_connection(flags):
    with contextlib.closing(sqlite3.connect(":memory:", detect_types=flags)) as connection:
        assert raw_memory.detect_types_of(connection) == flags


@pytest.mark.parametrize("times", [0, 2])
def test_a_field_that_is_missing_or_ambiguous_is_an_unknown_layout(times):
    value = object()
    probe = slice(*[value] * times, None)
    with pytest.raises(torchferry.Refusal, match=sys.version.split()[0]):
        raw_memory.field_offset(probe, ctypes.c_size_t, lambda word: word == id(value))


def test_another_interpreter_gets_a_refusal(monkeypatch):
    callback = ctypes.CFUNCTYPE(None)(print)
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        assert torchferry.explain([connection, callback]).ok
        monkeypatch.setattr(sys.implementation, "name", "otherpy")
        problems = torchferry.explain([connection, callback]).problems
    assert [problem.code for problem in problems] == ["unsupported"] * 2
    assert all(
        "does not know how otherpy 3." in problem.reason and "per_process" in problem.fix for problem in problems
    )
