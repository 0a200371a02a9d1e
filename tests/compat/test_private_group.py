import concurrent.futures
import datetime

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
