"""A new LoRA from the flags, which mean what they mean in PEFT; and whether flags describe a LoRA that exists."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from uzaleat.engine import Adapter
from uzaleat.engine.lora import is_adaptable
from uzaleat.engine.trace import Trace
from uzaleat.engine.weights import Use, Weight, find_uses
from uzaleat.errors import OptionError
from uzaleat.options import ALL_LINEAR, TrainOptions
from uzaleat.plugins.runtime import Runtime
from uzaleat.training.plan.weight_names import listed


def adapter_for(adapter: Adapter | None, runtime: Runtime, options: TrainOptions) -> Adapter | None:
    """That of a new run, from the one that its model has. Only the dropout can change."""
    if not adapter and options.lora:
        adapter = Adapter(options.lora, alpha=options.lora_alpha, targets=[*options.lora_targets])
        if adapter.targets:
            chosen = _targeted(runtime.require_engine("--lora").trace, adapter.targets)
            ranks = {one.name: min(adapter.rank, math.prod(one.shape[:-1]), one.shape[-1]) for one in chosen}
            adapter = replace(adapter, matrices={name: (rank, adapter.scale) for name, rank in ranks.items()})
    if adapter and options.lora_dropout is not None:
        return replace(adapter, dropout=options.lora_dropout)
    return adapter


def _targeted(trace: Trace, targets: Sequence[str]) -> list[Weight]:
    modules = {weight.name.removesuffix(".weight"): weight for weight in filter(is_adaptable, trace.own_weights)}
    uses = find_uses([trace.for_training()[0]])

    def is_target(module: str, target: str) -> bool:
        weight = modules[module]
        if target == ALL_LINEAR:
            return weight.name not in trace.roles and uses[weight.variable] <= {Use.PRODUCT, Use.TRANSPOSED}
        return f".{module}".endswith(f".{target}") or target == weight.name or bool(re.fullmatch(target, module))

    for target in targets:
        if not any(is_target(module, target) for module in modules):
            tied = (
                m for m, w in modules.items() if trace.roles.get(w.name) == "head" and Use.TABLE in uses[w.variable]
            )
            advice = "".join(f"; its head is {module}, so name that" for module in tied if "head" in target)
            raise OptionError(
                f"--lora-targets {target!r} matches no matrix{advice}. The matrices are: {listed(modules)}"
            )
    return [weight for module, weight in modules.items() if any(is_target(module, target) for target in targets)]


def contradictions(adapter: Adapter, options: TrainOptions) -> Iterator[tuple[str, str]]:
    """What a flag asks for, and what the LoRA has in its place."""
    alpha = adapter.rank if adapter.alpha is None else adapter.alpha
    if options.lora not in (None, adapter.rank):
        yield f"--lora is {options.lora}", f"has a LoRA of rank {adapter.rank}"
    if options.lora_alpha is not None and not math.isclose(options.lora_alpha, alpha):
        yield f"--lora-alpha is {options.lora_alpha:g}", f"has a LoRA with an alpha of {alpha:g}"
    if options.lora_targets and set(options.lora_targets) != set(adapter.targets):
        own = ",".join(adapter.targets) or ("its own matrices" if adapter.origin else "the usual matrices")
        yield f"--lora-targets is {','.join(options.lora_targets)}", f"has a LoRA of {own}"
