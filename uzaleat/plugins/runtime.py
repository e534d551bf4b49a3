"""One running model: its plugin's hooks and, for a forward pass, the engine behind them."""

import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from uzaleat.batch import Batch, Ids
from uzaleat.engine import Additions, Device, Engine, Workspace
from uzaleat.errors import UzaleatError
from uzaleat.graph import GraphError
from uzaleat.graph.plan import Backend
from uzaleat.options import Setting, flag
from uzaleat.plugins.decoding import Pair, Reader, ReaderPair, SlotPair
from uzaleat.plugins.engine_hooks import DecoderHooks, EncoderHooks
from uzaleat.plugins.hookspecs import Metrics, Reals
from uzaleat.plugins.plain import checked_loss, train_by_sequence
from uzaleat.plugins.plugin import Hooks, describe
from uzaleat.plugins.sizes import Sizes
from uzaleat.plugins.source import PluginSource
from uzaleat.tracebacks import PluginError

# Those that a plugin may have, and still leave its weights and all that is done with them to the engine.
_DECLARING = {"model_forward", "model_init", "model_attach", "model_describe", "model_set", "model_seed"}
_DECLARING |= {"model_abi_version", "model_last_error", "model_cleanup"}


class LiveModel:
    """It can be configured and asked for its defaults at once. All else needs `start`."""

    sizes: Sizes
    reader: Reader
    another: Callable[[], "LiveModel"]  # starts a second instance, with the same weights

    def __init__(
        self, source: PluginSource, backend: Backend, output: Callable[[str], None], threads: int | None = None
    ) -> None:
        self.source, self.backend = source, backend
        self.metrics = Metrics()
        self.engine: Engine | None = None
        self.hooks = Hooks(source.instantiate(output, threads), source.name)
        self._other: LiveModel | None = None
        self._device = Device(backend)
        self._workspace = Workspace(self._device)
        self._cleanup: Callable[[], object] = lambda: None
        self.hooks.call("model_attach", host=self._workspace)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Left undone, it happens when the model is collected, or when Python exits."""
        self._cleanup()
        if self._other:
            self._other.close()

    @property
    def is_forward_pass(self) -> bool:
        return "model_forward" in self.hooks.own

    @property
    def learns_by_own_rule(self) -> bool:
        """Else the host's optimiser takes its steps."""
        return bool(self.hooks.own & {"model_train_batch", "model_train_step"})

    @property
    def is_only_forward_pass(self) -> bool:
        return self.is_forward_pass and self.hooks.own <= _DECLARING

    def require_engine(self, purpose: str) -> Engine:
        """For what cannot be done behind the back of a plugin's own functions."""
        if not self.engine or (own := sorted(self.hooks.own - _DECLARING)):
            has = f"its own {own[0]}" if self.engine else "no forward pass"
            raise UzaleatError(f"{purpose} needs a model that is only a forward pass, and {self.source.name} has {has}")
        return self.engine

    def require_scorer(self) -> Engine:
        if not self.engine or not self.engine.trace.additions.scorer:
            raise UzaleatError(
                "this encoder has not learned to choose; train it on records such as "
                '{"prompt": "...", "options": ["...", "..."], "answer": 0}'
            )
        return self.engine

    @property
    def masked(self) -> float | None:
        """For an encoder, the share of tokens that training hides from it."""
        return self.defaults.get("masked") if self.is_forward_pass else None

    @property
    def context(self) -> int:
        """The one in use. A pretrained model may run at less than its own."""
        return self.engine.context if self.engine else self.sizes.context

    def use_context(self, context: int) -> None:
        if context != self.context:
            self.require_engine("a shorter --context").use_context(context)
            self.reader = Reader(self._logits, self.reach)

    @property
    def declares_nothing(self) -> bool:
        """Then it may be a plugin of the C++ uzaLEAT, and gets that program's defaults."""
        return not self.is_forward_pass and "model_describe" not in self.hooks

    @property
    def takes_batches(self) -> bool:
        return "model_train_batch" in self.hooks

    @property
    def reach(self) -> int:
        """How many tokens it can read in decoding."""
        return self.engine.reach if self.engine and "model_logits" not in self.hooks.own else self.sizes.context

    @property
    def parameters(self) -> int | None:
        """A plugin that keeps its own weights does not tell."""
        return self.engine.parameters if self.engine else None

    @property
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """Those of its forward pass, and then any others that its own functions have used so far."""
        traced = self.engine.trace.weights if self.engine else []
        return {weight.name: weight.shape for weight in traced} | self._workspace.weights

    def configure(self, sizes: Mapping[str, int], settings: Mapping[str, Setting]) -> None:
        """Tells the plugin of its settings, and of the sizes that are known so far."""
        if misplaced := [name for name in settings if name in vars(Sizes())]:
            raise UzaleatError(f"{misplaced[0]} is no setting; use {flag(misplaced[0])}")
        for name, value in {**settings, **sizes}.items():
            self.hooks.configure(name, value)

    @property
    def settings(self) -> dict[str, Setting]:
        """Those that --set can change, with their values."""
        return describe(self.hooks).settings if "model_set" in self.hooks else {}

    @property
    def defaults(self) -> dict[str, Any]:
        return describe(self.hooks).defaults

    def seed(self, seed: int) -> None:
        self._workspace.seed = seed
        self.hooks.call("model_seed", seed=seed)

    def resume_at(self, step: int) -> None:
        """Its earlier runs took this many steps."""
        self._workspace.step = step

    def _begin(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.reader = Reader(self._logits, sizes.context)
        self._cleanup = weakref.finalize(self, _clean_up, self.hooks)

    def start(
        self, sizes: Sizes, settings: Mapping[str, Setting], seed: int, additions: Additions | None = None
    ) -> None:
        """The engine's weights get no values here: they are loaded next, or `engine.initialize` draws them."""
        self.configure(vars(sizes), settings)
        self.seed(seed)
        self._begin(sizes)
        self.hooks.call("model_init", **sizes.for_init())
        if self.is_forward_pass:
            self._start_engine(seed, additions)
        check_settings(self.source.name, settings, self.settings)

    def start_from_own_file(self, path: Path, sizes: Sizes) -> None:
        """As the C++ uzaLEAT did: the plugin gets no model_init, and takes its sizes from its file."""
        self._begin(sizes)
        self.hooks.call("model_load", path=str(path))

    def _start_engine(self, seed: int, additions: Additions | None) -> None:
        sizes, masked = self.sizes, bool(self.masked)
        try:
            self.engine = Engine(self.hooks.forward, sizes.vocab, sizes.context, self._device, masked, additions)
        except GraphError as error:
            if self.source.language == "gutr":
                raise
            raise PluginError(self.source.name, "in model_forward", f"failed: {error}") from error
        self.engine.seed = seed
        self.reader = Reader(self._logits, self.reach)
        self.hooks.supply((EncoderHooks if masked else DecoderHooks)(self.engine))

    def train(self, batch: Batch, rate: float) -> float:
        self.reader.forget()
        if not self.takes_batches:
            loss = train_by_sequence(self.hooks, batch, rate, self.metrics)
        else:
            loss = self.hooks.call("model_train_batch", **_arguments(batch), learning_rate=rate, metrics=self.metrics)
        self._workspace.step += 1
        return checked_loss(self.hooks, "model_train_batch", loss)

    def losses(self, batch: Batch) -> Reals:
        """One for each token; zero where it is not scored."""
        if "model_score" not in self.hooks:
            raise UzaleatError(f"eval needs the function model_score, which the plugin {self.source.name} lacks")
        self.reader.forget()
        losses = np.zeros(len(batch.inputs), np.float32)
        self.hooks.call("model_score", **_arguments(batch), losses=losses)
        return losses

    def scores_of(self, batch: Batch) -> Reals:
        """What validation computes of a training batch: its losses, or in choosing, each token's score."""
        if self.engine and self.engine.choosing:
            return self.engine.readout("scores", len(batch.inputs)).of(batch)
        return self.losses(batch)

    def prepare_decoding(self) -> None:
        """Builds what decoding needs, so that the first token's time is its own."""
        if self.engine and "model_logits" not in self.hooks.own:
            _ = self.engine.decoder

    def pair(self) -> Pair:
        if self.engine and "model_logits" not in self.hooks.own:
            return SlotPair(self.engine.paired_decoder, self.reach)
        self._other = self._other or self.another()
        self._other.reader.forget()
        return ReaderPair(self.reader, self._other.reader)

    def _logits(self, tokens: Ids, position: int) -> Reals:
        logits = np.full(self.sizes.vocab, np.nan, np.float32)
        self.hooks.call("model_logits", tokens=tokens, count=len(tokens), position=position, logits=logits)
        if "model_logits" in self.hooks.own and np.isnan(logits).any():
            raise PluginError(self.source.name, "in model_logits", "left logits unwritten, or wrote NaN")
        return logits


def check_settings(model: str, given: Mapping[str, Setting], known: Mapping[str, Setting]) -> None:
    if unknown := [name for name in given if name not in known]:
        has = ", ".join(known) or "none at all; --set needs the functions model_describe and model_set"
        raise UzaleatError(f"{model} has no setting {unknown[0]!r}; it has {has}")


def _clean_up(hooks: Hooks) -> None:
    hooks.call("model_cleanup")


def _arguments(batch: Batch) -> dict[str, object]:
    return {"input": batch.inputs, "target": batch.targets, "bounds": batch.bounds, "segments": len(batch.bounds) - 1}
