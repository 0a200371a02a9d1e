"""Fine-tunes distilgpt2 on a text file, for a few steps, on two ranks.

The ranks are handed a model, a loader that collates with a lambda, and a closure for the warm-up.
`torch.multiprocessing.spawn` could send neither of the last two.
"""

import argparse
import itertools
from pathlib import Path

import torch
import transformers
from passages import read_passages
from torch.utils.data import DataLoader
from tqdm import tqdm

import torchferry

MODEL = "distilbert/distilgpt2"
RANKS = 2
BATCH_SIZE = 2  # passages for each rank, in each step


def train(model, loader, schedule, steps):
    """Runs in each rank, where the process group is ready and the model is on the rank's device."""
    model = torchferry.ddp(model.train())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)
    epochs = itertools.repeat(torchferry.shard(loader))
    batches = itertools.islice(itertools.chain.from_iterable(epochs), steps)

    with tqdm(batches, "training", total=steps, unit="step", disable=torchferry.rank() != 0) as progress:
        for batch in progress:
            loss = loss_of(model, torchferry.to_device(batch))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            progress.set_postfix(loss=f"{loss.item():.2f}", refresh=False)


def warm_up(steps):
    def schedule(step):
        return min(1.0, (step + 1) / steps)

    return schedule


def loss_of(model, batch):
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return model(**batch, labels=labels).loss


@torch.no_grad()
def measure(model, batch):
    return loss_of(model.eval(), batch).item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, default=Path(__file__).with_name("ferry.txt"), help="plain text")
    parser.add_argument("--encoding", default="utf-8-sig", help="the file's encoding (default: UTF-8)")
    parser.add_argument("--steps", type=int, default=9, help="how long to train (default: %(default)s)")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    passages = read_passages(options.file, options.encoding, options.steps, RANKS * BATCH_SIZE)

    print(f"Fine-tuning {MODEL} on {len(passages)} passages of {options.file.name}, on {RANKS} ranks", flush=True)
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    model.loss_type = "ForCausalLM"  # transformers guesses this too, but with a warning
    loader = DataLoader(
        passages,
        BATCH_SIZE,
        shuffle=True,
        collate_fn=lambda texts: tokenizer(texts, padding=True, truncation=True, return_tensors="pt"),
    )
    sample = loader.collate_fn(passages[:8])
    print(f"loss before: {measure(model, sample):.3f}", flush=True)

    # By default each rank has a GPU of its own, or the CPU if there is none. A single GPU has to be shared.
    device = "cuda:0" if torch.cuda.device_count() == 1 else None
    torchferry.launch(train, model, loader, warm_up(3), options.steps, nprocs=RANKS, device=device)

    print(f"loss after:  {measure(model, sample):.3f}")  # `launch` has put the trained weights into this model


if __name__ == "__main__":
    main()
