from types import SimpleNamespace

import numpy as np
import pytest

from uzaleat.plugins.decoding import Reader
from uzaleat.plugins.sizes import Sizes
from uzaleat.tokenizer.bpe import train_tokenizer


@pytest.fixture(scope="session")
def tokenizer():
    """With hardly any merges, so that nearly every byte is a token."""
    return train_tokenizer(["qq qq qq"], 260)


class Actor:
    """Stands in for a model. It speaks its lines, a token at a time, and keeps the text that it saw before each."""

    can_stream, plugin = True, SimpleNamespace(declares_nothing=False)

    def __init__(self, tokenizer, lines, context):
        self.sizes = Sizes(vocab=tokenizer.vocab_size + 1, context=context)
        self.reach = context
        self.reader = Reader(self._read, context)
        self.views = []
        self._tokenizer, self._held = tokenizer, []
        self._script = iter(token for line in lines for token in [*tokenizer.encode(line), tokenizer.stop_ids[-1]])

    def prepare_decoding(self):
        pass

    def _read(self, tokens, position):
        self._held[position:] = tokens.tolist()
        assert 0 < len(self._held) <= self.sizes.context
        self.views.append(self._tokenizer.decode(self._held))
        logits = np.zeros(self.sizes.vocab, np.float32)
        logits[[next(self._script), -1]] = 100, 200  # the last id is padding, which must never be drawn
        return logits


@pytest.fixture
def actor(tokenizer):
    return lambda *lines, context=200: Actor(tokenizer, lines, context)
