"""Fine-tunes distilgpt2 on a text, with its dropout on. It is written for one device, and does not use torchferry.

Without a file it takes Python's own language reference, which comes with the interpreter.
"""

import argparse
import itertools
import pydoc_data.topics
import time
from pathlib import Path

import torch
import transformers
from passages import passages_of, read_passages
from torch.utils.data import DataLoader

MODEL = "distilbert/distilgpt2"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", nargs="?", type=Path, help="plain text")
parser.add_argument("--encoding", default="utf-8-sig", help="the file's encoding (default: UTF-8)")
parser.add_argument("--steps", type=int, default=6, help="how long to train (default: %(default)s)")
parser.add_argument("--batch-size", type=int, default=8, help="passages in a step (default: %(default)s)")
options = parser.parse_args()
if min(options.steps, options.batch_size) < 1:
    parser.error("--steps and --batch-size must be at least 1")
if options.file is None:
    passages = passages_of(
        " ".join(pydoc_data.topics.topics.values()), "The reference", options.steps, options.batch_size
    )
else:
    passages = read_passages(options.file, options.encoding, options.steps, options.batch_size)

torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
# On a GPU, the fused attention kernels draw their dropout in a way that cannot be shared out exactly.
model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="eager").to(device).train()
model.loss_type = "ForCausalLM"  # transformers guesses this too, but with a warning
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
loader = DataLoader(passages, options.batch_size, shuffle=True, drop_last=True)

for step, texts in zip(
    range(1, options.steps + 1), itertools.chain.from_iterable(itertools.repeat(loader)), strict=False
):
    began = time.perf_counter()
    batch = tokenizer(texts, padding=True, truncation=True, return_tensors="pt").to(device)
    loss = model(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100), use_cache=False).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f} in {time.perf_counter() - began:.2f} s", flush=True)
