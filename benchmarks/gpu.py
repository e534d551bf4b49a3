"""Training speed of `gpt2` on a GPU through Vulkan, beside the same model in PyTorch with CUDA.

All sides live in one process and take turns. PyTorch's fp32 is true fp32, as it is by default: TF32 is off.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from importlib.resources import files

import numpy as np
import torch
from torch_gpt2 import GPT2, train_step
from training import SHAPES, Shape, print_row

from uzaleat.backends.vulkan import VulkanBackend, best_device, list_devices
from uzaleat.batch import Batch
from uzaleat.engine import Engine, OptimizerSettings
from uzaleat.gutr import parse

GPU_SHAPES = {name: SHAPES[name] for name in ("tiny", "small", "baby")} | {"gpt2": Shape(12, 12, 768, 1024, 8, 50257)}
PEER_MODES = ("eager", "default", "reduce-overhead")  # the last two are torch.compile's
WARM_UP_STEPS = 5
RATE = 1e-4

Step = Callable[[], float]


def our_engine(shape: Shape, backend: VulkanBackend) -> tuple[Engine, Step]:
    source = (files("uzaleat.models") / "gpt2.gutr").read_text()
    sizes = {"H": shape.hidden, "L": shape.layers, "V": shape.vocab, "ctx_len": shape.context}
    module = parse(source, "gpt2.gutr").run(sizes, {"heads": shape.heads}, print)
    engine, tokens = Engine(module.forward, shape.vocab, shape.context, backend), shape.batch * shape.context
    engine.micro_batch = min(engine.micro_batch, tokens)
    engine.optimizer_settings = OptimizerSettings(weight_decay=0.1)
    engine.initialize()
    inputs, targets = np.random.default_rng(0).integers(shape.vocab, size=(2, tokens), dtype=np.int32)
    batch = Batch(inputs, targets, np.arange(0, tokens + 1, shape.context, dtype=np.int32))
    return engine, lambda: engine.train_step(batch, RATE)


def peer(shape: Shape, mode: str) -> Step:
    model = GPT2(shape.vocab, shape.context, shape.hidden, shape.layers, shape.heads).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    model = model if mode == "eager" else torch.compile(model, mode=mode, dynamic=False)
    inputs, targets = torch.randint(shape.vocab, (2, shape.batch, shape.context), device="cuda")
    return lambda: train_step(model, optimizer, inputs, targets)


def seconds_of(step: Step, seconds: float) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds:
        began = time.perf_counter()
        step()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=GPU_SHAPES, default=["tiny", "baby"])
    parser.add_argument("--precisions", nargs="+", choices=["fp32", "half"], default=["fp32"])
    parser.add_argument("--peers", nargs="*", choices=PEER_MODES, default=PEER_MODES)
    parser.add_argument("--device", type=int, help="a Vulkan device; by default, the best GPU")
    parser.add_argument("--seconds", type=float, default=1.0, help="of timed steps, for each side in each round")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    best = best_device(list_devices())
    if options.device is None and best is None:
        parser.error("no GPU is found; --device takes a software device too")
    if options.peers and not torch.cuda.is_available():
        parser.error("PyTorch has no CUDA here; give --peers with no mode to time our side alone")
    backends = [VulkanBackend(best.index if options.device is None else options.device, p) for p in options.precisions]

    print(f"{backends[0].info.name}, {backends[0].info.driver}, PyTorch {torch.__version__}. Tokens/s.\n")
    sides = [f"uzaLEAT, {p}" for p in options.precisions] + [f"PyTorch fp32, {mode}" for mode in options.peers]
    columns = ["Shape", *sides, *["Ratio, first to best peer"] * bool(options.peers)]
    print_row(columns)
    print_row(["---"] + ["---:"] * (len(columns) - 1))
    for name in options.shapes:
        shape = GPU_SHAPES[name]
        ours = [our_engine(shape, backend) for backend in backends]
        steps = [step for _, step in ours] + [peer(shape, mode) for mode in options.peers]
        for step in steps * WARM_UP_STEPS:
            step()
        rounds = [[seconds_of(step, options.seconds) for step in steps] for _ in range(options.rounds)]
        speeds = [shape.batch * shape.context / statistics.median(times) for times in zip(*rounds, strict=True)]
        ratio = [f"{speeds[0] / max(speeds[len(ours) :]):.2f}"] if options.peers else []
        print_row([name, *(f"{speed:,.0f}" for speed in speeds), *ratio])


if __name__ == "__main__":
    main()
