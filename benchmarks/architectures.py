"""Other architectures beside the same model with plain attention or plain weights, at the small shape.

The sides take turns in one process, on random tokens.
"""

import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from benchmarks.measuring import parser_for, print_heading, print_row
from uzaleat import Monitor
from uzaleat.batch import Batch
from uzaleat.compute import open_backend
from uzaleat.engine import Continuation, Engine
from uzaleat.graph.plan import Backend
from uzaleat.options import ComputeOptions, ModelOptions
from uzaleat.plugins.engine_runtime import open_runtime
from uzaleat.plugins.sizes import Sizes
from uzaleat.plugins.source import PluginSource

ROOT = Path(__file__).parents[1]
HIDDEN, LAYERS, VOCAB, CONTEXT, BATCH = 384, 6, 4096, 256, 8
DECODED = 64  # tokens in a turn

GPT, DELTA, MAMBA = "uzaleat/models/gpt.gutr", "examples/gutr/delta.gutr", "examples/gutr/mamba.gutr"
LATENT, TERNARY = "examples/gutr/latent.gutr", "examples/gutr/ternary.gutr"

Model = tuple[str, ...]  # a file, and perhaps some text in it and what replaces that

WITH_ATTENTION = (DELTA, "linear_attention(q, k, v, log_decay, beta)", "attention(rope(q), rope(k), v)")
# For each row: a name, the model, and the one that it is set beside.
DELTA_ROW: tuple[str, Model, Model] = ("Gated delta net; with attention", (DELTA,), WITH_ATTENTION)
TRAINING: list[tuple[str, Model, Model]] = [
    ("Gated delta net; `gpt`", (DELTA,), (GPT,)),
    ("Mamba-2 hybrid; `gpt`", (MAMBA,), (GPT,)),
    ("Latent attention; `gpt`", (LATENT,), (GPT,)),
    (
        "`gpt` with a soft cap; without",
        (GPT, "token_values), scale", "token_values), softcap = 30, scale"),
        (GPT,),
    ),
]
DECODING: list[tuple[str, Model, Model]] = [
    DELTA_ROW,
    ("Ternary weights; plain ones", (TERNARY,), (TERNARY, '"ternary", true', '"ternary", false')),
]


def engine_of(model: Model, context: int, backend: Backend) -> Engine:
    path, *change = model
    with tempfile.TemporaryDirectory() as folder:
        source = Path(shutil.copy(ROOT / path, folder))
        if change:
            assert change[0] in source.read_text(), f"{path} has changed"
            source.write_text(source.read_text().replace(*change))
        runtime = open_runtime(PluginSource.chosen_by(ModelOptions(plugin=source)), backend)
    runtime.start(Sizes(HIDDEN, LAYERS, VOCAB, context), {}, seed=0)
    engine = runtime.require_engine("this benchmark")
    engine.initialize()
    return engine


def training(engine: Engine, batch_rows: int) -> Callable[[], int]:
    tokens = batch_rows * engine.context
    inputs, targets = np.random.default_rng(0).integers(VOCAB, size=(2, tokens), dtype=np.int32)
    batch = Batch(inputs, targets, np.arange(0, tokens + 1, engine.context, np.int32))
    engine.micro_batch = min(engine.micro_batch, tokens)

    def step() -> int:
        assert np.isfinite(engine.train_step(batch, 1e-4))
        return tokens

    return step


def decoding(engine: Engine) -> Callable[[], int]:
    def decode() -> int:
        for position in range(DECODED):
            engine.decoder.logits([Continuation(0, position, np.array([position], np.int32))])
        return DECODED

    return decode


def speeds(sides: Sequence[Callable[[], int]], rounds: int, seconds: float) -> list[str]:
    """Each side's median tokens per second, and the ratio of the two."""
    rates: list[list[float]] = [[] for _ in sides]
    for side in sides:
        side()
    end = time.perf_counter() + seconds
    while len(rates[0]) < rounds or time.perf_counter() < end:
        for side, own in zip(sides, rates, strict=True):
            began = time.perf_counter()
            own.append(side() / (time.perf_counter() - began))
    ours, other = map(statistics.median, rates)
    return [f"{ours:,.0f}", f"{other:,.0f}", f"{ours / other:.2f}"]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--device", type=int, help="a Vulkan device, in place of the CPU")
    parser.add_argument("--precision", default="fp32", choices=["fp32", "half"])
    parser.add_argument("--seconds", type=float, default=2, help="the least time for a row")
    parser.add_argument("--contexts", type=int, nargs="+", default=[256, 2048], help="of the delta net")
    options = parser.parse_args()
    compute = ComputeOptions(threads=options.threads, device=options.device, precision=options.precision)
    backend = open_backend(compute, Monitor(), True)
    print(f"\n{backend.name}, batches of {BATCH} rows. Tokens per second, as medians.")
    print_heading("Training: the first; the second", "Context", "First", "Second", "Ratio")
    rows = [(context, DELTA_ROW) for context in options.contexts] + [(CONTEXT, row) for row in TRAINING]
    for context, (name, *models) in rows:
        sides = [training(engine_of(model, context, backend), BATCH) for model in models]
        print_row([name, f"{context:,}", *speeds(sides, options.rounds, options.seconds)])
    print_heading("Decoding: the first; the second", "First", "Second", "Ratio")
    for name, *models in DECODING:
        sides = [decoding(engine_of(model, CONTEXT, backend)) for model in models]
        print_row([name, *speeds(sides, options.rounds, options.seconds)])
    assert not backend.cpu_fallbacks


if __name__ == "__main__":
    main()
