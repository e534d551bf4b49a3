"""GPT-2 in PyTorch: the peer of the training benchmark, and the oracle of the tests.

Run as a script, it warms up and says so. Then, for each line of input, it times training on random tokens, and prints
JSON as `uzaleat bench --json` does.
"""

import argparse
import json
import resource
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

WARM_UP_STEPS = 2
MIN_STEPS = 3


class Attention(nn.Module):
    def __init__(self, hidden: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.c_attn = nn.Linear(hidden, 3 * hidden)
        self.c_proj = nn.Linear(hidden, hidden)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in self.c_attn(x).chunk(3, dim=-1))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        result: Tensor = self.c_proj(mixed.transpose(1, 2).flatten(2))
        return result


class Block(nn.Module):
    def __init__(self, hidden: int, heads: int) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(hidden)
        self.attn = Attention(hidden, heads)
        self.ln_2 = nn.LayerNorm(hidden)
        self.mlp = nn.Sequential()
        self.mlp.add_module("c_fc", nn.Linear(hidden, 4 * hidden))
        self.mlp.add_module("gelu", nn.GELU("tanh"))
        self.mlp.add_module("c_proj", nn.Linear(4 * hidden, hidden))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.ln_1(x))
        result: Tensor = x + self.mlp(self.ln_2(x))
        return result


class GPT2(nn.Module):
    """From tokens [rows, context] to logits [rows, context, vocab]. The weights have their published names."""

    def __init__(self, vocab: int, context: int, hidden: int, layers: int, heads: int) -> None:
        super().__init__()
        self.wte = nn.Embedding(vocab, hidden)
        self.wpe = nn.Embedding(context, hidden)
        self.h = nn.Sequential(*(Block(hidden, heads) for _ in range(layers)))
        self.ln_f = nn.LayerNorm(hidden)
        for weight in self.parameters():
            if weight.ndim > 1:
                nn.init.normal_(weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.wte(tokens) + self.wpe.weight[: tokens.shape[1]]
        return functional.linear(self.ln_f(self.h(x)), self.wte.weight)


def loss_of(model: nn.Module, inputs: Tensor, targets: Tensor, half: bool = False) -> Tensor:
    """Targets of -1 are not scored."""
    with torch.autocast(inputs.device.type, torch.bfloat16, enabled=half):
        return functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten(), ignore_index=-1)


def train_step(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    inputs: Tensor,
    targets: Tensor,
    loss_of: Callable[[nn.Module, Tensor, Tensor], Tensor] = loss_of,
) -> float:
    """Forward, backward, clipping to a norm of 1, and the update."""
    loss = loss_of(model, inputs, targets)
    torch.autograd.backward(loss)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("hidden", "layers", "heads", "context", "batch", "vocab", "threads"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--precision", choices=["fp32", "half"], required=True)
    parser.add_argument("mode", choices=["eager", "compiled"])
    options = parser.parse_args()

    torch.set_flush_denormal(True)  # as our kernels do; before any thread starts, so that all inherit it
    torch.set_num_threads(options.threads)
    model = GPT2(options.vocab, options.context, options.hidden, options.layers, options.heads)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    inputs, targets = torch.randint(options.vocab, (2, options.batch, options.context))
    loss = partial(loss_of, half=options.precision == "half")
    loss = torch.compile(loss, dynamic=False) if options.mode == "compiled" else loss
    for _ in range(WARM_UP_STEPS):
        train_step(model, optimizer, inputs, targets, loss)
    print("ready", flush=True)

    for _ in sys.stdin:
        seconds: list[float] = []
        while len(seconds) < MIN_STEPS or sum(seconds) < options.seconds:
            start = time.perf_counter()
            train_step(model, optimizer, inputs, targets, loss)
            seconds.append(time.perf_counter() - start)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        figures = {
            "tokens_per_s": inputs.numel() / statistics.median(seconds),
            "parameters": sum(weight.numel() for weight in model.parameters()),
            "peak_mb": peak,
        }
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
