"""SmolLM3."""

from uzaleat.interop import Computed, Fixed, Ignored, LayerTypes, Option
from uzaleat.interop.families import llama
from uzaleat.interop.options import Keys, Values, every, interval_of


def _require_every_fourth(values: Values) -> Keys:
    interval_of(values, "rn", only=4)
    return {}


FAMILY = llama.variation(
    "smollm3",
    architecture="SmolLM3ForCausalLM",
    classifier=llama.FAMILY.classifier,
    gguf="smollm3",
    defaults={"vocab_size": 128256, "hidden_size": 2048, "num_hidden_layers": 36, "max_position_embeddings": 32768}
    | {"num_attention_heads": 16, "num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True},
    options=[
        *llama.OPTIONS,
        llama.NO_GGUF_BIAS,
        Option("mlp_bias", "mlp_bias", False, gguf_runs_default=True),
        Fixed("use_sliding_window", False),
        LayerTypes({1: "r", 0: "n"}, every("no_rope_layer_interval", 4, "rn"), key="no_rope_layers"),
        Computed(gguf=_require_every_fourth),
        Ignored(r"attention\.rope_pattern"),
    ],
    weights=llama.INTERLEAVED,
)
