"""A small network with a fading memory, which does its own learning, generation and saving. For each token:

    hidden = tanh(now[token] + memory)
    logits = head @ hidden
    memory = fade * memory + past[token]

Each channel fades at its own pace, so some hold the last token and some the last dozens.
A hook names only the arguments that it wants.
"""

from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Ids, Reals = NDArray[np.int32], NDArray[np.float32]


def softmax(logits: Reals) -> Reals:
    odds = np.exp(logits - logits.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


def losses_of(probabilities: Reals, target: Ids) -> Reals:
    return -np.log(np.maximum(probabilities[np.arange(len(target)), target], 1e-30))


class Model:
    def read(self, tokens: Ids, afresh: bool = True) -> tuple[Reals, Reals]:
        """The hidden values [tokens, hidden] and the logits [tokens, vocab]."""
        now, past, head = self.weights
        if afresh:
            self.memory = np.zeros_like(self.fade)
        sums = now[tokens]
        for place, token in enumerate(tokens):
            sums[place] += self.memory
            self.memory = self.fade * self.memory + past[token]
        hidden = np.tanh(sums)
        return hidden, hidden @ head.T

    def draw(self, logits: Reals, temperature: float, top_p: float) -> int:
        if temperature == 0:
            return int(logits.argmax())
        order = np.argsort(-logits)
        totals = softmax(logits[order] / temperature).cumsum()
        totals = totals[: totals.searchsorted(top_p) + 1]
        return int(order[totals.searchsorted(self.random.random() * totals[-1])])

    # ---- The five functions ----

    def model_init(self, hidden_size: int, vocab_size: int) -> None:
        self.fade = 1 - np.geomspace(1, 0.03, hidden_size, dtype=np.float32)
        self.weights = 0.02 * self.random.standard_normal((3, vocab_size, hidden_size), np.float32)  # now, past, head
        self.squares = np.zeros_like(self.weights)  # Adagrad's sums of squared gradients

    def model_train_step(self, input: Ids, target: Ids, learning_rate: float) -> float:
        hidden, logits = self.read(input)
        errors = softmax(logits)
        loss = losses_of(errors, target).mean()
        errors[np.arange(len(target)), target] -= 1  # now the gradient of the logits

        d_now, d_past, d_head = gradients = np.zeros_like(self.weights)
        d_head += errors.T @ hidden
        d_sums = errors @ self.weights[2] * (1 - hidden**2)
        d_memory = np.zeros_like(self.fade)
        for token, d_sum in zip(input[::-1], d_sums[::-1], strict=True):
            d_now[token] += d_sum
            d_past[token] += d_memory
            d_memory = self.fade * d_memory + d_sum

        self.squares += gradients**2
        self.weights -= learning_rate * gradients / np.sqrt(self.squares + 1)
        return float(loss)

    def model_generate(self, prompt: Ids, output: Ids, max_tokens: int, temperature: float, top_p: float) -> int:
        for place in range(max_tokens):
            _, logits = self.read(output[place - 1 : place] if place else prompt, afresh=place == 0)
            output[place] = self.draw(logits[-1], temperature, top_p)
        return max_tokens

    def model_save(self, path: str) -> None:
        with Path(path).open("wb") as file:  # given a name, NumPy would add .npy to it
            np.save(file, [self.weights, self.squares])

    def model_load(self, path: str) -> None:
        self.weights, self.squares = np.load(path)

    # ---- Extensions: each may be left out, and `uzaleat check` says what that costs ----

    random = np.random.default_rng()

    def model_seed(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)

    def model_describe(self) -> dict[str, object]:
        return {"defaults": {"hidden": 64, "context": 64, "vocab": 1024, "lr": 0.2}}

    def model_score(self, input: Ids, target: Ids, bounds: Ids, losses: Reals) -> None:
        for start, end in pairwise(bounds):
            scored = target[start:end] >= 0
            _, logits = self.read(input[start:end])
            losses[start:end][scored] = losses_of(softmax(logits[scored]), target[start:end][scored])

    def model_logits(self, tokens: Ids, position: int, logits: Reals) -> None:
        logits[:] = self.read(tokens, afresh=position == 0)[1][-1]
