# ruff: noqa: SIM115
"""Used objects of the standard library, each with a probe.

The right answer is what the probe gives for a twin that never crossed.
"""

import array
import asyncio
import bz2
import codecs
import collections
import concurrent.futures
import contextlib
import contextvars
import csv
import dbm.dumb
import functools
import gzip
import io
import itertools
import json
import lzma
import mmap
import multiprocessing.pool
import os
import queue
import random
import re
import shelve
import socket
import struct
import subprocess
import sys
import tarfile
import tempfile
import threading
import types
import weakref
import zipfile

Holder = types.SimpleNamespace
CASES = {}
#: Those that hold a file without a name, or a position shared with the sender, and so cannot go as bytes.
NEED_DESCRIPTORS = set()

DATA = random.Random(0).randbytes(100_000)
LINES = "".join(f"{number} één 日本 🚀\r\n" for number in range(3000))


class Scene(contextlib.ExitStack):
    """A folder, and whatever must be closed when the test ends."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def file(self, data=DATA, name="file"):
        (self.folder / name).write_bytes(data)
        return self.folder / name

    def open(self, *args, opener=open, **kwargs):
        return self.enter_context(opener(*args, **kwargs))


def case(build=None, *, descriptors=False, **variants):
    """Adds `build(scene)`, which returns the object and its probe; or one case for each list of further arguments."""
    if build is None:
        return functools.partial(case, descriptors=descriptors, **variants)
    for suffix, args in (variants or {"": ()}).items():
        name = f"{build.__name__}_{suffix}".rstrip("_")
        CASES[name] = lambda scene, args=args: build(scene, *args)
        if descriptors:
            NEED_DESCRIPTORS.add(name)
    return build


class Thing:
    def __init__(self, value=0):
        self.value = value

    def get(self):
        return self.value


# Views


@case(dict=[dict], ordered=[collections.OrderedDict], counter=[collections.Counter])
def dict_views(scene, cls):
    mapping = cls(a=1, b=2)
    if cls is collections.OrderedDict:
        mapping.move_to_end("a")
    views = mapping.keys(), mapping.values(), mapping.items(), types.MappingProxyType(mapping)

    def probe(held):
        held.mapping["c"] = 3
        return [(type(view).__name__, list(view)) for view in held.views]

    return Holder(views=views, mapping=mapping), probe


@case
def view_inside_its_dict(scene):
    mapping = {}
    mapping["own"] = mapping.values()
    return mapping["own"], lambda view: next(iter(view)) is view


@case
def class_dictionary(scene):
    return vars(Thing), lambda proxy: proxy == vars(Thing)


@case
def memory_views(scene):
    data, numbers = bytearray(range(48)), array.array("i", range(8))
    whole = memoryview(data)
    views = [whole, whole[5:9], whole[40:3:-4], whole[4:4], whole.toreadonly()[1:], whole[8:].cast("h", (5, 4))[::-2]]
    views += [whole[4:8].cast("i", ()), memoryview(numbers)[2::3], memoryview(b"abcdef")[2:]]

    def probe(held):
        held.data.reverse()
        held.numbers[2] = -1
        return [(view.tolist(), view.format, view.readonly) for view in held.views]

    return Holder(views=views, data=data, numbers=numbers), probe


@case
def view_of_bytes_io(scene):
    file = io.BytesIO(b"abcdef")

    def probe(held):
        held.view[0] = ord("X")
        return held.file.getvalue()

    return Holder(view=file.getbuffer()[2:], file=file), probe


# Weak references


@case
def weak_references(scene):
    thing = Thing(3)
    thing.own = weakref.ref(thing)
    held = Holder(ref=weakref.ref(thing), proxy=weakref.proxy(thing), method=weakref.WeakMethod(thing.get), thing=thing)

    def probe(held):
        held.thing.value = 4
        return (
            held.ref() is held.thing is held.thing.own(),
            held.proxy.value,
            held.method()(),
            type(held.proxy).__name__,
        )

    return held, probe


@case
def weak_references_to_what_is_not_sent(scene):
    thing = Thing(5)
    scene.callback(lambda: thing)
    held = weakref.ref(thing), weakref.proxy(thing), weakref.WeakSet([thing]), weakref.proxy(Thing)
    return held, lambda held: (held[0]().value, held[1].value, held[0]() in held[2], held[3](6).value)


@case
def dead_weak_references(scene):
    def probe(held):
        try:
            return held[2].value
        except ReferenceError:
            return held[0](), held[1]()

    return (weakref.ref(Thing()), weakref.WeakMethod(Thing().get), weakref.proxy(Thing())), probe


@case
def weak_containers(scene):
    class Cache(weakref.WeakValueDictionary):
        def __init__(self, label):
            super().__init__()
            self.label = label

    one, two, cache = Thing(1), Thing(2), Cache("rows")
    cache.update(one=one, two=two, gone=Thing())
    one.cache = cache
    held = Holder(
        cache=cache, keys=weakref.WeakKeyDictionary({one: "a"}), set=weakref.WeakSet([two]), things=[one, two]
    )

    def probe(held):
        one, two = held.things
        return held.cache.label, sorted(held.cache), one.cache["two"] is two, held.keys[one], list(held.set) == [two]

    return held, probe


# Other values


@case
def compiled_formats(scene):
    class Record(struct.Struct):
        def __init__(self, format):
            super().__init__(format)
            self.label = "record"

    decoder = json.JSONDecoder(object_hook=sorted)
    held = struct.Struct("<hf"), Record(">I"), decoder, functools.cmp_to_key(lambda a, b: b - a)

    def probe(held):
        plain, record, decoder, key = held
        return plain.pack(1, 2), record.size, record.label, decoder.decode('{"b":1,"a":2}'), sorted([1, 2], key=key)

    return held, probe


@case
def codec(scene):
    return codecs.lookup("utf-16"), lambda codec: codec.encode("a")


@case
def regex_matches(scene):
    pattern = re.compile(r"(?P<word>a|ab)(\d)?")
    matches = [*pattern.finditer("a1 ab a2", 1), pattern.fullmatch("ab"), re.match(b".", b"xy")]
    return matches, lambda matches: [(m.regs, m.groupdict(), m.pos, m.endpos, m.string) for m in matches]


@case
def counter_and_system_random(scene):
    counter = itertools.count(2, 0.5)
    next(counter)
    return (counter, random.SystemRandom()), lambda held: (next(held[0]), held[1].randrange(1))


@case
def values_of_the_process(scene):
    return (os.environ, sys.version_info), lambda held: (held[0] is os.environ, held[1] is sys.version_info)


@case
def directory_entries(scene):
    scene.file(name="cat.png")
    (scene.folder / "dogs").mkdir()
    entries = sorted(scene.open(scene.folder, opener=os.scandir), key=lambda entry: entry.name)
    return entries, lambda entries: [
        (e.name, e.is_dir(), os.path.exists(e), isinstance(e, os.DirEntry)) for e in entries
    ]


PHASE = contextvars.ContextVar("phase", default="train")


@case
def context_variables(scene):
    step, unset = contextvars.ContextVar("step"), contextvars.ContextVar("unset", default=7)
    scene.callback(step.reset, step.set(3))
    context = contextvars.Context()
    context.run(PHASE.set, "test")

    def probe(held):
        step, unset, phase, context = held
        return step.name, step.get(), unset.get(), phase is PHASE, PHASE.get(), context.run(PHASE.get)

    return (step, unset, PHASE, context), probe


# Threads


@case
def locks(scene):
    lock, again = threading.Lock(), threading.RLock()
    held = Holder(lock=lock, release=lock.release, changed=threading.Condition(lock), again=again)
    held.default = threading.Condition()

    def probe(held):
        with held.again, held.again, held.default:
            held.changed.acquire()
            locked = held.lock.locked(), held.changed.wait(0), held.default.wait(0)
            held.release()
            return locked, held.lock.locked()

    return held, probe


@case
def signals(scene):
    ready, count, bounded = threading.Event(), threading.Semaphore(3), threading.BoundedSemaphore(2)
    broken, barrier = threading.Barrier(2), threading.Barrier(1, timeout=5)
    ready.set(), count.acquire(), bounded.acquire(), broken.abort(), barrier.wait()

    def probe(held):
        ready, idle, count, bounded, broken, barrier = held
        permits = [semaphore.acquire(blocking=False) for semaphore in (count, bounded) for _ in range(3)]
        return ready.wait(0), idle.wait(0), permits, broken.broken, barrier.wait(), barrier.parties

    return (ready, threading.Event(), count, bounded, broken, barrier), probe


@case(fifo=[queue.Queue], lifo=[queue.LifoQueue], priority=[queue.PriorityQueue], simple=[queue.SimpleQueue])
def queues(scene, cls):
    class Labelled(cls):
        label = None

    waiting = Labelled()
    waiting.label, waiting.own = "jobs", waiting
    for item in (5, 1, 4, 2, 3):
        waiting.put([item])
    waiting.get()

    def probe(waiting):
        waiting.put([0])
        items = [waiting.get_nowait() for _ in range(waiting.qsize())]
        return items, waiting.label, waiting.own is waiting, getattr(waiting, "unfinished_tasks", None)

    return waiting, probe


@case
def thread_locals(scene):
    class Session(threading.local):
        __slots__ = ("__dict__", "limits")

        def __init__(self, host, *, port):
            self.address, self.limits = (host, port), (1, 2)

    session, plain = Session("here", port=1), threading.local()
    session.address, plain.own = "changed", plain

    def probe(held):
        session, plain = held
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            limits = session.limits
            elsewhere = pool.submit(lambda: (session.address, hasattr(plain, "own"))).result()
        return limits, session.address, plain.own is plain, elsewhere

    return (session, plain), probe


@case
def idle_threads(scene):
    ran = []
    finished = threading.Thread(target=ran.append, args=["first"], name="done")
    finished.start(), finished.join()
    held = (
        ran,
        finished,
        threading.Thread(target=ran.append, args=["new"], daemon=True),
        threading.Timer(0, ran.append, [0]),
    )

    def probe(held):
        ran, finished, *unstarted = held
        for thread in unstarted:
            thread.start(), thread.join()
        finished.join()
        return ran, finished.name, finished.is_alive(), unstarted[0].daemon

    return held, probe


@case
def thread_executor(scene):
    local = threading.local()
    pool = scene.enter_context(concurrent.futures.ThreadPoolExecutor(1, "reader", setattr, (local, "ready", True)))
    done, failed = pool.submit(abs, -1), pool.submit(int, "x")
    concurrent.futures.wait([done, failed])

    def probe(held):
        pool, local, done, failed = held
        with pool:
            seen = pool.submit(lambda: (threading.current_thread().name, local.ready)).result()
        return seen, done.result(0), repr(failed.exception(0))

    return (pool, local, done, failed), probe


@case
def executor_that_was_shut_down(scene):
    pool = concurrent.futures.ThreadPoolExecutor()
    pool.shutdown()

    def probe(pool):
        try:
            return pool.submit(abs, 1)
        except RuntimeError as error:
            return str(error)

    return pool, probe


@case
def thread_pool(scene):
    pool = multiprocessing.pool.ThreadPool(2)
    scene.callback(pool.join), scene.callback(pool.terminate)
    pool.apply(abs, [1])

    def probe(pool):
        with contextlib.closing(pool):
            result = pool.map(abs, [-1, -2])
        pool.join()
        return result

    return pool, probe


@case
def asyncio_primitives(scene):
    async def use(waiting, lock):
        async with lock:
            asyncio.get_running_loop().call_soon(waiting.put_nowait, "late")
            return [await waiting.get() for _ in range(waiting.qsize() + 1)]

    def probe(held):
        held[0]._loop = None  # for the twin, which is bound to a loop that has ended
        return asyncio.run(use(*held))

    held = asyncio.Queue(), asyncio.Lock()
    asyncio.run(use(*held))
    held[0].put_nowait("early")
    return held, probe


@case
def finished_program(scene):
    program = subprocess.Popen(["sh", "-c", "echo; exit 3"], stdout=subprocess.PIPE, text=True)
    program.communicate()
    return program, lambda program: (program.wait(), program.stdout.closed)


@case
def idle_sockets(scene):
    unused, closed = scene.enter_context(socket.socket()), socket.socket(type=socket.SOCK_DGRAM)
    unused.settimeout(3), closed.close()

    def probe(held):
        with held[0] as unused:
            return unused.family, unused.getsockname()[1], held[1].fileno(), held[1].type

    return (unused, closed), probe


# Files


def read_on(file):
    with file:
        return file.read(20), file.readline(), file.read()[-20:], file.seek(0), file.read(5)


@case(buffered=["rb", -1], raw=["rb", 0], updating=["r+b", -1], appending=["a+b", -1])
def binary_file(scene, mode, buffering):
    file = scene.open(scene.file(), mode, buffering)
    file.seek(0), file.read(10)
    return file, lambda file: (type(file).__name__, os.path.basename(file.name), file.mode, file.tell(), read_on(file))


ENCODINGS = {name.replace("-", ""): [name] for name in ("utf-8", "utf-8-sig", "utf-16", "utf-32-be", "gb18030")}


@case(**ENCODINGS)
def text_files(scene, encoding):
    path, files = scene.file(LINES.encode(encoding)), []
    for newline, lines, by_next in itertools.product([None, "", "\r\n", "\r"], [0, 1, 1500], [False, True]):
        files.append(scene.open(path, encoding=encoding, newline=newline))
        for _ in range(lines):
            next(files[-1]) if by_next else files[-1].readline()
    return files, lambda files: [(file.mode, file.encoding, read_on(file)) for file in files]


@case
def text_with_bad_bytes(scene):
    file = scene.open(scene.file(b"a\xff\n" * 9000), errors="replace", encoding="utf-8")
    collections.deque(itertools.islice(file, 4000), 0)
    return file, lambda file: (file.readline(), len(file.read()), file.close())


@case
def layers_of_one_file(scene):
    file = scene.open(scene.file(b"one\ntwo\n"))
    file.readline()
    held = file.buffer.raw, file, file.buffer
    return held, lambda held: (held[1].buffer is held[2], held[2].raw is held[0], read_on(held[1]))


@case
def text_over_bytes_io(scene):
    file = io.TextIOWrapper(io.BytesIO(), "utf-8")
    file.write("not yet flushed")
    return file, lambda file: (file.write("!"), file.seek(0), file.read())


@case(r=["r"], w=["w"], rb=["rb"], wb=["wb"], a=["a+"])
def closed_file(scene, mode):
    with (
        open(scene.file(), mode) as file,
        open(scene.file(), mode.rstrip("b") + "b", 0) as raw,
        io.StringIO() as memory,
    ):
        held = file, raw, memory
    return held, lambda held: (
        [(type(f).__name__, f.closed) for f in held],
        held[0].mode,
        os.path.basename(held[0].name),
    )


@case
def file_opened_before_chdir(scene):
    scene.file(b"the right one")
    here = os.getcwd()
    os.chdir(scene.folder)
    try:
        return scene.open("file"), lambda file: (file.name, read_on(file))
    finally:
        os.chdir(here)


@case
def renamed_file(scene):
    file = scene.open(scene.file(b"the right one"))
    os.rename(file.name, scene.folder / "moved")
    scene.file(b"another")
    return file, read_on


@case(descriptors=True)
def replaced_file(scene):
    file = scene.open(scene.file(b"the right one"))
    os.replace(scene.file(b"another", "new"), file.name)
    return file, read_on


@case(descriptors=True, unnamed=[tempfile.TemporaryFile], named=[tempfile.NamedTemporaryFile])
def scratch_files(scene, make):
    at_end, rewound = (scene.enter_context(make("w+", dir=scene.folder)) for _ in range(2))
    at_end.write("written, not flushed"), rewound.write("one\ntwo\n"), rewound.seek(4)
    return (at_end, rewound), lambda held: (held[0].tell(), held[0].seek(0), read_on(held[0]), read_on(held[1]))


@case(descriptors=True, in_memory=[1000], on_disk=[4])
def spooled_file(scene, size):
    file = scene.enter_context(tempfile.SpooledTemporaryFile(size, "w+"))
    file.write("some text")
    return file, lambda file: (file.seek(2), file.read(), file.close())


@case
def temporary_folder(scene):
    folder = tempfile.TemporaryDirectory(dir=scene.folder)
    scene.callback(folder.cleanup)

    def probe(folder):
        with folder as name:
            return os.path.isdir(name)

    return folder, probe


@case
def standard_streams(scene):
    return (sys.stdout, sys.stderr), lambda held: (held[0] is sys.stdout, held[1] is sys.stderr)


@case
def device_file(scene):
    return scene.open("/dev/zero", "rb"), lambda file: (file.read(3), file.close())


@case
def csv_rows(scene):
    file = scene.open(scene.file(b'a;b\r\n1;"x\r\ny"\r\n2;z\r\n'), newline="")
    reader, out = csv.DictReader(file, delimiter=";"), io.StringIO()
    next(reader)

    def probe(held):
        file, reader, writer, out = held
        with file:
            writer.writerows(reader)
        return out.getvalue()

    return (file, reader, csv.DictWriter(out, "ba", dialect="excel-tab"), out), probe


@case
def codec_stream(scene):
    file = codecs.getreader("utf-16")(scene.open(scene.file(LINES.encode("utf-16")), "rb"))
    file.readline()
    return file, lambda file: (file.readline(), file.close())


@case(gzip=[gzip], bz2=[bz2], lzma=[lzma])
def compressed(scene, module):
    path = scene.file(module.compress(LINES.encode()))
    binary, text = scene.open(path, opener=module.open), scene.open(path, "rt", opener=module.open, encoding="utf-8")
    with module.open(path) as closed:
        binary.read(30_000), next(text)
    return (binary, text, closed), lambda held: (held[0].tell(), read_on(held[0]), read_on(held[1]), held[2].closed)


@case(stored=[zipfile.ZIP_STORED], deflated=[zipfile.ZIP_DEFLATED], lzma=[zipfile.ZIP_LZMA])
def zip_archive(scene, compression):
    with zipfile.ZipFile(scene.folder / "a.zip", "w", compression) as closed:
        closed.writestr("data", DATA), closed.writestr("folder/text", "words")
    archive = scene.open(closed.filename, opener=zipfile.ZipFile)
    member = scene.open("data", opener=archive.open)
    with archive.open("data") as done:
        member.read(50_000)

    def probe(held):
        archive, member, closed, done = held
        with archive:
            return archive.read("folder/text"), read_on(member), archive.testzip(), closed.namelist(), done.closed

    return (archive, member, closed, done), probe


@case(plain=[""], gzip=["gz"], xz=["xz"])
def tar_archive(scene, compression):
    with tarfile.open(scene.folder / "a.tar", f"w:{compression}") as closed:
        for name in "abc":
            closed.add(scene.file(name.encode() + DATA), name)
    archive = scene.open(closed.name, opener=tarfile.open)
    member = archive.extractfile(archive.next())
    member.read(20_000)

    def probe(held):
        archive, member, closed = held
        with archive:
            return archive.next().name, read_on(member), archive.extractfile("c").read(3), closed.closed

    return (archive, member, closed), probe


@case
def shelf(scene):
    with shelve.Shelf(dbm.dumb.open(str(scene.folder / "db"))) as writer:
        writer["key"] = [1, 2]
    return scene.enter_context(shelve.Shelf(dbm.dumb.open(str(scene.folder / "db"), "r"))), lambda shelf: dict(shelf)


@case(
    read=[{"access": mmap.ACCESS_READ}],
    write=[{}],
    copy=[{"access": mmap.ACCESS_COPY}],
    private=[{"flags": mmap.MAP_PRIVATE}],
)
def mapped_file(scene, options):
    path = scene.file()
    with open(path, "r+b") as file:
        mapping = scene.enter_context(mmap.mmap(file.fileno(), 20_000, offset=mmap.ALLOCATIONGRANULARITY, **options))
    with contextlib.suppress(TypeError):
        mapping[9000:9007] = b"changed"
    mapping.seek(17)

    def probe(held):
        with held[0] as mapping, open(held[1], "rb") as file:
            with contextlib.suppress(TypeError):
                mapping[:7] = b"written"
            return mapping.read(3), mapping[:], file.read()

    return (mapping, path), probe


@case
def anonymous_and_closed_mappings(scene):
    with mmap.mmap(-1, 1) as closed:
        mapping = scene.enter_context(mmap.mmap(-1, 10))
    mapping.write(b"abc")
    return (mapping, closed), lambda held: (held[0][:], held[0].tell(), held[1].closed)
