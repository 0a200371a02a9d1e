import copy
import warnings
from multiprocessing.reduction import ForkingPickler

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import torchferry
from tests.support import cross, cross_twice, output_of, run_script
from torchferry._compat import storage_memory

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "ignore::DeprecationWarning"),
    pytest.mark.usefixtures("fork_and_template"),
]


def there_and_back(obj):
    return cross(obj, lambda obj: obj)


def copied(obj):
    return torchferry.loads(torchferry.dumps(obj))


@pytest.mark.parametrize("length", [6, 600_000])
def test_views_of_tensors_and_arrays_alias(length):
    flat = torch.arange(float(length))
    views = flat, flat[2:].view(2, -1).t(), flat.numpy()[::-2], torch.from_numpy(flat.numpy()[1:])

    def probe(views):
        views[0].add_(1)
        return [view.flatten()[0].item() for view in views], views[1].stride()

    assert cross(views, probe) == ([1, 3, length, 2], views[1].stride())
    assert flat[0] == 0


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(0, 1), st.slices(12), st.booleans()), min_size=1, max_size=5))
def test_a_write_shows_in_the_same_views_on_both_sides(cuts):
    bases = [np.arange(12.0), np.arange(12.0)]
    views = [bases[base][cut] for base, cut, _ in cuts]
    views = [
        torch.from_numpy(v) if as_tensor and v.strides[0] > 0 else v
        for v, (*_, as_tensor) in zip(views, cuts, strict=True)
    ]
    arrived = copied(views)
    for side in (views, arrived):
        for view in side:
            view += 100
    assert [view.tolist() for view in arrived] == [view.tolist() for view in views]


def test_every_layout_and_type_keeps_its_values():
    dense = torch.rand(4, 4)
    tensors = [
        *(dense.to(dtype) for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.uint16, torch.bool)),
        torch.rand(2, dtype=torch.cfloat).conj(),
        torch.rand(2, dtype=torch.cfloat).conj().imag,
        torch.rand(1, 2, 2, 2).to(memory_format=torch.channels_last),
        torch.ones(1).expand(4),
        torch.empty(0, 4),
        dense.to_sparse().requires_grad_(),
        dense.to_sparse_csr(),
        dense.to_sparse_bsc((2, 2)),
        torch.quantize_per_tensor(dense, 0.1, 0, torch.qint8),
    ]
    for before, after in zip(tensors, there_and_back(tensors), strict=True):
        assert (after.layout, after.dtype, after.requires_grad) == (before.layout, before.dtype, before.requires_grad)
        assert after.layout is not torch.strided or after.stride() == before.stride()
        plain = torch.dequantize if before.is_quantized else torch.Tensor.to_dense
        assert plain(after).tolist() == plain(before).tolist()
    nested, meta, storage = there_and_back(
        [torch.nested.nested_tensor([dense[0], dense[1, :2]]), dense.to("meta"), dense.untyped_storage()]
    )
    assert (
        nested[1].tolist() == dense[1, :2].tolist()
        and meta.is_meta
        and storage.tolist() == dense.untyped_storage().tolist()
    )


def test_arrays_keep_type_order_flags_and_attributes():
    class Tagged(np.ndarray):
        pass

    tagged, frozen = np.arange(3).view(Tagged), np.arange(3)
    tagged.tag, frozen.flags.writeable = "t", False
    arrays = [
        tagged,
        frozen,
        np.ones((2, 3), order="F"),
        np.array(["a", None]),
        np.zeros(2, "i4,f8"),
        np.ma.array([1, 2], mask=[0, 1]),
    ]
    after = there_and_back(arrays)
    assert [repr(array) for array in after] == [repr(array) for array in arrays]
    assert after[0].tag == "t" and not after[1].flags.writeable and after[2].flags.f_contiguous


def test_class_attributes_gradient_and_hooks():
    class Scaled(nn.Parameter):
        pass

    weight = Scaled(torch.ones(2))
    weight.no_decay, weight.itself = True, weight
    weight.sum().backward()
    handle = weight.register_hook(lambda grad: 10 * grad)
    weight.register_post_accumulate_grad_hook(lambda w: setattr(w, "seen", True))

    def probe(held):
        weight, handle = held
        weight.register_hook(lambda grad: 2 * grad)  # must not take the place of the one that crossed
        weight.sum().backward()
        handle.remove()
        weight.sum().backward()
        return type(weight), weight.no_decay, weight.itself is weight, weight.seen, weight.grad.tolist()

    assert cross_twice((weight, handle), probe) == (Scaled, True, True, True, [23, 23])


def test_a_new_module_hook_does_not_replace_one_that_crossed():
    model = nn.Identity()
    for _ in range(3):
        model.register_forward_hook(lambda module, inputs, output: output + 1)

    def probe(model):
        for _ in range(100):
            model.register_forward_hook(lambda module, inputs, output: output)
        return model(0)

    assert cross(model, probe) == 3


def test_a_view_of_a_parameter_still_trains_it():
    weight = nn.Parameter(torch.ones(2, 3))
    assert cross((weight, weight.t()[1]), lambda p: (p[1].sum().backward(), p[0].grad.tolist())[1]) == [[0, 1, 0]] * 2


def train(model, optimizer, schedule):
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.ones(3, 2)).square().sum().backward()
        optimizer.step()
        schedule.step()
    return [parameter.tolist() for parameter in model.parameters()]


def tied():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    return model


def compiled_in_place():
    model = nn.Linear(2, 2)
    model.compile(backend="eager")
    return model


def hooked_wrapper():
    model = torch.compile(nn.Linear(2, 2), backend="eager", fullgraph=True)
    model.register_forward_hook(lambda module, inputs, output: output / 2)
    return model


def with_compiled_lambda():
    model = nn.Linear(2, 2)
    model.squash = torch.compile(lambda x: x.tanh(), backend="eager")
    model.register_forward_hook(lambda module, inputs, output: module.squash(output))
    return model


def own_gradient():
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, grad: -grad)

    class Model(nn.Linear):
        def forward(self, x):
            return Reverse.apply(super().forward(x))

    return Model(2, 2)


MODELS = {
    "tied": tied,
    "weight norm": lambda: nn.utils.weight_norm(nn.Linear(2, 2)),
    "parametrized": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2)),
    "scripted": lambda: torch.jit.script(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))),
    "traced": lambda: torch.jit.trace(tied(), torch.ones(3, 2)),
    "graph": lambda: torch.fx.symbolic_trace(tied()),
    "compiled": hooked_wrapper,
    "compiled in place": compiled_in_place,
    "compiled lambda": with_compiled_lambda,
    "own gradient": own_gradient,
}


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_a_model_in_mid_training_trains_on_as_it_would_have(make):
    model = make()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    optimizer.register_step_pre_hook(
        lambda optimizer, *_: optimizer.param_groups[0]["params"][0].grad.add_(1) is None or None
    )
    parts = model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (step + 1))
    train(*parts)

    def probe(parts):
        warnings.filterwarnings("error", ".*lr_scheduler.*")
        return train(*parts), getattr(parts[0], "_compiled_call_impl", None) is None, parts[0]

    [(weights, plain_call, back)] = torchferry.launch(probe, parts, nprocs=1, device="cpu", write_back=False)
    assert weights == train(*parts) == [parameter.tolist() for parameter in back.parameters()]
    assert plain_call == (make is not compiled_in_place)
    [(expected, *_)] = torchferry.launch(probe, parts, nprocs=1, device="cpu", write_back=False)
    assert cross(parts, probe)[0] == expected == [parameter.tolist() for parameter in model.parameters()]


def test_an_optimizer_keeps_the_attributes_of_its_subclass():
    class Clipped(torch.optim.SGD):
        def __init__(self, parameters, limit):
            super().__init__(parameters, lr=1)
            self.limit = limit

    assert cross(Clipped([nn.Parameter(torch.ones(1))], 3), lambda optimizer: optimizer.limit) == 3


def test_lazy_modules_small_buffers_and_generators():
    generator = torch.Generator().manual_seed(5)
    torch.rand(3, generator=generator)

    def probe(held):
        lazy, buffer, generator, default = held
        return (
            lazy(torch.ones(4)).shape,
            buffer.resize_(100).shape,
            torch.rand(2, generator=generator).tolist(),
            default is torch.default_generator,
        )

    held = nn.LazyLinear(2), torch.ones(2), generator, torch.default_generator
    assert cross(held, probe) == probe(held)


def test_tensors_are_private_unless_shared_on_request():
    private, shared = torch.zeros(1 << 19), torch.zeros(2).share_memory_()
    address = private.data_ptr()

    def work(private, shared):
        private += 1
        shared[torchferry.rank()] = 1
        torch.distributed.barrier()
        return private[0].item()

    assert torchferry.launch(work, private, shared, nprocs=2, device="cpu") == [1, 1]
    assert (private.sum(), private.data_ptr(), shared.tolist()) == (0, address, [1, 1])


@pytest.mark.parametrize("pooled", [True, False])
def test_a_drop_in_shares_tensors_and_a_later_launch_does_not(pooled, monkeypatch):
    if not pooled:
        monkeypatch.setattr(storage_memory, "can_swap", bool)
    counts = torch.zeros(2)

    def add(index, counts):
        assert counts.is_shared()
        counts.share_memory_()[index] += 1

    for _ in range(2):
        torchferry.spawn(add, (counts,), nprocs=2)
    assert counts.tolist() == [2, 2] and counts.is_shared() and not copy.deepcopy(counts).is_shared()
    cross(counts, lambda counts: counts.add_(1))
    assert counts.tolist() == [2, 2]
    cross(counts.share_memory_(), lambda counts: counts.add_(1))
    assert counts.tolist() == [3, 3]


def test_a_tensor_that_a_drop_in_shared_stays_shared_through_plain_multiprocessing():
    def work(_, counts):
        ForkingPickler.loads(ForkingPickler.dumps(counts)).add_(1)
        counts.add_(1)

    torchferry.spawn(work, (counts := torch.zeros(1),))
    assert counts == 2


UNINSTALLING = """
    import multiprocessing, torch, torchferry
    from multiprocessing.reduction import ForkingPickler

    def add(counts, go=None):
        go and go.wait()
        counts.add_(1)

    def started(*args):
        (process := multiprocessing.get_context("spawn").Process(target=add, args=args)).start()
        return process

    if __name__ == "__main__":
        counts, before = torch.zeros(1), dict(ForkingPickler._extra_reducers)
        is_as_before = lambda: {cls: ForkingPickler._extra_reducers[cls] for cls in before} == before
"""


@pytest.mark.slow
def test_uninstall_gives_storages_back_to_torch_and_they_stay_shared(tmp_path):
    steps = """
        with torchferry.install():
            started(counts).join()
        print(counts.item(), is_as_before())
        started(counts).join()
        torchferry.spawn(lambda _, counts: add(counts), (counts,))
        torchferry.launch(add, counts, device="cpu")
        print(counts.item())
    """
    assert output_of(run_script(tmp_path, UNINSTALLING + steps, ferry=False)) == "1.0 True\n3.0\n"


@pytest.mark.slow
def test_uninstall_does_not_part_a_running_worker_from_its_tensors(tmp_path):
    steps = """
        with torchferry.install():
            running = started(counts, go := multiprocessing.get_context("spawn").Event())
        started(counts).join()
        go.set()
        running.join()
        print(counts.item(), is_as_before())
    """
    assert output_of(run_script(tmp_path, UNINSTALLING + steps, ferry=False)) == "2.0 True\n"


def test_sharing_by_file_name_as_on_macos():
    def share_from_a_rank(_):
        torch.multiprocessing.set_sharing_strategy("file_system")
        pooled, own = torch.zeros(2), torch.zeros(2).share_memory_()
        torchferry.spawn(lambda index, *both: [t[index].add_(1) for t in both], (pooled, own), nprocs=2)
        return pooled.tolist(), own.tolist()

    assert cross(None, share_from_a_rank) == ([1, 1], [1, 1])


def test_descriptors_do_not_grow_with_the_number_of_tensors():
    def count(tensors):
        return psutil.Process().num_fds()

    few, many = ([torch.ones(2) for _ in range(number)] for number in (2, 2000))
    assert cross(many, count) == cross(few, count)


def test_nor_do_they_in_a_drop_in():
    many, before = [torch.ones(2) for _ in range(2000)], psutil.Process().num_fds()
    torchferry.spawn(lambda _, tensors: tensors[-1].fill_(psutil.Process().num_fds()), (many,))
    assert 1 < many[-1][0] < 40 and psutil.Process().num_fds() < before + 10


@pytest.mark.usefixtures("without_forks")
def test_a_refusal_leaves_tensors_where_they_were():
    tensor = torch.ones(2)
    address = tensor.data_ptr()
    with pytest.raises(torchferry.CrossingError):
        torchferry.spawn(print, (tensor, (n for n in ())))
    assert tensor.data_ptr() == address and not tensor.is_shared()
