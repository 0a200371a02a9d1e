"""What `torch.accelerator` lacks, or lacked in older versions. tests/compat/test_accelerators.py checks it."""

from typing import Any


def built_for() -> str | None:
    """Returns the type of accelerator that torch is built for, whether or not the machine has one.

    Before torch 2.7, `current_accelerator` raises where there is none, and does not count a CUDA build without a GPU.
    """
    import torch

    is_only_cuda = torch.backends.cuda.is_built() and torch._C._get_privateuse1_backend_name() == "privateuseone"
    if is_only_cuda and torch.__version__ < "2.7":  # there the question starts the driver, which spoils a fork
        return "cuda"
    try:
        device = torch.accelerator.current_accelerator()
    except RuntimeError:
        device = None
    if device is None or device.type == "cpu":
        return "cuda" if torch.backends.cuda.is_built() else None
    return device.type


def is_in_bad_fork(module: Any) -> bool:
    """In a forked child: whether the parent had touched the accelerator, which the child then cannot use."""
    return bool(getattr(module, "_is_in_bad_fork", bool)())


def mps_is_started() -> bool:
    """Whether MPS has been used. Its module has no `is_initialized`, but makes its generator on first use."""
    import torch

    return torch.mps._default_mps_generator is not None


def pending_seeds(module: Any) -> object:
    """Returns a value that changes whenever the accelerator is seeded before its start, or None if torch has none."""
    tracker = getattr(module, "_lazy_seed_tracker", None)
    return tracker and list(tracker.get_calls())


def can_share_data(one: Any, other: Any) -> bool:
    """Whether `one.data = other` is allowed. It is between the CPU and CUDA, but not with most out-of-tree devices."""
    import torch

    return bool(torch._has_compatible_shallow_copy_type(one, other))
