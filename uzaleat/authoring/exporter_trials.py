"""The trials of `uzaleat check` for an exporter, on a small model."""

from typing import Any, ClassVar

import numpy as np
from safetensors.numpy import load_file

from uzaleat.authoring.family_trials import STEPS, small_model
from uzaleat.authoring.trials import Bench, UntriedError
from uzaleat.interop.exporting import Exporter
from uzaleat.model import load
from uzaleat.packs import Entry
from uzaleat.training.train import train

TOLERANCE = 2**-8  # of a weight's largest value: a format may have only 16 bits


class ExporterTrials:
    """Each gives what it saw, or raises UzaleatError."""

    NEEDED: ClassVar[tuple[str, ...]] = ("loading", "writing")
    OTHERS: ClassVar[tuple[str, ...]] = ("weights", "quantizing")

    def __init__(self, entry: Entry, bench: Bench) -> None:
        self._entry, self._bench, self._out = entry, bench, bench.folder / f"exported.{entry.name}"

    def loading(self) -> str:
        kind = self._entry.load_class(Exporter)
        with self._entry.blamed("as it was made"):
            self._exporter: Exporter = kind()
        return f"{self._entry} writes a {'folder' if self._exporter.is_folder else 'file'}"

    def writing(self) -> str:
        self._model = small_model(self._bench, "model", self._exporter.sample_arch, {})
        if self._exporter.holds_states or self._exporter.needs_lora:
            options: dict[str, Any] = {"steps": STEPS, "threads": self._bench.options.threads, "sample_every": 0}
            options |= {"lora": 2} if self._exporter.needs_lora else {"state_tuning": True}
            train(self._model.with_name("squares.txt"), model=self._model, **options)
        with load(self._model, threads=self._bench.options.threads) as model:
            model.export(self._out, format=self._entry.full_name)
        return f"it exports a small {self._exporter.sample_arch}"

    def weights(self) -> str:
        with self._entry.blamed("in read_weights"):
            if (found := self._exporter.read_weights(self._out)) is not None:
                found = {name: np.asarray(values, np.float32) for name, values in found.items()}
        if found is None:
            raise UntriedError("it has no read_weights, so its output cannot be read back")
        stored, where = load_file(self._model), "in an export that was read back"
        weights = {key.removeprefix("weights."): values for key, values in stored.items() if key.startswith("weights.")}
        for name, values in weights.items():
            if name not in found:
                raise self._entry.fault(where, f"lacks the weight {name}")
            if found[name].shape != values.shape:
                raise self._entry.fault(where, f"gives {name} the shape {found[name].shape}, and not {values.shape}")
            if not (error := np.abs(found[name] - values).max()) <= TOLERANCE * np.abs(values).max():
                raise self._entry.fault(where, f"gives other values for {name}, by up to {error:.3g}")
        return f"its output holds the model's {len(weights):,} weights"

    def quantizing(self) -> str:
        if not (kinds := self._exporter.quantizations):
            raise UntriedError("it takes no --quantize")
        with load(self._model, threads=self._bench.options.threads) as model:
            for index, kind in enumerate(kinds):
                model.export(self._out.with_stem(f"quantized-{index}"), format=self._entry.full_name, quantize=kind)
        return f"it also exports with --quantize {' and '.join(kinds)}"
