"""Importing this gives torch an accelerator called "sim", on its PrivateUse1 backend. It cannot be taken away again.

Its tensors are plain `torch.Tensor`s that are not on the CPU. Their memory is the host's, with another device written
on it, and each operation runs on CPU views of that memory. It copies what is awkward about CUDA:

- It starts on first use, and a fork of a process that has started it cannot use it.
- An operation on tensors of two devices raises, and so does one that needs more memory than `runtime.limit`.
- Each device has a generator. Seeds and states that are set before the start are put off, and the seeds then win.
- SIM_VISIBLE_DEVICES chooses among its devices, of which there are two by default.
- Autograd runs a backward pass on the first device in a thread of its own.
- It has the kernels that only GPUs have (`gpu_kernels`), and counts what would take time on one (`counters`).

Its backend, "simccl", copies NCCL. It takes no CPU tensor and gives ten minutes to a collective. A collective is only
enqueued, and one whose peer has gone waits for ever.
"""

import contextlib
import ctypes
import datetime
import functools
import os
import threading
import types
import warnings

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.devices import counters, gpu_kernels

runtime = types.SimpleNamespace(pid=None, current=0, contexts=set(), generators={}, limit=None, enqueued=[])
_put_off, _aborted = {"states": [], "seeds": []}, []


# The module `torch.sim`


def device_count():
    return len([each for each in os.environ.get("SIM_VISIBLE_DEVICES", "0,1").split(",") if each])


def is_available():
    return device_count() > 0


def is_initialized():
    return runtime.pid == os.getpid()


def _is_in_bad_fork():
    return runtime.pid not in (None, os.getpid())


def init():
    if _is_in_bad_fork():
        raise RuntimeError("Cannot re-initialize sim in forked subprocess")
    if runtime.pid is None:
        runtime.pid = os.getpid()
        for call in (*_put_off["states"], *_put_off["seeds"]):
            call()


def _index(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    if (index := runtime.current if index is None else index) >= device_count():
        raise RuntimeError(f"sim error: invalid device ordinal {index}")
    return index


def _use(device):
    init()
    runtime.contexts.add(index := _index(device))
    if index:  # torch's guard for a Python backend knows of one device's thread
        torch.autograd.set_multithreading_enabled(False)
    return index


def current_device():
    init()
    return runtime.current


def set_device(device):
    runtime.current = _use(device)


def synchronize(device=None):
    counters.wait(_use(device))
    _finish_collectives()


def _generator(device):
    return runtime.generators.setdefault(_index(device), torch.Generator())


def _now_or_later(queue, call):
    call() if is_initialized() else _put_off[queue].append(call)


def manual_seed(seed):
    _now_or_later("seeds", lambda: _generator(None).manual_seed(seed + 1))  # not the CPU's numbers


def manual_seed_all(seed):
    _now_or_later("seeds", lambda: [_generator(index).manual_seed(seed + 1) for index in range(device_count())])


def get_rng_state(device="sim"):
    init()
    return _generator(device).get_state()


def set_rng_state(state, device="sim"):
    _now_or_later("states", lambda: _generator(device).set_state(state))


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


_module = types.ModuleType("torch.sim")
for _function in (
    *(device_count, is_available, is_initialized, _is_in_bad_fork, init, current_device, set_device, synchronize),
    *(manual_seed, manual_seed_all, get_rng_state, set_rng_state, get_amp_supported_dtype),
):
    setattr(_module, _function.__name__, _function)
_module.runtime, _module._lazy_seed_tracker = runtime, types.SimpleNamespace(get_calls=lambda: _put_off["seeds"])
_setup_privateuseone_for_python_backend("sim", backend_module=_module)


# Tensors

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_DLPACK_PRIVATE_USE = 12


def _through_dlpack(host, index):
    capsule = torch.utils.dlpack.to_dlpack(host)
    after_data = _capsule_pointer(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
    (ctypes.c_int32 * 2).from_address(after_data)[:] = _DLPACK_PRIVATE_USE, index
    return torch._C._from_dlpack(capsule)


class _StorageImpl(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("methods", "references", "data", "deleter", "context")),
        *(("device_type", ctypes.c_int8), ("device_index", ctypes.c_int8)),
    )


def _on_device(host, device):
    """A tensor over the same memory. The storage itself changes its device, so that it can be copy-on-write."""
    index, memory = _use(device), host.untyped_storage()
    if runtime.limit is not None and memory.nbytes() > runtime.limit:
        raise torch.OutOfMemoryError("sim out of memory")
    if not host.numel():  # torch would look up the device of a null pointer
        host = torch.empty(1, dtype=host.dtype, device="cpu").as_strided(host.shape, host.stride())
        return _through_dlpack(host, index)
    if not memory.resizable():  # it is a view of an operand
        return _through_dlpack(host, index)
    if memory.device.type == "cpu":
        native = _StorageImpl.from_address(memory._cdata)
        assert (native.data, native.device_type, native.device_index) == (memory.data_ptr(), 0, -1)
        native.device_type, native.device_index = int(torch._C._autograd.DeviceType.PrivateUse1), index
        counters.allocate(index, memory)
    made = _through_dlpack(torch.empty(1, dtype=host.dtype, device="cpu"), index)
    geometry = host.storage_offset(), host.shape, host.stride()
    return torch.ops.aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNELS, made, memory, *geometry)


def _on_host(tensor, is_written=True):
    """The same the other way. The view does not keep the memory alive."""
    if tensor.device.type != "sim":
        return tensor
    _use(tensor.device)
    host, memory = torch.empty(0, dtype=tensor.dtype, device="cpu"), tensor.untyped_storage()
    if tensor.shape == (0,):  # an operation may resize it, as its `out`
        return host
    address = memory.data_ptr() if is_written else torch._C._data_address(tensor)
    memory = torch._C._construct_storage_from_data_pointer(address, torch.device("cpu"), memory.nbytes())
    return host.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _written(operator, args, kwargs):
    """The ids of the tensors that an operation writes to. Schemas leave out the running statistics."""
    given = dict(zip((each.name for each in operator._schema.arguments), args, strict=False)) | kwargs
    names = [each.name for each in operator._schema.arguments if each.is_write or each.name.startswith("running_")]
    return {id(each) for each in tree_leaves([given.get(name) for name in names])}


@contextlib.contextmanager
def _drawing_from(generator):
    own = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(own)


def _run_on_host(operator, *args, **kwargs):
    _finish_collectives()
    tensors = {id(each): each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)}
    devices = {each.device for each in tensors.values() if each.dim() or each.device.type == "sim"}
    if len(devices) > 1 and "index" not in operator.name():
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got {devices}")
    target = kwargs.get("device") or next(each for each in devices if each.type == "sim")
    written = _written(operator, args, kwargs)
    views = {key: _on_host(tensor, key in written) for key, tensor in tensors.items()}
    if torch.is_tensor(out := kwargs.get("out")) and not out.dim() and not out.is_cpu:
        views[id(out)] = views[id(out)].clone()  # the operation may have to give it more memory
    counters.run(_use(target), operator, tensors.values())
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: views[id(tensor)], (args, kwargs))
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    with _drawing_from(_generator(_use(target))) if is_random else contextlib.nullcontext():
        result = operator(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))
    for key, tensor in tensors.items():
        if tensor.shape != views[key].shape:
            tensor.data = _on_device(views[key], tensor.device)
        elif tensor is out and not out.dim():
            _on_host(out).copy_(views[key])
    originals = {id(view): tensors[key] for key, view in views.items()}
    return tree_map_only(
        torch.Tensor, lambda t: originals[id(t)] if id(t) in originals else _on_device(t, target), result
    )


def _copy_from(source, target, non_blocking=False):
    _finish_collectives()
    counters.copy(source, target)
    _on_host(target).copy_(_on_host(source, is_written=False))
    return target


def _resize(tensor, size, memory_format=None):
    if tensor.shape != tuple(size):
        tensor.data = _on_device(_on_host(tensor).clone().resize_(size), tensor.device)
    return tensor


def _new_storage(cls, *args, **kwargs):
    """A backend in Python has no allocator, and torch would crash on asking it for memory."""
    if torch.device(kwargs.get("device") or "cpu").type == "sim":
        return torch.empty(*args or (0,), dtype=torch.uint8, device=kwargs["device"]).untyped_storage()
    return torch._C.StorageBase.__new__(cls, *args, **kwargs)


_every, _aten, _c10d = (torch.library.Library(name, "IMPL") for name in ("_", "aten", "c10d"))
_every.fallback(_run_on_host, "PrivateUse1")
_aten.impl("_copy_from", _copy_from, "PrivateUse1")
_aten.impl("resize_", _resize, "PrivateUse1")
_CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
for _name in (  # these change only a tensor's shape and storage, and the CPU's kernels do that for any device
    *("as_strided.default", "view.default", "_reshape_alias.default", "unfold.default"),
    *("view_as_real.default", "view_as_complex.default"),
    *("set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor"),
):
    _operator = functools.reduce(getattr, _name.split("."), torch.ops.aten)
    _aten.impl(_operator, functools.partial(_operator.redispatch, _CPU_KERNELS), "PrivateUse1")
for _name in (  # torch's own kernels for these would want more of a backend than one in Python has
    *("convolution.default", "convolution_backward.default", "remainder.Scalar", "mse_loss.default"),
    # `torch.tensor` calls these with modes switched off, and a fallback in Python then fails if any mode is on.
    *("empty.memory_format", "empty_strided.default"),
    *(f"{name}.default" for name in gpu_kernels.STAND_INS),
):
    _operator = functools.reduce(getattr, _name.split("."), torch.ops.aten)
    _aten.impl(_operator, functools.partial(_run_on_host, _operator), "PrivateUse1")
torch.UntypedStorage.__new__ = _new_storage


# Autocast


def _autocast(operator, is_lowered, *args, **kwargs):
    dtype = torch.get_autocast_dtype("sim") if is_lowered else torch.float32
    cast = lambda each: each.to(dtype) if each.is_floating_point() and each.dtype is not torch.float64 else each
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)):
        args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))
        return operator(*args, **kwargs)


_every.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
_LOWERED = ("linear", "addmm", "mm", "matmul", "bmm", "baddbmm", "conv2d", "scaled_dot_product_attention")
for _name in (*_LOWERED, "layer_norm", "cross_entropy_loss"):  # some of what CUDA's autocast does
    _operator = getattr(torch.ops.aten, _name).default
    _aten.impl(_operator, functools.partial(_autocast, _operator, _name in _LOWERED), "AutocastPrivateUse1")


# Collectives


def _make_simccl(store, rank, size, timeout):
    return dist.ProcessGroupGloo(store, rank, size, timeout)


def _default_timeout(backend, stock=dist.distributed_c10d._get_default_timeout):
    return datetime.timedelta(minutes=10) if backend == "simccl" else stock(backend)


def _abort(group):
    """gloo has no way to abort, but closes its connections when a wait times out."""
    backend = group._get_backend(torch.device("sim"))
    runtime.enqueued = []
    _aborted.append(backend)  # its destructor would wait for the collective that is being aborted
    for peer in set(range(group.size())) - {group.rank()}:
        with contextlib.suppress(RuntimeError):
            backend.recv([torch.empty(1, device="cpu")], peer, 1).wait(datetime.timedelta(milliseconds=1))


def _finish_collectives():
    enqueued = runtime.enqueued
    while enqueued:
        try:
            enqueued[0][0].wait()
        except RuntimeError:
            while runtime.enqueued is enqueued:  # NCCL does not notice, and goes on waiting until it is aborted
                threading.Event().wait(0.05)
            raise RuntimeError("NCCL communicator was aborted") from None
        del enqueued[0]


def _collective(operator, *args, **kwargs):
    """gloo refuses the device, so it works on host views, in a group that gives the CPU the device's backend."""
    group = dist.ProcessGroup.unbox(boxed := next(each for each in args if isinstance(each, torch.ScriptObject)))
    hosts = dist.ProcessGroup(dist.HashStore(), group.rank(), group.size())
    hosts._register_backend(
        torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, group._get_backend(torch.device("sim"))
    )
    _finish_collectives()
    counters.enter_collective(operator, args)
    views = tree_map(lambda each: _on_host(each) if torch.is_tensor(each) else each, args)
    output = operator(*(hosts.boxed() if each is boxed else each for each in views), **kwargs)
    work = dist.Work.unbox(output[-1] if isinstance(output, tuple) else output)
    is_listed = group in dist.distributed_c10d._world.pg_map
    is_simccl = "simccl" in dist.get_backend_config(group) if is_listed else group.name() != "gloo"
    if is_simccl and "barrier" not in operator.name():
        runtime.enqueued.append((work, args))
    else:
        work.wait()
    (done := torch.futures.Future()).set_result(args[0])  # DDP reads its result, which must be on the device
    finished = torch._C._distributed_c10d._create_work_from_future(done).boxed()
    return (args[0], finished) if isinstance(output, tuple) else finished


dist.Backend.register_backend("simccl", _make_simccl, devices=["sim"])
dist.Backend.default_device_backend_map["sim"] = "simccl"
dist.ProcessGroup.abort, dist.distributed_c10d._get_default_timeout = _abort, _default_timeout
with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # torch has kernels of its own for these, which pass the tensors on as they are
    for _name in (
        *("allreduce_", "broadcast_", "allgather_", "_allgather_base_"),
        *("gather_", "scatter_", "reduce_", "barrier"),
    ):
        _operator = getattr(torch.ops.c10d, _name).default
        _c10d.impl(_name, functools.partial(_collective, _operator), "PrivateUse1", allow_override=True)
