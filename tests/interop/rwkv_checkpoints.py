"""Random checkpoints of RWKV-7, in the three layouts in which they are published."""

import itertools
import re
import string

import torch
from safetensors.torch import save_file

from tests.interop.checkpoints import edit
from uzaleat.tokenizer.world import END_OF_TEXT, FILE_NAME

# llama-server fails on random text that is not UTF-8, so the model never draws the rows of such bytes.
TOKENS = [*(bytes([byte]) for byte in range(256)), b"\n\n", b"\\'", "\u3002\n".encode(), b"User", b"Assistant"]
TOKENS += ["".join(pair).encode() for pair in itertools.product(" " + string.ascii_lowercase, "aeiou")]
BLANK_LINE = 257
SHAPE = {"hidden": 128, "layers": 3, "vocab": 400, "intermediate": 200, "width": 64}
RANKS = {"w": 12, "a": 10, "v": 7, "g": 20}
FLA_TEMPLATE = (
    "{% for m in messages %}{{ ('User: ' if m.role == 'user' else 'Assistant: ') + m.content + '\n\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant: <think{% endif %}"
)
FLA_NAMES = {
    "^emb": "model.embeddings",
    "^ln_out": "model.norm",
    "^head": "lm_head",
    "^blocks": "model.layers",
    "ln0": "pre_norm",
    "ln1": "attn_norm",
    "ln2": "ffn_norm",
    "ln_x": "g_norm",
    r"att\.(r|k|v|o)[a-z]+\.weight": r"att.\1_proj.weight",
    r"\.([wav])0$": r".\1_lora.lora.2.bias",
    r"\.([wavg])1$": r".\1_lora.lora.0.weight",
    r"\.([wavg])2$": r".\1_lora.lora.2.weight",
    r"\.att\.": ".attn.",
}


def is_low_rank(name):
    return bool(re.search(r"\.[wavg][12]$", name))


def random_weights(hidden, layers, vocab, intermediate, width, ranks=RANKS):
    """As BlinkDL's files have them. Each is exact in both bf16 and fp16."""
    shapes = {"emb.weight": (vocab, hidden), "head.weight": (vocab, hidden)}
    norms = ["blocks.0.ln0", "ln_out"]
    for block in (f"blocks.{layer}" for layer in range(layers)):
        norms += [f"{block}.{name}" for name in ("ln1", "ln2", "att.ln_x")]
        vectors = ["x_r", "x_w", "x_k", "x_v", "x_a", "x_g", "w0", "a0", "v0", "k_k", "k_a"]
        own = dict.fromkeys(vectors, (1, 1, hidden)) | {"r_k": (hidden // width, width)}
        own |= {f"{name}.weight": (hidden, hidden) for name in ("receptance", "key", "value", "output")}
        for part, rank in ranks.items():
            own |= {f"{part}1": (hidden, rank), f"{part}2": (rank, hidden)}
        shapes |= {f"{block}.att.{name}": shape for name, shape in own.items()} | {f"{block}.ffn.x_k": (1, 1, hidden)}
        shapes[f"{block}.ffn.key.weight"] = intermediate, hidden
        shapes[f"{block}.ffn.value.weight"] = hidden, intermediate
    shapes |= {f"{norm}.{part}": (hidden,) for norm in norms for part in ("weight", "bias")}
    torch.manual_seed(0)
    weights = {}
    for name, shape in shapes.items():
        weight = torch.randn(shape) * (hidden**-0.5 if len(shape) == 2 else 0.4)
        weight += len(shape) == 1 and name.endswith("weight")
        weights[name] = weight.bfloat16().half().float()
    weights["head.weight"][[0, *range(129, 257)]] = 0
    return weights


def save_vocabulary(folder):
    lines = (f"{index} {token!r} {len(token)}\n" for index, token in enumerate(TOKENS, 1))
    (folder / FILE_NAME).write_text("".join(lines))


def save_fla(folder, weights, stacked=False, **options):
    """With `stacked`, as its first versions did."""
    tensors = {}
    for name, weight in weights.items():
        if not re.fullmatch(r"blocks\.0\.att\.v\d", name):
            weight = weight.T if is_low_rank(name) else weight if "att.x_" in name else weight.squeeze(0).squeeze(0)
            for pattern, replacement in FLA_NAMES.items():
                name = re.sub(pattern, replacement, name)
            tensors[name] = weight.contiguous()
    for start in [name[:-1] for name in tensors if stacked and name.endswith("x_r")]:
        tensors[f"{start}x"] = torch.stack([tensors.pop(start + part).flatten() for part in "rwkvag"])
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    classes = {"AutoModel": "modeling_rwkv7.RWKV7Model", "AutoModelForCausalLM": "modeling_rwkv7.RWKV7ForCausalLM"}
    config = {"model_type": "rwkv7", "auto_map": classes, "bos_token_id": 1, "eos_token_id": 2, "attn": None}
    config |= {"hidden_size": 128, "num_hidden_layers": 3, "vocab_size": 400, "intermediate_size": 200}
    config |= {"head_dim": 64, "num_heads": 32, "value_dim": [128] * 3, "max_position_embeddings": 256}
    config |= {"decay_low_rank_dim": 12, "a_low_rank_dim": 10, "v_low_rank_dim": 7, "gate_low_rank_dim": 20}
    edit(folder / "config.json", **config | options)
    added = {"0": {"content": END_OF_TEXT, "special": True}, "65530": {"content": "\n\n", "special": True}}
    edit(folder / "tokenizer_config.json", eos_token="\n\n", added_tokens_decoder=added, chat_template=FLA_TEMPLATE)
    save_vocabulary(folder)


def save_rwkv7(folder, **shape):
    """Writes tiny-ctx256.pth, tiny.st and the vocabulary."""
    folder.mkdir(exist_ok=True)
    weights = random_weights(**SHAPE | shape)
    torch.save({name: weight.bfloat16() for name, weight in weights.items()}, folder / "tiny-ctx256.pth")
    turned = {name: (weight.T if is_low_rank(name) else weight).half().contiguous() for name, weight in weights.items()}
    save_file(turned, folder / "tiny.st", {"format": "pt"})
    save_vocabulary(folder)
    return weights
