"""The runtime of a plugin that has the five functions of the C ABI. It calls them, and catches their mistakes.

`Runtime` documents the methods.
"""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np

from uzaleat.batch import Batch, Ids
from uzaleat.engine import Additions, Device, Diagnosis, Engine, Workspace
from uzaleat.engine.quantization import Quantized
from uzaleat.engine.trace import Result
from uzaleat.errors import UzaleatError
from uzaleat.graph.plan import Backend, Buffer
from uzaleat.options import Setting
from uzaleat.plugins.decoding import Pair, Reader, ReaderPair
from uzaleat.plugins.hookspecs import Metrics, Reals
from uzaleat.plugins.plugin import Plugin
from uzaleat.plugins.runtime import Runtime
from uzaleat.plugins.sizes import Sizes
from uzaleat.plugins.source import PluginSource

SLACK = 4096  # tokens after the output's end, so that a plugin that writes too many harms nothing
UNTOUCHED = -(2**31)


class AbiRuntime:
    another: Callable[[], Runtime]
    parameters: int | None
    grad_norm: float | None

    def __init__(self, source: PluginSource, plugin: Plugin, backend: Backend) -> None:
        self.source, self.plugin, self.backend, self.metrics = source, plugin, backend, Metrics()
        self.has_optimizer, self.parameters, self.grad_norm = False, None, None
        self.takes_batches, self.takes_seed = "model_train_batch" in plugin, "model_seed" in plugin
        self.can_score, self.can_stream = "model_score" in plugin, "model_logits" in plugin
        self._other: Runtime | None = None
        self._device = Device(backend)
        self._workspace = Workspace(self._device)
        self._cleanup: Callable[[], object] = lambda: None
        plugin.call("model_attach", host=self._workspace)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._cleanup()
        if self._other:
            self._other.close()

    def start(
        self,
        sizes: Sizes,
        settings: Mapping[str, Setting],
        seed: int,
        additions: Additions | None = None,
        step: int = 0,
    ) -> None:
        self.plugin.configure(vars(sizes), settings)
        self._workspace.seed = seed
        self.plugin.call("model_seed", seed=seed)
        self._begin(sizes)
        self.plugin.call("model_init", **sizes.for_init())
        self._workspace.step = step

    def start_from_own_file(self, path: Path, sizes: Sizes) -> None:
        self._begin(sizes)
        self.plugin.call("model_load", path=str(path))

    def _begin(self, sizes: Sizes) -> None:
        self.sizes, self.context, self.reach = sizes, sizes.context, sizes.context
        self.reader = Reader(self._logits, self.reach)
        self._cleanup = weakref.finalize(self, self.plugin.call, "model_cleanup")

    def seed(self, seed: int) -> None:
        self._workspace.seed = seed
        self.plugin.call("model_seed", seed=seed)

    def use_context(self, context: int) -> None:
        if context != self.context:
            self.require_engine("a shorter --context")

    def require_engine(self, purpose: str) -> Engine:
        raise self._not_only_forward(purpose, "no forward pass")

    def _not_only_forward(self, purpose: str, has: str) -> UzaleatError:
        return UzaleatError(f"{purpose} needs a model that is only a forward pass, and {self.source.name} has {has}")

    def step(self, batch: Batch, rate: float) -> float:
        self.reader.forget()
        if self.takes_batches:
            loss = self._learn("model_train_batch", rate, **_arguments(batch))
        else:
            total = 0.0
            for start, end in pairwise(batch.bounds.tolist()):
                one = {"input": batch.inputs[start:end], "target": batch.targets[start:end], "seq_len": end - start}
                total += self._learn("model_train_step", rate, **one) * (end - start)
                if not math.isfinite(total):
                    break
            loss = total / len(batch.inputs)
        self._workspace.step += 1
        return loss

    def _learn(self, hook: str, rate: float, **arguments: object) -> float:
        loss = self.plugin.call(hook, **arguments, learning_rate=rate, metrics=self.metrics)
        if not isinstance(loss, int | float | np.floating):
            raise self.plugin.fault(hook, f"returned {loss!r:.40}, where the loss was expected")
        return float(loss)

    def losses(self, batch: Batch) -> Reals:
        if not self.can_score:
            raise UzaleatError(f"eval needs the function model_score, which the plugin {self.source.name} lacks")
        self.reader.forget()
        losses = np.zeros(len(batch.inputs), np.float32)
        self.plugin.call("model_score", **_arguments(batch), losses=losses)
        return losses

    def diagnose(self, batch: Batch, training: bool) -> Diagnosis | None:
        return None

    def outputs(self, name: Result, batch: Batch) -> Reals:
        raise UzaleatError(f"the plugin {self.source.name} has no forward pass, so its states cannot be read")

    def generate(
        self, prompt: Sequence[int], max_tokens: int, temperature: float, top_p: float, seed: int
    ) -> list[int]:
        def mistake(what: str) -> UzaleatError:
            return self.plugin.fault("model_generate", what)

        room = np.full(max_tokens + SLACK, UNTOUCHED, np.int32)
        self.plugin.call("model_seed", seed=seed)
        count = self.plugin.call(
            "model_generate",
            prompt=np.array(prompt, np.int32),
            prompt_len=len(prompt),
            output=room[:max_tokens],
            max_tokens=max_tokens,
            temperature=temperature,
            top_p=top_p,
        )
        if not isinstance(count, int | np.integer) or count < 0:
            raise mistake(f"returned {count!r:.40}, where the number of tokens written was expected")
        if count > max_tokens or (room[max_tokens:] != UNTOUCHED).any():
            written = max(int(count), int(np.flatnonzero(room != UNTOUCHED).max(initial=0)) + 1)
            raise mistake(f"gave too many tokens: {written:,}, where max_tokens is {max_tokens:,}")
        tokens: list[int] = room[:count].tolist()
        if UNTOUCHED in tokens:
            raise mistake(f"said that it wrote {count:,} tokens, but wrote {tokens.index(UNTOUCHED):,}")
        if outside := [token for token in tokens if not 0 <= token < self.sizes.vocab]:
            raise mistake(f"gave the id {outside[0]:,}, which is outside the vocabulary of {self.sizes.vocab:,} tokens")
        return tokens

    def prepare_decoding(self) -> None:
        return

    def pair(self) -> Pair:
        self._other = self._other or self.another()
        self._other.reader.forget()
        return ReaderPair(self.reader, self._other.reader)

    def _logits(self, tokens: Ids, position: int) -> Reals:
        logits = np.full(self.sizes.vocab, np.nan, np.float32)
        self.plugin.call("model_logits", tokens=tokens, count=len(tokens), position=position, logits=logits)
        if np.isnan(logits).any():
            raise self.plugin.fault("model_logits", "left logits unwritten, or wrote NaN")
        return logits

    def buffers(self, with_optimizer: bool) -> dict[str, Buffer]:
        return {}

    def quantized(self) -> dict[str, Quantized]:
        return {}

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        return dict(self._workspace.weights)


def _arguments(batch: Batch) -> dict[str, object]:
    return {"input": batch.inputs, "target": batch.targets, "bounds": batch.bounds, "segments": len(batch.bounds) - 1}
