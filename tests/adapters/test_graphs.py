"""Random graphs of live objects, with cycles and sharing, have the same shape and values on the far side."""

import collections
import concurrent.futures
import contextvars
import functools
import gc
import gzip
import io
import mmap
import multiprocessing
import queue
import random
import struct
import threading
import types
import weakref
import zipfile

import numpy as np
import pytest
import torch

import torchferry
from tests.adapters.stdlib_cases import DATA, LINES, Scene
from tests.support import cross, cross_twice

pytestmark = pytest.mark.usefixtures("fork_and_template")


class Node:
    def method(self):
        pass


class Slots:
    __slots__ = ("__weakref__", "link")


class Local(threading.local):
    pass


def finished(value):
    future = concurrent.futures.Future()
    future.set_result(value)
    return future


class Graph:
    """Each new object is built from older ones. Then links are added in any direction, which makes the cycles."""

    def __init__(self, seed, scene, shared):
        self.random, self.scene, self.shared = random.Random(seed), scene, shared
        self.objects = [Node(), {}, threading.Lock(), bytearray(DATA[:32]), torch.arange(12.0)]
        for _ in range(self.random.randint(5, 40)):
            self.objects.append(self.random.choice([self.holder, self.holder, self.derived, self.resource])())
        for _ in range(2 * len(self.objects)):
            self.link(self.any(), self.any())
        # Only some are roots, so that the pickler comes upon the rest from any side, weak references included.
        self.roots = self.random.sample(self.objects, self.random.randint(1, 10))

    def any(self, *kinds):
        return self.random.choice([obj for obj in self.objects if not kinds or type(obj) in kinds])

    def holder(self):
        kinds = [Node, Slots, Local, dict, list, collections.OrderedDict, queue.Queue, queue.SimpleQueue]
        kinds += [weakref.WeakSet, weakref.WeakKeyDictionary, weakref.WeakValueDictionary, threading.Event]
        return self.random.choice(kinds)()

    def derived(self):
        other, node, mapping = self.any(), self.any(Node), self.any(dict, collections.OrderedDict)
        start = self.random.randrange(4)
        return self.random.choice(
            [
                *(mapping.keys, mapping.values, mapping.items, lambda: types.MappingProxyType(mapping)),
                *(lambda: weakref.ref(node, id), lambda: weakref.WeakMethod(node.method), lambda: finished(other)),
                *(lambda: (other, node), lambda: lambda: other, lambda: functools.partial(print, other)),
                lambda: threading.Condition(self.any(type(threading.Lock()))),
                lambda: threading.Thread(target=print, args=[other]),
                lambda: memoryview(self.any(bytearray))[start::2],
                lambda: self.any(torch.Tensor)[start:],
            ]
        )()

    def resource(self):
        scene, number = self.scene, self.random.randrange(1, 3000)

        def part_read(name, *args, **options):
            file = scene.open(scene.folder / name, *args, **options)
            for _ in range(number % 40):
                next(file)
            return file

        def mapped():
            return scene.enter_context(mmap.mmap(part_read("data", "rb").fileno(), number, access=mmap.ACCESS_READ))

        makers = [threading.Lock, threading.RLock, lambda: threading.Semaphore(number), mapped]
        makers += [lambda: struct.Struct(f"{number}s"), lambda: contextvars.ContextVar("name", default=number)]
        makers += [lambda: part_read("data", "rb"), lambda: part_read("text", encoding="utf-8")]
        makers += [lambda: part_read("text.gz", opener=gzip.open), lambda: part_read("a.zip", opener=open_member)]
        makers += [lambda: np.memmap(scene.folder / "data", "u1", "r")[number::997]]
        makers += [lambda: multiprocessing.Value("i", number)] * self.shared
        return self.random.choice(makers)()

    def link(self, holder, target):
        key, kind = f"link{self.random.randrange(3)}", type(holder)
        if kind in (Node, Local, threading.Event, io.TextIOWrapper, io.BufferedReader, gzip.GzipFile, torch.Tensor):
            setattr(holder, key, target)
        elif kind is Slots:
            holder.link = target
        elif kind in (dict, collections.OrderedDict):
            holder[key] = target
        elif kind is list:
            holder.append(target)
        elif kind in (queue.Queue, queue.SimpleQueue):
            holder.put(target)
        elif kind is weakref.WeakSet and not holder:  # with two, the order would differ
            holder.add(self.any(Node, Slots))
        elif kind is weakref.WeakKeyDictionary:
            holder[self.any(Node, Slots)] = target
        elif kind is weakref.WeakValueDictionary:
            holder[key] = self.any(Node, Slots)


def open_member(path):
    with zipfile.ZipFile(path) as archive:
        return archive.open("text")


def look_into(obj):
    """The plain values of an object, and the objects that it leads to. It uses the object up."""
    match obj:
        case list() | tuple() | weakref.WeakSet():
            return None, list(obj)
        case dict() | types.MappingProxyType() | weakref.WeakValueDictionary():
            return list(obj), list(obj.values())
        case weakref.WeakKeyDictionary():
            return None, [*obj, *obj.values()]
        case collections.abc.MappingView():
            return len(obj), gc.get_referents(obj)
        case weakref.WeakMethod():
            return obj().__name__, [obj().__self__]
        case weakref.ref():
            return None, [obj()]
        case Slots():
            return None, [obj.link] if hasattr(obj, "link") else []
        case queue.Queue() | queue.SimpleQueue():
            return None, [obj.get() for _ in range(obj.qsize())]
        case types.FunctionType():
            return None, [obj()]
        case functools.partial():
            return None, list(obj.args)
        case concurrent.futures.Future():
            return None, [obj.result(0)]
        case threading.Condition():
            return None, [obj.acquire.__self__]
        case threading.Thread():
            return obj.name, obj._args
        case threading.Semaphore():
            return obj._value, []
        case memoryview():
            return obj.tolist(), [obj.obj]
        case torch.Tensor():
            return (obj.tolist(), obj.storage_offset()), [obj.untyped_storage()]
        case np.memmap():
            return (obj.tolist(), obj.filename.name), []
        case io.IOBase():
            return obj.readline(), []
        case mmap.mmap() | bytearray():
            return bytes(obj), []
        case struct.Struct():
            return obj.format, []
        case contextvars.ContextVar():
            return obj.get(), []
    return getattr(obj, "value", None), []


def describe(roots):
    """For each object, in the order of a walk: its type, its values and the numbers of the objects that it leads to."""
    gc.collect(1)
    found, numbers, rows = [roots], {id(roots): 0}, []
    for obj in found:
        values, parts = look_into(obj)
        links = {name: value for name, value in getattr(obj, "__dict__", {}).items() if name.startswith("link")}
        parts = [*parts, *links.values()]
        for part in parts:
            if numbers.setdefault(id(part), len(found)) == len(found):
                found.append(part)
        rows.append((type(obj).__name__, values, list(links), [numbers[id(part)] for part in parts]))
    return rows


def describe_all(graphs):
    return [describe(roots) for roots in graphs]


@pytest.fixture
def scene(tmp_path):
    with Scene(tmp_path) as scene:
        scene.file(DATA, "data"), scene.file(LINES.encode(), "text"), scene.file(gzip.compress(DATA), "text.gz")
        with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("text", LINES)
        yield scene


ROUTES = {
    "bytes": lambda graphs: describe_all(torchferry.loads(torchferry.dumps(graphs))),
    "rank": lambda graphs: cross(graphs, describe_all),
    "loader": lambda graphs: cross_twice(graphs, describe_all),
    "result": lambda graphs: describe_all(cross(graphs, lambda graphs: graphs)),
}


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("first_seed", range(0, 100, 25))
def test_random_graphs_keep_their_identities_and_values(scene, route, first_seed):
    graphs = [Graph(seed, scene, shared=route != "bytes") for seed in range(first_seed, first_seed + 25)]
    roots = [graph.roots for graph in graphs]
    there = ROUTES[route](roots)
    # The originals are read second, so whatever the crossing had used up would be missed.
    assert there == describe_all(roots)
    assert sum(map(len, there)) > 200
