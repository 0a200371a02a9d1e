"""Every case of `stdlib_cases`, on every route."""

import contextlib

import pytest

import torchferry
from tests.adapters.stdlib_cases import CASES, NEED_DESCRIPTORS, Scene
from tests.support import cross, cross_twice

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def built(tmp_path, names):
    """The objects, their probes and the right answers, each by name."""
    with contextlib.ExitStack() as stack:
        objects, probes, right = {}, {}, {}
        for name in names:
            twin, probe = CASES[name](stack.enter_context(Scene(tmp_path / "twins" / name)))
            right[name] = probe(twin)
            objects[name], probes[name] = CASES[name](stack.enter_context(Scene(tmp_path / name)))
        yield objects, probes, right


def probe_all(held):
    objects, probes = held
    return {name: probes[name](obj) for name, obj in objects.items()}


@pytest.mark.parametrize("name", CASES)
def test_rank_gets_the_same_answer_and_the_parent_loses_nothing(name, tmp_path):
    with built(tmp_path, [name]) as (objects, probes, right):
        assert torchferry.explain(objects[name]).ok
        assert cross(objects[name], probes[name]) == right[name]
        assert probe_all((objects, probes)) == right


def test_as_bytes(tmp_path):
    with built(tmp_path, sorted(CASES.keys() - NEED_DESCRIPTORS)) as (objects, probes, right):
        assert probe_all((torchferry.loads(torchferry.dumps(objects)), probes)) == right


@pytest.mark.parametrize("name", sorted(NEED_DESCRIPTORS - {"spooled_file_in_memory"}))
def test_bytes_refuse_what_needs_a_descriptor(name, tmp_path):
    with built(tmp_path, [name]) as (objects, probes, right):
        with pytest.raises(torchferry.CrossingError) as caught:
            torchferry.dumps(objects)
        assert {problem.code for problem in caught.value.report.problems} <= {"needs-descriptor", "file-changed"}
        assert probe_all((objects, probes)) == right


def test_crossing_twice(tmp_path, start):
    with built(tmp_path, CASES) as (objects, probes, right):
        assert cross_twice((objects, probes), probe_all) == right
        assert probe_all((objects, probes)) == right


def test_coming_back(tmp_path):
    with built(tmp_path, CASES) as (objects, probes, right):
        assert probe_all((cross(objects, lambda objects: objects), probes)) == right
