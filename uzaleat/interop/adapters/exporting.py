"""A model's LoRA as the changes that it makes to a checkpoint's tensors, for the exporters of adapters."""

from dataclasses import asdict

import numpy as np

from uzaleat.engine.trace import SCORER
from uzaleat.errors import UzaleatError
from uzaleat.graph.tensor import Array
from uzaleat.interop.adapters.base import FINGERPRINT, fingerprint_of
from uzaleat.interop.adapters.modules import SYSTEM, LowRank, Module, Modules
from uzaleat.interop.exporting import Export, family_of
from uzaleat.interop.family import InstalledFamily
from uzaleat.modelfile.base_model import BaseModel, template_digest


class Lora:
    """That of a model which is being exported. `merged` is the format that takes what this one cannot."""

    def __init__(self, export: Export, families: list[InstalledFamily], title: str, merged: str) -> None:
        self.model, self._title, self._merged = export.pretrained, title, merged
        if not (adapter := self.model.adapter):
            raise UzaleatError(
                f"this model has no LoRA to write as {title}; `train --lora 8` makes one, and --format {merged} "
                "writes the whole model"
            )
        self.adapter, self.alpha = adapter, adapter.alpha or adapter.rank
        self.modules = Modules(*family_of(self.model, families, title), asdict(self.model.sizes))
        self.base = self.model.base or BaseModel.of(self.model)
        self.has_new_template = self.base.template != template_digest(self.model.tokenizer)
        self.has_new_tokens = self.base.tokens != self.model.tokenizer.vocab_size
        self.has_grown = self.base.vocab < self.model.sizes.vocab
        if self.model.first_states:
            raise self.refusal("what --state-tuning learned", "--format rwkv-state writes that of RWKV-7 by itself")
        if self.model.read_factor(SCORER) is not None:
            raise self.refusal("the scorer that `choose` uses", f"--format {merged} writes the encoder without it")
        if not self.base.is_imported:
            export.monitor.warning(
                "this LoRA is for a model that was trained or merged in uzaLEAT, and suits no published one; export "
                f"that model too, or use --format {merged}"
            )
        self._stamp, self.dtype = export.stamp, export.dtype if export.is_dtype_chosen else "float32"

    def refusal(self, what: str, advice: str = "") -> UzaleatError:
        advice = advice or f"--format {self._merged} writes the whole model, with the LoRA merged"
        return UzaleatError(f"{self._title} cannot hold {what}; {advice}")

    def no_place_for(self, module: Module, why: str, targets: str) -> UzaleatError:
        advice = f"train with --lora-targets {targets}, or use --format {self._merged}"
        return self.refusal(f"the LoRA of {module.parts[0].removesuffix('.weight')}, since {why}", advice)

    def metadata(self) -> dict[str, str]:
        """The stamp comes first, since it must lie near the start of its file."""
        model = self.model
        sample = fingerprint_of(self.modules, lambda x: model.stored.get(x) or model.read_factor(x), self.adapter.whole)
        return model.metadata(self._stamp) | {FINGERPRINT: sample} | ({SYSTEM: model.system} if model.system else {})

    def is_whole(self, module: Module) -> bool:
        return module.parts[0] in self.adapter.whole

    def has_token_rows(self, module: Module) -> bool:
        """Whether its change is only to the rows of some tokens."""
        sides = [self.model.read_factor(f"{module.parts[0]}:{side}") is not None for side in ("left", "right")]
        return module.is_of_tokens and sum(sides) == 1

    def low_rank(self, module: Module) -> LowRank | None:
        """The change to a tensor, whatever its kind. That to the rows of tokens has a one-hot factor."""
        changes = [self._of_part(name, module) for name in module.parts]
        if not (found := [change for change in changes if change]):
            return None
        if not module.takes_lora:
            raise self.no_place_for(module, "that is no linear layer", "all-linear")
        if len(changes) == 1:
            return found[0]
        # Side by side, each part has its own columns of `down`. Parts with the same `up` share its rank.
        ups = {change.up.tobytes(): change.up for change in found}
        width = module.shape[1] // len(changes)
        blocks = [
            [
                one.down * np.float32(one.scale) if one and one.up.tobytes() == key else _zeros(up.shape[1], width)
                for one in changes
            ]
            for key, up in ups.items()
        ]
        return LowRank(np.hstack([*ups.values()]), np.block(blocks))

    def _of_part(self, name: str, module: Module) -> LowRank | None:
        read, rank = self.model.read_factor, self.adapter.rank
        left, right, scale = read(f"{name}:left"), read(f"{name}:right"), self.adapter.scale_of(name)
        try:
            if left is None or right is None:
                if not (factors := self.adapter.factors(name, module.part_shape, read)):
                    return None
                (left, right), scale = factors, 1.0
            elif scale == self.adapter.scale and (lacking := rank - len(right)) > 0:  # some programs take only one rank
                left, right = np.pad(left, [(0, 0), (0, lacking)]), np.pad(right, [(0, lacking), (0, 0)])
        except (ValueError, IndexError) as error:
            raise UzaleatError(f"the model's file is damaged: the adapter of {name!r} does not fit it") from error
        return LowRank(right.T, left.T, scale) if module.is_flipped else LowRank(left, right, scale)

    def values_of(self, module: Module, merged: bool = True) -> Array:
        """As a checkpoint holds it."""
        read = self.model.read if merged else self.model.read_factor
        return module.joined([np.asarray(read(name)) for name in module.parts])


def _zeros(*shape: int) -> Array:
    return np.zeros(shape, np.float32)
