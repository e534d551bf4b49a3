"""The peer of benchmarks.families and benchmarks.tuning: a model with random weights, saved or tuned in PEFT."""

import argparse
import json
import statistics
import time
from pathlib import Path

import peft
import tokenizers
import torch
import transformers

from benchmarks.random_gguf import END, SHAPES, vocabulary_of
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


def tuned(base: transformers.PreTrainedModel, batches: torch.Tensor, rank: int) -> dict[str, float]:
    """The adapter has the base's type: in bf16 that is faster than PEFT's default, which keeps it in fp32."""
    config = peft.LoraConfig(r=rank, target_modules="all-linear")
    model = peft.get_peft_model(base, config, autocast_adapter_dtype=False).train()
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-4, fused=True)
    seconds = []
    for batch in batches:
        began = time.perf_counter()
        train_step(model, optimizer, batch, batch, loss_of)
        seconds.append(time.perf_counter() - began)
    return {"tokens_per_s": batches[0].numel() / statistics.median(seconds[1:]), "parameters": model.num_parameters()}


def bench(options: argparse.Namespace) -> dict[str, float]:
    """As `uzaleat bench`, on random tokens."""
    shape = SHAPES[options.shape]
    config = transformers.AutoConfig.for_model(
        shape.arch,
        vocab_size=shape.vocab,
        hidden_size=shape.hidden,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.key_heads,
        head_dim=shape.head_width,
        intermediate_size=shape.inner,
        tie_word_embeddings=True,
    )
    with torch.device(options.device):
        base = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, options.dtype))
        return tuned(base, torch.randint(shape.vocab, (options.steps, options.batch, options.context)), options.lora)


def train(options: argparse.Namespace) -> dict[str, float]:
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(options.folder)
    ids, shape = tokenizer.encode(options.data.read_text("utf-8")), (options.steps, options.batch, options.context)
    batches = torch.tensor(ids).repeat(options.steps * options.batch)[: torch.Size(shape).numel()].view(shape)
    base = transformers.AutoModelForCausalLM.from_pretrained(options.folder, dtype=torch.float32)
    return tuned(base, batches, options.lora)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    saving, training, timing = (commands.add_parser(command.__name__) for command in (save, train, bench))
    for subparser, command in (saving, save), (training, train), (timing, bench):
        subparser.set_defaults(command=command)
    saving.add_argument("folder", type=Path)
    saving.add_argument("config", type=json.loads)
    training.add_argument("folder", type=Path)
    training.add_argument("--data", type=Path, required=True)
    timing.add_argument("shape", choices=SHAPES)
    timing.add_argument("--dtype", choices=["float32", "bfloat16"], required=True)
    timing.add_argument("--device", choices=["cpu", "cuda"], required=True)
    for name in ("lora", "context", "batch", "steps", "threads"):
        for subparser in training, timing:
            subparser.add_argument(f"--{name}", type=int, required=True)
    options = parser.parse_args()
    if "threads" in options:
        torch.set_flush_denormal(True)  # as our kernels do; before any thread starts, so that all inherit it
        torch.set_num_threads(options.threads)
    print(json.dumps(options.command(options)))


if __name__ == "__main__":
    main()
