"""CPython's own tests of a pickler, against `dumps` and `loads`."""

import importlib
import io
import pickle
import pickletools
import unittest

import pytest

import torchferry
from torchferry._pickling.pack_context import PackContext, Route
from torchferry._pickling.pickler import Pickler

pickletester = importlib.import_module("test.pickletester")

#: The tests that torchferry fails on purpose, by the reason. docs/crossing.md says the same to users.
DIFFERENCES = {
    "There is one protocol, and no options or out-of-band buffers": (
        "bad_getattr buffer_callback_error buffers_error buffers_numpy compat_pickle float_format oob_buffers "
        "pickle_to_2x picklebuffer_error global_ext1 global_ext2 global_ext4"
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
        ends = [max(position for *_, position in pickletools.genops(file)) + 1 for _ in range(5)]
        stream = super().__new__(cls, payload[ends[3] : ends[4]])
        stream.payload = payload
        return stream


class Cases(pickletester.AbstractPickleTests, unittest.TestCase):
    __test__ = False
    #: How often the test has used torchferry. Some of CPython's tests return early, or loop over no protocol.
    uses = 0
    used_bare_pickler = False

    @property
    def pickler(self):
        """The pickler behind `dumps`, for the tests that subclass one or give it a file."""

        class Counted(Pickler):
            def __init__(pickler, file, protocol=None):
                self.uses, self.used_bare_pickler = self.uses + 1, True
                super().__init__(file, PackContext(Route.BYTES))

        return Counted

    def dumps(self, obj, protocol=None, **options):
        self.uses += 1
        return Stream(torchferry.dumps(obj))

    def loads(self, stream, **options):
        if self.used_bare_pickler and not isinstance(stream, Stream):
            return pickle.loads(stream)
        return torchferry.loads(stream.payload)


NAMES = unittest.defaultTestLoader.getTestCaseNames(Cases)


def outcome(case):
    """One of "skipped", "idle", "failed" and "passed", and what the test said."""
    result = case.run(unittest.TestResult())
    said = [text for _, text in result.skipped + result.errors + result.failures]
    return "skipped" if result.skipped else "idle" if not case.uses else "failed" if said else "passed", said


@pytest.mark.parametrize("name", NAMES)
def test_as_pickle_does(name, monkeypatch):
    monkeypatch.setattr(pickletester, "protocols", [5])
    found, said = outcome(Cases(name))
    assert found == ("failed" if name in REASONS else "passed"), said or REASONS.get(name)


def test_cpython_has_the_tests_that_are_counted_on():
    assert len(NAMES) > 100 and REASONS.keys() <= set(NAMES)


def test_a_test_that_did_not_run_is_no_pass():
    class Lazy(Cases):
        def skips(self):
            self.dumps(1)
            self.skipTest("not today")

        def returns_early(self):
            pass

    assert [outcome(Lazy(name))[0] for name in ("skips", "returns_early")] == ["skipped", "idle"]
