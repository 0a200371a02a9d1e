"""A tensor with the whole batch's shape and strides, whose elements are shared among the processes.

It is a wrapper without memory, and autograd treats it like any other tensor. Its operators go to `dispatcher`. This
file has what does not go through an operator: addresses, NumPy, printing, pickling and `.data`. Each of those makes the
storage whole. The wrapper is then pointed at the real memory, and from there on differs only in its type.
"""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, TypeGuard

import torch

from torchferry._compat import compiler, dispatch
from torchferry._parallel import placement, storage
from torchferry._parallel.placement import Form, Geometry
from torchferry._parallel.replicas import LOCK
from torchferry._parallel.storage import SplitStorage

_PLAIN: Any = torch.Tensor
#: The storage of each wrapper that has memory of its own.
_OWN_MEMORY: SplitStorage = object.__new__(SplitStorage)
_OWN_MEMORY.layout = None
_EMPTY_STORAGES = weakref.WeakKeyDictionary[SplitStorage, torch.UntypedStorage]()


class SplitTensor(torch.Tensor):
    # In slots, so that the `__dict__` has only what the user has put there.
    __slots__ = ("_ferry_form", "_ferry_storage")

    _ferry_form: Form
    _ferry_storage: SplitStorage
    #: Told when native code or NumPy needs a split tensor's memory, with the name of what has asked for it.
    on_address: ClassVar[Callable[[str, SplitTensor], None]]

    __torch_function__ = dispatch.NO_TORCH_FUNCTION

    @property
    def data(self) -> Any:
        return super().data

    @data.setter
    def data(self, new: Any) -> None:
        """Assigns the data. Between two split tensors of one dtype, neither has to be whole for that."""
        with LOCK:
            if type(new) is SplitTensor and is_split(new) and (new.dtype, new.device) == (self.dtype, self.device):
                point_at(self, new._ferry_storage, new._ferry_form)
            else:
                _PLAIN.data.__set__(self, new)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        make_whole(self)
        return str(_PLAIN.__repr__(self, tensor_contents=tensor_contents))

    def __format__(self, specification: str) -> str:
        return (
            format(self.detach().item(), specification) if self.dim() == 0 else object.__format__(self, specification)
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _stand_in(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if not self.is_leaf:
            return _PLAIN.__deepcopy__(self, memo)  # torch refuses, in its own words
        (plain := _stand_in(self)).grad = self.grad
        return copy.deepcopy(plain, memo)

    def tolist(self) -> Any:
        return read(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        expose(self, "numpy")
        return _stand_in(self).numpy(force=force)

    def __coerce_same_metadata_as_tangent__(self, *_: object) -> SplitTensor:
        """The backward pass of compiled code asks this of a gradient that is not of the type that it has traced."""
        return self

    def untyped_storage(self) -> Any:
        if is_split(self) and compiler.is_at_work():  # it asks only to learn which of its inputs are aliases
            memory = self._ferry_storage
            return _EMPTY_STORAGES.setdefault(memory, _PLAIN.untyped_storage(wrap(memory, memory.form)))
        expose(self, "untyped_storage")
        return super().untyped_storage()

    def as_subclass(self, cls: Any) -> Any:
        return unwrapped(self).as_subclass(cls)


# torch prints a subclass's name in place of the word "tensor". Its `repr` and its qualified name stay as they are.
SplitTensor.__name__ = "tensor"


def _on_memory(name: str) -> Callable[..., Any]:
    @functools.wraps(usual := getattr(torch.Tensor, name))
    def method(self: SplitTensor, *args: Any, **kwargs: Any) -> Any:
        for each in (self, *args):
            expose(each, name)
        return usual(self, *args, **kwargs)

    return method


def _on_one_number(name: str) -> Callable[..., Any]:
    """Wraps a method such as `__float__`.

    `torch.tensor([loss])` calls it with subclasses off, bypassing `dispatcher`.
    """

    def method(self: SplitTensor) -> Any:
        if self.numel() == 1:
            make_whole(self)
        return getattr(torch.Tensor, name)(self)

    return method


def _in_python(name: str) -> Callable[..., Any]:
    """Wraps a method such as `apply_`, which calls a function for each element. torch refuses it to subclasses."""

    def method(self: SplitTensor, *args: Any) -> Any:
        getattr(_stand_in(self), name)(*(_stand_in(each) if type(each) is SplitTensor else each for each in args))
        return self

    return method


def _restriding(name: str) -> Callable[..., Any]:
    """Wraps a method such as `squeeze_`, which changes a tensor's shape in place.

    After a write to a subclass's view, autograd finds the view again by repeating the operators that made it. It knows
    nothing of those that were done in place, to the view or to its base, and would give a wrong gradient. So the
    Python object takes the place of a view that is made out of place.
    """
    in_place = getattr(torch.Tensor, f"{name}_")

    def method(self: SplitTensor, *args: Any, **kwargs: Any) -> Any:
        is_view = dispatch.is_view(self)
        may_have_views = not self.is_leaf and dispatch.has_other_holders(self)
        if not (is_view or may_have_views) or not torch.is_grad_enabled() or self.retains_grad:
            return in_place(self, *args, **kwargs)
        new = getattr(self, name)(*args, **kwargs)
        if is_view:
            in_place(self, *args, **kwargs)  # it raises what one device would
        else:
            torch.autograd.graph.increment_version(self)
        with LOCK:
            dispatch.swap(self, new)
            self._ferry_storage, new._ferry_storage = new._ferry_storage, self._ferry_storage
            self._ferry_form, new._ferry_form = new._ferry_form, self._ferry_form
        return self

    return method


for _name in ("t", "transpose", "swapdims", "swapaxes", "squeeze", "unsqueeze", "as_strided"):
    setattr(SplitTensor, f"{_name}_", _restriding(_name))
for _name in ("data_ptr", "const_data_ptr", "is_set_to", "__dlpack__"):
    if hasattr(torch.Tensor, _name):
        setattr(SplitTensor, _name, _on_memory(_name))
for _name in ("__float__", "__int__", "__index__", "__bool__", "__complex__"):
    setattr(SplitTensor, _name, _on_one_number(_name))
for _name in ("apply_", "map_", "map2_"):
    setattr(SplitTensor, _name, _in_python(_name))


def wrap(memory: SplitStorage, form: Form) -> SplitTensor:
    tensor: SplitTensor = dispatch.new_wrapper(SplitTensor, *form.arguments)
    dispatch.guard_address(tensor)
    tensor._ferry_storage, tensor._ferry_form = memory, form
    return tensor


@dispatch.on_kernels
def wrap_whole(view: torch.Tensor, base: SplitTensor) -> torch.Tensor:
    """A view of a whole wrapper is a wrapper too, so that it has the methods of `_restriding`."""
    if view.layout is not torch.strided or view.is_nested:
        return view
    tensor = dispatch.over_memory_of(SplitTensor, view, is_inference=base.is_inference())
    tensor._ferry_storage, tensor._ferry_form = _OWN_MEMORY, base._ferry_form
    return tensor


def is_split(tensor: object) -> bool:
    return type(tensor) is SplitTensor and tensor._ferry_storage.layout is not None


def is_one_row(tensor: SplitTensor) -> bool:
    """Whether it is a view that no process can take of its own part, of a storage that is still split."""
    return type(tensor._ferry_storage.layout) is placement.Chunks and tensor._ferry_form.placement is None


def has_become_whole(tensor: object) -> TypeGuard[SplitTensor]:
    return type(tensor) is SplitTensor and tensor._ferry_storage.layout is None


def note_replication(tensor: object) -> bool:
    """Tells a wrapper that its storage has been added up in every process. Returns whether that is news to it."""
    if type(tensor) is not SplitTensor or not isinstance(layout := tensor._ferry_storage.layout, placement.Replicated):
        return False
    before, tensor._ferry_form = tensor._ferry_form, tensor._ferry_form.with_layout(layout)
    return before.layout is not layout


def placement_of(tensor: torch.Tensor) -> placement.Placement | None:
    return tensor._ferry_form.placement if type(tensor) is SplitTensor else None


@dispatch.on_kernels
def point_at(tensor: SplitTensor, memory: SplitStorage, form: Form) -> None:
    """Makes the wrapper another view, or a view of another storage, as `t_()` and `.data =` do."""
    with dispatch.inference_mode(tensor.is_inference()):
        source = wrap(memory, form)
    try:
        dispatch.retarget(tensor, source)
    finally:
        tensor._ferry_storage, tensor._ferry_form = memory, form


@dispatch.on_kernels
def make_whole(tensor: SplitTensor) -> None:
    """Gives the wrapper real memory. Its aliases find that memory when they are next used."""
    with LOCK:
        if (memory := tensor._ferry_storage) is not _OWN_MEMORY:
            storage.make_whole(memory)
            dispatch.retarget(tensor, placement.view_of(memory.local, Geometry.of(tensor)))
            tensor._ferry_storage = _OWN_MEMORY


def follow(tensor: SplitTensor, plain: torch.Tensor) -> None:
    """Points a wrapper at its `alias` again, which an operator may have resized or given new memory."""
    if Geometry.of(tensor) != Geometry.of(plain) or not dispatch.share_storage(tensor, plain):
        dispatch.retarget(tensor, plain)


def expose(value: object, name: str) -> None:
    """Makes a value whole if it is a split tensor, for something called `name` that is about to take its address."""
    if type(value) is SplitTensor:
        if is_split(value):
            SplitTensor.on_address(name, value)
        make_whole(value)


@dispatch.on_kernels
def alias(tensor: SplitTensor) -> torch.Tensor:
    """Makes the tensor whole, and returns a plain tensor over its memory, outside autograd."""
    make_whole(tensor)
    plain: torch.Tensor = torch.ops.aten.alias.default(tensor)
    return plain


def whole_view(tensor: SplitTensor) -> torch.Tensor:
    """Like `alias`, but it leaves the wrapper to find its memory when it is next used. Call it `on_kernels`."""
    if (memory := tensor._ferry_storage) is _OWN_MEMORY:
        return alias(tensor)
    storage.make_whole(memory)
    return placement.view_of(memory.local, tensor._ferry_form.geometry)


def read(tensor: SplitTensor) -> torch.Tensor:
    """Returns a plain tensor with its values, not to be written to. Rows stay split, so later work on them does too."""
    with LOCK:
        memory = tensor._ferry_storage
        if type(memory.layout) is placement.Chunks and not is_one_row(tensor):
            return storage.gather(memory, tensor._ferry_form)
        return alias(tensor)


def replicated(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a copy of a tensor with rows that every process has all of. Any other tensor is returned as it is."""
    if type(tensor) is not SplitTensor or type(tensor._ferry_storage.layout) is not placement.Chunks:
        return tensor
    memory = storage.all_gather(tensor._ferry_storage, tensor._ferry_form)
    return wrap(memory, memory.form)


def unwrapped(value: Any) -> Any:
    """Returns a plain alias of a split tensor, through which gradients flow. Any other value is returned as it is."""
    if type(value) is not SplitTensor:
        return value
    make_whole(value)
    with torch.enable_grad():
        plain = dispatch.plain_view(value) if value.requires_grad else value.detach()
    vars(plain).update(vars(value))
    return plain


def _stand_in(tensor: SplitTensor) -> torch.Tensor:
    """Returns a plain leaf over the tensor's memory, with its attributes."""
    plain = alias(tensor)
    vars(plain).update(vars(tensor))
    return plain.requires_grad_() if tensor.requires_grad else plain
