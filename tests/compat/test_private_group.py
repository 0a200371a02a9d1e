import concurrent.futures
import datetime
import os
import types

import psutil
import torch
import torch.distributed as dist

from torchferry._compat import private_group


def test_a_group_works_unlisted_and_listens_only_on_loopback():
    def join(rank):
        group, backend = private_group.make(store, rank, 2, torch.device("cpu"), "gloo", datetime.timedelta(seconds=20))
        group.allreduce([total := torch.tensor([rank + 1])]).wait()
        return backend, total.item()

    store, listeners = (
        dist.HashStore(),
        lambda: {each.laddr for each in psutil.Process().net_connections() if not each.raddr},
    )
    before = listeners()
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        joined = list(threads.map(join, range(2)))
    assert [total for _, total in joined] == [3, 3] and not dist.is_initialized()
    assert {each.ip for each in listeners() - before} == {"127.0.0.1"}


def test_nccls_watchdog_is_told_not_to_end_the_process(monkeypatch):
    """No NCCL is at hand. This takes its place, and notes the settings that NCCL would read."""

    class Backend(dist.ProcessGroup):
        Options = types.SimpleNamespace

        def __init__(self, store, rank, size, options):
            super().__init__(rank, size)
            seen.update(os.environ)

        def eager_connect_single_device(self, device):
            assert os.environ["NCCL_SOCKET_IFNAME"] == "lo"

    seen = {}
    monkeypatch.setattr(dist, "ProcessGroupNCCL", Backend, raising=False)
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "3")
    private_group.make(dist.HashStore(), 0, 1, torch.device("cuda:0"), "nccl", datetime.timedelta(1))
    assert (seen["TORCH_NCCL_ASYNC_ERROR_HANDLING"], seen["TORCH_NCCL_ENABLE_MONITORING"]) == ("0", "0")
    assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "3" and "TORCH_NCCL_ENABLE_MONITORING" not in os.environ
