"""ModernBERT."""

from uzaleat.interop import ClassifierHead, Computed, Config, Family, Fixed, GgufKeys, Linear, Option, Weight
from uzaleat.interop.options import Keys, Values
from uzaleat.interop.rotary import rope_type

GLOBAL, LOCAL = "full_attention", "sliding_attention"
HEAD_KEYS = {"classifier_pooling": "cls", "classifier_bias": False}


def _read_layers(config: Config, values: Values) -> Values:
    if not (kinds := config.get("layer_types", list[str]())):
        return {}
    every = [*kinds, GLOBAL].index(GLOBAL, 1)
    if len(kinds) != values["layers"] or kinds != [LOCAL if layer % every else GLOBAL for layer in range(len(kinds))]:
        config.refuse("layer_types", "the layers with full attention must be evenly spaced, from the first")
    return {"global_every": every}


def _read_bases(config: Config, values: Values) -> Values:
    """New configs have them within rope_parameters."""
    rope_type(config.section("rope_scaling"))
    bases = {}
    for setting, kind in ("rope_base", GLOBAL), ("local_rope_base", LOCAL):
        rope_type(rope := config.section("rope_parameters").section(kind))
        bases[setting] = rope.get("rope_theta", values[setting])
    return bases


def _read_window(config: Config, values: Values) -> Values:
    return {"window": config.get("sliding_window", config.get("local_attention", 128) // 2)}


def _gguf_window(values: Values) -> Keys:
    """llama.cpp takes 0 for none, and fails on a window that no layer has."""
    has_local = min(values["global_every"], values["layers"]) > 1
    return {"attention.sliding_window": max(2 * values["window"], 1) if has_local else 0}


def _window_in(keys: GgufKeys, values: Values) -> Values:
    keys.expect("hidden_activation", "gelu")
    span = keys.get("attention.sliding_window", 0)
    return {"window": span // 2} if span else {"global_every": 1}


def _no_ids(values: Values) -> Keys:
    """Else they would be the published model's, which a small vocabulary lacks."""
    return {"cls_token_id": None, "sep_token_id": None}


FAMILY = Family(
    "modernbert",
    architecture="ModernBertForMaskedLM",
    classifier=ClassifierHead("gelu", "classifier", "head.dense", "head.norm", HEAD_KEYS),
    gguf="modern-bert",
    options=[
        Option("hidden", "hidden_size", 768, "embedding_length"),
        Option("layers", "num_hidden_layers", 22, "block_count"),
        Option("vocab", "vocab_size", 50368),
        Option("context", "max_position_embeddings", 8192, "context_length"),
        Option("heads", "num_attention_heads", 12, "attention.head_count"),
        Option("intermediate", "intermediate_size", 1152, "feed_forward_length"),
        Option("global_every", "global_attn_every_n_layers", 3, "attention.sliding_window_pattern", gguf_optional=True),
        Computed(_read_layers),
        Computed(_read_window, lambda values: {"local_attention": 2 * values["window"]}, _gguf_window, _window_in),
        Option("rope_base", "global_rope_theta", 160000.0, "rope.freq_base"),
        Option("local_rope_base", "local_rope_theta", 10000.0, "rope.freq_base_swa", gguf_optional=True),
        Computed(_read_bases),
        *(Option(name, name, False, gguf_runs_default=True) for name in ("attention_bias", "mlp_bias", "norm_bias")),
        Option("head_bias", "classifier_bias", False),
        Option("decoder_bias", "decoder_bias", True),
        Option("norm_eps", "norm_eps", 1e-5, "attention.layer_norm_epsilon"),
        Option("tied", "tie_word_embeddings", True),
        Fixed("hidden_activation", "gelu"),
        Fixed("classifier_activation", "gelu"),
        Computed(writer=_no_ids, gguf=lambda values: {"attention.causal": False}),
    ],
    weights=[
        Weight("tok_embeddings", "token_embd"),
        Weight("embeddings.norm", "token_embd_norm"),
        Weight("*.attn_norm", "blk.*.attn_norm"),
        Linear("*.attn.Wqkv", "blk.*.attn_qkv"),
        Linear("*.attn.Wo", "blk.*.attn_output"),
        Weight("*.mlp_norm", "blk.*.ffn_norm"),
        Linear("*.mlp.Wi", "blk.*.ffn_up"),
        Linear("*.mlp.Wo", "blk.*.ffn_down"),
        Weight("final_norm", "output_norm"),
        Linear("head.dense"),
    ],
    prefix="model.",
    tie=("model.embeddings.tok_embeddings.weight", "decoder.weight"),
)
