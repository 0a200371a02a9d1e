import contextlib
import copy
import pickle

import pytest
import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.optim import ZeroRedundancyOptimizer

import torchferry
from tests.cluster.support import as_tasks
from torchferry._compat import sharding

needs_fsdp2_on_cpu = pytest.mark.min_torch("2.8")


def in_ranks(work, *args, **options):
    return torchferry.launch(work, *args, nprocs=2, device="cpu", **options)


def flatten(model):
    return fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)


def test_each_wrapper_leads_to_its_module():
    def work():
        wrappers = (nn.parallel.DistributedDataParallel, nn.DataParallel, flatten, checkpoint_wrapper)
        wrapped = [(wrap(model := nn.Linear(2, 2)), model) for wrap in wrappers]
        return [getattr(outer, sharding.wrapped_attribute(type(outer))) is inner for outer, inner in wrapped]

    assert in_ranks(work) == [[True] * 4] * 2
    assert sharding.wrapped_attribute(nn.Linear) is None


@needs_fsdp2_on_cpu
def test_fsdp2_can_be_taken_off_and_put_back():
    def work():
        plain = dict(vars(model := nn.Linear(1, 5)))
        cls = type(fsdp.fully_shard(model))
        with contextlib.ExitStack() as undo:
            sharding.strip(model, undo)
            assert (type(model), vars(model).keys(), model._forward_pre_hooks) == (nn.Linear, plain.keys(), {})
        assert type(model) is cls and model(torch.ones(1)).shape == (5,)
        model.reshard()
        return sharding.is_dtensor(model.weight), sharding.offsets_of(model.weight)

    assert in_ranks(work) == [(True, (0, 0)), (True, (3, 0))]


@needs_fsdp2_on_cpu
def test_a_model_that_was_sharded_can_be_saved_extended_and_sharded_again():
    def work(model):
        for module in (*reversed(model), model):
            fsdp.fully_shard(module)
        model(torch.ones(2)).sum().backward()

    model = nn.Sequential(nn.Linear(2, 2))
    for _ in range(2):
        in_ranks(work, model, write_back=True)
        torch.testing.assert_close(pickle.loads(pickle.dumps(model)).state_dict(), model.state_dict())
        model.append(nn.Linear(2, 2))


def shard_a_checkpointed_layer_twice():
    def work(model):
        fsdp.fully_shard(model[0])
        fsdp.fully_shard(model).eval()

    model = nn.Sequential(layer := checkpoint_wrapper(nn.Linear(2, 2)))
    for _ in range(2):
        in_ranks(work, model, write_back=True)
    return model[0] is layer, layer.training, list(pickle.loads(pickle.dumps(model)).state_dict())


def test_a_checkpoint_wrapper_that_the_caller_made_is_an_ordinary_module():
    outcomes = [shard_a_checkpointed_layer_twice(), *as_tasks(shard_a_checkpointed_layer_twice)]
    assert outcomes == [(True, False, ["0.weight", "0.bias"])] * 3


def test_a_flattened_model_is_told_and_made_whole():
    def work(model):
        before, outer = copy.deepcopy(model.state_dict()), flatten(model)
        assert sharding.is_flattened(model.weight)
        sharding.unflatten(outer, [])
        return not sharding.is_flattened(model.weight) and torch.equal(model.weight, before["weight"])

    assert in_ranks(work, nn.Linear(3, 3))[0]


def test_a_launch_refuses_to_write_back_a_flattened_model():
    model = nn.Linear(3, 3)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match=r"(?s)cannot come back whole.*fully_shard"):
        in_ranks(lambda model: flatten(model).training, model, write_back=True)
    torch.testing.assert_close(model.state_dict(), before)


def test_the_state_of_a_zero_optimizer_comes_back_whole():
    def step(model, make):
        model.optimizer = make(model.parameters(), lr=0.1)
        model(torch.ones(2)).sum().backward()
        model.optimizer.step()
        return sharding.is_zero(model.optimizer)

    alone = copy.deepcopy(model := nn.Linear(2, 2))
    assert not step(alone, torch.optim.Adam)
    zero = lambda weights, lr: ZeroRedundancyOptimizer(weights, torch.optim.Adam, lr=lr)
    assert in_ranks(step, model, zero, write_back=True) == [True] * 2
    assert type(model.optimizer) is torch.optim.Adam
    torch.testing.assert_close(model.optimizer.state_dict()["state"], alone.optimizer.state_dict()["state"])


def test_a_version_grows_with_a_change_in_place():
    tensor = torch.ones(1)
    assert sharding.version(tensor) < sharding.version(tensor.add_(1))


@needs_fsdp2_on_cpu
def test_the_parameters_that_fsdp2_replaces_are_heard_until_the_end():
    def work():
        whole, heard = list((model := nn.Linear(2, 2)).parameters()), []
        with sharding.on_replaced_by_shard(heard.append):
            fsdp.fully_shard(model)
        fsdp.fully_shard(nn.Linear(2, 2))
        return list(map(id, heard)) == list(map(id, whole))

    assert in_ranks(work) == [True] * 2
