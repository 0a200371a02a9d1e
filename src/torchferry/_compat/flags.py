"""torch's process-wide flags and defaults. tests/compat/test_flags.py fails when one of them moves."""

import contextvars
import functools
import importlib
import operator
import sys
from typing import Any

#: What torch imports on first use. An optimizer and DDP both import the compiler, which takes as long as torch itself.
#: The compiler's exit handler imports tabulate.
LATE_IMPORTS = ("torch._dynamo", "torch.profiler._cupti_monitor", "tabulate")
#: `manual_seed` formats its stack for each kind of device. In a loader's worker, that reads these modules' source.
SEEDING_STACK = (
    *("torch.utils.data._utils.worker", "torch._compile", "torch._dynamo.eval_frame", "torch.random"),
    *("torch.cuda.random", "torch.xpu", "torch.xpu.random", "torch.mtia"),
)
# These flags are set in this order, since the older switches for TF32 overwrite the newer ones.
_ATTRIBUTES = (
    "backends.cudnn.enabled",
    "backends.cudnn.benchmark",
    "backends.cudnn.deterministic",
    "backends.cudnn.allow_tf32",
    "backends.cuda.matmul.allow_fp16_reduced_precision_reduction",
    "backends.cuda.matmul.allow_bf16_reduced_precision_reduction",
    "backends.cuda.matmul.allow_fp16_accumulation",
    "backends.mkldnn.enabled",
    "backends.mkldnn.deterministic",
    "backends.quantized.engine",
    "backends.fp32_precision",
    "backends.cuda.matmul.fp32_precision",
    "backends.cudnn.fp32_precision",
    "backends.cudnn.conv.fp32_precision",
    "backends.cudnn.rnn.fp32_precision",
    "backends.mkldnn.matmul.fp32_precision",
    "utils.deterministic.fill_uninitialized_memory",
    "distributions.Distribution._validate_args",  # the compiler switches it off
)
#: The flags that have a getter and a setter, by their names under `torch`.
_FUNCTIONS = {
    "get_default_dtype": "set_default_dtype",
    "get_float32_matmul_precision": "set_float32_matmul_precision",
    "get_deterministic_debug_mode": "set_deterministic_debug_mode",
    "is_anomaly_enabled": "set_anomaly_enabled",
    "is_warn_always_enabled": "set_warn_always",
    "get_num_threads": "set_num_threads",
    "multiprocessing.get_sharing_strategy": "multiprocessing.set_sharing_strategy",
    "backends.mha.get_fastpath_enabled": "backends.mha.set_fastpath_enabled",
    **{
        f"backends.cuda.{kernel}_sdp_enabled": f"backends.cuda.enable_{kernel}_sdp"
        for kernel in ("flash", "mem_efficient", "math", "cudnn")
    },
}
_CONFIGS = ("torch._dynamo.config", "torch._inductor.config", "torch._functorch.config")


_getter = functools.cache(operator.attrgetter)


def _find(path: str) -> Any:
    return _getter(path)(sys.modules["torch"])


def _read(name: str) -> object:
    """Returns a flag's value.

    Returns None if this torch lacks it, or raises because its two ways to set TF32 were mixed.
    """
    try:
        return _find(name)() if name in _FUNCTIONS else _find(name)
    except (AttributeError, RuntimeError):
        return None


def _overrides(config: Any) -> dict[str, object]:
    """Returns the compiler's simple settings that were changed. The public way to list them copies all the others."""
    simple = (bool, int, float, str, type(None))
    entries = config._config
    if type(next(iter(entries.values())).user_override) is contextvars.ContextVar:
        # The context holds only the few variables that were set, and each has the name of its setting.
        named = ((variable, entries.get(variable.name)) for variable in contextvars.copy_context())
        changed = {each.name: each.get() for each, entry in named if entry is not None and entry.user_override is each}
    else:
        changed = {name: entry.user_override for name, entry in entries.items()}
    return {name: value for name, value in changed.items() if type(value) in simple}


def capture(*, of_compiler: bool = True) -> dict[str, object]:
    """Returns the flags as plain values, for `apply` in another process. It is empty if torch is not imported."""
    if "torch" not in sys.modules:
        return {}
    found = {name: value for name in (*_FUNCTIONS, *_ATTRIBUTES) if (value := _read(name)) is not None}
    # The dtype is sent by name, since unpickling one would import torch.
    found["get_default_dtype"] = str(found["get_default_dtype"]).removeprefix("torch.")
    configs = [name for name in _CONFIGS if of_compiler and name in sys.modules]
    return found | {name: changed for name in configs if (changed := _overrides(sys.modules[name]))}


def apply(flags: dict[str, Any]) -> None:
    if not flags:
        return
    torch = importlib.import_module("torch")
    for name, value in flags.items():
        value = getattr(torch, value) if name == "get_default_dtype" else value
        if name in _CONFIGS:
            config = importlib.import_module(name)
            for setting, choice in value.items():
                setattr(config, setting, choice)
        elif _read(name) == value:
            continue
        elif name in _FUNCTIONS:
            _find(_FUNCTIONS[name])(value)
        else:
            owner, _, attribute = name.rpartition(".")
            setattr(_find(owner), attribute, value)
