"""BERT, DistilBERT, RoBERTa and XLM-RoBERTa. llama.cpp runs them all as BERT, with no head."""

from dataclasses import replace

from uzaleat.errors import UzaleatError
from uzaleat.graph.tensor import Array
from uzaleat.interop import ClassifierHead, Computed, Config, Family, Fixed, GgufKeys, Linear, Option, Transform, Weight
from uzaleat.interop.families.gpt2 import TANH_FORMS
from uzaleat.interop.options import Keys, Row, Values, llama_cpp_refusal
from uzaleat.interop.weights import Shape

DISTILBERT_EPS = 1e-12  # its config has no key for it
POOLER = ("pooler.dense.weight", "pooler.dense.bias")


class Activation(Row):
    def __init__(self, key: str) -> None:
        self._key = key

    def read(self, config: Config, values: Values) -> Values:
        activation = config.expect(self._key, "gelu", *TANH_FORMS, "relu", "silu")
        return {"activation": "gelu_new" if activation in TANH_FORMS else activation}

    def write(self, values: Values) -> Keys:
        return {self._key: values["activation"]}

    def write_gguf(self, values: Values) -> Keys:
        if not values["activation"].startswith("gelu"):  # it takes the tanh form for both
            raise llama_cpp_refusal(f"activation = {values['activation']}")
        return {}


class FirstPosition(Row):
    """RoBERTa's positions begin after the id of its padding token, and its config counts the rows before them."""

    def read(self, config: Config, values: Values) -> Values:
        first = 1 if config.values.get("pad_token_id") == 0 else config.get("pad_token_id", 1) + 1
        if first >= values["context"]:
            config.refuse("pad_token_id", "the positions begin after it, so it must be well below their number")
        return {"first_position": first, "context": values["context"] - first}

    def write(self, values: Values) -> Keys:
        if not (first := values["first_position"]):
            raise UzaleatError("transformers cannot run this model with first_position = 0; use --format gguf")
        return {"pad_token_id": first - 1, "max_position_embeddings": values["context"] + first}


class FromFirstPosition(Transform):
    def __call__(self, tensor: Array, values: Values) -> Array:
        return tensor[values.get("first_position", 0) :]

    def shape(self, shape: Shape, values: Values) -> Shape:
        return (values["context"], *shape[1:])

    def inverse(self, tensor: Array, values: Values) -> Array:
        """GGUF files are read as BERT, whose positions begin at once."""
        return tensor


def _write_types(values: Values) -> Keys:
    if not values["token_types"]:
        raise UzaleatError("transformers cannot run this model with token_types = 0; use --format gguf")
    return {}


def _write_eps(values: Values) -> Keys:
    if values["norm_eps"] != DISTILBERT_EPS:
        raise UzaleatError(f"transformers runs DistilBERT only with norm_eps = {DISTILBERT_EPS}; use --format gguf")
    return {}


def _gguf_keys(values: Values) -> Keys:
    keys = {"attention.causal": False, "attention.layer_norm_epsilon": values["norm_eps"]}
    return keys | {"tokenizer.ggml.token_type_count": values.get("token_types") or 1}


def _read_gguf(keys: GgufKeys, values: Values) -> Values:
    types = keys.tensors.get("token_types.weight")
    return {"norm_eps": keys.need("attention.layer_norm_epsilon", 1e-12), "token_types": types.rows if types else 0}


SHARED = [
    Option("vocab", "vocab_size", 30522),
    Option("context", "max_position_embeddings", 512, "context_length"),
    Option("tied", "tie_word_embeddings", True),
    Computed(gguf=_gguf_keys),
]
OPTIONS = [
    *SHARED,
    Option("hidden", "hidden_size", 768, "embedding_length"),
    Option("layers", "num_hidden_layers", 12, "block_count"),
    Option("heads", "num_attention_heads", 12, "attention.head_count"),
    Option("intermediate", "intermediate_size", 3072, "feed_forward_length"),
    Option("token_types", "type_vocab_size", 2),
    Computed(writer=_write_types, gguf_reader=_read_gguf),
    Option("norm_eps", "layer_norm_eps", 1e-12),
    Activation("hidden_act"),
    Fixed("position_embedding_type", "absolute", written=False),
    Fixed("is_decoder", False, written=False),
    Fixed("add_cross_attention", False, written=False),
]
EMBEDDINGS = [
    Weight("word_embeddings", "token_embd"),
    Weight("position_embeddings", "position_embd", [FromFirstPosition()]),
    Weight("token_type_embeddings", "token_types", dims=(-1, "hidden")),
    Weight("embeddings.LayerNorm", "token_embd_norm"),
]
WEIGHTS = [
    *EMBEDDINGS,
    Linear("*.attention.self.query", "blk.*.attn_q"),
    Linear("*.attention.self.key", "blk.*.attn_k"),
    Linear("*.attention.self.value", "blk.*.attn_v"),
    Linear("*.attention.output.dense", "blk.*.attn_output"),
    Weight("*.attention.output.LayerNorm", "blk.*.attn_output_norm"),
    Linear("*.intermediate.dense", "blk.*.ffn_up"),
    Linear("*.output.dense", "blk.*.ffn_down"),
    Weight("*.output.LayerNorm", "blk.*.layer_output_norm"),
    Linear("cls.predictions.transform.dense"),
    Linear("lm_head.dense"),
]

BERT = Family(
    "bert",
    architecture="BertForMaskedLM",
    classifier=ClassifierHead("tanh", "classifier", "bert.pooler.dense"),
    gguf="bert",
    options=OPTIONS,
    weights=WEIGHTS,
    prefix="bert.",
    tie=("bert.embeddings.word_embeddings.weight", "cls.predictions.decoder.weight"),
    twins={"cls.predictions.bias": "cls.predictions.decoder.bias"},
    carried=tuple(f"bert.{name}" for name in POOLER),
    unused=r"embeddings\.(position|token_type)_ids|seq_relationship\.(weight|bias)",
)
ROBERTA = replace(
    BERT,
    arch="roberta",
    architecture="RobertaForMaskedLM",
    classifier=ClassifierHead("tanh", "classifier.out_proj", "classifier.dense"),
    defaults={"vocab_size": 50265},
    options=[*OPTIONS, FirstPosition()],
    prefix="roberta.",
    tie=("roberta.embeddings.word_embeddings.weight", "lm_head.decoder.weight"),
    twins={"lm_head.bias": "lm_head.decoder.bias"},
    carried=tuple(f"roberta.{name}" for name in POOLER),
)
XLM_ROBERTA = replace(ROBERTA, arch="xlm-roberta", architecture="XLMRobertaForMaskedLM", defaults={})
DISTILBERT = Family(
    "distilbert",
    architecture="DistilBertForMaskedLM",
    classifier=ClassifierHead("relu", "classifier", "pre_classifier"),
    gguf="bert",
    options=[
        *SHARED,
        Option("hidden", ("hidden_size", "dim"), 768, "embedding_length"),
        Option("layers", ("num_hidden_layers", "n_layers"), 6, "block_count"),
        Option("heads", ("num_attention_heads", "n_heads"), 12, "attention.head_count"),
        Option("intermediate", "hidden_dim", 3072, "feed_forward_length"),
        Activation("activation"),
        Computed(writer=_write_eps),
    ],
    weights=[
        *EMBEDDINGS,
        Linear("*.attention.q_lin", "blk.*.attn_q"),
        Linear("*.attention.k_lin", "blk.*.attn_k"),
        Linear("*.attention.v_lin", "blk.*.attn_v"),
        Linear("*.attention.out_lin", "blk.*.attn_output"),
        Weight("*.sa_layer_norm", "blk.*.attn_output_norm"),
        Linear("*.ffn.lin1", "blk.*.ffn_up"),
        Linear("*.ffn.lin2", "blk.*.ffn_down"),
        Weight("*.output_layer_norm", "blk.*.layer_output_norm"),
        Linear("vocab_transform"),
    ],
    prefix="distilbert.",
    tie=("distilbert.embeddings.word_embeddings.weight", "vocab_projector.weight"),
    unused=r"embeddings\.position_ids",
)
