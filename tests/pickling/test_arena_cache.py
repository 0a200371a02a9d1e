"""A large payload's blocks are sent again only if their bytes have changed."""

import contextlib
import os

import numpy as np
import pytest
import torch

import torchferry
from tests import leaks
from tests.support import cross, output_of, run_script, until
from torchferry._pickling import arena_cache
from torchferry._pickling.pack_context import Route
from torchferry._transport import checked
from torchferry._util import cgroups

MIB = 1 << 20


def weights(count=8):
    return [torch.nn.Parameter(torch.full((5 * MIB // 4,), float(n))) for n in range(count)]


def mebibytes_written(obj):
    with contextlib.closing(checked.pack(obj, Route.LAUNCH, dict)) as payload:
        return os.fstat(payload.fd).st_size // MIB


def step_fused(weight):
    weight.grad = torch.ones_like(weight)
    torch.optim.SGD([weight], lr=1, fused=True).step()
    weight.grad = None


@pytest.mark.parametrize(
    "write",
    [lambda weight: weight.data[-1:].sub_(1), lambda weight: np.put(weight.detach().numpy(), -1, 2), step_fused],
    ids=[".data", "numpy", "fused optimizer"],
)
def test_only_what_has_changed_is_copied_again_and_it_arrives(write):
    sent = weights()
    assert [mebibytes_written(sent), mebibytes_written(sent)] == [40, 0]
    write(sent[3])
    assert mebibytes_written(sent) == 5
    assert cross(sent, lambda sent: [each[-1].item() for each in sent]) == [0, 1, 2, 2, 4, 5, 6, 7]


def test_a_ranks_writes_reach_neither_later_ranks_nor_later_calls():
    def add_one(sent):
        return [sent[1].data.add_(1)[-1].item(), sent[8][-1].item()]

    sent = weights()
    sent.append(sent[1].detach().numpy())
    assert torchferry.launch(add_one, sent, nprocs=1, device="cpu", write_back=False) == [[2, 2]]
    with torchferry.Ranks(1, device="cpu") as ranks:
        assert [ranks.run(add_one, sent, write_back=False) for _ in range(2)] == [[[2, 2]]] * 2


def test_a_kept_value_is_not_changed_by_a_later_payload():
    sent = weights()
    with torchferry.Ranks(1, device="cpu") as ranks:
        kept = ranks.keep(lambda sent: sent, sent)
        for each in sent:
            each.data.add_(1)
        assert ranks.run(lambda old, new: (old[7][0].item(), new[7][0].item()), kept, sent) == [(7, 8)]


def test_a_loaders_workers_map_one_file_for_an_array():
    def file_of(batch):
        address = batch[0].__array_interface__["data"][0]
        with open("/proc/self/maps") as maps:
            spans = [(*(int(end, 16) for end in line.split()[0].split("-")), line.split()[4]) for line in maps]
        return next(inode for start, end, inode in spans if start <= address < end)

    options = {"num_workers": 2, "collate_fn": file_of, "multiprocessing_context": torchferry.get_context()}
    first, second = torch.utils.data.DataLoader(np.ones((2, 20 * MIB), np.uint8), **options)
    assert first == second != "0"


def test_the_copy_goes_with_most_of_its_originals():
    before, sent = leaks.snapshot(), weights()
    mebibytes_written(sent)
    del sent[7]
    assert mebibytes_written(sent) == 0 and leaks.since(before, 0)
    del sent[3:]
    assert not leaks.since(before, 0)


def test_the_copy_goes_after_a_while(monkeypatch):
    monkeypatch.setattr(arena_cache, "SECONDS", 0.05)
    before, sent = leaks.snapshot(), weights()
    mebibytes_written(sent)
    until(lambda: not leaks.since(before, 0))


def test_a_program_sees_no_thread_for_it_and_no_error_at_exit(tmp_path):
    source = """
        import numpy, threading, torchferry
        images = numpy.ones(40 << 20, numpy.uint8)
        print(torchferry.launch(len, images, nprocs=1), threading.active_count())
    """
    done = run_script(tmp_path, source, ferry=False)
    assert (output_of(done), done.stderr) == (f"[{40 << 20}] 1\n", "")


def test_no_copy_is_kept_where_memory_is_scarce(monkeypatch):
    monkeypatch.setattr(cgroups, "memory_limits", lambda: [100 * MIB])
    sent = weights()
    assert [mebibytes_written(sent), mebibytes_written(sent)] == [40, 40]


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/memory.max": "4096", "job/step/memory.max": "max"}),
        ("3:memory:/job", {"memory/job/memory.limit_in_bytes": "4096"}),
    ],
)
def test_a_containers_memory_limit_is_read(membership, files, tmp_path):
    for name, text in {"proc/self/cgroup": membership, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert cgroups.memory_limits(tmp_path) == [4096]
