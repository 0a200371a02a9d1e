"""Scarce resources, and doors that strangers could use. Limits are lowered inside a rank, which then launches."""

import contextlib
import ipaddress
import os
import resource
import stat

import psutil
import pytest
import torch

import torchferry
from tests import leaks
from tests.support import alone, cross


def test_a_payload_that_does_not_fit_says_so_and_cleans_up():
    def attempt(_):
        before = leaks.descriptors()
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, resource.RLIM_INFINITY))
        with pytest.raises(OSError, match=r"No room for a payload of 4,0\d\d,\d+ bytes.*ulimit -f"):
            cross(torch.ones(1_000_000), len)
        return leaks.descriptors() - before, cross(torch.ones(10), len)

    assert cross(None, attempt) == (set(), 10)


def test_a_full_disk_says_so(without_forks, monkeypatch):
    monkeypatch.setattr("torchferry._pickling.memory_file.anonymous_file", lambda: os.open("/dev/full", os.O_WRONLY))
    with pytest.raises(OSError, match=r"No room for a payload.*is full"):
        cross(torch.ones(100_000), len)


def test_with_any_number_of_descriptors_left_a_launch_works_or_says_why_not():
    def attempt(_):
        torchferry.launch(int, nprocs=2, device="cpu")
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        hoard, outcomes = [], []
        with contextlib.suppress(OSError):
            while True:
                hoard.append(os.dup(1))
        while not outcomes or outcomes[-1] != [0, 0]:
            try:
                outcomes.append(torchferry.launch(int, nprocs=2, device="cpu"))
            except OSError as error:
                outcomes.append(str(error))
            os.close(hoard.pop())
        return outcomes

    *refusals, _ = cross(None, attempt)
    assert 5 < len(refusals) < 25 and [text for text in refusals if "ulimit -n" not in text] == []


def mapped_from(tensor):
    with open("/proc/self/maps") as regions:
        spans = [(*(int(end, 16) for end in line.split()[0].split("-")), line) for line in regions]
    return next(line for low, high, line in spans if low <= tensor.data_ptr() < high)


def test_a_launchs_payload_is_in_memory_outside_dev_shm(without_forks):
    assert "/memfd:torchferry" in cross(torch.ones(1 << 20), mapped_from)


def test_what_a_drop_in_shares_is_outside_dev_shm():
    shared = torch.ones(1 << 20)
    torchferry.spawn(lambda *_: None, (shared,))
    assert "/memfd:torchferry" in mapped_from(shared)


@pytest.mark.soak
def test_a_payload_over_4_gib():
    tensor = torch.empty((1 << 32) + 8, dtype=torch.uint8)
    tensor[-1] = 7
    assert cross((tensor, torch.ones(1 << 20)), lambda both: (both[0][-1].item(), both[1].sum().item())) == (7, 1 << 20)


def doors(parent):
    """While all ranks run: the addresses that the launch's processes have open, and the names of their unix sockets."""
    torch.distributed.barrier()
    family = [psutil.Process(parent), psutil.Process(os.getppid()), psutil.Process()]
    network = {ip for p in family for c in p.net_connections("inet") for ip, _ in filter(None, (c.laddr, c.raddr))}
    named = {c.laddr for p in family[1:] for c in p.net_connections("unix") if c.laddr}
    torch.distributed.barrier()
    return network, named


@alone
def test_a_launch_has_only_loopback_and_unnamed_sockets():
    for network, named in torchferry.launch(doors, os.getpid(), nprocs=2, device="cpu"):
        assert network and all(ipaddress.ip_address(address).is_loopback for address in network)
        assert not named


def test_no_payload_or_store_has_a_name_that_another_user_could_open(without_forks):
    def open_files(_):
        found = []
        for fd in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                if fd > 2 and stat.S_ISREG(os.fstat(fd).st_mode):
                    found.append(os.fstat(fd).st_nlink)
        return found

    links = cross(torch.ones(1 << 20), open_files)
    assert len(links) >= 2 and not any(links)
