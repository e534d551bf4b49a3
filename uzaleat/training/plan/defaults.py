"""Chooses a run's recipe: the user's word first, then the model's, then the host's."""

from dataclasses import replace
from typing import Any

from uzaleat.compute import Speed, measure_speed
from uzaleat.data import Documents
from uzaleat.engine import OptimizerSettings
from uzaleat.modelfile.header import StoredModel
from uzaleat.modelfile.run import Length, Recipe
from uzaleat.options import TrainOptions
from uzaleat.plugins.runtime import LiveModel
from uzaleat.plugins.sizes import Sizes
from uzaleat.training.cluster.group import ProcessGroup
from uzaleat.training.plan import sizing

DEFAULT_SEED = 0
DEFAULT_SHUFFLE_BUFFER = 10_000
RATE_AT_64 = 0.003  # for a forward pass that declares none; wider ones get less
LORA_RATE_AT_8 = 0.001  # a higher rank gets less, as its square root
TUNING_SLOWDOWN = 5  # of all the weights, beside learning from nothing
TUNING_WARMUP = 0.05

# The host cannot know what a five-function plugin costs, so it gets the C++ uzaLEAT's defaults, which Sizes has too.
PLAIN_DEFAULTS = {**vars(Sizes()), "batch": 8, "lr": 0.0001}
PLAIN_LENGTH = Length("epochs", 3)


def defaults_of(model: LiveModel) -> dict[str, Any]:
    return model.defaults if model.is_forward_pass else PLAIN_DEFAULTS | model.defaults


def seed_of(options: TrainOptions) -> int:
    return DEFAULT_SEED if options.seed is None else options.seed


def default_rate(model: LiveModel) -> float:
    return float(f"{defaults_of(model).get('lr', RATE_AT_64 * min(1, 64 / model.sizes.hidden) ** 0.5):.3g}")


def optimizer_settings(model: LiveModel) -> OptimizerSettings:
    declared = model.defaults
    return replace(
        OptimizerSettings(), **{name: declared[name] for name in vars(OptimizerSettings()) if name in declared}
    )


def budget_for(
    model: LiveModel, documents: Documents, options: TrainOptions, memory: int, group: ProcessGroup
) -> sizing.Budget:
    length = sizing.asked_length(options) or (None if model.is_forward_pass else PLAIN_LENGTH)
    speed = measure_speed(model.backend) if not length or length.unit == "time" else None
    speed = speed and Speed(group.ranks * speed.flops, speed.kernel_seconds, group.weight_seconds())
    batch = options.batch or defaults_of(model).get("batch")
    return sizing.Budget(documents, length, batch, speed, memory, ranks=group.ranks)


def tuning_recipe(model: LiveModel, budget: sizing.Budget, options: TrainOptions, stored: StoredModel) -> Recipe:
    """A model's own defaults are for learning from nothing."""
    recipe, usual = choose_recipe(model, replace(budget, habits=sizing.FINE_TUNING), options), OptimizerSettings()
    rate = default_rate(model) / TUNING_SLOWDOWN
    if stored.adapter:
        rate = max(LORA_RATE_AT_8, default_rate(model)) * (8 / stored.adapter.rank) ** 0.5
    return replace(
        recipe,
        lr=options.lr or float(f"{rate:.2g}"),
        weight_decay=options.weight_decay or 0,
        beta1=usual.beta1,
        beta2=usual.beta2,
        warmup=TUNING_WARMUP,
        even_rates=True,
        context=model.context,
        frozen_bits=stored.frozen_bits if stored.adapter else 32,
    )


def choose_recipe(model: LiveModel, budget: sizing.Budget, options: TrainOptions) -> Recipe:
    sizes, defaults, optimizer = replace(model.sizes, context=model.context), model.defaults, optimizer_settings(model)
    batch = budget.batch_for(sizes)
    weight_decay = 0.0
    if not model.learns_by_own_rule:
        weight_decay = defaults.get("weight_decay", sizing.weight_decay_for(budget, sizes, default_rate(model)))
    return Recipe(
        length=budget.length_for(sizes),
        batch=batch,
        lr=options.lr or default_rate(model),
        falls=model.is_forward_pass or "lr" in defaults,
        weight_decay=weight_decay if options.weight_decay is None else options.weight_decay,
        seed=seed_of(options),
        shuffle_buffer=options.shuffle_buffer or DEFAULT_SHUFFLE_BUFFER,
        beta1=optimizer.beta1,
        beta2=optimizer.beta2,
        clip=optimizer.clip,
        warmup=defaults.get("warmup", 0),
        micro_batch=min(model.engine.micro_batch, batch * sizes.context) if model.engine else 0,
        precision=model.backend.precision,
    )
