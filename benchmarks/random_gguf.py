"""Writes a GGUF of a published shape in Q4_K_M or Q4_0, with random codes. It takes seconds, and no download."""

import argparse
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import gguf
import numpy as np
import tokenizers
from numpy.typing import NDArray

END = "<|endoftext|>"
LEARNED_TOKENS = 4096
Q4_0, Q5_0, Q8_0, Q4_K, Q6_K = (gguf.GGMLQuantizationType[name] for name in ("Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q6_K"))
FALLBACKS = {Q4_K: Q5_0, Q6_K: Q8_0}  # llama.cpp's, for rows that are not whole blocks
PLAIN_STEPS = {Q4_0: 4e-3, Q5_0: 2e-3, Q8_0: 2.5e-4}
MIXTURES = {"Q4_K_M": (Q4_K, Q6_K), "Q4_0": (Q4_0, Q4_0)}  # the types of most matrices, and of the better ones
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}\n{{ m.content }}" + END + "{% endfor %}"
    "{% if add_generation_prompt %}assistant\n{% endif %}"
)


class Shape(NamedTuple):
    arch: str
    pre_tokenizer: str
    vocab: int
    hidden: int
    layers: int
    heads: int
    key_heads: int
    head_width: int
    inner: int


SHAPES = {
    "Qwen3-4B": Shape("qwen3", "qwen2", 151936, 2560, 36, 32, 8, 128, 9728),
    "Llama-3.2-1B": Shape("llama", "llama-bpe", 128256, 2048, 16, 32, 8, 64, 8192),
    "SmolLM2-360M": Shape("llama", "smollm", 49152, 960, 32, 15, 5, 64, 2560),
    "SmolLM2-135M": Shape("llama", "smollm", 49152, 576, 30, 9, 3, 64, 1536),
}


def vocabulary_of(size: int) -> Any:
    """A tokenizer.json that is trained on English, and filled up with pairs of its tokens to a published size."""
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(topics.values(), LEARNED_TOKENS, special_tokens=[END], show_progress=False)
    layout = json.loads(backend.to_str())
    vocab, merges = layout["model"]["vocab"], layout["model"]["merges"]
    for left, right in itertools.product([token for token in vocab if token.isalpha()], repeat=2):
        if len(vocab) == size:
            break
        if left + right not in vocab:
            vocab[left + right] = len(vocab)
            merges.append([left, right])
    return layout


def blocks(kind: gguf.GGMLQuantizationType, rows: int, columns: int, random: np.random.Generator) -> NDArray[np.uint8]:
    """Weights with a mean of 0 and a spread of about 0.02."""
    length, size = gguf.GGML_QUANT_SIZES[kind]
    data = np.frombuffer(bytearray(random.bytes(rows * columns // length * size)), np.uint8).reshape(-1, size)
    if kind == Q4_K:  # two scales, and the groups' factors
        data[:, :4], data[:, 4:16] = np.array([7e-5, 7.5 * 7e-5], np.float16).view(np.uint8), 255
    elif step := PLAIN_STEPS.get(kind):  # its levels have a mean of -0.5, which scales of both signs cancel
        data[:, :2] = random.choice(np.array([-step, step], np.float16), (len(data), 1)).view(np.uint8)
    else:
        data[:, -18:-2], data[:, -2:] = 16, np.array([7e-5], np.float16).view(np.uint8)
    return data.reshape(rows, -1)


def matrices(shape: Shape, mixture: str) -> Iterator[tuple[str, gguf.GGMLQuantizationType, int, int]]:
    """Half of the layers have two better matrices. The embedding, which is also the head, is always in Q6_K."""
    hidden, queries, keys = shape.hidden, shape.heads * shape.head_width, shape.key_heads * shape.head_width
    yield "token_embd", Q6_K, shape.vocab, hidden
    for layer in range(shape.layers):
        usual, better = MIXTURES[mixture][0], MIXTURES[mixture][layer % 2]
        yield f"blk.{layer}.attn_q", usual, queries, hidden
        yield f"blk.{layer}.attn_k", usual, keys, hidden
        yield f"blk.{layer}.attn_v", better, keys, hidden
        yield f"blk.{layer}.attn_output", usual, hidden, queries
        yield f"blk.{layer}.ffn_gate", usual, shape.inner, hidden
        yield f"blk.{layer}.ffn_up", usual, shape.inner, hidden
        yield f"blk.{layer}.ffn_down", better, hidden, shape.inner


def write(path: Path, shape: Shape, mixture: str = "Q4_K_M") -> None:
    writer, random = gguf.GGUFWriter(path, shape.arch), np.random.default_rng(0)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{mixture}"])
    writer.add_context_length(32768)
    writer.add_embedding_length(shape.hidden)
    writer.add_block_count(shape.layers)
    writer.add_feed_forward_length(shape.inner)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.key_heads)
    writer.add_key_length(shape.head_width)
    writer.add_value_length(shape.head_width)
    writer.add_rope_freq_base(1e6)
    writer.add_layer_norm_rms_eps(1e-6)

    model = vocabulary_of(shape.vocab)["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(shape.pre_tokenizer)
    writer.add_token_list(tokens := sorted(model["vocab"], key=model["vocab"].get))
    writer.add_token_types([gguf.TokenType.CONTROL if token == END else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(0)
    writer.add_chat_template(TEMPLATE)

    norms = {"attn_norm": shape.hidden, "ffn_norm": shape.hidden}
    norms |= dict.fromkeys(["attn_q_norm", "attn_k_norm"] * (shape.arch == "qwen3"), shape.head_width)
    writer.add_tensor("output_norm.weight", np.ones(shape.hidden, np.float32))
    for layer in range(shape.layers):
        for name, width in norms.items():
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(width, np.float32))
    for name, wanted, rows, columns in matrices(shape, mixture):
        kind = FALLBACKS[wanted] if columns % gguf.GGML_QUANT_SIZES[wanted][0] else wanted
        writer.add_tensor(f"{name}.weight", blocks(kind, rows, columns, random), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("path", type=Path)
    parser.add_argument("--mixture", choices=MIXTURES, default="Q4_K_M")
    options = parser.parse_args()
    write(options.path, SHAPES[options.shape], options.mixture)


if __name__ == "__main__":
    main()
