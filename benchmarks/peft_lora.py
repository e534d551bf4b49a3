"""The peer of benchmarks.families: saves a model with random weights as it would be published, and tunes it in PEFT."""

import argparse
import json
import time
from pathlib import Path

import peft
import tokenizers
import torch
import transformers

from benchmarks.random_gguf import END, vocabulary_of
from benchmarks.torch_gpt2 import train_step


def tokenizer_of(size: int) -> transformers.PreTrainedTokenizerFast:
    filled = tokenizers.Tokenizer.from_str(json.dumps(vocabulary_of(size)))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=filled, eos_token=END)


def save(options: argparse.Namespace) -> dict[str, float]:
    ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(**options.config, **ids, tie_word_embeddings=True)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(options.folder)
    tokenizer_of(config.vocab_size).save_pretrained(options.folder)
    return {"parameters": model.num_parameters()}


def loss_of(model: torch.nn.Module, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    loss: torch.Tensor = model(input_ids=inputs, labels=targets, use_cache=False).loss
    return loss


def train(options: argparse.Namespace) -> dict[str, float]:
    torch.set_flush_denormal(True)  # as our kernels do; before any thread starts, so that all inherit it
    torch.set_num_threads(options.threads)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(options.folder)
    ids, shape = tokenizer.encode(options.data.read_text("utf-8")), (options.steps, options.batch, options.context)
    batches = torch.tensor(ids).repeat(options.steps * options.batch)[: torch.Size(shape).numel()].view(shape)
    base = transformers.AutoModelForCausalLM.from_pretrained(options.folder, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=options.lora, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-4, fused=True)
    ends = []
    for batch in batches:
        train_step(model, optimizer, batch, batch, loss_of)
        ends.append(time.perf_counter())
    return {"tokens_per_s": batches[1:].numel() / (ends[-1] - ends[0]), "parameters": model.num_parameters()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    saving, training = (commands.add_parser(command.__name__) for command in (save, train))
    for subparser, command in (saving, save), (training, train):
        subparser.set_defaults(command=command)
        subparser.add_argument("folder", type=Path)
    saving.add_argument("config", type=json.loads)
    training.add_argument("--data", type=Path, required=True)
    for name in ("lora", "context", "batch", "steps", "threads"):
        training.add_argument(f"--{name}", type=int, required=True)
    options = parser.parse_args()
    print(json.dumps(options.command(options)))


if __name__ == "__main__":
    main()
