"""What a steady step of `parallel` costs on an accelerator, in the simulator's counts."""

import copy
import os
import types

import pytest
import torch

import torchferry
from benchmarks import models
from tests.devices import counters
from tests.devices.support import on_simulator
from tests.parallel.support import Net
from torchferry._devices import accelerator
from torchferry._parallel import copies

#: So that these small models have several buckets.
BUCKET_BYTES = 1 << 17
on_two_and_four = pytest.mark.parametrize("nprocs", [2, pytest.param(4, marks=pytest.mark.slow)])


def resnet(rows):
    sizes = {"embedding_size": 8, "hidden_sizes": [16, 32, 64], "depths": [1, 1, 2], "num_labels": 4}
    return models.resnet(rows, 64, **sizes, layer_type="basic")


def gpt2(rows):
    model, batches, _ = models.gpt2(rows, 64, vocab_size=512, n_positions=64, n_embd=48, n_layer=2, n_head=2)
    return model, batches, models.under_autocast(lambda net, tokens: models.on_logits(net, tokens, tokens))


def lora(rows):
    sizes = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    model, batches, loss_of = models.lora_llama(rows, 32, **sizes, num_hidden_layers=3)
    return model, batches, models.under_autocast(loss_of)


def measure(model, batch, loss_of):
    """The counts of three steps, of the second of two passes that accumulate, and of an evaluation."""
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=0.01)
    losses = []

    def counted(function):
        counters.reset()
        counters.trace, resting = [], counters.of_devices()[0].memory
        function()
        own, *others = (copy.copy(each) for each in counters.of_devices())
        return types.SimpleNamespace(own=own, others=others, trace=counters.trace, added=own.peak_memory - resting)

    def accumulate():
        (loss := loss_of(model, *(each.to("sim:0") for each in batch))).backward()
        losses.append(loss.item())

    def step():
        optimizer.zero_grad()
        accumulate()
        optimizer.step()

    @torch.no_grad()
    def evaluate():
        losses.append(loss_of(model.eval(), *(each.to("sim:0") for each in batch)).item())

    torch.manual_seed(0)
    costs = dict(zip(("first", "second", "step"), [counted(step) for _ in range(3)], strict=True))
    costs["accumulation"] = [counted(accumulate) for _ in range(2)][-1]
    costs["evaluation"] = [counted(evaluate) for _ in range(3)][-1]
    return costs, [losses, [each.grad.cpu() for each in optimizer.param_groups[0]["params"]]]


def check_costs(make, nprocs, folder):
    os.environ.update(SIM_VISIBLE_DEVICES="0,1,2,3", SIM_COUNTERS=str(folder / "counters"))
    copies.BUCKET_BYTES = BUCKET_BYTES
    torch.manual_seed(0)
    model, [batch], loss_of = make(8)
    accelerator.move(model, torch.device("sim:0"))  # `to` would untie GPT-2's weights on this device
    trainable = sum(each.nbytes for each in model.parameters() if each.requires_grad)
    alone, expected = measure(copy.deepcopy(model), batch, loss_of)
    share, _ = measure(copy.deepcopy(model), [each.chunk(nprocs)[0] for each in batch], loss_of)
    together, found = measure(torchferry.parallel(model, nprocs=nprocs), batch, loss_of)
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0.003)
    # Besides the inputs, there are masks, positions and batch normalization's sums.
    inputs = sum(each.nbytes for each in batch)
    others = inputs // nprocs + trainable // 6
    for name, weights in {"step": 2 * trainable, "accumulation": trainable, "evaluation": 0}.items():
        one, split = alone[name], together[name]
        assert split.own.host_bytes == one.own.host_bytes, name
        assert split.own.waits <= one.own.waits + 1, name
        assert 0.9 * weights <= split.own.link_bytes <= weights + others, name
        for replica in split.others[: nprocs - 1]:
            assert (replica.host_bytes, replica.waits) == (0, 0) and replica.peak_memory, name
        assert split.added <= share[name].added + 2 * inputs + 1.1 * trainable, name
    grown = together["step"].others[0].peak_memory - together["second"].others[0].peak_memory
    assert grown < trainable / 4, "a replica lets go of the last step's weights"
    trace = together["step"].trace
    sums = [at for at, name in enumerate(trace) if name == "c10d::reduce_"]
    layers = [at for at, name in enumerate(trace) if name.startswith(("aten::mm", "aten::convolution_backward"))]
    assert sums[0] < layers[-2], "the gradients are added up while the backward pass goes on"
    tensors = sum(each.requires_grad for each in model.parameters())
    broadcasts = trace.count("c10d::broadcast_") - together["accumulation"].trace.count("c10d::broadcast_")
    assert 1 < broadcasts < tensors / 2 and len(sums) < tensors / 2, "there are buckets"


@on_two_and_four
@on_simulator
def test_a_resnet_keeps_to_the_limits(nprocs, tmp_path):
    check_costs(resnet, nprocs, tmp_path)


@on_two_and_four
@on_simulator
def test_gpt2_under_autocast_keeps_to_the_limits(nprocs, tmp_path):
    check_costs(gpt2, nprocs, tmp_path)


@on_two_and_four
@on_simulator
def test_a_lora_model_keeps_to_the_limits(nprocs, tmp_path):
    check_costs(lora, nprocs, tmp_path)


@on_simulator
def test_message_passing_and_a_masked_loss_send_nothing_through_the_host(tmp_path):
    os.environ.update(SIM_COUNTERS=str(tmp_path / "counters"))

    def forward(self, nodes, edges, is_known):
        for layer in self.layers:
            messages = layer(nodes).index_select(0, edges[0]).relu()
            nodes = messages.new_zeros(len(nodes), 32).index_add_(0, edges[1], messages)
        return nodes[is_known].square().mean() / 1000

    model = Net(forward, layers=torch.nn.ModuleList(torch.nn.Linear(32, 32) for _ in range(3))).to("sim:0")
    batch = torch.randn(64, 32), torch.randint(64, (2, 512)), torch.arange(64) % 3 == 0
    alone, expected = measure(copy.deepcopy(model), batch, lambda net, *given: net(*given))
    together, found = measure(torchferry.parallel(model, nprocs=2), batch, lambda net, *given: net(*given))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
    one, split = alone["step"].own, together["step"].own
    # The caller reads the numbers of the mask's rows, forward and backward, just after the script's own wait for them.
    assert split.host_bytes <= one.host_bytes + 2 * 8 * 22 and split.waits <= one.waits + 4
    assert (together["step"].others[0].host_bytes, together["step"].others[0].waits) == (0, 0)
