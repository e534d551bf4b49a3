"""How the time and the memory of a training step grow with the context, at the small shape with one row."""

from functools import partial

from benchmarks.measuring import (
    UZALEAT,
    Figures,
    in_turns,
    json_from,
    parser_for,
    print_heading,
    print_method,
    print_row,
)
from benchmarks.training import SHAPES

CONTEXTS = (256, 2560)


def step(arch: str, context: int, threads: int) -> Figures:
    sizes = SHAPES["small"]._asdict() | {"context": context, "batch": 1, "threads": threads}
    flags = [f"--{name}={value}" for name, value in sizes.items() if name != "heads"]
    result = json_from([UZALEAT, "bench", f"--arch={arch}", "--precision=fp32", "--seconds=1", "--json", *flags])
    return {"ms": 1000 * context / result["tokens_per_s"], "MiB": result["peak_mb"]}


def main() -> None:
    options = parser_for(__doc__).parse_args()
    print_method(options)
    short, long = CONTEXTS
    print_heading(
        "Model", *(f"{unit} {at}" for unit in ("ms", "MiB") for at in (f"at {short}", f"at {long:,}", "factor"))
    )
    for arch in ("gpt", "rwkv7"):
        less, more = in_turns([partial(step, arch, context, options.threads) for context in CONTEXTS], options.rounds)
        cells = [(f"{less[unit]:,.0f}", f"{more[unit]:,.0f}", f"{more[unit] / less[unit]:.1f}") for unit in less]
        print_row([f"`{arch}`", *cells[0], *cells[1]])


if __name__ == "__main__":
    main()
