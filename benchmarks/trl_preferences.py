"""The peer of benchmarks.preferences, and the tests' oracle: TRL's own trainers, on the CPU in fp32."""

import argparse
import contextlib
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

TRAINERS = {"dpo": (trl.DPOTrainer, trl.DPOConfig), "kto": (trl.KTOTrainer, trl.KTOConfig)}
PLAIN = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "num_train_epochs": 1}
QUIET = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}


def trainer_for(objective: str, name: str, rows: list[Any], out: str, lora: int = 0, **settings: Any) -> Any:
    trainer, config = TRAINERS[objective]
    return trainer(
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        args=config(out, **PLAIN | QUIET | settings),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(name),
        peft_config=peft.LoraConfig(r=lora, target_modules="all-linear") if lora else None,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--from", dest="name", required=True)
    parser.add_argument("--data", type=Path, required=True)
    for name in ("lora", "batch", "threads"):
        parser.add_argument(f"--{name}", type=int, default=0)
    options = parser.parse_args()
    torch.set_flush_denormal(True)  # as our kernels do
    torch.set_num_threads(options.threads)
    rows = list(map(json.loads, options.data.read_text("utf-8").splitlines()))
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(sys.stderr):
        trainer = trainer_for("dpo", options.name, rows, out, options.lora, per_device_train_batch_size=options.batch)
        began = time.perf_counter()
        steps = trainer.train().global_step
    print(json.dumps({"seconds": time.perf_counter() - began, "steps": steps}))


if __name__ == "__main__":
    main()
