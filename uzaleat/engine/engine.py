"""From a forward pass to a model that trains, scores and decodes."""

import copy
import math
from dataclasses import dataclass
from functools import cached_property

from uzaleat.batch import Batch
from uzaleat.engine.decoder import UNBOUNDED, Decoder
from uzaleat.engine.device import Device
from uzaleat.engine.micro_batch import suitable_tokens
from uzaleat.engine.optimizer import Optimizer, OptimizerSettings, moments_of
from uzaleat.engine.scoring import Accumulator, Scorer
from uzaleat.engine.trace import Forward, Trace
from uzaleat.graph import Evaluator
from uzaleat.graph.plan import Backend, Buffer

# fp16 loses small gradients, so under half the loss is scaled up as far as it goes without overflowing.
FIRST_LOSS_SCALE = 2.0**16
MOST_LOSS_SCALE = 2.0**24
LOSS_SCALE_STEPS = 500  # between tries of a higher scale


@dataclass(frozen=True)
class Economy:
    """How training trades time, or the optimiser's precision, for memory."""

    micro_batch: int  # tokens at a time
    recomputes: bool = False
    optimizer_bits: int = 32


class Engine:
    """Making one only traces the model. Memory is taken, and plans are built, when they are first needed."""

    def __init__(self, forward: Forward, vocab: int, context: int, backend: Backend | Device) -> None:
        self.trace = Trace(forward, vocab)
        self.context = context
        self.device = backend if isinstance(backend, Device) else Device(backend)
        self.seed = 0
        self.step = 0  # updates since the optimiser's state was zero
        self.optimizer_settings = OptimizerSettings()
        self.loss_scale = FIRST_LOSS_SCALE  # used only under half
        self.micro_batch = max(context, suitable_tokens(self.trace, context, self.device.backend.limits))  # tokens
        self.recomputes = False
        self.optimizer_bits = 32

    def twin(self, device: Device) -> "Engine":
        """The same model and settings, with its own variables and plans."""
        twin = copy.copy(self)
        for name in ("accumulator", "optimizer", "scorer", "decoder"):
            vars(twin).pop(name, None)
        twin.device = device
        return twin

    @property
    def economy(self) -> Economy:
        """It can be set until the plans are built."""
        return Economy(self.micro_batch, self.recomputes, self.optimizer_bits)

    @economy.setter
    def economy(self, economy: Economy) -> None:
        vars(self).update(vars(economy))

    @property
    def parameters(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.trace.weights)

    @property
    def reach(self) -> int:
        """How many tokens decoding can read. A recurrent model goes on past the context that it was trained on."""
        return self.context if self.trace.is_bounded else UNBOUNDED

    def weights(self) -> dict[str, Buffer]:
        return {weight.variable: self.device.variable(weight.variable, weight.shape) for weight in self.trace.weights}

    def optimizer_state(self) -> dict[str, Buffer]:
        moments = [
            moment for weight in self.trace.learning_weights for moment in moments_of(weight, self.optimizer_bits)
        ]
        return {moment.name: self.device.variable(*moment) for moment in moments}

    def initialize(self) -> None:
        evaluator = Evaluator(self.device.backend)
        for weight, buffer in zip(self.trace.weights, self.weights().values(), strict=True):
            buffer.write(weight.first_values(self.seed, evaluator))

    @cached_property
    def accumulator(self) -> Accumulator:
        return Accumulator(self.device, self.trace, self.micro_batch, self.context, self.recomputes)

    @cached_property
    def optimizer(self) -> Optimizer:
        return Optimizer(
            self.device, self.trace, self.accumulator.weights, self.optimizer_settings, self.optimizer_bits
        )

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer(self.device, self.trace, self.micro_batch, self.context)

    @cached_property
    def decoder(self) -> Decoder:
        return Decoder(self.device, self.trace, self.context, slots=1)

    def train_step(self, batch: Batch, rate: float) -> float:
        """The batch's mean loss before the update. NaN if the gradients are not finite, and then nothing moves.

        Under half, a step that only overflowed is skipped: it lowers the loss scale, and still returns its loss.
        """
        scaled = self.device.backend.precision == "half"
        scale = self.loss_scale if scaled else 1.0
        loss = self.accumulator.accumulate(batch, self.seed, self.step, scale)
        if not math.isfinite(self.optimizer.update(rate, self.step + 1, scale)):
            if scale <= 1 or not math.isfinite(loss):
                return math.nan
            self.loss_scale /= 2
            return loss
        self.step += 1
        if scaled and self.step % LOSS_SCALE_STEPS == 0:
            self.loss_scale = min(2 * scale, MOST_LOSS_SCALE)
        return loss
