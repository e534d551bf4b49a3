"""One running model: its plugin, its own plugin manager, and the engine behind it."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pluggy

from uzaleat.batch import Batch, Ids
from uzaleat.engine import Engine
from uzaleat.errors import UzaleatError
from uzaleat.graph.plan import Backend
from uzaleat.options import Setting, flag
from uzaleat.plugins import hookspecs
from uzaleat.plugins.engine_hooks import EngineHooks
from uzaleat.plugins.hookspecs import Metrics, Reals
from uzaleat.plugins.reader import Reader
from uzaleat.plugins.sizes import Sizes
from uzaleat.plugins.source import PluginSource


class LiveModel:
    """It can be configured and asked for its defaults at once. All else needs `start`."""

    sizes: Sizes
    engine: Engine
    reader: Reader

    def __init__(self, source: PluginSource, output: Callable[[str], None]) -> None:
        self.source = source
        self.metrics = Metrics()
        self._manager = pluggy.PluginManager(hookspecs.PROJECT)
        self._manager.add_hookspecs(hookspecs)
        self._manager.register(source.instantiate(output))
        self._manager.check_pending()
        self.hooks = self._manager.hook

    def configure(self, sizes: Mapping[str, int], settings: Mapping[str, Setting]) -> None:
        """Tells the plugin of its settings, and of the sizes that are known so far."""
        if misplaced := [name for name in settings if name in vars(Sizes())]:
            raise UzaleatError(f"{misplaced[0]} is no setting; use {flag(misplaced[0])}")
        for name, value in {**settings, **sizes}.items():
            self.hooks.model_set(name=name, value=str(value).lower() if isinstance(value, bool) else str(value))

    def _declared(self, part: str) -> dict[str, Any]:
        return dict((self.hooks.model_describe() or {}).get(part, {}))

    @property
    def settings(self) -> dict[str, Setting]:
        return self._declared("settings")

    @property
    def defaults(self) -> dict[str, Any]:
        return self._declared("defaults")

    def start(self, sizes: Sizes, settings: Mapping[str, Setting], seed: int, backend: Backend) -> None:
        self.sizes = sizes
        self.configure(vars(sizes), settings)
        self.hooks.model_init(
            hidden_size=sizes.hidden,
            num_layers=sizes.layers,
            vocab_size=sizes.vocab,
            context_size=sizes.context,
            tt_rank=sizes.tt_rank,
            num_experts=sizes.num_experts,
            window_size=sizes.window_size,
            update_interval=sizes.update_interval,
        )
        self.engine = Engine(
            lambda tokens: self.hooks.model_forward(tokens=tokens), sizes.vocab, sizes.context, backend
        )
        self._manager.register(EngineHooks(self.engine))
        self.hooks.model_seed(seed=seed)
        self.reader = Reader(self._logits, sizes.context)
        known = self.settings
        if unknown := [name for name in settings if name not in known]:
            raise UzaleatError(
                f"{self.source.name} has no setting {unknown[0]!r}; it has {', '.join(known) or 'none at all'}"
            )

    def train(self, batch: Batch, rate: float) -> float:
        self.reader.forget()
        loss: float = self.hooks.model_train_batch(**_arguments(batch), learning_rate=rate, metrics=self.metrics)
        return loss

    def losses(self, batch: Batch) -> Reals:
        """One for each token; zero where it is not scored."""
        losses = np.zeros(len(batch.inputs), np.float32)
        self.hooks.model_score(**_arguments(batch), losses=losses)
        return losses

    def prepare_decoding(self) -> None:
        """Builds what decoding needs, so that the first token's time is its own."""
        _ = self.engine.decoder

    def _logits(self, tokens: Ids, position: int) -> Reals:
        logits = np.empty(self.sizes.vocab, np.float32)
        self.hooks.model_logits(tokens=tokens, count=len(tokens), position=position, logits=logits)
        return logits


def _arguments(batch: Batch) -> dict[str, object]:
    return {"input": batch.inputs, "target": batch.targets, "bounds": batch.bounds, "segments": len(batch.bounds) - 1}
