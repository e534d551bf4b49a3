"""A trained model on its way in or out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from uzaleat.backends.reference import ReferenceBackend
from uzaleat.data import Tokenizer
from uzaleat.graph.tensor import Array
from uzaleat.options import Setting
from uzaleat.plugins.live import LiveModel
from uzaleat.plugins.sizes import Sizes
from uzaleat.plugins.source import PluginSource

# In an export's metadata: that it is ours to replace, and whether the model learned "dialogues" or plain "text".
MARK = "uzaleat.learned"


@dataclass(frozen=True)
class Pretrained:
    source: PluginSource
    sizes: Sizes
    settings: dict[str, Setting]
    tokenizer: Tokenizer
    knows_turns: bool
    read: Callable[[str], Array]  # a weight by its name in our model, in fp32; read only when asked for, and not kept


class Declared(NamedTuple):
    settings: dict[str, Setting]  # all that the model has
    shapes: dict[str, tuple[int, ...]]  # of its weights
    is_encoder: bool


def declared_by(source: PluginSource, sizes: Sizes, settings: Mapping[str, Setting]) -> Declared:
    """This only traces the model, and takes no memory for its weights."""
    with LiveModel(source, ReferenceBackend(), lambda line: None) as model:
        model.start(sizes, settings, seed=0)
        return Declared(model.settings, model.weight_shapes, bool(model.masked))
