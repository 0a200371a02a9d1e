"""Trainers of three libraries, with tiny random models that use dropout. Each notes every batch of each rank.

Under torchrun, this file trains them all without torchferry.
"""

import pathlib
import sys

import sentence_transformers as st
import tokenizers
import torch
import transformers
import trl
from datasets import Dataset
from sentence_transformers.sentence_transformer import losses, modules

WORDS = ["<pad>", "<eos>", *(f"w{number}" for number in range(30))]
SIZES = {"vocab_size": len(WORDS), "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
TEXTS = [f"w{number} w{number * 7 % 30} w{number % 3} " for number in range(18)]


class Noting:
    def compute_loss(self, model, inputs, *args, **kwargs):
        batch = {name: value.tolist() for name, value in inputs.items() if name.endswith("_ids")}
        with open(pathlib.Path(self.args.output_dir, f"rank{self.args.process_index}"), "a") as file:
            print(batch, file=file)
        return super().compute_loss(model, inputs, *args, **kwargs)


def noting(cls):
    return type(cls.__name__, (Noting, cls), {})


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def llama():
    special = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    config = transformers.LlamaConfig(**SIZES, **special, num_attention_heads=2, attention_dropout=0.3)
    return transformers.LlamaForCausalLM(config)


def arguments(cls, folder, **options):
    usual = {"per_device_train_batch_size": 2, "num_train_epochs": 2, "learning_rate": 0.1, "optim": "sgd"}
    # Under torchrun, the training loss covers all ranks only for the steps that were logged.
    quiet = {"save_strategy": "no", "disable_tqdm": True, "report_to": "none", "logging_steps": 1}
    quiet["activation_checkpointing" if hasattr(cls, "activation_checkpointing") else "gradient_checkpointing"] = False
    return cls(str(folder), **usual | quiet | {"use_cpu": True, "bf16": False} | options)


def rows():
    return [{"input_ids": ids, "labels": ids} for ids in tokenizer()(TEXTS)["input_ids"]]


def plain(folder):
    trainer = noting(transformers.Trainer)(llama(), arguments(transformers.TrainingArguments, folder), None, rows())
    transformers.set_seed(7)  # what the script does after building the trainer counts too
    torch.rand(3)
    return trainer


def seq2seq(folder):
    sizes = {"vocab_size": len(WORDS), "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))
    # With that setting on, transformers multiplies this model's loss by the number of ranks, which torchferry corrects.
    given = arguments(transformers.Seq2SeqTrainingArguments, folder, average_tokens_across_devices=False)
    return noting(transformers.Seq2SeqTrainer)(model, given, train_dataset=rows())


def sft(folder):
    data, given = Dataset.from_dict({"text": TEXTS}), arguments(trl.SFTConfig, folder)
    return noting(trl.SFTTrainer)(llama(), given, train_dataset=data, processing_class=tokenizer())


def dpo(folder):
    data = Dataset.from_dict({"prompt": TEXTS, "chosen": TEXTS[::-1], "rejected": sorted(TEXTS)})
    given = arguments(trl.DPOConfig, folder)
    return noting(trl.DPOTrainer)(llama(), llama(), given, train_dataset=data, processing_class=tokenizer())


def length(completions, **_):
    return [float(len(completion)) for completion in completions]


def grpo(folder, **options):
    sizes = {"num_generations": 2, "gradient_accumulation_steps": 2, "max_completion_length": 3, "num_train_epochs": 1}
    given, data = arguments(trl.GRPOConfig, folder, **sizes | options), Dataset.from_dict({"prompt": TEXTS[:8]})
    return noting(trl.GRPOTrainer)(llama(), length, given, data, processing_class=tokenizer())


def grpo_with_a_given_batch(folder):
    return grpo(folder, generation_batch_size=16)


def sentences(folder):
    saved = folder / "bert"
    transformers.BertModel(transformers.BertConfig(**SIZES, num_attention_heads=2)).save_pretrained(saved)
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        tokenizer().save_pretrained(saved)
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    model = st.SentenceTransformer(modules=[modules.Transformer(str(saved)), modules.Pooling(8)], device="cpu")
    model.model_card_data.local_files_only = True
    data = Dataset.from_dict({"anchor": TEXTS[:17], "positive": TEXTS[1:]})  # with several ranks, it drops the odd one
    given = arguments(st.SentenceTransformerTrainingArguments, folder, ddp_find_unused_parameters=True)
    return noting(st.SentenceTransformerTrainer)(model, given, data, loss=losses.MultipleNegativesRankingLoss(model))


RECIPES = {each.__name__: each for each in (plain, seq2seq, sft, dpo, grpo, grpo_with_a_given_batch, sentences)}


def build(name, folder):
    torch.manual_seed(0)
    return RECIPES[name](folder / name)


if __name__ == "__main__":
    assert "torchferry" not in sys.modules
    for name in RECIPES:
        trainer = build(name, pathlib.Path(sys.argv[1]))
        output = trainer.train()
        if trainer.is_world_process_zero():
            torch.save((output.training_loss, trainer.model.state_dict()), f"{trainer.args.output_dir}/final.pt")
    torch.distributed.destroy_process_group()
