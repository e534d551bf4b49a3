"""The rows of a family's table of options. Each ties settings of the model to keys of config.json and of GGUF."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from uzaleat.errors import UzaleatError
from uzaleat.interop.config import Config
from uzaleat.interop.gguf.keys import GgufKeys

Values = dict[str, Any]  # hidden, layers, vocab and context, and the model's settings
Keys = dict[str, Any]  # of config.json, or of GGUF without its architecture's name


def head_width(values: Values) -> int:
    return int(values.get("head_dim") or values["hidden"] // values["heads"])


def llama_cpp_refusal(what: str) -> UzaleatError:
    return UzaleatError(f"llama.cpp cannot run this model with {what}; use --format hf")


class Row:
    """A later row overrules an earlier, and is given the values that those have read."""

    def read(self, config: Config, values: Values) -> Values:
        return {}

    def write(self, values: Values) -> Keys:
        return {}

    def write_gguf(self, values: Values) -> Keys:
        """An array among the result is written as a tensor."""
        return {}

    def read_gguf(self, keys: GgufKeys, values: Values) -> Values:
        """By default, what no earlier row has read is as in a config.json that says nothing."""
        return self.read(keys.blank, values) | values


@dataclass(frozen=True)
class Option(Row):
    """A size or setting that is one key."""

    setting: str
    key: str | tuple[str, ...]  # or its spellings, of which the first that is present is read and the last is written
    default: Any  # where the key is absent or null: a value, or a function of the values so far
    gguf: str = ""
    gguf_runs_default: bool = False  # llama.cpp has no key for it, and runs no other value
    _: KW_ONLY
    gguf_optional: bool = False  # a GGUF file may lack its key, and then has the default
    gguf_tensor: str = ""  # it is true if a GGUF file has this tensor

    @property
    def _keys(self) -> tuple[str, ...]:
        return (self.key,) if isinstance(self.key, str) else self.key

    def _default(self, values: Values) -> Any:
        return self.default(values) if callable(self.default) else self.default

    def read(self, config: Config, values: Values) -> Values:
        value = self._default(values)
        for key in reversed(self._keys):
            value = config.get(key, value)
        return {self.setting: value}

    def write(self, values: Values) -> Keys:
        return {self._keys[-1]: values[self.setting]}

    def write_gguf(self, values: Values) -> Keys:
        value = values[self.setting]
        if self.gguf_runs_default and value != self._default(values):
            raise llama_cpp_refusal(f"{self.setting} = {str(value).lower()}")
        return {self.gguf: value} if self.gguf else {}

    def read_gguf(self, keys: GgufKeys, values: Values) -> Values:
        default = self._default(values)
        if self.gguf:
            if isinstance(keys.values.get(self.gguf), list):  # by layer, for a later row; the shapes tell if it is not
                return {self.setting: max([*keys.by_layer(self.gguf, values.get("layers", 1)), 1])}
            read = keys.get if self.gguf_optional or callable(self.default) else keys.need
            return {self.setting: read(self.gguf, default)}
        if self.gguf_tensor:
            return {self.setting: self.gguf_tensor in keys.tensors}
        return {self.setting: default} if self.gguf_runs_default else super().read_gguf(keys, values)


class Limit(Option):
    """A number that is 0 in the model where config.json has null: there is none."""

    def write(self, values: Values) -> Keys:
        return {self._keys[-1]: values[self.setting] or None}


class Fixed(Row):
    """An option that the model implements in one way, which may have several names. The first is written."""

    def __init__(self, key: str, *implemented: Any, written: bool = True) -> None:
        self._key, self._implemented, self._written = key, implemented, written

    def read(self, config: Config, values: Values) -> Values:
        config.expect(self._key, *self._implemented)
        return {}

    def write(self, values: Values) -> Keys:
        return {self._key: self._implemented[0]} if self._written else {}


@dataclass(frozen=True)
class Computed(Row):
    """What no other row can say, as a function for each way."""

    reader: Callable[[Config, Values], Values] | None = None
    writer: Callable[[Values], Keys] | None = None
    gguf: Callable[[Values], Keys] | None = None
    gguf_reader: Callable[[GgufKeys, Values], Values] | None = None

    def read(self, config: Config, values: Values) -> Values:
        return self.reader(config, values) if self.reader else {}

    def write(self, values: Values) -> Keys:
        return self.writer(values) if self.writer else {}

    def write_gguf(self, values: Values) -> Keys:
        return self.gguf(values) if self.gguf else {}

    def read_gguf(self, keys: GgufKeys, values: Values) -> Values:
        return (self.gguf_reader or super().read_gguf)(keys, values)


@dataclass(frozen=True)
class Ignored(Row):
    """Keys and tensors of GGUF files that llama.cpp leaves unused, as regular expressions for their whole names."""

    keys: str = ""
    tensors: str = ""

    def read_gguf(self, keys: GgufKeys, values: Values) -> Values:
        keys.ignore(self.keys, self.tensors)
        return {}


class HeadWidth(Row):
    """The setting `head_dim`, which is 0 if the heads divide the model's width."""

    def read(self, config: Config, values: Values) -> Values:
        width = config.get("head_dim", 0)
        return {"head_dim": 0 if width * values["heads"] == values["hidden"] else width}

    def write(self, values: Values) -> Keys:
        return {"head_dim": head_width(values)}

    def write_gguf(self, values: Values) -> Keys:
        return dict.fromkeys(("attention.key_length", "attention.value_length"), head_width(values))

    def read_gguf(self, keys: GgufKeys, values: Values) -> Values:
        width = keys.get("attention.key_length", 0)
        return {"head_dim": 0 if width * values["heads"] == values["hidden"] else width}


def shortest_pattern(types: str) -> str:
    """That which, repeated, gives these letters."""
    return types[: next(n for n in range(1, len(types) + 1) if types[n:] == types[: len(types) - n])]


def layer_types(values: Values) -> str:
    """A letter for each layer."""
    pattern: str = values["layer_types"]
    return "".join(pattern[layer % len(pattern)] for layer in range(values["layers"]))


@dataclass(frozen=True)
class LayerTypes(Row):
    """The setting `layer_types`: a pattern of letters that repeats, where config.json has a list."""

    letters: Mapping[Any, str]  # by the items of the list
    default: Callable[[Config, int], str]  # the pattern of a config with no list, given its layers
    key: str = "layer_types"

    def read(self, config: Config, values: Values) -> Values:
        listed: list[Any] = config.get(self.key, [])
        layers = min(values["layers"], 2**16)  # more are refused later
        if listed and (len(listed) != layers or not all(item in [*self.letters] for item in listed)):
            config.refuse(self.key, f"each of the {layers} layers must be {' or '.join(map(str, self.letters))}")
        types = "".join(self.letters[item] for item in listed) or (self.default(config, layers) * layers)[:layers]
        return {"layer_types": shortest_pattern(types)}

    def write(self, values: Values) -> Keys:
        items = {letter: item for item, letter in self.letters.items()}
        return {self.key: [items[letter] for letter in layer_types(values)]}


def every(key: str, interval: int, letters: str) -> Callable[[Config, int], str]:
    """The pattern in which the last layer of so many is of the second type. The option `key` may say how many."""
    return lambda config, layers: letters[0] * min(config.get(key, interval) - 1, layers) + letters[1]


def pattern_of(interval: int, letters: str, values: Values) -> str:
    """The same pattern, from GGUF's interval."""
    return shortest_pattern("".join(letters[(layer + 1) % interval == 0] for layer in range(values["layers"])))


def interval_of(values: Values, letters: str, only: int = 0) -> int:
    """The other way, for llama.cpp, which knows no other pattern, and for some models `only` one interval."""
    types = layer_types(values)
    interval = only or (types + letters[1]).index(letters[1]) + 1
    if types != "".join(letters[(layer + 1) % interval == 0] for layer in range(len(types))):
        raise llama_cpp_refusal(f"layer_types = {values['layer_types']}")
    return interval
