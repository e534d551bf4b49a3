"""What a model file remembers of the model that its LoRA is for, so that the LoRA can be exported by itself."""

import hashlib
import json
from typing import Any, Protocol

from msgspec import Struct

from uzaleat.modelfile.run import Count
from uzaleat.options import Setting
from uzaleat.plugins.sizes import Sizes
from uzaleat.plugins.source import PluginSource
from uzaleat.tokenizer import Tokenizer


class Described(Protocol):
    """A model file's header, or a model that is being imported or exported."""

    @property
    def source(self) -> PluginSource: ...
    @property
    def sizes(self) -> Sizes: ...
    @property
    def settings(self) -> dict[str, Setting]: ...
    @property
    def tokenizer(self) -> Tokenizer: ...
    @property
    def has_head(self) -> bool: ...


def template_digest(tokenizer: Tokenizer) -> str:
    text = json.dumps([tokenizer.chat_template, tokenizer.template_variables], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


class BaseModel(Struct, frozen=True, forbid_unknown_fields=True):
    """As it was before it gained any token, template or head."""

    vocab: Count  # the rows of its embedding
    tokens: Count  # of its tokenizer
    template: str  # a digest
    has_head: bool
    is_tied: bool
    is_imported: bool = False  # it is another program's model, with no weight changed since
    name: str | None = None  # of its checkpoint on the hub
    may_be_wrapped: bool = False  # in transformers, as the text model of one that also sees images

    @classmethod
    def of(cls, model: Described, **origin: Any) -> "BaseModel":
        sizes, is_tied = (model.sizes.vocab, model.tokenizer.vocab_size), bool(model.settings.get("tied"))
        return cls(*sizes, template_digest(model.tokenizer), model.has_head, is_tied, **origin)
