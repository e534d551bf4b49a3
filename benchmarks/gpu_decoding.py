"""Decoding speed on a GPU through Vulkan, beside transformers' `generate` with CUDA, in fp32.

The models have the published shapes and random weights. Both sides draw from the whole vocabulary, since top-p would
sort nearly all of a random model's. They take turns in one process. The prompt's time, with its token, is left out.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from benchmarks.gpu import chosen_device
from benchmarks.measuring import Figures, in_turns, print_heading, print_row
from uzaleat.backends.vulkan import VulkanBackend
from uzaleat.engine import Continuation, Engine
from uzaleat.engine.trace import Additions
from uzaleat.gutr import parse
from uzaleat.sampling import Sampler

CONTEXT = 1024
TEMPERATURE = 0.8


class Shape(NamedTuple):
    arch: str
    sizes: dict[str, int]
    settings: dict[str, Any]
    config: dict[str, Any]  # the same, as transformers has it


MODELS = {
    "GPT-2": Shape("gpt2", {"H": 768, "L": 12, "V": 50257}, {}, {}),
    "SmolLM2-135M": Shape(
        "llama",
        {"H": 576, "L": 30, "V": 49152},
        {"heads": 9, "kv_heads": 3, "intermediate": 1536, "tied": True},
        {"hidden_size": 576, "num_hidden_layers": 30, "vocab_size": 49152, "intermediate_size": 1536}
        | {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True},
    ),
}

Generate = Callable[[list[int], int], object]  # from a prompt, so many tokens


def engine_of(shape: Shape, backend: VulkanBackend, additions: Additions | None = None) -> Engine:
    name = f"{shape.arch}.gutr"
    source = parse((files("uzaleat.models") / name).read_text(), name)
    module = source.run(shape.sizes | {"ctx_len": CONTEXT}, shape.settings, print)
    return Engine(module.forward, shape.sizes["V"], CONTEXT, backend, additions=additions)


def generator(engine: Engine) -> Generate:
    def generate(tokens: list[int], count: int) -> None:
        sampler, position = Sampler(TEMPERATURE), 0
        for _ in range(count):
            (logits,) = engine.decoder.logits([Continuation(0, position, np.array(tokens, np.int32))])
            position, tokens = position + len(tokens), [sampler.draw(logits)]

    return generate


def ours(shape: Shape, backend: VulkanBackend, bits: int) -> Generate:
    engine = engine_of(shape, backend)
    engine.frozen_bits = bits
    engine.initialize()
    return generator(engine)


def peer(shape: Shape) -> Generate:
    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model(shape.arch, **shape.config)
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
    sampling = {"do_sample": True, "temperature": TEMPERATURE, "top_k": 0}
    model.generation_config.eos_token_id = None  # so that it never stops early
    return lambda tokens, count: model.generate(
        torch.tensor([tokens], device="cuda"), max_new_tokens=count, **sampling
    ).tolist()


def time_tokens(generate: Generate, prompt: list[int], count: int) -> Figures:
    began = time.perf_counter()
    generate(prompt, 1)
    between = time.perf_counter()
    generate(prompt, 1 + count)
    return {"tokens_per_s": count / (time.perf_counter() - between - (between - began))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--alone", action="store_true", help="time only our side")
    parser.add_argument("--device", type=int, help="a Vulkan device; by default, the best GPU")
    parser.add_argument("--prompt", type=int, default=256, help="its tokens")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if not (options.alone or torch.cuda.is_available()):
        parser.error("PyTorch has no CUDA here; give --alone to time only our side")
    backend = VulkanBackend(chosen_device(parser, options.device), "fp32")

    print(f"{backend.info.name}, {backend.info.driver}, transformers {transformers.__version__}. Tokens/s.")
    print_heading("Model", "uzaLEAT, fp32", "INT8", *["transformers, fp32", "Ratio in fp32"] * (not options.alone))
    for name in options.models:
        shape = MODELS[name]
        prompt = np.random.default_rng(0).integers(shape.sizes["V"], size=options.prompt).tolist()
        sides = [ours(shape, backend, 32), ours(shape, backend, 8), *([] if options.alone else [peer(shape)])]
        for side in sides:
            side(prompt, 4)
        turns = (partial(time_tokens, side, prompt, options.tokens) for side in sides)
        speeds = [side["tokens_per_s"] for side in in_turns(turns, options.rounds)]
        ratio = [] if options.alone else [f"{speeds[0] / speeds[-1]:.2f}"]
        print_row([name, *(f"{speed:,.0f}" for speed in speeds), *ratio])


if __name__ == "__main__":
    main()
