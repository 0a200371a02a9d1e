import sys

import torch
import torch.distributed as dist

from tests.cluster.support import as_tasks
from torchferry._context import RankInfo
from torchferry._launch import groups


def test_leaving_does_not_deadlock_with_a_thread_of_gloos_that_needs_the_gil():
    def script():
        sys.setswitchinterval(100)  # the thread gets the GIL only where this one lets go of it
        for _ in range(30):
            groups.join(dist.HashStore(), RankInfo(), "gloo", None)
            dist.all_reduce(torch.ones(100_000), async_op=True)
            groups.leave()
        return dist.is_initialized()

    assert as_tasks(script, 1) == [False]
