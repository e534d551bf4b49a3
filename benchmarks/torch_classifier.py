"""The peer of benchmarks.classifying: PyTorch tunes all of an encoder, with a linear head on its mean hidden state.

Each step has texts of like length, so that little of it is padding.
"""

import argparse
import csv
import json
import random
import time
from pathlib import Path

import torch
import transformers

EPOCHS, BATCH, RATE, HEAD_RATE, WARMUP = 3, 32, 1e-4, 5e-3, 0.05

Texts = list[tuple[list[int], int]]  # the ids of each, and its label


def batches(texts: Texts, draw: random.Random) -> list[Texts]:
    by_length = sorted(draw.sample(texts, len(texts)), key=lambda text: len(text[0]))
    parts = [by_length[first : first + BATCH] for first in range(0, len(texts), BATCH)]
    return draw.sample(parts, len(parts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--from", dest="name", required=True)
    for name in ("data", "test"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--bf16", action="store_true")
    options, draw = parser.parse_args(), random.Random(0)
    torch.set_flush_denormal(True)  # as our kernels do
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    tokenizer, numbers = transformers.AutoTokenizer.from_pretrained(options.name), dict[str, int]()

    def read(path: Path) -> Texts:
        with path.open(newline="", encoding="utf-8") as file:
            texts, labels = zip(*list(csv.reader(file))[1:], strict=True)
        ids = tokenizer(list(texts), truncation=True)["input_ids"]
        return [(one, numbers.setdefault(label, len(numbers))) for one, label in zip(ids, labels, strict=True)]

    train, test = read(options.data), read(options.test)
    body = transformers.AutoModel.from_pretrained(options.name, dtype=torch.float32).train()
    head = torch.nn.Linear(body.config.hidden_size, len(numbers))

    def logits_and_labels(batch: Texts) -> tuple[torch.Tensor, torch.Tensor]:
        inputs = tokenizer.pad({"input_ids": [ids for ids, _ in batch]}, return_tensors="pt")
        with torch.autocast("cpu", torch.bfloat16, enabled=options.bf16):
            states, mask = body(**inputs).last_hidden_state, inputs["attention_mask"][..., None]
        return head((states * mask).sum(1).float() / mask.sum(1)), torch.tensor([label for _, label in batch])

    steps = [batch for _ in range(EPOCHS) for batch in batches(train, draw)]
    groups = [{"params": body.parameters(), "lr": RATE}, {"params": head.parameters(), "lr": HEAD_RATE}]
    optimizer = torch.optim.AdamW(groups, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, int(WARMUP * len(steps)), len(steps))
    began = time.perf_counter()
    for batch in steps:
        torch.nn.functional.cross_entropy(*logits_and_labels(batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    seconds = time.perf_counter() - began
    body.eval()
    with torch.no_grad():
        right = sum(int((x.argmax(1) == labels).sum()) for x, labels in map(logits_and_labels, batches(test, draw)))
    print(json.dumps({"seconds": seconds, "accuracy": right / len(test)}))


if __name__ == "__main__":
    main()
