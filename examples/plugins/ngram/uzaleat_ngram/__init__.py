"""An n-gram model, as the five functions. It has no gradients: it learns by counting, so one epoch is enough.

Each longer history refines what the shorter one predicts, as far as it has been seen (Witten-Bell smoothing).
"""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]
History = tuple[int, ...]


class NGram:
    order = 3

    def model_describe(self) -> dict[str, object]:
        return {"settings": {"order": self.order}, "defaults": {"context": 256, "vocab": 1024}}

    def model_set(self, name: str, value: str) -> None:
        if name == "order":
            self.order = int(value)

    def model_seed(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)

    def model_init(self, vocab_size: int) -> None:
        self.vocab = vocab_size
        self.followers: defaultdict[History, Counter[int]] = defaultdict(Counter)

    def histories(self, tokens: list[int], end: int) -> Iterator[History]:
        """Those that end just before `end`, from the empty one up."""
        return (tuple(tokens[end - length : end]) for length in range(min(self.order, end + 1)))

    def seen(self, tokens: list[int], end: int) -> list[Counter[int]]:
        return [self.followers[history] for history in self.histories(tokens, end) if history in self.followers]

    def surprise(self, tokens: list[int], end: int, token: int) -> float:
        chance = 1 / self.vocab
        for counts in self.seen(tokens, end):
            chance = (counts[token] + len(counts) * chance) / (counts.total() + len(counts))
        return -math.log(chance)

    def chances(self, tokens: list[int]) -> NDArray[np.float64]:
        """The rule of `surprise`, for every token at once."""
        chances = np.full(self.vocab, 1 / self.vocab)
        for counts in self.seen(tokens, len(tokens)):
            chances *= len(counts)
            chances[list(counts)] += list(counts.values())
            chances /= chances.sum()
        return chances

    def model_train_step(self, input: Ids, target: Ids) -> float:
        tokens, loss = input.tolist(), 0.0
        for end, token in enumerate(target.tolist(), 1):
            loss += self.surprise(tokens, end, token)
            for history in self.histories(tokens, end):
                self.followers[history][token] += 1
        return loss / len(tokens)

    def model_score(self, input: Ids, target: Ids, bounds: Ids, losses: NDArray[np.float32]) -> None:
        for start, stop in pairwise(bounds):
            tokens = input[start:stop].tolist()
            for place in np.flatnonzero(target[start:stop] >= 0):
                losses[start + place] = self.surprise(tokens, place + 1, target[start + place])

    def model_generate(self, prompt: Ids, output: Ids, max_tokens: int, temperature: float, top_p: float) -> int:
        tokens = prompt.tolist()
        for _ in range(max_tokens):
            chances = self.chances(tokens)
            odds = (chances / chances.max()) ** (1 / max(temperature, 1e-9))
            ranked = np.argsort(-odds, kind="stable")
            kept = ranked[: 1 + np.searchsorted(odds[ranked].cumsum(), top_p * odds.sum()) if temperature else 1]
            tokens.append(int(self.random.choice(kept, p=odds[kept] / odds[kept].sum())))
        output[:max_tokens] = tokens[len(prompt) :]
        return max_tokens

    def model_save(self, path: str) -> None:
        Path(path).write_text(json.dumps([[history, [*counts.items()]] for history, counts in self.followers.items()]))

    def model_load(self, path: str) -> None:
        self.followers.clear()
        for history, counts in json.loads(Path(path).read_text()):
            self.followers[tuple(history)].update(dict(counts))
