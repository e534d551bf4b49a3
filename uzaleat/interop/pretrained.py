"""A trained model as importing and exporting see it: sizes, tokenizer, and weights by name."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from uzaleat.backends.reference import ReferenceBackend
from uzaleat.engine.classifier import Classifier
from uzaleat.engine.lora import Adapter
from uzaleat.engine.quantization import LazyWeight, StoredWeight
from uzaleat.engine.trace import Trace
from uzaleat.engine.weights import Weight
from uzaleat.graph.tensor import Array
from uzaleat.modelfile.base_model import BaseModel
from uzaleat.options import Setting
from uzaleat.plugins.engine_runtime import EngineRuntime, open_runtime
from uzaleat.plugins.plugin import check_settings
from uzaleat.plugins.sizes import Sizes
from uzaleat.plugins.source import PluginSource
from uzaleat.pooling import Pooling
from uzaleat.tokenizer import Tokenizer

LEARNED = "uzaleat.learned"  # in an export's metadata: "dialogues", or plain "text"


@dataclass(frozen=True)
class Pretrained:
    source: PluginSource
    sizes: Sizes
    settings: dict[str, Setting]
    tokenizer: Tokenizer
    knows_turns: bool
    read: Callable[[str], Array]  # a weight by its name in our model, in fp32; read only when asked for, and not kept
    identity: str = field(default_factory=lambda: os.urandom(16).hex())  # that of its model file, if it has one
    dtype: str = "float32"  # the precision that it came in; or bfloat16, or float16
    sampling: Mapping[str, Any] = field(default_factory=dict)  # its own defaults, by the names of our options
    first_states: Sequence[Array] = ()  # from state tuning: [heads, key channels, value channels] for each recurrence
    has_head: bool = True  # else the weights of its head have their first values, or are its embedding
    pooling: Pooling | None = None
    classifier: Classifier | None = None  # whose weights `read` gives too
    carried: Mapping[str, Array] = field(default_factory=dict)  # tensors that are no part of its forward pass
    stored: Mapping[str, StoredWeight] = field(default_factory=dict)  # its matrices in fewer bits, with no LoRA merged
    lazy: Mapping[str, LazyWeight] = field(default_factory=dict)  # matrices that need not be read whole; as `read`
    adapter: Adapter | None = None  # whose change `read` adds
    gguf_type: str | None = None  # of the GGUF file that it came from, such as Q4_K_M
    read_factor: Callable[[str], Array | None] = lambda name: None  # NAME:left or NAME:right; or a weight, unmerged
    base: BaseModel | None = None  # that such an adapter is for
    system: str | None = None  # that its dialogues were given in training

    def metadata(self, stamp: str) -> dict[str, str]:
        """The provenance that an export records. People publish exports, so it names no path and no run."""
        return {"uzaleat.stamp": stamp, LEARNED: "dialogues" if self.knows_turns else "text"}


class Declared(NamedTuple):
    settings: dict[str, Setting]  # all that the model has
    shapes: dict[str, tuple[int, ...]]  # of its weights
    is_encoder: bool
    head: list[Weight]  # what only its logits need
    trace: Trace | None = None  # of a forward pass


def declared_by(source: PluginSource, sizes: Sizes, settings: Mapping[str, Setting], purpose: str = "") -> Declared:
    """The settings and weight shapes of a model, found by tracing it. This takes no memory for its weights.

    With a `purpose`, for the error, it must be only a forward pass.
    """
    with open_runtime(source, ReferenceBackend()) as model:
        model.start(sizes, settings, seed=0)
        if purpose:
            model.require_engine(purpose)
        check_settings(source.name, settings, model.plugin.settings)
        trace = model.engine.trace if isinstance(model, EngineRuntime) else None
        head = trace.head_weights if trace else []
        return Declared(model.plugin.settings, model.weight_shapes(), bool(model.plugin.masked), head, trace)


def token_roles(model: Pretrained, backend: Any) -> dict[str, int]:
    """The special tokens' ids, by names such as bos_token. An imported model keeps its own, for its template."""
    tokenizer = model.tokenizer
    if tokenizer.imported:
        roles = {role: backend.token_to_id(token) for role, token in tokenizer.special_tokens.items()}
    elif tokenizer.bare:
        roles = {}
    else:
        end = tokenizer.stop_ids[-1] if model.knows_turns and tokenizer.stop_ids else tokenizer.end_id
        roles = {"bos_token": tokenizer.start_id, "eos_token": end, "pad_token": tokenizer.end_id}
    return {role: i for role, i in (roles | {"mask_token": tokenizer.mask_id}).items() if i is not None}


def end_ids(model: Pretrained, backend: Any) -> list[int]:
    """The ids of all the stop tokens, with eos_token first. The text that ends a reply counts, if it is one token."""
    first = token_roles(model, backend).get("eos_token")
    closing = model.tokenizer.encode(model.tokenizer.reply_end) if model.knows_turns else []
    return sorted([*model.tokenizer.stop_ids, *closing * (len(closing) == 1)], key=lambda i: i != first)
