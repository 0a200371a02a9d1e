"""Models of public libraries give one device's numbers, and the replicas do their part of the work."""

import sys

import pytest
import torch
import transformers

from tests.parallel import architectures
from tests.parallel.support import APART, assert_shared_out, kept_apart, on_two, own_rows, steps
from tests.support import alone
from torchferry._context import process
from torchferry._parallel.checking import Checker

pytestmark = pytest.mark.slow

NAMES = [
    *("t5", "whisper", "wav2vec2", "clip", "mamba", "grouped_experts", "experts_in_a_loop", "llava", "detr"),
    *("diffusion_unet", "autoencoder", "one_large_graph", "batch_of_graphs"),
]
#: For each, the operators that run whole and cost enough for a warning. A detector's loss takes each picture alone.
OF_VISION = {"swin": [], "mobilenet": [], "convnext": [], "retinanet": ["unbind"]}


def check(name, whole=()):
    make, loss_of = getattr(architectures, name)()
    assert_shared_out(make, lambda model: steps(model, loss_of), tolerance=2e-4, warnings_about=whole)


@pytest.mark.parametrize("name", NAMES)
def test_training(name):
    check(name)


@kept_apart("timm")
@alone
def test_training_models_of_timm_and_torchvision():
    sys.path.append(str(APART))
    # torchvision's own kernels load only beside a CUDA build of torch. Its import needs just these two to be declared.
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
    for name, whole in OF_VISION.items():
        check(name, whole)


SEARCHES = {
    "greedy": {},
    "sampled": {"do_sample": True, "top_k": 10, "top_p": 0.9, "repetition_penalty": 1.2},
    "beams": {"num_beams": 3},
    "sampled beams": {"num_beams": 2, "do_sample": True, "num_return_sequences": 2},
}


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "T5ForConditionalGeneration"])
def test_generation_gives_one_devices_tokens_and_leaves_the_cache_in_the_replicas(name, search):
    make = architectures.from_transformers(name, **architectures.TEXT) if "Llama" in name else architectures.t5()[0]
    caches = []

    def generate(model):
        prompts = architectures.padded()
        settings = transformers.GenerationConfig(max_new_tokens=8, min_new_tokens=8, pad_token_id=0, **SEARCHES[search])
        settings.return_dict_in_generate, settings.decoder_start_token_id = True, 0
        output = model.eval().generate(prompts["input_ids"], settings, attention_mask=prompts["attention_mask"].flip(1))
        caches.append(getattr(output.past_key_values, "self_attention_cache", output.past_key_values).layers[-1].keys)
        return output.sequences

    assert_shared_out(lambda: make().double(), generate)
    assert own_rows(caches[1])[0] * 2 == len(caches[0])


@pytest.mark.parametrize("name", ["whisper", "grouped_experts", "diffusion_unet", "batch_of_graphs"])
@pytest.mark.parametrize("is_half", [False, True], ids=["float32", "bfloat16"])
@pytest.mark.filterwarnings("ignore::torchferry.NotSplitWarning")
def test_check_takes_no_rounding_for_a_fault(name, is_half, monkeypatch):
    checker = process.state(Checker)
    for flag, value in ("is_wanted", True), ("is_on", False):
        monkeypatch.setattr(checker, flag, value)
    make, loss_of = getattr(architectures, name)()
    steps(on_two(make()), torch.autocast("cpu", enabled=is_half)(loss_of), count=1)
    assert "all agree" in checker.verdict()


def test_check_takes_no_sum_whose_terms_cancel_for_a_fault(monkeypatch):
    checker = process.state(Checker)
    for flag, value in ("is_wanted", True), ("is_on", False):
        monkeypatch.setattr(checker, flag, value)
    for _ in range(100):
        h = on_two(torch.nn.Linear(4, 9))(torch.randn(7, 4))
        assert (h[:, 0].sum() + (h * torch.randn(7, 9)).sum()).isfinite()
    assert "all agree" in checker.verdict()
