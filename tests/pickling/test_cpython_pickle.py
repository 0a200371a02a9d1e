"""CPython's own tests of a pickler, against `dumps` and `loads`."""

import importlib
import io
import pickletools
import unittest

import pytest

import torchferry

pickletester = importlib.import_module("test.pickletester")

#: The tests that torchferry fails on purpose, by the reason. docs/crossing.md says the same to users.
DIFFERENCES = {
    "There is one protocol, and no options or out-of-band buffers": (
        "bad_getattr buffer_callback_error buffers_error buffers_numpy compat_pickle float_format oob_buffers "
        "pickle_to_2x picklebuffer_error framed_write_sizes_with_delayed_writer global_ext1 global_ext2 global_ext4"
    ),
    "The bytes are a payload, whose pickle cannot be edited or loaded alone": "optional_frames proto",
    "Local functions and method descriptors cross": "local_lookup_error py_methods",
    "A weak proxy arrives as a proxy": "newobj_proxies",
    "Every failure is a CrossingError": "c_methods evil_class_mutating_dict newobj_not_class",
}
REASONS = {f"test_{name}": reason for reason, names in DIFFERENCES.items() for name in names.split()}


class Stream(bytes):
    """The object's own pickle, whose opcodes many tests read. `loads` is given the whole payload."""

    def __new__(cls, payload):
        file = io.BytesIO(payload)
        file.readline()
        ends = [max(position for *_, position in pickletools.genops(file)) + 1 for _ in range(3)]
        stream = super().__new__(cls, payload[ends[1] : ends[2]])
        stream.payload = payload
        return stream


class Cases(pickletester.AbstractPickleTests, unittest.TestCase):
    __test__ = False

    def dumps(self, obj, protocol=None, **options):
        return Stream(torchferry.dumps(obj))

    def loads(self, stream, **options):
        return torchferry.loads(stream.payload)


@pytest.mark.parametrize("name", unittest.defaultTestLoader.getTestCaseNames(Cases))
def test_as_pickle_does(name, monkeypatch):
    monkeypatch.setattr(pickletester, "protocols", [5])
    result = Cases(name).run(unittest.TestResult())
    failures = [text for _, text in result.errors + result.failures]
    assert bool(failures) == (name in REASONS), REASONS.get(name) or failures[0]
