"""GPT-2. Its checkpoints hold their matrices as we do."""

from uzaleat.interop import ClassifierHead, Computed, Config, Family, Fixed, Option, Transposed, Weight
from uzaleat.interop.options import Values

TANH_FORMS = ("gelu_new", "gelu_fast", "gelu_pytorch_tanh")
GGUF_NAMES = {"ln_1": "attn_norm", "attn.c_attn": "attn_qkv", "attn.c_proj": "attn_output"}
GGUF_NAMES |= {"ln_2": "ffn_norm", "mlp.c_fc": "ffn_up", "mlp.c_proj": "ffn_down"}


def _read_activation(config: Config, values: Values) -> Values:
    activation = config.expect("activation_function", *TANH_FORMS, "gelu", "relu", "silu")
    return {"activation": "gelu_new" if activation in TANH_FORMS else activation}


FAMILY = Family(
    "gpt2",
    architecture="GPT2LMHeadModel",
    classifier=ClassifierHead(),
    gguf="gpt2",
    options=[
        Option("hidden", ("hidden_size", "n_embd"), 768, "embedding_length"),
        Option("layers", ("num_hidden_layers", "n_layer"), 12, "block_count"),
        Option("vocab", "vocab_size", 50257),
        Option("context", ("max_position_embeddings", "n_positions"), 1024, "context_length"),
        Option("heads", ("num_attention_heads", "n_head"), 12, "attention.head_count"),
        Option("intermediate", "n_inner", lambda values: 4 * values["hidden"], "feed_forward_length"),
        Option("activation", "activation_function", "gelu_new", gguf_runs_default=True),
        Computed(_read_activation),
        Option("scaled", "scale_attn_weights", True, gguf_runs_default=True),
        Option("scaled_by_layer", "scale_attn_by_inverse_layer_idx", False, gguf_runs_default=True),
        Option("norm_eps", "layer_norm_epsilon", 1e-5, "attention.layer_norm_epsilon"),
        Option("tied", "tie_word_embeddings", True),
        Fixed("is_causal", True, written=False),
        Fixed("add_cross_attention", False, written=False),
        Computed(
            writer=lambda values: (
                {"n_ctx": values["context"], "attn_pdrop": 0.0}
                | dict.fromkeys(("embd_pdrop", "resid_pdrop"), values["dropout"])
            )
        ),
    ],
    weights=[
        Weight("wte", "token_embd", hf="transformer.wte"),
        Weight("wpe", "position_embd", hf="transformer.wpe"),
        *(
            Weight(f"h.*.{ours}", f"blk.*.{theirs}", [Transposed()], hf=f"transformer.h.*.{ours}")
            for ours, theirs in GGUF_NAMES.items()
        ),
        Weight("ln_f", "output_norm", hf="transformer.ln_f"),
        Weight("lm_head", "output"),
    ],
    prefix="transformer.",
    tie=("transformer.wte.weight", "lm_head.weight"),
    unused=r"\.attn\.(masked_)?bias",
)
