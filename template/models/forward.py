"""A small transformer. This is only its forward pass: uzaLEAT supplies the gradients, the optimiser and decoding.

An activation is [tokens, ...], with no batch axis. A hook names only the arguments that it wants.
"""

import math

from uzaleat import ops


def linear(name: str, x: ops.Tensor, width: int, gain: float = 1) -> ops.Tensor:
    """With a gain of 0, the layer starts by adding nothing."""
    inputs = x.shape[-1]
    return x @ ops.param(name, [inputs, width], std=gain / math.sqrt(inputs))


class Model:
    heads = 2

    def model_describe(self) -> dict[str, object]:
        return {"settings": {"heads": self.heads}, "defaults": {"beta1": 0.8}}

    def model_set(self, name: str, value: str) -> None:
        if name == "heads":  # --set heads=4
            self.heads = int(value)

    def model_init(self, hidden_size: int, num_layers: int, vocab_size: int) -> None:
        if self.heads < 1 or hidden_size % (2 * self.heads):
            raise ValueError("--hidden must be a multiple of twice the setting `heads`")
        self.hidden, self.layers, self.vocab = hidden_size, num_layers, vocab_size

    def attend(self, name: str, x: ops.Tensor) -> ops.Tensor:
        q, k, v = ops.split(ops.reshape(linear(f"{name}.qkv", x, 3 * self.hidden), [-1, self.heads, -1]), 3)
        mixed = ops.attention(ops.rope(q), ops.rope(k), v)
        return linear(f"{name}.out", ops.reshape(mixed, [-1, self.hidden]), self.hidden, gain=0)

    def feed_forward(self, name: str, x: ops.Tensor) -> ops.Tensor:
        return linear(f"{name}.down", ops.gelu(linear(f"{name}.up", x, 4 * self.hidden)), self.hidden, gain=0)

    def model_forward(self, tokens: ops.Tensor) -> ops.Tensor:
        """From token ids [tokens] to the logits of each next token [tokens, vocab]."""
        table = ops.param("embed", [self.vocab, self.hidden], std=1, lr=30)  # a row is seldom used, so it learns faster
        x = ops.embedding(table, tokens)
        for layer in range(self.layers):
            x += self.attend(f"layers.{layer}", ops.rms_norm(x))
            x += self.feed_forward(f"layers.{layer}", ops.rms_norm(x))
        return linear("head", ops.rms_norm(x), self.vocab, gain=0)
