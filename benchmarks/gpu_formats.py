"""LoRA and decoding on a GPU through Vulkan, from a base in each of GGUF's mixtures, beside the same base in fp32.

The model has Llama-3.2-1B's shape and random weights. All sides live in one process and take turns.
"""

import argparse
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.gpu import RATE, WARM_UP_STEPS, chosen_device, time_steps
from benchmarks.gpu_decoding import Shape, engine_of, generator, time_tokens
from benchmarks.measuring import in_turns, print_heading, print_row
from uzaleat.backends.vulkan import VulkanBackend
from uzaleat.batch import Batch
from uzaleat.engine import Engine
from uzaleat.engine.lora import Adapter
from uzaleat.engine.mixtures import MIXTURES, mixture
from uzaleat.engine.trace import Additions
from uzaleat.graph import Evaluator
from uzaleat.graph.quantization import PANEL

LLAMA_1B = Shape(
    "llama", {"H": 2048, "L": 16, "V": 128256}, {"heads": 32, "kv_heads": 8, "intermediate": 8192, "tied": True}, {}
)
RANK, TEXT = 8, 256  # a text's tokens


def base(shape: Shape, backend: VulkanBackend, kind: str, adapter: Adapter | None = None) -> Engine:
    """Its matrices repeat some rows, since to draw and round them all would take minutes."""
    engine, random = engine_of(shape, backend, Additions(adapter)), np.random.default_rng(0)
    engine.keep_forms(mixture(kind, engine.trace) if kind in MIXTURES else {})
    matrices, evaluator = engine.trace.matrices, Evaluator(backend)
    for weight in engine.trace.weights:
        if not (matrix := matrices.get(weight.name)):
            engine.set_weight(weight, weight.first_values(0, evaluator))
            continue
        rows = 0.02 * random.standard_normal((4 * PANEL, matrix.columns), np.float32)
        held = engine.trace.quantized.get(weight.name)
        parts = replace(held.layout, rows=len(rows)).pack(rows) if held else {"": rows}
        for holder, part in zip(engine.trace.holders(weight), parts.values(), strict=True):
            engine.device.variable(*holder).write(np.resize(part, holder.shape))
    return engine


def batch_of(tokens: int, vocab: int) -> Batch:
    inputs, targets = np.random.default_rng(0).integers(vocab, size=(2, tokens), dtype=np.int32)
    return Batch(inputs, targets, np.arange(0, tokens + 1, TEXT, dtype=np.int32))


def tuning_speeds(shape: Shape, backend: VulkanBackend, kinds: list[str], tokens: int, rounds: int) -> list[float]:
    engines, batch = [base(shape, backend, kind, Adapter(RANK)) for kind in kinds], batch_of(tokens, shape.sizes["V"])
    for engine in engines:
        engine.use_context(TEXT)
        engine.micro_batch = tokens
    steps = [partial(engine.train_step, batch, RATE) for engine in engines]
    assert np.isfinite([step() for step in steps * WARM_UP_STEPS]).all()
    return [tokens / side["seconds"] for side in in_turns((partial(time_steps, step, 0.3) for step in steps), rounds)]


def decoding_speeds(shape: Shape, backend: VulkanBackend, kinds: list[str], rounds: int) -> list[float]:
    prompt = batch_of(TEXT, shape.sizes["V"]).inputs.tolist()
    sides = [generator(base(shape, backend, kind)) for kind in kinds]
    for side in sides:
        side(prompt, 4)
    return [side["tokens_per_s"] for side in in_turns((partial(time_tokens, one, prompt, 64) for one in sides), rounds)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mixtures", nargs="+", choices=MIXTURES, default=["q8_0", "q4_k_m", "q4_0"])
    parser.add_argument("--precisions", nargs="*", choices=["fp32", "half"], default=["fp32", "half"], help="of LoRA")
    parser.add_argument("--texts", nargs="+", type=int, default=[2, 16], help=f"of {TEXT} tokens, in a step")
    parser.add_argument("--device", type=int, help="a Vulkan device; by default, the best GPU")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    kinds, device = ["fp32", *options.mixtures], chosen_device(parser, options.device)

    def show(task: str, speeds: list[float]) -> None:
        print_row([task, f"{speeds[0]:,.0f}", *(f"{speed:,.0f} ({speed / speeds[0]:.2f})" for speed in speeds[1:])])

    backend = VulkanBackend(device, "fp32")
    print(f"{backend.info.name}, {backend.info.driver}. Tokens/s, and their ratio to those from fp32.")
    print_heading("Base", *kinds)
    show("Decoding", decoding_speeds(LLAMA_1B, backend, kinds, options.rounds))
    for precision in options.precisions:
        for tokens in (TEXT * texts for texts in options.texts):
            speeds = tuning_speeds(
                LLAMA_1B, VulkanBackend(device, precision, training=True), kinds, tokens, options.rounds
            )
            show(f"LoRA in {precision}, {tokens:,} tokens a step", speeds)


if __name__ == "__main__":
    main()
