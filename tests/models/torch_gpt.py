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


class Blend(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(hidden))

    def forward(self, x):
        return torch.lerp(x, functional.pad(x, (0, 0, 1, 0))[:, :-1], self.weight)


class Attention(nn.Module):
    def __init__(self, hidden, heads):
        super().__init__()
        self.heads, self.blend, self.key_blend = heads, Blend(hidden), Blend(hidden)
        self.qkv, self.out = nn.Linear(hidden, 3 * hidden, bias=False), nn.Linear(hidden, hidden, bias=False)

    def forward(self, x, token_values):
        q, k, v = self.qkv(self.blend(x)).chunk(3, -1)
        q, k, v = (t.unflatten(-1, (self.heads, -1)).transpose(1, 2) for t in (q, self.key_blend(k), v + token_values))
        mixed = functional.scaled_dot_product_attention(rotary(norm(q)) * 2**0.5, rotary(norm(k)), v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.blend = Blend(hidden)
        self.up, self.down = nn.Linear(hidden, 4 * hidden, bias=False), nn.Linear(4 * hidden, hidden, bias=False)

    def forward(self, x):
        return self.down(self.up(self.blend(x)).relu() ** 2)


class GPT(nn.Module):
    def __init__(self, vocab, hidden, layers, heads):
        super().__init__()
        self.embed, self.values = nn.Embedding(vocab, hidden), nn.Embedding(vocab, hidden)
        self.layers = nn.ModuleList(nn.ModuleDict({"mlp": Mlp(hidden)}) for _ in range(layers))
        for layer in self.layers[1:] if layers > 2 else self.layers:
            layer["attention"] = Attention(hidden, heads)
        self.head = nn.Linear(hidden, vocab, bias=False)

    def forward(self, tokens):
        x = norm(self.embed(tokens))
        for layer in self.layers:
            if "attention" in layer:
                x = x + layer.attention(norm(x), self.values(tokens))
            x = x + layer.mlp(norm(x))
        return self.head(norm(x))
