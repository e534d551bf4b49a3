"""The `gpt` recipe in PyTorch."""

import torch
from torch import nn
from torch.nn import functional


def norm(x):
    return functional.rms_norm(x, x.shape[-1:], eps=1e-6)


def rotary(x):
    length, width = x.shape[-2:]
    angles = torch.outer(torch.arange(length), 10000 ** -(torch.arange(0, width, 2) / width)).repeat(1, 2)
    low, high = x.chunk(2, -1)
    return x * angles.cos() + torch.cat([-high, low], -1) * angles.sin()


def linears(**sizes):
    return nn.ModuleDict({name: nn.Linear(*size, bias=False) for name, size in sizes.items()})


class Layer(nn.Module):
    def __init__(self, hidden, heads):
        super().__init__()
        self.heads = heads
        self.attention = linears(qkv=(hidden, 3 * hidden), out=(hidden, hidden))
        self.mlp = linears(up=(hidden, 4 * hidden), down=(4 * hidden, hidden))

    def forward(self, x):
        q, k, v = self.attention.qkv(norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(rotary(norm(q)), rotary(norm(k)), v, is_causal=True)
        x = x + self.attention.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp.down(self.mlp.up(norm(x)).relu() ** 2)


class GPT(nn.Module):
    def __init__(self, vocab, hidden, layers, heads):
        super().__init__()
        self.embed = nn.Embedding(vocab, hidden)
        self.layers = nn.Sequential(*(Layer(hidden, heads) for _ in range(layers)))
        self.head = nn.Linear(hidden, vocab, bias=False)

    def forward(self, tokens):
        return self.head(norm(self.layers(norm(self.embed(tokens)))))
