"""The models whose training steps are timed. Each function returns a model, its batches, and its loss function.

A CPU computes so slowly that a large model hides what a GPU would show. So each of `WORKS` makes one cost stand out.
"""

import dataclasses
import importlib
import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn


def from_transformers(name, **settings):
    model_class = getattr(importlib.import_module("transformers"), name)
    return model_class(model_class.config_class(use_cache=False, bos_token_id=None, eos_token_id=None, **settings))


def own_loss(model, tokens):
    return model(tokens, labels=tokens).loss


def on_logits(model, inputs, targets):
    outputs = model(inputs)
    return F.cross_entropy(getattr(outputs, "logits", outputs).flatten(0, -2), targets.flatten())


def on_squares(model, inputs):
    return model(inputs).square().mean()


def under_autocast(loss_of):
    def loss(model, *batch):
        with torch.autocast(batch[0].device.type, torch.bfloat16):
            return loss_of(model, *batch)

    return loss


def resnet(rows, pixels, **sizes):
    model = from_transformers("ResNetForImageClassification", **sizes)
    return model, [(torch.randn(rows, 3, pixels, pixels), torch.randint(model.num_labels, (rows,)))], on_logits


def gpt2(rows, length, **sizes):
    model = from_transformers("GPT2LMHeadModel", **sizes)
    return model, [(torch.randint(model.config.vocab_size, (rows, length)),)], own_loss


def llama(rows, lengths, **sizes):
    model = from_transformers("LlamaForCausalLM", **sizes)
    return model, [(torch.randint(model.config.vocab_size, (rows, each)),) for each in lengths], own_loss


class Adapted(nn.Module):
    def __init__(self, frozen):
        super().__init__()
        self.frozen, self.dropout = frozen, nn.Dropout(0.1)
        self.down, self.up = nn.Linear(frozen.in_features, 32, False), nn.Linear(32, frozen.out_features, False)

    def forward(self, x):
        return self.frozen(x) + self.up(self.down(self.dropout(x))) * 2


def lora_llama(rows, length, **sizes):
    model, *rest = llama(rows, [length], **sizes)
    for attention in (layer.self_attn for layer in model.requires_grad_(False).model.layers):
        attention.q_proj, attention.v_proj = Adapted(attention.q_proj), Adapted(attention.v_proj)
    return model, *rest


def convolutional():
    widths, layers = (3, 64, 64, 128, 128), []
    for number, (before, after) in enumerate(itertools.pairwise(widths)):
        layers += nn.Conv2d(before, after, 3, 1 + number // 2, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU()
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 10))
    return model, [(torch.randn(128, 3, 32, 32), torch.randint(10, (128,)))], on_logits


def language():
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0)
    return gpt2(16, 128, vocab_size=4096, n_embd=256, n_layer=4, n_head=4, **no_dropout)


def logits():
    model = nn.Sequential(nn.Embedding(50_000, 32), nn.Linear(32, 50_000))
    return model, [tuple(torch.randint(50_000, (2, 16, 128)))], on_logits


def weights():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(2048, 2048), nn.GELU()) for _ in range(12)))
    return model, [(torch.randn(16, 2048),)], on_squares


class Pointwise(nn.Linear):
    def forward(self, x):
        hidden = super().forward(x)
        for _ in range(4):
            hidden = hidden.sigmoid() * hidden + x / 10
        return hidden


def pointwise():
    return nn.Sequential(*(Pointwise(32, 32) for _ in range(6))), [(torch.randn(64, 2048, 32),)], on_squares


def compiled():
    model, *rest = pointwise()
    return torch.compile(model), *rest


def tiny_gpt2():
    return gpt2(8, 6, vocab_size=32, n_positions=8, n_embd=8, n_head=2)


def tiny_llama():
    sizes = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
    return llama(8, range(4, 20), **sizes, num_hidden_layers=16)


def tiny_resnet():
    return resnet(8, 32, embedding_size=4, hidden_sizes=[8] * 4)


@dataclasses.dataclass(frozen=True)
class Work:
    title: str
    build: Callable
    #: The largest ratios to DDP on two processes, of the time and of the memory that training adds.
    limit: float
    memory_limit: float | None = None
    #: Whether torchferry's only turn is under `run --compile`, on two processes.
    is_for_run_compile: bool = False


WORKS = {
    "convolutional": Work("A convolutional network", convolutional, 1.1),
    "language": Work("A GPT-2 of four layers", language, 1.1),
    "logits": Work("50,000 logits a token, with the loss outside the model", logits, 1.1, 1.2),
    "weights": Work("50 million weights and 16 rows", weights, 1.0, 1.2),
    "compiled": Work("Pointwise layers, which the script compiles", compiled, 1.1),
    "run_compile": Work("Eager pointwise layers, under `run --compile`", pointwise, 1.0, is_for_run_compile=True),
    "host": Work("Host time: GPT-2's operators on tiny tensors", tiny_gpt2, 3.0),
    "host_run_compile": Work("Host time: GPT-2 under `run --compile`", tiny_gpt2, 3.0, is_for_run_compile=True),
    "host_new_shapes": Work("Host time: a Llama with a new length in each step", tiny_llama, 3.5),
    "host_batch_norm": Work("Host time: ResNet-50's operators", tiny_resnet, 4.0),
}
