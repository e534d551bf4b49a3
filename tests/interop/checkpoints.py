"""Small random checkpoints, as transformers saves them, and ways to change their files."""

import itertools
import json
import string
from functools import cache
from pydoc_data.topics import topics

import tokenizers

VOCAB, CONTEXT = 400, 64
TEXT = "".join(sorted(topics.values()))[:30_000] + "\n\n\n  x 12 3456\n" * 50
CHATML = (
    "{% for m in messages %}{% if loop.first and m.role != 'system' %}<|im_start|>system\nBe brief.<|im_end|>\n"
    "{% endif %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
SIZES = {"vocab_size": VOCAB, "hidden_size": 32, "num_hidden_layers": 2, "max_position_embeddings": CONTEXT}
IDS = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
LLAMA = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 48}
GEMMA = LLAMA | {"head_dim": 12, "sliding_window": 5, "num_hidden_layers": 4}
GEMMA |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 16}
USUAL = {
    "gpt2": {"num_attention_heads": 4},
    "llama": LLAMA,
    "qwen2": LLAMA,
    "qwen3": LLAMA | {"head_dim": 12},
    "qwen3_5_text": LLAMA
    | {"head_dim": 24, "num_hidden_layers": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 6}
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 16},
    "gemma3_text": GEMMA | {"query_pre_attn_scalar": 12},
    "gemma4_text": GEMMA
    | {"global_head_dim": 24, "num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 7.0}
    | {"hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": VOCAB},
    "lfm2": LLAMA | {"num_hidden_layers": 4, "full_attn_idxs": [2], "block_multiple_of": 12},
    "smollm3": LLAMA | {"num_hidden_layers": 5},
    "phi3": LLAMA | {"partial_rotary_factor": 0.75},
    "mistral": LLAMA | {"head_dim": 12, "sliding_window": None},
    "ministral3": LLAMA
    | {"head_dim": 12, "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.7}},
    "granite": LLAMA
    | {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.6, "logits_scaling": 0.8},
    "olmo2": LLAMA,
    "mamba2": {"num_heads": 4, "head_dim": 16, "n_groups": 2, "state_size": 8, "chunk_size": 8},
    "modernbert": {"num_attention_heads": 4, "intermediate_size": 40, "local_attention": 6, "num_hidden_layers": 4},
    "rwkv": {},
}
DECODERS = [name for name in USUAL if name not in ("gpt2", "rwkv") and "bert" not in name]


@cache
def _byte_level():
    backend = tokenizers.ByteLevelBPETokenizer()
    controls = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    backend.train_from_iterator([TEXT], VOCAB - 10, special_tokens=controls, show_progress=False)
    return backend.to_str()


def byte_level():
    """Ten tokens short of the models' vocabulary. Its first three are <|endoftext|>, <|im_start|> and <|im_end|>."""
    return tokenizers.Tokenizer.from_str(_byte_level())


def letters():
    """As many tokens, all but the first of letters alone: llama-server fails on random text that is not UTF-8."""
    pairs = list(itertools.product(string.ascii_lowercase, repeat=2))[: VOCAB - 37]
    tokens = ["<|endoftext|>", *string.ascii_lowercase, *map("".join, pairs)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(tokens)}, pairs))
    backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.ByteLevel(False), tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(tokens[:1])
    return backend


def sentence_piece():
    """As Llama 2's file has it: <unk>, <s> and </s>, the bytes, and a space that the normalizer puts first."""
    learner = tokenizers.SentencePieceBPETokenizer()
    spare = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    learner.train_from_iterator([TEXT], VOCAB - 10, special_tokens=spare, limit_alphabet=40, show_progress=False)
    model = json.loads(learner.to_str())["model"]
    merges, options = [*map(tuple, model["merges"])], {"unk_token": "<unk>", "byte_fallback": True, "fuse_unk": True}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(model["vocab"], merges, **options))
    backend.add_special_tokens(spare[:3])
    normalizers, decoders = tokenizers.normalizers, tokenizers.decoders
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(steps)
    return adding(backend, "<s> $A")


def like_gemma():
    """Its normalizer marks the spaces, and puts none first. Runs of spaces and of newlines are added tokens."""
    layout = json.loads(sentence_piece().to_str())
    layout["model"]["vocab"]["▁▁"] = len(layout["model"]["vocab"])
    layout["model"]["merges"].insert(0, ["▁", "▁"])
    backend = tokenizers.Tokenizer.from_str(json.dumps(layout))
    backend.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(" ", "merged_with_previous")
    decoders = tokenizers.decoders
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    backend.add_tokens([tokenizers.AddedToken(run, normalized=False) for run in ("▁▁", "\n\n")])
    return backend


def adding(backend, layout):
    tokens = [(token, backend.token_to_id(token)) for token in layout.split() if token != "$A"]
    backend.post_processor = tokenizers.processors.TemplateProcessing(layout, special_tokens=tokens)
    return backend


def edit(path, **changes):
    """Changes a JSON file, or makes it. The value ... removes a key."""
    values = (json.loads(path.read_text()) if path.exists() else {}) | changes
    path.write_text(json.dumps({name: value for name, value in values.items() if value is not ...}))


def save_tokenizer(folder, backend=None, **options):
    (backend or byte_level()).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").unlink(missing_ok=True)
    edit(folder / "tokenizer_config.json", **{"tokenizer_class": "PreTrainedTokenizerFast"} | options)


def randomised(maker, config):
    """No weight keeps its first value of 0 or 1, where it would hide a fault."""
    import torch

    torch.manual_seed(0)
    model = maker.from_config(config)
    with torch.no_grad():
        for weight in {x.data_ptr(): x for x in model.state_dict().values()}.values():
            weight += 0.2 * torch.randn_like(weight)
    return model


def save_checkpoint(folder, model_type, dtype="float32", shard="1GB", **options):
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(model_type, **SIZES | IDS | USUAL[model_type] | options)
    maker = transformers.AutoModelForMaskedLM if model_type == "modernbert" else transformers.AutoModelForCausalLM
    randomised(maker, config).to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard)
    save_tokenizer(folder, eos_token="<|endoftext|>")
    return folder
