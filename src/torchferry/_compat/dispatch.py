"""The insides of torch's dispatcher and of its tensors, as `parallel` needs them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
import torch.utils.dlpack
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._pytree import tree_unflatten as tree_unflatten

P = ParamSpec("P")
T = TypeVar("T")

_C: Any = torch._C
NO_TORCH_FUNCTION: Any = _C._disabled_torch_function_impl
#: Autograd, autocast, the transforms, the modes and the subclasses: all that comes before a device's own kernel.
_ABOVE_KERNELS = _C._dispatch_keyset_full() - _C._dispatch_keyset_full_after(_C.DispatchKey.Python)
_COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd
_COMPATIBLE = torch.ops.aten._has_compatible_shallow_copy_type.default
_has_kernel_for = _C._dispatch_has_kernel_for_dispatch_key

count_modes: Callable[[], int] = _C._len_torch_dispatch_stack
#: Like `torch.inference_mode`, but native, so that Ctrl-C cannot leave it half entered.
inference_mode: Any = _C._InferenceMode


class EagerMode(TorchDispatchMode):
    """A dispatch mode without the wrapper with which torch switches the compiler off at each operator.

    That wrapper is slow. Mark the handler with `never_compile` instead, which costs nothing for each call.
    """

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Tells the compiler to go on compiling under this mode."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def never_compile(function: Callable[P, T]) -> Callable[P, T]:
    """Has the compiler leave a function and all that it calls alone, when compiled code calls back into it."""
    frames = _C._dynamo.eval_frame
    if not hasattr(frames, "set_code_exec_strategy"):  # before torch 2.7
        return torch._disable_dynamo(function)  # type: ignore[no-any-return, unused-ignore]
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def call_under(mode: TorchDispatchMode, function: Callable[..., T], args: Sequence[Any], kwargs: dict[str, Any]) -> T:
    """Calls a function under a mode. With torch's `with mode`, an ill-timed Ctrl-C would leave the mode on for good."""
    try:
        _C._push_on_torch_dispatch_stack(mode)
        return function(*args, **kwargs)
    finally:
        try:  # noqa: SIM105
            _C._pop_torch_dispatch_stack(None)
        except RuntimeError:  # Ctrl-C came while `on_kernels` had taken it off
            pass


def modes() -> list[Any]:
    return [_C._get_dispatch_stack_at(at) for at in range(count_modes())]


def is_tracing() -> bool:
    """Whether TorchScript's tracer is recording this thread's operators."""
    return _C._get_tracing_state() is not None


#: Whether a transform such as `vmap` or `torch.func.grad` is running.
is_transforming: Callable[[], bool] = _C._are_functorch_transforms_active


def as_in_a_new_thread() -> Any:
    """Returns a context in which operators are dispatched as in a script's top level, also inside `on_kernels`."""
    keys, none = _C.DispatchKey, _C.DispatchKeySet(_C.DispatchKey.Undefined)
    autocast = (key for name, key in keys.__members__.items() if name.startswith("Autocast"))
    included = _C.DispatchKeySet(keys.BackendSelect) | _C.DispatchKeySet(keys.ADInplaceOrView)
    return _C._ForceDispatchKeyGuard(included, functools.reduce(type(none).add, autocast, none))


@never_compile
def without_modes(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Calls a function with all dispatch modes taken off the stack."""
    taken_off = []
    try:
        while count_modes():
            taken_off.append(_C._pop_torch_dispatch_stack(None))
        return function(*args, **kwargs)
    finally:
        while taken_off:
            _C._push_on_torch_dispatch_stack(taken_off.pop())


def on_kernels(function: Callable[P, T]) -> Callable[P, T]:
    """Has a function's operators go straight to the device's kernels, whatever its caller has switched on."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if count_modes():  # a kernel that is written in Python looks for modes itself, whatever keys are excluded
            return without_modes(call, *args, **kwargs)
        # These are native context managers, which Ctrl-C cannot leave half entered.
        with _C._InferenceMode(False), _C._ExcludeDispatchKeyGuard(_ABOVE_KERNELS), _C.DisableTorchFunction():
            return function(*args, **kwargs)

    return never_compile(call)


class Schema(NamedTuple):
    """What an operator's signature says about its arguments, by name."""

    #: The name is "add_" for any overload of `aten.add_`. Outside `aten`, it begins with the namespace.
    name: str
    arguments: list[str]
    defaults: dict[str, Any]
    written: list[str]
    #: The arguments that a result may be a view of.
    viewed: list[str]


def schema_of(operator: Any) -> Schema:
    schema = operator._schema
    return Schema(
        schema.name.removeprefix("aten::"),
        [each.name for each in schema.arguments],
        {each.name: each.default_value for each in schema.arguments},
        [each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write],
        [each.name for each in schema.arguments if each.alias_info and not each.alias_info.is_write],
    )


def functional_form(operator: Any) -> Any:
    """Returns the operator that returns what an `out=` or in-place one writes, or that views what a `_copy` copies."""
    schema, name = operator._schema, schema_of(operator).name
    if torch.Tag.view_copy in operator.tags and not schema.is_mutable:
        name = name.removesuffix("_copy")
    elif not schema.is_mutable:
        return None

    def inputs(of: Any) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in of.arguments if not each.is_out]

    packet: Any = getattr(torch.ops.aten, name.removesuffix("_"), None)
    others = (getattr(packet, each) for each in (packet.overloads() if packet else ()))
    return next(
        (each for each in others if not each._schema.is_mutable and inputs(each._schema) == inputs(schema)), None
    )


def is_overload(operator: object) -> bool:
    """Whether it is an ordinary operator, and not a higher-order one such as `torch.cond`, which takes anything."""
    return isinstance(operator, torch._ops.OpOverload)


def has_kernel(operator: Any, device_type: str) -> bool:
    return bool(_has_kernel_for(operator.name(), _C._dispatch_key_for_device(device_type)))


def is_composite(operator: Any) -> bool:
    """Whether native code can run it by calling other operators. Such an operator arrives only in inference mode."""
    if operator is _COMPATIBLE:  # it stands for an assignment to `.data`, and looks at the tensors itself
        return False
    return bool(_C._dispatch_has_kernel(operator.name()) and _has_kernel_for(operator.name(), _COMPOSITE))


def composite_kernel(operator: Any, device_type: str) -> Callable[..., Any] | None:
    """Returns the native code that runs the operator by calling others, or None if the device has its own kernel.

    `operator.decompose` would prefer the compiler's version in Python, which can draw other random numbers.
    """
    return None if has_kernel(operator, device_type) else functools.partial(operator._op_dk, _COMPOSITE)


def native_call(operator: Any) -> Callable[..., Any]:
    """Returns the operator's native function, which saves a frame in Python."""
    return operator._op  # type: ignore[no-any-return]


#: Makes a tensor without memory: `new_wrapper(cls, *wrapper_arguments(...))`. Pass it to `guard_address` at once.
new_wrapper: Any = torch.Tensor._make_wrapper_subclass
_NO_ADDRESS = "torchferry.parallel has split this tensor. Call its `data_ptr()` in Python first, to make it whole."


def wrapper_arguments(
    shape: Sequence[int], stride: Sequence[int], offset: int, dtype: torch.dtype, device: torch.device
) -> tuple[Any, ...]:
    return shape, stride, offset, None, dtype, torch.strided, device


def _guard_every_address(wrapper: torch.Tensor) -> None:
    # The profiler reads each operand's address as a mere label. An error there would garble the shapes that it records.
    if torch.autograd.profiler._is_profiler_enabled:
        _C._set_throw_on_mutable_data_ptr(wrapper)
    else:
        _C._set_storage_data_ptr_access_error_msg(_C._storage_address(wrapper), _NO_ADDRESS)


#: Makes native code that asks for a wrapper's address get an error, and not a null pointer. Only a CUDA build of torch
#: can do that for the untyped read-only address too.
guard_address: Callable[[torch.Tensor], None] = (
    _guard_every_address if hasattr(_C, "_set_storage_data_ptr_access_error_msg") else _C._set_throw_on_mutable_data_ptr
)

#: Whether nobody has asked for a writable address of a tensor's storage since `mark_unwritten`.
is_unwritten: Callable[[torch.Tensor], bool] = _C._is_cow_tensor


@on_kernels
def mark_unwritten(tensor: torch.Tensor) -> bool:
    """Marks a storage as copy-on-write, which torch undoes at the first write. `is_unwritten` reads the mark.

    The lazy clone is dropped at once, so no write has to copy. Returns False for a storage that torch does not own.
    """
    try:
        torch._lazy_clone(tensor)
    except RuntimeError:
        return False
    return True


def storage_id(tensor: torch.Tensor) -> int:
    return int(_C._storage_id(tensor)) if _C._has_storage(tensor) else 0


def without_memory(nbytes: int) -> torch.Tensor:
    """Returns CPU bytes that can be viewed but not read.

    Unlike a meta tensor's, their views are made by native code.
    """
    storage = _C._construct_storage_from_data_pointer(0, torch.device("cpu"), nbytes)
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


_make_subclass: Any = _C.TensorBase._make_subclass
_set_data: Any = _C.TensorBase.data.__set__


def over_memory_of(cls: type[T], source: torch.Tensor, *, is_inference: bool) -> T:
    """Returns an instance of the subclass `cls` with the memory and the geometry of `source`."""
    with _C._InferenceMode(is_inference), _C._ExcludeDispatchKeyGuard(_ABOVE_KERNELS):
        made = _make_subclass(cls, torch.ops.aten.set_.source_Tensor(source.new_empty(0), source))
    _C._set_conj(made, source.is_conj())
    _C._set_neg(made, source.is_neg())
    return made  # type: ignore[no-any-return]


def retarget(wrapper: torch.Tensor, source: torch.Tensor) -> None:
    """Gives a subclass's instance the memory and the geometry of `source`. It keeps its place in autograd's graph."""
    if type(source) is not type(wrapper):  # an out-of-tree device takes only a tensor with the very same dispatch keys
        source = over_memory_of(type(wrapper), source, is_inference=wrapper.is_inference())
    with _C._InferenceMode(wrapper.is_inference()), _C._ExcludeDispatchKeyGuard(_ABOVE_KERNELS):
        _set_data(wrapper, source)


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def has_other_holders(tensor: torch.Tensor) -> bool:
    """Whether native code refers to the tensor, as its views do."""
    return tensor._use_count() > 1  # type: ignore[attr-defined, no-any-return, unused-ignore]


def swap(one: torch.Tensor, other: torch.Tensor) -> None:
    """Exchanges all that torch knows of two tensors, their places in autograd's graph included."""
    _C._swap_tensor_impl(one, other)


def plain_view(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a view of the whole tensor, by `PLAIN_VIEW`, an operator that torch does not use on a subclass."""
    return torch.ops.aten._reshape_alias.default(tensor, tensor.shape, tensor.stride())  # type: ignore[no-any-return]


PLAIN_VIEW = "_reshape_alias"


def cudnn_dropout_state(seed: int, device: torch.device) -> torch.Tensor:
    """Returns the generators that cuDNN's recurrent layers draw from. They do not depend on the probability."""
    return torch.ops.aten._cudnn_init_dropout_state(0.5, True, seed, dtype=torch.uint8, device=device)  # type: ignore[no-any-return]


def before_data_assignment(prepare: Callable[[torch.Tensor], torch.Tensor], device_types: Sequence[str]) -> object:
    """Passes both sides of each `one.data = other` to `prepare`, until the result is dropped.

    torch asks this operator whether it may assign, and then copies the address without telling any subclass.
    """
    library = torch.library.Library("aten", "IMPL")

    def are_compatible(one: torch.Tensor, other: torch.Tensor) -> Any:
        return _COMPATIBLE._op_dk(_COMPOSITE, prepare(one), prepare(other))

    for kind in device_types:
        library.impl(_COMPATIBLE, never_compile(are_compatible), f"Autograd{_C._dispatch_key_for_device(kind)}")
    return library


#: The functions of torch's that take a tensor's address, and are neither operators nor its methods.
TAKE_ADDRESSES = ((torch.utils.dlpack, "to_dlpack"), (torch, "to_dlpack"))


def share_storage(one: torch.Tensor, other: torch.Tensor) -> bool:
    return bool(_C._is_alias_of(one, other))


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base
