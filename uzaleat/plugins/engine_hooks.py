"""The hooks that the engine supplies to a plugin that has only a forward pass."""

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from uzaleat.batch import UNSCORED, Batch, Ids
from uzaleat.engine import Continuation, Engine
from uzaleat.plugins.decoding import Reader
from uzaleat.plugins.hookspecs import Metrics, Reals
from uzaleat.sampling import Sampler


class EncoderHooks:
    """All but decoding."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def model_seed(self, seed: int) -> None:
        self._engine.seed = seed

    def model_train_batch(self, input: Ids, target: Ids, bounds: Ids, learning_rate: float, metrics: Metrics) -> float:
        loss = self._engine.train_step(Batch(input, target, bounds), learning_rate)
        metrics.step, metrics.loss = self._engine.step, loss
        return loss

    def model_train_step(self, input: Ids, target: Ids, seq_len: int, learning_rate: float, metrics: Metrics) -> float:
        bounds = np.array([0, seq_len], np.int32)
        return self.model_train_batch(input[:seq_len], target[:seq_len], bounds, learning_rate, metrics)

    def model_score(self, input: Ids, target: Ids, bounds: Ids, losses: Reals) -> None:
        losses[target != UNSCORED] = self._engine.scorer.losses(Batch(input, target, bounds))

    def model_save(self, path: str) -> None:
        save_file({name: buffer.read() for name, buffer in self._engine.weights().items()}, path)

    def model_load(self, path: str) -> None:
        with safe_open(path, "numpy") as file:
            for name, buffer in self._engine.weights().items():
                buffer.write(file.get_tensor(name))


class DecoderHooks(EncoderHooks):
    def model_logits(self, tokens: Ids, position: int, logits: Reals) -> None:
        logits[:] = self._logits(tokens, position)

    def _logits(self, tokens: Ids, position: int) -> Reals:
        logits: Reals = self._engine.decoder.logits([Continuation(0, position, tokens)])[0]
        return logits

    def model_generate(
        self, prompt: Ids, prompt_len: int, output: Ids, max_tokens: int, temperature: float, top_p: float
    ) -> int:
        reader, tokens = Reader(self._logits, self._engine.reach), prompt[:prompt_len].tolist()
        sampler = Sampler(temperature, top_p, seed=self._engine.seed)
        for index in range(max_tokens):
            tokens.append(sampler.draw(reader.logits_after(tokens)))
            output[index] = tokens[-1]
        return max_tokens
