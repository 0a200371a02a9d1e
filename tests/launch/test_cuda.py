"""One GPU is enough for all of these. With more, the first two use them all."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import torchferry

pytestmark = pytest.mark.cuda


def test_each_rank_has_its_own_gpu_over_nccl_after_the_parent_has_used_cuda():
    def work(ones, named):
        dist.all_reduce(ones)
        return dist.get_backend(), torch.cuda.current_device(), ones.device.index, named.index, ones.item()

    gpus = torch.cuda.device_count()
    results = torchferry.launch(work, torch.ones(1, device="cuda"), torch.device("cuda:0"))
    assert results == [("nccl", rank, rank, rank, gpus) for rank in range(gpus)]


def test_a_rank_has_a_context_on_its_own_gpu_alone():
    def work(model):
        nn.parallel.DistributedDataParallel(model)(torch.ones(1, 2, device=torchferry.device())).sum().backward()
        dist.barrier()
        return [index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)]

    assert torchferry.launch(work, nn.Linear(2, 2).cuda()) == [[rank] for rank in range(torch.cuda.device_count())]


def test_the_device_is_chosen_before_unpacking():
    class Asks:
        def __reduce__(self):
            return torch.cuda.current_device, ()

    last = torch.cuda.device_count() - 1
    assert torchferry.launch(lambda answer: answer, Asks(), nprocs=1, device=f"cuda:{last}") == [last]


@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_two_ranks_on_one_gpu_train_a_used_optimizer_and_write_back(home):
    def step(model, optimizer):
        model(torch.ones(1, 2, device=model.weight.device)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return model.weight.device.type

    model = nn.Linear(2, 1).to(home)
    parts = model, torch.optim.Adam(model.parameters(), lr=0.1)
    step(*parts)
    alone = torchferry.loads(torchferry.dumps(parts))
    step(*alone)
    assert torchferry.launch(step, *parts, nprocs=2, device="cuda:0", write_back=True) == ["cuda"] * 2
    torch.testing.assert_close(model.state_dict(), alone[0].state_dict())


def test_2000_tensors_are_copied_without_ipc(capfd):
    model = nn.ParameterList(torch.ones(4) for _ in range(2000)).cuda()
    work = lambda model: sum(parameter.data.add_(1).sum() for parameter in model).item()
    assert torchferry.launch(work, model, nprocs=2, device="cuda:0") == [16_000] * 2
    assert sum(parameter.sum() for parameter in model) == 8000 and "IPC" not in "".join(capfd.readouterr())


def test_a_rehearsal_on_the_cpu_and_a_result_from_a_gpu():
    model = nn.Linear(1, 1).cuda()
    assert torchferry.launch(lambda m: m.weight.device.type, model, nprocs=1, device="cpu") == ["cpu"]
    assert all(result.device == model.weight.device for result in torchferry.launch(lambda m: m.bias.detach(), model))


def test_a_drop_in_shares_cuda_tensors():
    def work(index, counts):
        counts[index] += 1
        torch.cuda.synchronize()

    counts = torch.zeros(2, device="cuda")
    torchferry.spawn(work, (counts,), nprocs=2)
    assert counts.tolist() == [1, 1]


def test_too_many_ranks_for_the_gpus():
    gpus = torch.cuda.device_count()
    with pytest.raises(ValueError, match=rf'{gpus} GPUs? (is|are) visible.*device="cuda:0"'):
        torchferry.launch(print, nprocs=gpus + 1)
