"""Recurrent layers on a packed sequence.

Its data has each time step's rows in turn, and fewer at each step, so no dimension is the batch and no rule applies.
Instead the sequences are dealt out in turn, which evens out their lengths too. Each process then runs torch's own layer
on a packed sequence of its own, with its own count of rows.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from torchferry._compat import autograd, dispatch
from torchferry._parallel import mode
from torchferry._parallel.calls import ModuleCall
from torchferry._parallel.functions.kernels import NotRowwise
from torchferry._parallel.functions.splitting import SplitCall
from torchferry._parallel.placement import Rows
from torchferry._parallel.replicas import LOCK, Replicas

_LAYERS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


@dispatch.never_compile
def is_packed_call(module: nn.Module, args: tuple[Any, ...]) -> bool:
    return isinstance(module, nn.RNNBase) and bool(args) and isinstance(args[0], nn.utils.rnn.PackedSequence)


class PackedMode(torch.overrides.TorchFunctionMode):
    """It is on during such a module's call. A dispatch mode would see only the operators of each time step."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own = mode.current() if function in _LAYERS and not kwargs and torch.is_tensor(args[1]) else None
        if own is None or (call := own.current_call()) is None or args[1].dtype is not torch.int64 or args[1][0] < 2:
            return function(*args, **kwargs or {})
        if autograd.has_saved_tensor_hooks():  # a checkpoint must find the same saved tensors when it repeats the call
            return function(*args)
        data, _, _, weights, *_ = args
        if call.cost is not None:
            call.cost.work += len(data) * sum(each.numel() for each in weights) // 64
        with LOCK:
            replicas = call.replicas_for_a_start(data.device)
        try:
            return function(*args) if replicas is None else _dealt_out(function, replicas, call, *args)
        except NotRowwise:
            return function(*args)


def _dealt_out(
    layer: Callable[..., Any],
    replicas: Replicas,
    call: ModuleCall,
    data: torch.Tensor,
    sizes: torch.Tensor,
    state: Any,
    weights: list[torch.Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    is_training: bool,
    is_bidirectional: bool,
) -> tuple[torch.Tensor, ...]:
    processes = min(replicas.size, int(sizes[0]))
    # Whether each time step has each sequence, and so the process of each row of the data.
    is_present = torch.arange(int(sizes[0])) < sizes[:, None]
    of_sequences = torch.arange(int(sizes[0])) % processes
    of_data = of_sequences.expand_as(is_present)[is_present]
    own_sizes = [(own := is_present[:, rank::processes].sum(1))[own > 0] for rank in range(processes)]
    data_rows, state_rows = (
        Rows(dim, tuple(each.bincount().tolist())) for dim, each in enumerate((of_data, of_sequences))
    )
    data_order, state_order = (each.argsort(stable=True).to(data.device) for each in (of_data, of_sequences))
    states = [each.index_select(1, state_order) for each in (state if type(state) in (list, tuple) else [state])]

    # On the CPU torch draws the dropout between two layers for all the data at once, so that is done here too.
    stages = layers if dropout and is_training and data.is_cpu else 1
    options = has_biases, layers // stages, dropout if stages == 1 else 0.0, is_training, is_bidirectional
    run, finals = functools.partial(_on_own_sequences, layer.__name__, len(states), options), []
    for stage in range(stages):
        data = torch.dropout(data, dropout, True) if stage else data
        own_states = [each.chunk(stages)[stage] for each in states]
        own_weights = weights[len(weights) // stages * stage :][: len(weights) // stages]
        arguments = [data.index_select(0, data_order), torch.cat(own_sizes), *own_states, *own_weights]
        shares = [
            data_rows,
            Rows(0, tuple(map(len, own_sizes))),
            *[state_rows] * len(states),
            *[None] * len(own_weights),
        ]
        data, *final = SplitCall(
            layer.__name__, run, arguments, shares, (data_rows, state_rows), replicas, call, is_only_for_parts=True
        ).run()
        data = data.index_select(0, data_order.argsort())
        finals.append(final)
    return data, *(torch.cat(each).index_select(1, state_order.argsort()) for each in zip(*finals, strict=True))


def _on_own_sequences(name: str, states: int, options: tuple[Any, ...], data: Any, sizes: Any, *rest: Any) -> Any:
    return getattr(torch, name)(data, sizes, rest[:states] if name == "lstm" else rest[0], rest[states:], *options)
