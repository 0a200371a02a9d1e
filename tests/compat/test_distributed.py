import datetime

import torch
import torch.distributed as dist

import torchferry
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


def test_the_default_store_is_the_one_that_the_group_was_made_with():
    assert distributed.default_store() is None
    store = dist.HashStore()
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        keys = store.num_keys()
        distributed.default_store().set("key", "value")
        assert store.num_keys() == keys + 1
    finally:
        dist.destroy_process_group()


def test_the_timeout_can_be_raised_but_not_lowered():
    def work():
        for hours in (2, 1):
            distributed.extend_timeout(datetime.timedelta(hours=hours))
        timeouts = {distributed.timeout_of(backend) for backend in distributed.default_backends()}
        return timeouts, callable(dist.distributed_c10d._abort_process_group)

    assert torchferry.launch(work, device="cpu", nprocs=1) == [({datetime.timedelta(hours=2)}, True)]


def test_a_group_is_made_again_under_its_name_and_a_wrapper_takes_it():
    def work():
        old = dist.new_group([0, 1], datetime.timedelta(minutes=7))
        wrapper = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=old)
        name, recipe = old.group_name, distributed.recipe_of(old)
        wrapper(torch.ones(1))  # a step that is never finished
        dist.destroy_process_group(old)
        distributed.use_group(wrapper, new := distributed.make_group(name + "0", recipe))
        wrapper(torch.ones(1) * dist.get_rank()).backward()
        return recipe, new.group_name == name + "0", new in distributed.all_groups(), wrapper.module.weight.grad.item()

    assert torchferry.launch(work, nprocs=2)[1] == (([0, 1], "gloo", datetime.timedelta(minutes=7)), True, True, 0.5)


def test_a_collective_can_be_heard_before_it_starts():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        sizes, values = [], torch.ones(1)
        stop = distributed.before_collectives(lambda group: sizes.append(group.size()))
        dist.all_reduce(values)
        dist.barrier()
        stop()
        dist.barrier()
        assert sizes == [1, 1] and values == 1
    finally:
        dist.destroy_process_group()
