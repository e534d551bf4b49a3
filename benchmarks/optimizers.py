"""A training step under each installed optimiser, beside AdamW's. They take turns in one process, on random tokens."""

import statistics
import time

import numpy as np

from benchmarks.measuring import parser_for, print_heading, print_row
from uzaleat import Monitor, installed
from uzaleat.batch import Batch
from uzaleat.components import Component
from uzaleat.compute import open_backend
from uzaleat.engine import Engine, OptimizerSettings
from uzaleat.optimizers import Optimizer
from uzaleat.options import ComputeOptions, ModelOptions
from uzaleat.plugins.engine_runtime import open_runtime
from uzaleat.plugins.sizes import Sizes
from uzaleat.plugins.source import PluginSource

SHAPES = [("gpt", Sizes(64, 2, 512, 64)), ("gpt", Sizes(128, 4, 2048, 128)), ("gpt2", Sizes(384, 6, 4096, 256))]
TOKENS, SECONDS, STEPS_IN_A_TURN = 1024, 10, 5


def engine_of(arch: str, sizes: Sizes, optimizer: Optimizer, compute: ComputeOptions) -> Engine:
    runtime = open_runtime(PluginSource.chosen_by(ModelOptions(arch=arch)), open_backend(compute, Monitor(), True))
    runtime.start(sizes, {}, seed=0)
    engine = runtime.require_engine("this benchmark")
    engine.optimizer_settings, engine.micro_batch = OptimizerSettings(optimizer, weight_decay=0.1), TOKENS
    engine.initialize()
    return engine


def median_seconds(engines: list[Engine], sizes: Sizes) -> list[float]:
    inputs, targets = np.random.default_rng(0).integers(sizes.vocab, size=(2, TOKENS), dtype=np.int32)
    batch, times = Batch(inputs, targets, np.arange(0, TOKENS + 1, sizes.context, np.int32)), [[] for _ in engines]
    while sum(map(sum, times)) < SECONDS:
        for engine, own in zip(engines, times, strict=True):
            engine.train_step(batch, 1e-4)  # which warms the caches
            for _ in range(STEPS_IN_A_TURN):
                began = time.perf_counter()
                engine.train_step(batch, 1e-4)
                own.append(time.perf_counter() - began)
    assert not any(engine.device.backend.cpu_fallbacks for engine in engines)
    return list(map(statistics.median, times))


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--device", type=int, help="a Vulkan device, in place of the CPU")
    options = parser.parse_args()
    compute = ComputeOptions(threads=options.threads, device=options.device)
    entries = sorted(installed("optimizer"), key=lambda entry: entry.full_name != "uzaleat:adamw")
    optimizers = [Component.of(entry, Optimizer).build(Optimizer) for entry in entries]
    print_heading("Model", "AdamW's step, ms", *(entry.name for entry in entries[1:]))
    for arch, sizes in SHAPES:
        adamw, *others = median_seconds([engine_of(arch, sizes, one, compute) for one in optimizers], sizes)
        print_row(
            [f"`{arch}` {sizes.hidden} x {sizes.layers}", f"{1e3 * adamw:.2f}", *(f"{x / adamw:.2f}" for x in others)]
        )


if __name__ == "__main__":
    main()
