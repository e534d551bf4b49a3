"""The peer of benchmarks.embedding: sentence-transformers' own trainer and loss, on the CPU in fp32."""

import argparse
import contextlib
import json
import sys
import tempfile
import time
from pathlib import Path

import datasets
import torch
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

QUIET = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = {"from": str, "data": Path, "out": str, "lr": float, "batch": int, "steps": int, "threads": int}
    for name, kind in kinds.items():
        parser.add_argument(f"--{name}", type=kind, required=True)
    options = parser.parse_args()
    torch.set_flush_denormal(True)  # as our kernels do
    torch.set_num_threads(options.threads)
    rows = datasets.Dataset.from_list(list(map(json.loads, options.data.read_text("utf-8").splitlines())))
    model = SentenceTransformer(getattr(options, "from"), device="cpu")
    settings = {"learning_rate": options.lr, "per_device_train_batch_size": options.batch, "max_steps": options.steps}
    settings |= {"warmup_steps": options.steps // 20, "batch_sampler": "no_duplicates", "use_cpu": True}
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(sys.stderr):
        arguments = SentenceTransformerTrainingArguments(out, **settings | QUIET)
        trainer = SentenceTransformerTrainer(model, arguments, rows, loss=MultipleNegativesRankingLoss(model))
        began = time.perf_counter()
        trainer.train()
        seconds = time.perf_counter() - began
        model.save(options.out, create_model_card=False)
    print(json.dumps({"seconds": seconds}))


if __name__ == "__main__":
    main()
