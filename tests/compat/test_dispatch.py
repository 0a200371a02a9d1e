import pytest
import torch

from torchferry._compat import dispatch

aten = torch.ops.aten
CPU = torch.device("cpu")


class Wrapper(torch.Tensor):
    __torch_function__ = dispatch.NO_TORCH_FUNCTION
    __torch_dispatch__ = classmethod(lambda *_: None)


class Recording(dispatch.EagerMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.append(operator)
        return operator(*args, **kwargs or {})


def test_schemas():
    add, view = dispatch.schema_of(aten.add_.Tensor), dispatch.schema_of(aten.split.Tensor)
    assert (add.name, add.arguments, add.defaults["alpha"]) == ("add_", ["self", "other", "alpha"], 1)
    assert (add.written, add.viewed, view.written, view.viewed) == (["self"], [], [], ["self"])


def test_kinds_of_operator():
    assert dispatch.is_overload(aten.add.Tensor) and not dispatch.is_overload(torch.ops.higher_order.cond)
    assert dispatch.is_composite(aten.linear.default) and not dispatch.is_composite(aten.mm.default)
    assert (
        dispatch.has_kernel(aten.mm.default, "cpu")
        and dispatch.composite_kernel(aten.mish_backward.default, "cpu") is None
    )
    linear, mode = dispatch.composite_kernel(aten.linear.default, "cpu"), Recording()
    dispatch.call_under(mode, linear, (torch.ones(2, 2),) * 2, {})
    assert mode.seen == [aten.t.default, aten.mm.default]
    assert dispatch.native_call(aten.neg.default)(torch.ones(())) == -1


def test_a_mode_ends_with_its_call_and_kernels_are_out_of_its_sight():
    def look():
        with torch.autocast("cpu"), torch.inference_mode():
            product = dispatch.on_kernels(torch.mm)(weight, weight)
        assert dispatch.modes() == [mode] and not mode.seen
        assert product.dtype is torch.float32 and not (product.requires_grad or product.is_inference())
        raise KeyError

    mode, weight = Recording(), torch.ones(2, 2, requires_grad=True)
    with pytest.raises(KeyError):
        dispatch.call_under(mode, look, (), {})
    assert dispatch.count_modes() == 0


def test_the_compiler_stays_out():
    graphs, double = [], lambda x: x * 2
    function = dispatch.never_compile(lambda x: double(x))
    assert torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(())) == 2
    torch.compiler.reset()
    assert not graphs


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_tracer_is_noticed():
    seen = []
    torch.jit.trace(lambda x: seen.append(dispatch.is_tracing()) or x + 1, torch.ones(1), check_trace=False)
    assert seen == [True] and not dispatch.is_tracing()


def test_a_wrapper_has_no_address_until_it_is_given_memory():
    arguments, real = dispatch.wrapper_arguments((2, 3), (1, 2), 0, torch.float32, CPU), torch.ones(5)
    dispatch.guard_address(wrapper := dispatch.new_wrapper(Wrapper, *arguments))
    assert (wrapper.shape, wrapper.stride()) == ((2, 3), (1, 2))
    with pytest.raises(RuntimeError):
        wrapper.data_ptr()
    dispatch.retarget(wrapper, real[1:])
    assert wrapper.shape == (4,) and wrapper.data_ptr() == real[1:].data_ptr() and dispatch.share_storage(wrapper, real)
    conjugate = dispatch.over_memory_of(Wrapper, (real * 1j).conj(), is_inference=True)
    assert conjugate.is_conj() and conjugate.is_inference()


def test_the_profiler_records_the_shape_of_a_wrapper():
    assert torch.autograd.profiler._is_profiler_enabled is False
    with torch.profiler.profile(record_shapes=True) as profile:
        arguments = dispatch.wrapper_arguments((2, 3), (3, 1), 0, torch.float32, CPU)
        dispatch.guard_address(wrapper := dispatch.new_wrapper(Wrapper, *arguments))
        torch.ops.aten.is_same_size(wrapper, wrapper)
        with pytest.raises(RuntimeError):
            wrapper.data_ptr()
    assert next(each.input_shapes for each in profile.events() if "is_same_size" in each.name) == [[2, 3]] * 2


@pytest.mark.parametrize("write", [lambda x: x.data.add_(1), lambda x: x.numpy(), lambda x: x[1:].data_ptr()])
def test_a_mark_outlasts_reads_and_no_write(write):
    tensor = torch.ones(4)
    address = tensor.data_ptr()
    assert dispatch.mark_unwritten(tensor) and (tensor @ tensor, tensor + 1) and dispatch.is_unwritten(tensor[1:])
    write(tensor)
    assert not dispatch.is_unwritten(tensor) and tensor.data_ptr() == address


def test_memory_that_is_not_torchs_cannot_be_marked():
    assert not dispatch.mark_unwritten(torch.frombuffer(bytearray(4), dtype=torch.uint8))


def test_views_have_their_bases_storage_id():
    base = torch.ones(4)
    assert dispatch.storage_id(base) == dispatch.storage_id(base[1:]) != dispatch.storage_id(base.clone())
    assert dispatch.storage_id(base.to_sparse()) == 0


def test_views_of_no_memory_are_checked_like_real_ones():
    nothing = dispatch.without_memory(1 << 50).view(torch.float32)
    assert nothing.view(4, -1)[1].storage_offset() == 1 << 46
    with pytest.raises(RuntimeError, match="out of bounds"):
        nothing.as_strided((2,), (1 << 49,))


def test_views_and_their_holders():
    base = torch.ones(2, requires_grad=True) * 2
    assert not dispatch.has_other_holders(base) and not dispatch.is_view(base)
    view, other = dispatch.plain_view(base), torch.zeros(3)
    assert dispatch.has_other_holders(base) and dispatch.is_view(view) and dispatch.view_base(view) is base
    dispatch.swap(view, other)
    assert view.shape == (3,) and other.grad_fn is not None


def test_an_assignment_to_data_is_announced():
    seen, one, other = [], torch.ones(1), torch.ones(2)
    # On the meta device, since a kernel for the CPU may be in use in this process.
    library = dispatch.before_data_assignment(lambda each: seen.append(len(each)) or each, ["meta"])
    one.to("meta").data = other.to("meta")
    library._destroy()
    assert seen == [1, 2]


def test_the_functions_that_take_addresses_exist():
    assert all(callable(getattr(owner, name)) for owner, name in dispatch.TAKE_ADDRESSES[:1])
