"""Recurrent models: a `scan` beside a loop in eager PyTorch, `rwkv7` beside `gpt`, and the cost of planning."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

import uzaleat
from benchmarks.measuring import parser_for, print_heading, print_method, print_row
from benchmarks.torch_gpt2 import MIN_STEPS, WARM_UP_STEPS, train_step
from benchmarks.training import SHAPES
from uzaleat.backends.cpu import CpuBackend
from uzaleat.backends.cpu.program import CpuProgram
from uzaleat.engine import Engine
from uzaleat.graph.loops.kernels import Repeat
from uzaleat.graph.plan import Instruction
from uzaleat.graph.tensor import nodes_behind
from uzaleat.gutr import parse

GATED = Path(__file__).parents[1] / "examples/gutr/gated.gutr"
HIDDEN, LAYERS, CONTEXT, BATCH = 128, 2, 128, 8
PLANNED_CONTEXTS = (64, 4096)


def rms_norm(x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=1e-6)


class Cell(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.u = nn.Parameter(torch.randn(hidden, 2 * hidden) * hidden**-0.5)
        self.w = nn.Parameter(torch.randn(hidden, 2 * hidden) * hidden**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        """`x` is [context, rows, hidden]."""
        h, states = torch.zeros_like(x[0]), []
        for drive in (x @ self.w).unbind():
            gate, candidate = torch.addmm(drive, h, self.u).chunk(2, -1)
            h = torch.lerp(candidate.tanh(), h, gate.sigmoid())
            states.append(h)
        return torch.stack(states)


class Gated(nn.Module):
    """The maths of gated.gutr, with its weights' names. From tokens [rows, context] to logits."""

    def __init__(self, vocab: int, hidden: int, layers: int) -> None:
        super().__init__()
        self.embed = nn.Parameter(torch.randn(vocab, hidden))
        self.layers = nn.ModuleList(Cell(hidden) for _ in range(layers))
        self.head = nn.Parameter(torch.zeros(hidden, vocab))

    def forward(self, tokens: Tensor) -> Tensor:
        x = functional.embedding(tokens.T, self.embed)
        for cell in self.layers:
            x = x + cell(rms_norm(x))
        return rms_norm(x).transpose(0, 1).contiguous() @ self.head


def torch_speed(vocab: int, seconds: float) -> float:
    model = Gated(vocab, HIDDEN, LAYERS)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4, betas=(0.9, 0.95), weight_decay=0, fused=True)
    times: list[float] = []
    while len(times) < WARM_UP_STEPS + MIN_STEPS or sum(times[WARM_UP_STEPS:]) < seconds:
        inputs, targets = torch.randint(vocab, (2, BATCH, CONTEXT))
        began = time.perf_counter()
        train_step(model, optimizer, inputs, targets)
        times.append(time.perf_counter() - began)
    return BATCH * CONTEXT / statistics.median(times[WARM_UP_STEPS:])


def compare(title: str, sides: Sequence[Callable[[], float]], rounds: int) -> None:
    turns = [[side() for side in sides] for _ in range(rounds)]
    first, second = map(statistics.median, zip(*turns, strict=True))
    print_row([title, f"{first:,.0f}", f"{second:,.0f}", f"{first / second:.2f}"])


class Planning(NamedTuple):
    nodes: int
    instructions: int  # more tokens add a few, since the loss takes its rows in chunks
    tracing_ms: float
    planning_ms: float  # with the gradients, and loading


def instruction_count(instructions: Sequence[Instruction]) -> int:
    return sum(
        1 + (instruction_count(one.op.instructions) if isinstance(one.op, Repeat) else 0) for one in instructions
    )


def planning(vocab: int, context: int) -> Planning:
    """Of gated.gutr's training step."""
    program, backend = parse(GATED.read_text(), GATED.name), CpuBackend(1)
    began = time.perf_counter()
    module = program.run({"H": HIDDEN, "L": LAYERS, "V": vocab, "ctx_len": context}, {}, print)
    engine = Engine(module.forward, vocab, context, backend)
    traced = time.perf_counter()
    engine.micro_batch = BATCH * context
    loaded = engine.accumulator.program
    planned = time.perf_counter()
    assert isinstance(loaded, CpuProgram)
    nodes = len(nodes_behind([engine.trace.for_training()[0].node]))
    return Planning(
        nodes, instruction_count(loaded.plan.instructions), 1e3 * (traced - began), 1e3 * (planned - traced)
    )


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--vocab", type=int, default=512, help="of gated.gutr and its peer")
    parser.add_argument("--seconds", type=float, default=3.0, help="of timed steps, for each side in each round")
    options = parser.parse_args()
    vocab, rounds = options.vocab, options.rounds
    torch.set_flush_denormal(True)  # as our kernels do
    torch.set_num_threads(options.threads)

    def speed(**model: object) -> float:
        return uzaleat.bench(threads=options.threads, seconds=options.seconds, precision="fp32", **model).tokens_per_s

    print_method(options, "torch")
    print_heading("Training", "First, tokens/s", "Second, tokens/s", "Ratio")
    gated = partial(speed, plugin=GATED, hidden=HIDDEN, layers=LAYERS, context=CONTEXT, batch=BATCH, vocab=vocab)
    compare("gated.gutr, and eager PyTorch", [gated, partial(torch_speed, vocab, options.seconds)], rounds)
    small = {name: size for name, size in SHAPES["small"]._asdict().items() if name != "heads"}
    compare("rwkv7, and gpt, at the small shape", [partial(speed, arch=a, **small) for a in ("rwkv7", "gpt")], rounds)

    print_heading("Context of gated.gutr", "Nodes", "Instructions", "Tracing, ms", "Planning, ms")
    turns = [{context: planning(vocab, context) for context in PLANNED_CONTEXTS} for _ in range(rounds)]
    for context in PLANNED_CONTEXTS:
        medians = map(statistics.median, zip(*(turn[context] for turn in turns), strict=True))
        print_row([f"{context:,}", *(f"{figure:,.0f}" for figure in medians)])


if __name__ == "__main__":
    main()
