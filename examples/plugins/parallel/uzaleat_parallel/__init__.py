"""A transformer with parallel blocks, as a forward pass on the host's tensors.

Attention and a gated feed-forward layer read the same input, so one matrix leads into both and one leads out.
All the queries share one head of keys and values, which keeps the cache small.
"""

from uzaleat import ops

HEAD_WIDTH = 16


def block(name: str, x: ops.Tensor, width: int) -> ops.Tensor:
    parts = [width, HEAD_WIDTH, HEAD_WIDTH, 2 * width, 2 * width]
    inward = ops.param(f"{name}.in", [width, sum(parts)], std=width**-0.5)
    *qkv, gate, up = ops.split(ops.layer_norm(x) @ inward, parts)
    q, k, v = (ops.reshape(part, [-1, -1, HEAD_WIDTH]) for part in qkv)
    attended = ops.reshape(ops.attention(ops.rope(q), ops.rope(k), v), [-1, width])
    return x + ops.concat([attended, ops.silu(gate) * up]) @ ops.param(f"{name}.out", [3 * width, width], std=0)


class Parallel:
    def model_init(self, hidden_size: int, num_layers: int, vocab_size: int) -> None:
        if hidden_size % HEAD_WIDTH:
            raise ValueError(f"--hidden must be a multiple of {HEAD_WIDTH}")
        self.width, self.depth, self.vocab = hidden_size, num_layers, vocab_size

    def model_forward(self, tokens: ops.Tensor) -> ops.Tensor:
        x = ops.embedding(ops.param("embed", [self.vocab, self.width], std=1, lr=30), tokens)
        for layer in range(self.depth):
            x = block(f"layers.{layer}", x, self.width)
        return ops.layer_norm(x) @ ops.param("head", [self.width, self.vocab], std=0)
