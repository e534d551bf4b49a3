"""The runtime of a forward pass. The engine trains, scores and decodes it, but for what the plugin does itself."""

from collections.abc import Callable, Mapping
from contextlib import suppress

import numpy as np

from uzaleat.batch import UNSCORED, Batch, Ids
from uzaleat.engine import Additions, Continuation, Diagnosis, Engine, Whole
from uzaleat.engine.engine import AddUp
from uzaleat.engine.quantization import Quantized
from uzaleat.engine.trace import Result
from uzaleat.errors import UzaleatError
from uzaleat.graph import GraphError
from uzaleat.graph.plan import Backend, Buffer
from uzaleat.options import Setting
from uzaleat.plugins.abi_runtime import AbiRuntime
from uzaleat.plugins.decoding import Pair, Reader, SlotPair
from uzaleat.plugins.hookspecs import Reals
from uzaleat.plugins.plugin import Plugin
from uzaleat.plugins.runtime import Runtime
from uzaleat.plugins.sizes import Sizes
from uzaleat.plugins.source import PluginSource


def open_runtime(
    source: PluginSource,
    backend: Backend,
    output: Callable[[str], None] = lambda line: None,
    threads: int | None = None,
) -> Runtime:
    """Loads the plugin. `output` is given what a GUTR model prints."""
    plugin = Plugin(source.instantiate(output, threads), source.name)
    return (EngineRuntime if plugin.is_forward_pass else AbiRuntime)(source, plugin, backend)


class EngineRuntime(AbiRuntime):
    engine: Engine

    def __init__(self, source: PluginSource, plugin: Plugin, backend: Backend) -> None:
        super().__init__(source, plugin, backend)
        self.has_optimizer = not plugin.hooks & {"model_train_batch", "model_train_step"}
        self.takes_batches |= self.has_optimizer
        self.takes_seed = self.can_score = True
        self.decodes = False  # the engine does

    def start(
        self,
        sizes: Sizes,
        settings: Mapping[str, Setting],
        seed: int,
        additions: Additions | None = None,
        step: int = 0,
    ) -> None:
        super().start(sizes, settings, seed, additions, step)
        masked = bool(self.plugin.masked)
        try:
            self.engine = Engine(self.plugin.forward, sizes.vocab, sizes.context, self._device, masked, additions)
        except GraphError as error:
            if self.source.language == "gutr":
                raise
            raise self.plugin.fault("model_forward", f"failed: {error}") from error
        self.engine.seed, self.parameters = seed, self.engine.parameters
        self.decodes = not (masked or self.plugin.hooks & {"model_logits", "model_generate"})
        self.can_stream |= self.decodes
        self._follow_context()

    def seed(self, seed: int) -> None:
        super().seed(seed)
        self.engine.seed = seed

    def use_context(self, context: int) -> None:
        if context != self.context:
            self.require_engine("a shorter --context").use_context(context)
            self._follow_context()

    def _follow_context(self) -> None:
        self.context = self.engine.context
        self.reach = self.sizes.context if "model_logits" in self.plugin else self.engine.reach
        self.reader = Reader(self._logits, self.reach)

    def require_engine(self, purpose: str) -> Engine:
        if own := self.plugin.working_hooks:
            raise self._not_only_forward(purpose, f"its own {own[0]}")
        return self.engine

    def step(self, batch: Batch, rate: float, whole: Whole | None = None, add_up: AddUp | None = None) -> float:
        if not self.has_optimizer:
            loss = super().step(batch, rate)
            self.engine.count_step()
            return loss
        self.reader.forget()
        loss = self.engine.train_step(batch, rate, whole, add_up)
        self.grad_norm = self.engine.grad_norm
        self._workspace.step += 1
        return loss

    def losses(self, batch: Batch) -> Reals:
        if "model_score" in self.plugin:
            return super().losses(batch)
        self.reader.forget()
        losses = np.zeros(len(batch.inputs), np.float32)
        losses[batch.targets != UNSCORED] = self.engine.scorer_for(batch).losses(batch)
        return losses

    def diagnose(self, batch: Batch, training: bool) -> Diagnosis | None:
        if self.has_optimizer if training else "model_score" not in self.plugin:
            with suppress(UzaleatError):  # such as a lack of memory, which must not hide the error at hand
                return self.engine.diagnose(batch, training)
        return None

    def outputs(self, name: Result, batch: Batch) -> Reals:
        if name == "scores" and not self.engine.trace.additions.scorer:
            raise UzaleatError(
                "this encoder has not learned to choose; train it on records such as "
                '{"prompt": "...", "options": ["...", "..."], "answer": 0}'
            )
        return self.engine.readout(name, batch).of(batch)

    def prepare_decoding(self) -> None:
        _ = self.decodes and self.engine.decoder

    def pair(self) -> Pair:
        return SlotPair(self.engine.paired_decoder, self.reach) if self.decodes else super().pair()

    def _logits(self, tokens: Ids, position: int) -> Reals:
        if not self.decodes:
            return super()._logits(tokens, position)
        logits: Reals = self.engine.decoder.logits([Continuation(0, position, tokens)])[0]
        return logits

    def buffers(self, with_optimizer: bool) -> dict[str, Buffer]:
        return self.engine.weights() | (self.engine.optimizer_state() if with_optimizer else {})

    def quantized(self) -> dict[str, Quantized]:
        return self.engine.trace.quantized

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        return {weight.name: weight.shape for weight in self.engine.trace.weights} | super().weight_shapes()
