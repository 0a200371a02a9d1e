"""Teaches t5-small a few Dutch sentences, with a `Seq2SeqTrainer` that is built as usual and then run on two ranks."""

import tempfile

import torch
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)

import torchferry.huggingface

MODEL = "google-t5/t5-small"
TASK = "translate English to Dutch: "
PAIRS = {
    "The ferry leaves at six.": "De veerboot vertrekt om zes uur.",
    "The river is wide.": "De rivier is breed.",
    "The water is cold.": "Het water is koud.",
    "The baker has bread.": "De bakker heeft brood.",
    "The doctor is sleeping.": "De dokter slaapt.",
    "The horse is on the boat.": "Het paard staat op de boot.",
    "We are going home.": "Wij gaan naar huis.",
    "The children are singing.": "De kinderen zingen.",
}


def report(when, trainer):
    """Runs in the calling process, on its own copy of the model."""
    english = "The river is wide."
    inputs = trainer.processing_class(TASK + english, return_tensors="pt").to(trainer.model.device)
    loss = trainer.evaluate()["eval_loss"]
    [tokens] = trainer.model.generate(**inputs, max_new_tokens=20)
    dutch = trainer.processing_class.decode(tokens, skip_special_tokens=True)
    print(f"loss {when}: {loss:.3f}   {english} -> {dutch}", flush=True)


def main(folder):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForSeq2SeqLM.from_pretrained(MODEL)
    examples = [tokenizer(TASK + english, text_target=dutch) for english, dutch in PAIRS.items()]
    arguments = Seq2SeqTrainingArguments(
        folder,
        per_device_train_batch_size=4,
        max_steps=12,
        learning_rate=2e-3,
        logging_steps=4,
        save_strategy="no",
        dataloader_pin_memory=torch.cuda.is_available(),
        ddp_find_unused_parameters=False,
    )
    trainer = Seq2SeqTrainer(
        model,
        arguments,
        data_collator=DataCollatorForSeq2Seq(tokenizer, model),
        train_dataset=examples,
        eval_dataset=examples,
        processing_class=tokenizer,
    )

    report("before", trainer)
    device = "cuda:0" if torch.cuda.device_count() == 1 else None  # a single GPU has to be shared
    torchferry.huggingface.train(trainer, nprocs=2, device=device)
    report("after", trainer)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
