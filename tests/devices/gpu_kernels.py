"""Stand-ins on the CPU for the kernels that only CUDA, ROCm and XPU have. Importing this registers them.

Each returns the kinds of result that the real kernel does, and refuses what that refuses. Dropout's seeds and the
workspaces matter as they do there, so a backward kernel that gets another process's gives wrong gradients.
"""

import math

import torch
import torch.nn.functional as F

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")
#: Each operator that has a stand-in, by its name.
STAND_INS = {}


def stand_in(name):
    def register(function):
        STAND_INS[name] = function
        _library.impl(name, function, "CPU")
        return function

    return register


def _gradients(function, inputs, of_outputs):
    """A kernel runs below autograd, which has to be switched on again for this."""
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.BackendSelect).add(torch._C.DispatchKey.ADInplaceOrView)
    no_autocast = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
    in_this_thread = torch.autograd.set_multithreading_enabled(False)
    with in_this_thread, torch._C._ForceDispatchKeyGuard(keys, no_autocast), torch.enable_grad():
        leaves = [each if each is None else each.float().clone().requires_grad_() for each in inputs]
        pairs = zip(function(*leaves), of_outputs, strict=False)
        sum((output * weights.float()).sum() for output, weights in pairs if weights is not None).backward()
    return [each if each is None else leaf.grad.to(each.dtype) for each, leaf in zip(inputs, leaves, strict=True)]


def _new_seed():
    return torch.empty((), dtype=torch.int64).random_(1 << 40)


def _dropped(values, probability, seed):
    if not probability:
        return values
    kept = torch.rand(values.shape, generator=torch.Generator().manual_seed(int(seed))) >= probability
    return values * kept / (1 - probability)


# Attention


def _attend(query, key, value, bias, dropout_p, is_causal, scale, seed):
    scores = query.float() @ key.float().mT * (scale or query.shape[-1] ** -0.5)
    if bias is not None:
        scores = scores + bias
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    output = _dropped(scores.softmax(-1), dropout_p, seed) @ value.float()
    return output.to(query.dtype).transpose(1, 2).contiguous().transpose(1, 2), scores.logsumexp(-1)


def _attention(query, key, value, bias, dropout_p, is_causal, scale):
    seed = _new_seed() if dropout_p else torch.tensor(-1)
    return *_attend(query, key, value, bias, dropout_p, is_causal, scale, seed), seed


def _attention_gradients(gradient, operands, out, logsumexp, *options):
    assert out.shape == gradient.shape and logsumexp.shape[:2] == out.shape[:2]
    return _gradients(lambda *leaves: _attend(*leaves, *options), operands, [gradient])


@stand_in("_scaled_dot_product_flash_attention")
def _flash(query, key, value, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
    output, logsumexp, seed = _attention(query, key, value, None, dropout_p, is_causal, scale)
    state, unused = torch.stack([seed, seed]).view(torch.uint64), torch.empty((), dtype=torch.uint64)
    return output, logsumexp, None, None, query.shape[2], key.shape[2], state, unused, query.new_empty(0)


@stand_in("_scaled_dot_product_flash_attention_backward")
def _flash_backward(gradient, query, key, value, out, logsumexp, *rest, scale=None):
    *_, dropout_p, is_causal, state, _ = rest
    options = dropout_p, is_causal, scale, state.view(torch.int64)[0]
    return tuple(_attention_gradients(gradient, [query, key, value, None], out, logsumexp, *options)[:3])


@stand_in("_scaled_dot_product_efficient_attention")
def _efficient(query, key, value, bias, wants_logsumexp, dropout_p=0.0, is_causal=False, *, scale=None):
    assert bias is None or bias.shape[:2] == query.shape[:2]
    output, logsumexp, seed = _attention(query, key, value, bias, dropout_p, is_causal, scale)
    padded = F.pad(logsumexp, (0, -query.shape[2] % 32))
    return output, padded if wants_logsumexp else padded[..., :0], seed, seed.clone()


@stand_in("_scaled_dot_product_efficient_attention_backward")
def _efficient_backward(
    gradient, query, key, value, bias, out, logsumexp, seed, _, p, mask, causal=False, *, scale=None
):
    *found, for_bias = _attention_gradients(gradient, [query, key, value, bias], out, logsumexp, p, causal, scale, seed)
    return *found, for_bias if mask[3] else None


@stand_in("_scaled_dot_product_cudnn_attention")
def _cudnn(query, key, value, bias, wants_logsumexp, dropout_p=0.0, is_causal=False, debug=False, *, scale=None):
    output, logsumexp, seed = _attention(query, key, value, bias, dropout_p, is_causal, scale)
    logsumexp = logsumexp[..., None] if wants_logsumexp else None
    return output, logsumexp, None, None, query.shape[2], key.shape[2], seed, seed.clone(), None


@stand_in("_scaled_dot_product_cudnn_attention_backward")
def _cudnn_backward(gradient, query, key, value, out, logsumexp, seed, _, bias, *rest, scale=None):
    return tuple(_attention_gradients(gradient, [query, key, value, bias], out, logsumexp, *rest[-2:], scale, seed)[:3])


@stand_in("_scaled_dot_product_fused_attention_overrideable")
def _xpu(query, key, value, bias=None, dropout_p=0.0, is_causal=False, debug=False, *, scale=None):
    output, logsumexp, seed = _attention(query, key, value, bias, dropout_p, is_causal, scale)
    return output, logsumexp, None, None, query.shape[2], key.shape[2], seed, seed.clone(), None


@stand_in("_scaled_dot_product_fused_attention_overrideable_backward")
def _xpu_backward(gradient, query, key, value, bias, mask, out, logsumexp, *rest, scale=None):
    *_, dropout_p, is_causal, seed, _ = rest
    options = dropout_p, is_causal, scale, seed
    return *_attention_gradients(gradient, [query, key, value, bias], out, logsumexp, *options)[:3], None


# Normalization and sampling


@stand_in("miopen_batch_norm")
def _miopen_batch_norm(input, weight, *rest):
    assert weight.dtype is torch.float32
    return aten.native_batch_norm(input, weight, *rest)


@stand_in("miopen_batch_norm_backward")
def _miopen_batch_norm_backward(input, gradient, weight, running_mean, running_var, mean, invstd, epsilon):
    statistics = running_mean, running_var, mean, invstd
    return aten.native_batch_norm_backward(gradient, input, weight, *statistics, True, epsilon, [True] * 3)


stand_in("cudnn_batch_norm")(lambda *args: (*_miopen_batch_norm(*args), torch.empty(0, dtype=torch.uint8)))
stand_in("cudnn_batch_norm_backward")(lambda *args: _miopen_batch_norm_backward(*args[:-1]))
stand_in("cudnn_grid_sampler")(lambda input, grid: _sample(input.float(), grid.float())[0].to(input.dtype))
stand_in("cudnn_grid_sampler_backward")(lambda *args: tuple(_gradients(_sample, args[:2], args[2:])))


def _sample(input, grid):
    return [aten.grid_sampler_2d(input, grid, 0, 0, True)]


@stand_in("_fused_rms_norm")
def _rms_norm(input, shape, weight, eps):
    rstd = (input.float().square().mean(tuple(range(-len(shape), 0)), keepdim=True) + (eps or 0)).rsqrt()
    return (input * rstd * (1 if weight is None else weight)).to(input.dtype), rstd


@stand_in("_fused_rms_norm_backward")
def _rms_norm_backward(gradient, input, shape, rstd, weight, mask):
    normalized, scaled = input * rstd, gradient.float() * (1 if weight is None else weight)
    along = (scaled * normalized).mean(tuple(range(-len(shape), 0)), keepdim=True)
    for_weight = (gradient * normalized).sum_to_size(shape).to(weight.dtype) if mask[1] else None
    return ((scaled - normalized * along) * rstd).to(input.dtype), for_weight


# Recurrent layers


def _lstm(gates, cx):
    into, forget, cell, out = gates.chunk(4, 1)
    cy = forget.sigmoid() * cx + into.sigmoid() * cell.tanh()
    return out.sigmoid() * cy.tanh(), cy


def _gru(of_input, of_hidden, hx):
    (r, z, n), (hr, hz, hn) = of_input.chunk(3, 1), of_hidden.chunk(3, 1)
    return [torch.lerp((n + (r + hr).sigmoid() * hn).tanh(), hx, (z + hz).sigmoid())]


@stand_in("_thnn_fused_lstm_cell")
def _lstm_cell(of_input, of_hidden, cx, input_bias=None, hidden_bias=None):
    gates = of_input + of_hidden + (0 if input_bias is None else input_bias + hidden_bias)
    return *_lstm(gates, cx), gates


@stand_in("_thnn_fused_lstm_cell_backward_impl")
def _lstm_cell_backward(for_hy, for_cy, cx, cy, workspace, has_bias):
    for_gates, for_cx = _gradients(_lstm, [workspace, cx], [for_hy, for_cy])
    return for_gates, for_cx, for_gates.sum(0) if has_bias else None


@stand_in("_thnn_fused_gru_cell")
def _gru_cell(of_input, of_hidden, hx, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        of_input, of_hidden = of_input + input_bias, of_hidden + hidden_bias
    return *_gru(of_input, of_hidden, hx), torch.cat([of_input, of_hidden, hx], 1)


@stand_in("_thnn_fused_gru_cell_backward")
def _gru_cell_backward(for_hy, workspace, has_bias):
    found = _gradients(_gru, workspace.split(3 * for_hy.shape[1], 1), [for_hy])
    return *found, *(each.sum(0) if has_bias else None for each in found[:2])


def _layers(input, hx, cx, weights, dropout, seed):
    """An LSTM if there is a `cx`, and otherwise a GRU, in one direction, on a sequence that comes first."""
    ends = []
    for layer, (w_input, w_hidden, b_input, b_hidden) in enumerate(zip(*[iter(weights)] * 4, strict=True)):
        state, outputs = [hx[layer], None if cx is None else cx[layer]], []
        for step in _dropped(input, dropout if layer else 0, seed + layer):
            gates = F.linear(step, w_input, b_input), F.linear(state[0], w_hidden, b_hidden)
            state = _gru(*gates, state[0]) if cx is None else _lstm(sum(gates), state[1])
            outputs.append(state[0])
        input = torch.stack(outputs)
        ends.append(state)
    return input, *map(torch.stack, zip(*ends, strict=True))


def _unflattened(buffer, like):
    parts = buffer.split([each.numel() for each in like])
    return [part.view(each.shape) for part, each in zip(parts, like, strict=True)]


@stand_in("_cudnn_init_dropout_state")
def _dropout_state(dropout, train, seed, **options):
    return torch.tensor([seed % (1 << 40)]).view(torch.uint8).clone()


def _rnn(input, weights, buffer, hx, cx, batch_first, dropout, train, seed):
    assert hx.is_contiguous() and (cx is None or cx.is_contiguous())
    buffer = torch.cat([each.flatten() for each in weights]) if buffer is None else buffer
    input = input.transpose(0, 1) if batch_first else input
    output, hy, *cy = _layers(input, hx, cx, _unflattened(buffer, weights), dropout * train, seed)
    reserve = torch.tensor([seed] * (input.shape[1] * train), dtype=torch.int64)
    reserve = reserve.view(torch.uint8) if train else reserve.to(torch.uint8)
    return output.transpose(0, 1) if batch_first else output, hy, cy[0] if cy else hx.new_empty(0), reserve, buffer


@stand_in("_cudnn_rnn")
def _cudnn_rnn(input, weights, _, buffer, hx, cx, *options):
    *_, batch_first, dropout, train, _, _, state = options
    seed = int(state.view(torch.int64).add_(100)) if dropout and train else 0
    return _rnn(input, weights, buffer, hx, cx, batch_first, dropout, train, seed)


@stand_in("miopen_rnn")
def _miopen_rnn(input, weights, _, hx, cx, *options):
    *_, batch_first, dropout, train, _, _, _ = options
    return _rnn(input, weights, None, hx, cx, batch_first, dropout, train, int(_new_seed()) if dropout else 0)


@stand_in("_cudnn_rnn_backward")
@stand_in("miopen_rnn_backward")
def _rnn_backward(input, weights, _, buffer, hx, cx, output, for_output, for_hy, for_cy, *options):
    *_, batch_first, dropout, _, _, _, _, reserve, mask = options
    turned = lambda each: each.transpose(0, 1) if batch_first and each is not None else each
    [seed] = set(seeds := reserve.view(torch.int64).tolist())
    assert len(seeds) == hx.shape[1] and turned(output).is_contiguous()
    reserve.zero_()  # as cuDNN does, it overwrites the workspace
    function = lambda input, hx, cx, buffer: _layers(input, hx, cx, _unflattened(buffer, weights), dropout, seed)
    found = _gradients(function, [turned(input), hx, cx, buffer], [turned(for_output), for_hy, for_cy])
    return turned(found[0]), *found[1:3], _unflattened(found[3], weights) if mask[3] else []
