"""Layers that a script applies outside any module's call, as in `x @ model.weight` or in `model.encode(x)`.

No dispatch mode is on there, so a hook on the few operators that could start a split takes its place. One that uses a
parallel module's weight runs as a call of that module. Its result is split, and so the work after it is too.
"""

from __future__ import annotations

from typing import Any

import torch

from torchferry import _context
from torchferry._compat import dispatch, layer_hook
from torchferry._parallel import passes, registry, tensor
from torchferry._parallel.calls import THIS_THREAD, ModuleSettings

_LAYERS = [
    *(f"{name}.default" for name in ("linear", "matmul", "mm", "addmm", "bmm", "baddbmm", "einsum", "embedding")),
    *(f"conv{dims}d.{overload}" for dims in "123" for overload in ("default", "padding")),
    *("conv_transpose1d.default", "conv_transpose2d.input", "conv_transpose3d.input"),
]
#: The hook takes as long as a small product. Under `torchferry run` it is switched off after this many calls in a row
#: that have split nothing, until the script makes a parameter or a call is split.
_MOST_MISSES = 100
_ADOPTION = _context.process.state(registry.Adoption)


class _Misses:
    count = 0


def install() -> None:
    layer_hook.install(_LAYERS, _on_layer)
    layer_hook.switch(is_on=True)


def _on_layer(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if THIS_THREAD.is_inside or dispatch.count_modes() or dispatch.is_tracing() or not layer_hook.is_called_by_python():
        return kernel(*args, **kwargs)
    settings = _settings_for([each for value in args for each in (value if type(value) is list else [value])])
    result = kernel(*args, **kwargs) if settings is None else passes.forward(kernel, settings, args, kwargs)
    misses = _context.process.state(_Misses)
    misses.count = 0 if tensor.is_split(result) or registry.MEMBERS else misses.count + 1
    if misses.count >= _MOST_MISSES:
        misses.count = 0
        layer_hook.switch(is_on=False)
    return result


def _settings_for(values: list[Any]) -> ModuleSettings | None:
    bases = [dispatch.view_base(each) for each in values if isinstance(each, torch.Tensor)]
    weights = [each for each in bases if isinstance(each, torch.nn.Parameter) or (each.requires_grad and each.is_leaf)]
    if not weights or all(isinstance(each, torch.nn.Parameter) for each in bases):
        return None
    owner = next(filter(None, map(registry.owner_of, weights)), None)
    return owner or (_ADOPTION.adopt_weight(weights[-1]) if _ADOPTION.adopt_weight else None)
