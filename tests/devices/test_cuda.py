"""What only CUDA has: contexts, and tensors that processes share."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import torchferry
from tests.support import output_of, run_script

pytestmark = pytest.mark.cuda


def test_a_rank_has_a_context_on_its_own_gpu_alone():
    def work(model):
        nn.parallel.DistributedDataParallel(model)(torch.ones(1, 2, device=torchferry.device())).sum().backward()
        dist.barrier()
        return [index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)]

    assert torchferry.launch(work, nn.Linear(2, 2).cuda()) == [[rank] for rank in range(torch.cuda.device_count())]


def test_a_drop_in_shares_cuda_tensors():
    def work(index, counts):
        counts[index] += 1
        torch.cuda.synchronize()

    counts = torch.zeros(2, device="cuda")
    torchferry.spawn(work, (counts,), nprocs=2)
    assert counts.tolist() == [1, 1]


def test_a_fork_learns_that_cuda_was_only_asked_about(tmp_path):
    source = """
        import torch
        from torchferry._devices import accelerator
        print(accelerator.would_spoil_a_fork(), torch.cuda.is_available(), accelerator.would_spoil_a_fork())
    """
    assert output_of(run_script(tmp_path, source, ferry=False)) == "False True True\n"
