import torch.distributed as dist

from torchferry._compat import distributed


def test_collectives_are_counted_and_every_groups_backend_is_found():
    assert (distributed.collectives_entered(), list(distributed.backends("gloo", "cpu"))) == (0, [])
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        before = distributed.collectives_entered()
        dist.barrier()
        assert distributed.collectives_entered() == before + 1
        dist.new_group([0])
        assert [(each.rank(), each.size()) for each in distributed.backends("gloo", "cpu")] == [(0, 1)] * 2
        assert not list(distributed.backends("nccl", "cuda"))
    finally:
        dist.destroy_process_group()
