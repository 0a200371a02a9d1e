# ruff: noqa: SIM115
import bz2
import csv
import dbm.dumb
import gc
import gzip
import io
import lzma
import mmap
import os
import socket
import sys
import tarfile
import tempfile
import wave
import zipfile

import numpy as np
import pytest
import torch

import torchferry
from tests.adapters.stdlib_cases import DATA, Holder
from tests.adapters.test_threads import copied, notes, problems
from tests.support import cross, cross_twice, without_greetings
from torchferry._adapters import held_files
from torchferry._adapters.stdlib import maps
from torchferry._pickling import packing, unpacking
from torchferry._pickling.pack_context import Refusal, Route
from torchferry._state import sender

pytestmark = pytest.mark.usefixtures("fork_and_template")


def on_two_ranks(function, *args):
    return torchferry.launch(function, *args, nprocs=2, device="cpu")


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").write_bytes(DATA)
    return tmp_path / "data"


@pytest.mark.parametrize("make", [lambda path: open(path, "rb", 0), lambda _: tempfile.TemporaryFile(buffering=0)])
def test_ranks_read_without_moving_each_other(path, make):
    def read(file):
        first = file.read(10)
        torch.distributed.barrier()
        file.seek(100 * torchferry.rank())
        torch.distributed.barrier()
        return first, file.read(10)

    with make(path) as file:
        if file.writable():
            file.write(DATA)
        position = file.tell()
        first = DATA[position : position + 10]
        assert on_two_ranks(read, file) == [(first, DATA[:10]), (first, DATA[100:110])]
        assert file.tell() == position


@pytest.mark.parametrize(
    ("mode", "encoding"), [("w", "utf-16"), ("a", "utf-8"), ("x", "utf-8"), ("w+", "utf-8-sig"), ("a+", "utf-8")]
)
def test_every_line_is_written_once_and_whole(tmp_path, mode, encoding):
    def write(log):
        for number in range(200):
            print(torchferry.rank(), number, file=log, flush=True)
        log.write("left in the buffer\n")

    with open(tmp_path / "log", mode, encoding=encoding, newline="\r\n") as log:
        log.write("first\n")
        on_two_ranks(write, log)
        log.write("last\n")
    first, *lines, last, end = (tmp_path / "log").read_bytes().decode(encoding).split("\r\n")
    assert (first, last, end) == ("first", "last", "")
    written = [f"{rank} {number}" for rank in range(2) for number in range(200)] + ["left in the buffer"] * 2
    assert sorted(lines) == sorted(written)


def test_writers_cross_twice(tmp_path, start):
    with open(tmp_path / "log", "w", newline="") as log, tempfile.TemporaryFile("w+") as scratch:
        rows = csv.writer(log)
        rows.writerow(["step", "loss"]), scratch.write("a")
        cross_twice((rows, scratch), lambda held: (held[0].writerow([1, 0.5]), held[1].write("b")))
        rows.writerow([2, 0.25]), scratch.write("c"), scratch.seek(0)
        assert scratch.read() == "abc"
    assert (tmp_path / "log").read_text() == "step,loss\n1,0.5\n2,0.25\n"


@pytest.mark.parametrize("start_at", [0, 8])
def test_ranks_write_their_own_parts(tmp_path, start_at):
    def write(file):
        for turn in (1, 0):
            if torchferry.rank() == turn:
                file.seek(8 + 4 * turn), file.write(b"%d" % turn * 4), file.flush()
            torch.distributed.barrier()

    with open(tmp_path / "out", "w+b") as file:
        file.write(b"--head--"), file.seek(start_at)
        on_two_ranks(write, file)
    assert (tmp_path / "out").read_bytes() == b"--head--00001111"


def test_worker_does_not_write_where_the_parent_has_gone_to_read():
    context = torchferry.get_context()
    go = context.Event()
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(b"parent ")
        worker = context.Process(target=lambda: go.wait(20) and file.write(b"worker"))
        worker.start()
        file.seek(0), go.set(), worker.join(), worker.close()
        assert file.read() == b"parent worker"


def test_appending_file_goes_as_bytes(path):
    with open(path, "ab") as log:
        log.write(b"one")
        with copied(log) as other:
            other.write(b"two")
    assert path.read_bytes() == DATA + b"onetwo"


@pytest.mark.usefixtures("without_forks")
def test_looking_writes_nothing(tmp_path):
    with open(tmp_path / "log", "w") as log, open(tmp_path / "log") as reader:
        log.write("pending")
        assert sorted(notes(Holder(log=log, reader=reader))) == [("job.log", "shared"), ("job.reader", "reopened")]
        with pytest.raises(torchferry.CrossingError):
            cross((log, (n for n in "a")), id)
        assert reader.read() == ""


def test_looking_sends_nothing_through_a_socket():
    ours, theirs = socket.socketpair()
    with ours, theirs, ours.makefile("rw") as file:
        file.write("pending")
        assert problems(file) == [("job", "connection")]
        with pytest.raises(BlockingIOError):
            theirs.recv(1, socket.MSG_DONTWAIT)


def test_a_stack_of_files_has_one_note_or_one_problem(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.arange(2))
    tarfile.open(tmp_path / "a.tgz", "w:gz").close()
    with (
        np.load(tmp_path / "a.npz") as arrays,
        zipfile.ZipFile(tmp_path / "a.npz") as archive,
        tarfile.open(tmp_path / "a.tgz") as tar,
        gzip.open(tmp_path / "a.tgz", "rt") as text,
    ):
        for held in (arrays, archive, tar, text):
            assert notes(held) == [("job", "reopened")]
        (tmp_path / "a.npz").unlink(), (tmp_path / "a.tgz").unlink()
        for held in (archive, tar, text):
            with pytest.raises(torchferry.CrossingError) as caught:
                torchferry.dumps(held)
            assert [(each.path, each.code) for each in caught.value.report.problems] == [("obj", "file-changed")]


def test_standard_streams_are_the_workers_own(capfd):
    def write(streams):
        print("text", file=streams[0], flush=True), streams[1].write(b"bytes\n"), streams[1].flush()
        return streams[0]

    assert cross((sys.stdout, sys.stderr.buffer), write) is sys.stdout
    out, err = capfd.readouterr()
    assert (without_greetings(out), err) == ("text\n", "bytes\n")


@pytest.mark.parametrize("buffering", [0, -1])
def test_pipe_is_not_drained(buffering):
    read, write = os.pipe()
    with open(read, "rb", buffering) as reader, open(write, "wb", 0) as writer:
        assert problems(reader) == [("job", "connection")]
        cross(writer, lambda writer: writer.write(b"ab"))
        assert reader.read(2) == b"ab"


@pytest.mark.parametrize("change", [os.unlink, lambda path: (os.unlink(path), path.write_bytes(b"another"))])
def test_file_that_changes_on_the_way_is_not_read(path, change):
    with open(path, "rb") as file:
        data = torchferry.dumps(file)
    change(path)
    with pytest.raises(torchferry.CrossingError, match="changed or deleted after it was packed"):
        torchferry.loads(data)


def test_file_that_is_replaced_while_a_worker_starts_is_not_read(path):
    with open(path, "rb") as file:
        payload = packing.pack(file, sender.with_script(Route.LAUNCH, None))
        path.unlink(), path.write_bytes(DATA)
        with pytest.raises(Refusal, match="changed or deleted"):
            unpacking.unpack_file([os.dup(payload.file.fileno())])
        payload.close()


def test_without_proc_a_replaced_file_is_refused(path, monkeypatch):
    monkeypatch.setattr(held_files, "CAN_REOPEN", False)
    with open(path, "rb") as file:
        assert cross(file, lambda file: file.read(3)) == DATA[:3]
        path.unlink(), path.write_bytes(b"another")
        assert problems(file) == [("job", "file-changed")]


@pytest.mark.parametrize(
    "make",
    [
        lambda name: gzip.open(name, "wt"),
        lambda name: bz2.BZ2File(name, "w"),
        lambda name: lzma.LZMAFile(name, "a"),
        lambda name: zipfile.ZipFile(name, "a"),
        lambda name: tarfile.open(name, "w:gz"),
        lambda name: dbm.dumb.open(name),
    ],
)
def test_archive_being_written_is_refused_and_left_alone(tmp_path, make):
    with make(str(tmp_path / "out")) as archive:
        before = {path: path.read_bytes() for path in tmp_path.iterdir()}
        assert problems(archive) == [("job", "open-for-writing")]
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_other_things_that_cannot_be_taken_up(tmp_path):
    with zipfile.ZipFile(io.BytesIO(), "w") as archive, archive.open("a", "w") as member:
        assert problems(member) == [("job", "open-for-writing")]
    with wave.open(io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        assert problems(sound) == [("job", "open-for-writing")]
    tarfile.open(tmp_path / "a.tgz", "w:gz").close()
    with tarfile.open(tmp_path / "a.tgz", "r|gz") as stream:
        assert problems(stream) == [("job", "unsupported")]


def test_workers_do_not_delete_temporary_files():
    with tempfile.TemporaryDirectory() as _, tempfile.NamedTemporaryFile() as file:
        folder = tempfile.TemporaryDirectory()
        file.write(b"a"), file.seek(0)
        back = on_two_ranks(lambda file, folder: (file.close(), folder.cleanup(), file, folder), file, folder)
        del back
        gc.collect()
        assert os.path.exists(file.name) and os.path.isdir(folder.name)
        folder.cleanup()
    assert not os.path.exists(file.name) and not os.path.exists(folder.name)


def test_temporary_files_of_a_rank_are_handed_over():
    def make(_):
        named, unnamed = tempfile.NamedTemporaryFile("w+"), tempfile.TemporaryFile()
        named.write("named"), unnamed.write(b"unnamed")
        return named, unnamed, tempfile.TemporaryDirectory()

    named, unnamed, folder = cross(None, make)
    with named, unnamed, folder:
        assert (named.seek(0), named.read(), unnamed.seek(0), unnamed.read()) == (0, "named", 0, b"unnamed")
        assert os.path.exists(named.name) and os.path.isdir(folder.name)
    assert not os.path.exists(named.name) and not os.path.exists(folder.name)


def views_of(tokens):
    grid = tokens.reshape(100, -1)
    views = [tokens, tokens[10::2], tokens[::-3], grid.T[5], np.asarray(tokens)[7:], grid.view("u1")[:, 3]]
    return [*views, np.lib.stride_tricks.sliding_window_view(tokens, 4), torch.from_numpy(np.asarray(tokens)[2:])]


def described(views):
    return [(type(v), getattr(v, "filename", None), v.shape, int(v.sum()), np.asarray(v).strides) for v in views]


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("mode", ["r", "r+", "c"])
def test_memory_maps_and_their_views_are_mapped_again(path, mode):
    tokens = np.memmap(path, "i4", mode, offset=4400, shape=20_000)
    if mode != "r":
        tokens[5000] = 77
    views = views_of(tokens)
    assert len(torchferry.dumps(views)) < 10_000
    assert cross(views, described) == described(copied(views)) == described(views)
    assert cross(tokens, lambda tokens: (tokens.flags.writeable, tokens.mode, tokens.offset)) == (
        mode != "r",
        mode,
        4400,
    )
    if mode != "r":
        assert cross(views, lambda views: (views[0].fill(1), int(views[-1][0]), int(views[4][0]))) == (None, 1, 1)
        assert (tokens[0] == 1) == (mode == "r+")


def test_maps_cross_twice_and_are_not_truncated(tmp_path, start):
    out = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", "f4", (3, 2))
    out[0] = 1
    np.savez_compressed(tmp_path / "a.npz", x=np.arange(2), y=np.arange(2) + 5)

    def fill(held):
        rows, tensor, archive = held
        rows[0], tensor[:] = archive["x"], torch.from_numpy(archive.f.y)

    with np.load(tmp_path / "a.npz") as archive:
        assert archive["x"].size
        cross_twice((out[1:], torch.from_numpy(out[2]), archive), fill)
        assert archive["y"].tolist() == [5, 6]
    assert np.load(tmp_path / "out.npy").tolist() == [[1, 1], [0, 1], [5, 6]]


def test_map_of_a_replaced_file_keeps_its_own_data(path):
    tokens = np.memmap(path, "u1", "r")
    path.unlink(), path.write_bytes(bytes(len(DATA)))
    assert cross(tokens, lambda tokens: (tokens[:9].tobytes(), tokens._mmap.size())) == (DATA[:9], len(DATA))
    assert copied(tokens).tobytes() == DATA


def test_copy_of_a_memory_map_is_an_ordinary_array(path):
    tokens = np.memmap(path, "u1", "r")
    arrived = cross((tokens[[1, 3]], tokens[:2].copy(), tokens[:0]), lambda held: held)
    assert [array.tobytes() for array in arrived] == [DATA[1:4:2], DATA[:2], b""]


def test_batches_from_a_memory_map_are_copies(path):
    tokens = np.memmap(path, "u1", "r+")
    ours, theirs = torchferry.get_context().Pipe()
    with ours, theirs:
        ours.send(tokens[:4])
        tokens[:4] = 0
        assert theirs.recv().tobytes() == DATA[:4]


def test_changes_to_a_private_mapping_are_found_without_the_page_map(path, monkeypatch):
    def unavailable(*_):
        raise PermissionError

    monkeypatch.setattr(maps, "_own_pages", unavailable)
    tokens = np.memmap(path, "u1", "c")
    tokens[-3:] = 0
    assert copied(tokens).tobytes() == DATA[:-3] + bytes(3)


def test_mapping_that_would_crash_is_refused(path):
    closed, cut = np.memmap(path, "u1", "r"), np.memmap(path, "u1", "r")
    closed._mmap.close()
    os.truncate(path, 10)
    assert [code for held in (closed, cut) for _, code in problems(held)] == ["file-changed"] * 2


def test_anonymous_mapping_is_not_copied_silently():
    with mmap.mmap(-1, 8) as mapping:
        assert notes(mapping) == notes(np.ndarray(8, "u1", mapping)) == [("job", "renewed")]


def test_a_result_that_closes_its_file_when_it_is_freed_comes_back():
    def spooled(_):
        (file := tempfile.SpooledTemporaryFile(1)).write(b"on disk")
        return file

    with cross(None, spooled) as back:
        assert back.seek(0) == 0 and back.read() == b"on disk"
