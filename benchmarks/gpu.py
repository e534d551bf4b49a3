"""Training speed of `gpt2` on a GPU through Vulkan, beside the same model in PyTorch with CUDA.

All sides live in one process and take turns. PyTorch's fp32 is true fp32, as it is by default: TF32 is off.
Beside our half it runs under bf16 autocast.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from importlib.resources import files

import numpy as np
import torch

from benchmarks.measuring import Figures, in_turns, print_heading, print_row
from benchmarks.torch_gpt2 import GPT2, loss_of, train_step
from benchmarks.training import SHAPES, Shape
from uzaleat.backends.vulkan import VulkanBackend, best_device, list_devices
from uzaleat.batch import Batch
from uzaleat.engine import Engine, OptimizerSettings
from uzaleat.gutr import parse

GPU_SHAPES = {name: SHAPES[name] for name in ("tiny", "small", "baby")} | {"gpt2": Shape(12, 12, 768, 1024, 8, 50257)}
PEER_MODES = ("eager", "default", "reduce-overhead")  # the last two are torch.compile's
PEER_TYPES = {"fp32": "fp32", "half": "bf16"}
WARM_UP_STEPS = 5
RATE = 1e-4

Step = Callable[[], float]


def ours(shape: Shape, backend: VulkanBackend) -> Step:
    source = (files("uzaleat.models") / "gpt2.gutr").read_text()
    sizes = {"H": shape.hidden, "L": shape.layers, "V": shape.vocab, "ctx_len": shape.context}
    module = parse(source, "gpt2.gutr").run(sizes, {"heads": shape.heads}, print)
    engine, tokens = Engine(module.forward, shape.vocab, shape.context, backend), shape.batch * shape.context
    engine.micro_batch = min(engine.micro_batch, tokens)
    engine.optimizer_settings = OptimizerSettings(weight_decay=0.1)
    engine.initialize()
    inputs, targets = np.random.default_rng(0).integers(shape.vocab, size=(2, tokens), dtype=np.int32)
    batch = Batch(inputs, targets, np.arange(0, tokens + 1, shape.context, dtype=np.int32))
    return lambda: engine.train_step(batch, RATE)


def peer(shape: Shape, mode: str, half: bool) -> Step:
    model = GPT2(shape.vocab, shape.context, shape.hidden, shape.layers, shape.heads).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    loss = partial(loss_of, half=half)
    loss = loss if mode == "eager" else torch.compile(loss, mode=mode, dynamic=False)
    inputs, targets = torch.randint(shape.vocab, (2, shape.batch, shape.context), device="cuda")
    return partial(train_step, model, optimizer, inputs, targets, loss)


def time_steps(step: Step, seconds: float) -> Figures:
    times: list[float] = []
    while sum(times) < seconds or len(times) < 3:
        began = time.perf_counter()
        step()
        times.append(time.perf_counter() - began)
    return {"seconds": statistics.median(times)}


def chosen_device(parser: argparse.ArgumentParser, index: int | None) -> int:
    if index is not None:
        return index
    if not (best := best_device(list_devices())):
        parser.error("no GPU is found; --device takes a software device too")
    return best.index


def compare(shape: Shape, backend: VulkanBackend, modes: list[str], seconds: float, rounds: int) -> list[str]:
    """The cells of a shape's row, after its name."""
    torch.compiler.reset()  # or, after some shapes, it would stop compiling
    steps = [ours(shape, backend), *(peer(shape, mode, backend.precision == "half") for mode in modes)]
    for step in steps * WARM_UP_STEPS:
        step()
    sides = in_turns((partial(time_steps, step, seconds) for step in steps), rounds)
    speeds = [shape.batch * shape.context / side["seconds"] for side in sides]
    return [*(f"{speed:,.0f}" for speed in speeds), *(f"{speeds[0] / speed:.2f}" for speed in speeds[1:])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=GPU_SHAPES, default=list(GPU_SHAPES))
    parser.add_argument("--precisions", nargs="+", choices=PEER_TYPES, default=["fp32"])
    parser.add_argument("--peers", nargs="*", choices=PEER_MODES, default=PEER_MODES)
    parser.add_argument("--device", type=int, help="a Vulkan device; by default, the best GPU")
    parser.add_argument("--seconds", type=float, default=1.0, help="of timed steps, for each side in each round")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.peers and not torch.cuda.is_available():
        parser.error("PyTorch has no CUDA here; give --peers with no mode to time our side alone")
    for precision in options.precisions:
        backend = VulkanBackend(chosen_device(parser, options.device), precision, training=True)
        print(f"\n{backend.info.name}, {backend.info.driver}, PyTorch {torch.__version__}. Tokens/s.")
        peers = [f"PyTorch {PEER_TYPES[precision]}, {mode}" for mode in options.peers]
        print_heading("Shape", f"uzaLEAT, {precision}", *peers, *(f"Ratio to {mode}" for mode in options.peers))
        for name in options.shapes:
            print_row([name, *compare(GPU_SHAPES[name], backend, options.peers, options.seconds, options.rounds)])


if __name__ == "__main__":
    main()
