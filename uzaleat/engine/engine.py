"""From a forward pass to a model that trains, scores and decodes."""

import bisect
import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import accumulate

import numpy as np

from uzaleat.batch import Batch
from uzaleat.engine.decode_state import power_of_two
from uzaleat.engine.decoder import UNBOUNDED, Decoder
from uzaleat.engine.device import Device
from uzaleat.engine.diagnosis import Diagnosis, diagnose, diagnose_scoring
from uzaleat.engine.feeding import Readout, suitable_tokens
from uzaleat.engine.mixtures import mixture
from uzaleat.engine.quantization import FORMS, Values
from uzaleat.engine.scoring import Accumulator, Loss, Scorer, TrainingPass, Whole, clear_gradients
from uzaleat.engine.trace import STEPS, Additions, Forward, Result, Trace
from uzaleat.engine.updating import OptimizerSettings, Updater, states_of
from uzaleat.engine.weights import Weight, bytes_in, find_weights
from uzaleat.graph import Evaluator
from uzaleat.graph.formats import Form
from uzaleat.graph.plan import Backend, Buffer
from uzaleat.graph.tensor import Array, nodes_behind

# fp16 loses small gradients, so under half the loss is scaled up as far as it goes without overflowing.
FIRST_LOSS_SCALE = 2.0**16
MAX_LOSS_SCALE = 2.0**24
LOSS_SCALE_STEPS = 500  # between tries of a higher scale
MIN_READOUT = 256  # tokens
MAX_DRIFT = 0.15  # of an expression's norm. Ternary weights drift by half that, as a few cross a threshold

AddUp = Callable[[Sequence[float], Sequence[Buffer]], list[float]]


@dataclass(frozen=True)
class MemoryConfig:
    """How training trades time, or precision, for memory."""

    micro_batch: int  # gradient accumulation: tokens at a time
    recomputes: bool = False  # gradient checkpointing
    optimizer_bits: int = 32
    frozen_bits: int = 32  # of the model's own matrices, beside an adapter
    small_chunks: bool = False  # of logits
    window_bytes: int = 0  # at least so many are streamed at a time
    streamed_bytes: int = 0  # at least so many of the frozen weights stay on the disk, or else all that can
    distinct_share: float = 1.0  # of a micro-batch's tokens; under 1, segments share what they begin with


class Engine:
    """Making one only traces the model. Memory is taken, and plans are built, when they are first needed."""

    def __init__(
        self,
        forward: Forward,
        vocab: int,
        context: int,
        backend: Backend | Device,
        masked: bool = False,
        additions: Additions | None = None,
    ) -> None:
        """A `masked` model predicts the tokens that were hidden from it, not the next, and so it does not decode."""
        self.trace = Trace(forward, vocab, masked, additions, context)
        self.device = backend if isinstance(backend, Device) else Device(backend)
        self.seed = 0
        self.step = 0  # updates since the optimiser's state was zero
        self.optimizer_settings = OptimizerSettings()
        self.loss_scale = FIRST_LOSS_SCALE  # used only under half
        self.recomputes, self.window_bytes = False, 0
        self.optimizer_bits = self._frozen_bits = 32
        self.keeps_forms = False  # its matrices stay in the forms that they came in, whatever `frozen_bits` is
        self.loss = Loss()
        self.grad_norm = 0.0  # of the last step, before clipping
        self.metrics: dict[str, float] = {}  # that the model logged in the last step
        self._readouts: dict[Result, Readout] = {}
        self._scorer: Scorer | None = None
        self.use_context(context)

    def use_context(self, context: int, distinct_share: float = 1.0) -> None:
        """It may be shorter than the model's own. Like `memory_config`, it can be set until the plans are built."""
        self.context, self.distinct_share = context, distinct_share
        for name in ("micro_batch", "_usual_tokens"):
            vars(self).pop(name, None)

    @cached_property
    def _usual_tokens(self) -> int:
        return suitable_tokens(self.trace, self.context, self.device.backend.limits, self.distinct_share)

    @cached_property
    def micro_batch(self) -> int:
        """In tokens. Until it is set, as many as suit the backend; decoding never asks."""
        return max(self.context, self._usual_tokens)

    def twin(self, device: Device) -> "Engine":
        """The same model and settings, with its own variables and plans."""
        twin = copy.copy(self)
        for name in ("accumulator", "updater", "decoder", "paired_decoder"):
            vars(twin).pop(name, None)
        twin.device, twin._readouts, twin._scorer = device, {}, None
        twin.small_chunks, twin.streamed_bytes = self.small_chunks, self.streamed_bytes
        return twin

    @property
    def frozen_bits(self) -> int:
        """Below 32, the model's own matrices cannot learn. It can be set until the weights take their memory."""
        return self._frozen_bits

    @frozen_bits.setter
    def frozen_bits(self, bits: int) -> None:
        if bits != self._frozen_bits and not self.keeps_forms:
            trace = self.trace
            self.trace = (
                trace.quantized_in(mixture("q4_k_m", trace)) if bits == 4 else trace.quantized_as(FORMS.get(bits))
            )
        self._frozen_bits = bits

    def keep_forms(self, forms: Mapping[str, Form]) -> None:
        """Holds the matrices of those names in these forms, if there are any, and the others in fp32."""
        if forms:
            self.keeps_forms, self.trace = True, self.trace.quantized_in(forms)

    @property
    def small_chunks(self) -> bool:
        return self.device.small_chunks

    @small_chunks.setter
    def small_chunks(self, are_small: bool) -> None:
        self.device.small_chunks = are_small

    @property
    def streamed_bytes(self) -> int:
        return self.device.stream.bytes

    @streamed_bytes.setter
    def streamed_bytes(self, least: int) -> None:
        matrices = self.trace.streamable if least else []
        count = bisect.bisect_left([0, *accumulate(map(bytes_in, matrices))], least)
        self.device.leave_on_disk(matrices[:count], self.window_bytes)

    @property
    def memory_config(self) -> MemoryConfig:
        return MemoryConfig(**{field.name: getattr(self, field.name) for field in fields(MemoryConfig)})

    @memory_config.setter
    def memory_config(self, memory_config: MemoryConfig) -> None:
        for name, value in vars(memory_config).items():
            setattr(self, name, value)

    @property
    def parameters(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.trace.weights)

    @property
    def learning_parameters(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.trace.learning_weights)

    @property
    def reach(self) -> int:
        """How many tokens decoding can read. A recurrent model goes on past the context that it was trained on."""
        return self.context if self.trace.is_bounded else UNBOUNDED

    def weights(self) -> dict[str, Buffer]:
        holders = (holder for weight in self.trace.weights for holder in self.trace.holders(weight))
        return {holder.name: self.device.variable(*holder) for holder in holders}

    def set_weight(self, weight: Weight, values: Values) -> None:
        """In the form in which it is held."""
        if not (quantized := self.trace.quantized.get(weight.name)):
            self.device.variable(weight.variable, weight.shape).write(np.asarray(values))
            return
        buffers = {part: self.device.variable(*holder) for part, holder in quantized.holders(weight.name).items()}
        for part, place, piece in quantized.packed_pieces(weight.name, values):
            buffers[part].write_part((place.start or 0) * piece[0].size, piece.ravel())

    def unquantize_sensitive(self, values_of: Callable[[Weight], Values]) -> None:
        """Keeps in fp32 the weights whose rounding an expression magnifies, as `1 / w` does near 0.

        It is for before the weights are set. Those of one expression at a time take memory.
        """
        weights, sensitive = {weight.variable: weight for weight in self.trace.weights}, set[str]()
        for one in self.trace.expressions if self.trace.quantized else []:
            sources = [weights[found.name] for found in find_weights(nodes_behind([one.exact.node]))]
            if rounded := self.trace.quantized.keys() & {weight.name for weight in sources}:
                trial, values = (
                    self.twin(Device(self.device.backend)),
                    {w.variable: np.asarray(values_of(w)) for w in sources},
                )
                for weight in sources:
                    trial.set_weight(weight, values[weight.variable])
                exact = trial.device.read(one.exact_on(values))
                if not np.linalg.norm(trial.device.read(one.value) - exact) <= MAX_DRIFT * np.linalg.norm(exact):
                    sensitive |= rounded
        self.trace = self.trace.keeping_whole(sensitive)

    def optimizer_state(self) -> dict[str, Buffer]:
        states = states_of(self.trace, self.trace.learning_weights, self.optimizer_settings, self.optimizer_bits)
        return {holder.name: self.device.variable(*holder) for _, holders in states for holder in holders.values()}

    def drop_optimizer_state(self) -> None:
        """Frees its memory. Any further step would start it from zeros."""
        vars(self).pop("updater", None)
        for name in self.optimizer_state():
            self.device.forget(name)

    def initialize(self) -> None:
        self.weights()  # a model that is too large is refused before any of it is drawn
        evaluator = Evaluator(self.device.backend)
        for weight in self.trace.weights:
            self.set_weight(weight, weight.first_values(self.seed, evaluator))

    @cached_property
    def accumulator(self) -> Accumulator:
        training = TrainingPass(self.trace, self.micro_batch, self.context, self.loss, self.distinct_share)
        return Accumulator(self.device, training, self.recomputes)

    @cached_property
    def updater(self) -> Updater:
        return Updater(self.device, self.trace, self.accumulator.weights, self.optimizer_settings, self.optimizer_bits)

    def _capacity(self, batch: Batch | None) -> int:
        """Of a plan that reads this batch, or else any. Short texts do not pay for a long context."""
        longest = int(np.diff(batch.bounds).max(initial=1)) if batch else self.micro_batch
        return min(self.micro_batch, max(self._usual_tokens, power_of_two(longest)))

    def scorer_for(self, batch: Batch | None) -> Scorer:
        if not self._scorer or self._scorer.capacity < self._capacity(batch):
            self._scorer, capacity = None, self._capacity(batch)
            self._scorer = Scorer(self.device, self.trace, capacity, min(self.context, capacity), self.distinct_share)
        return self._scorer

    @property
    def scorer(self) -> Scorer:
        return self.scorer_for(None)

    def validator(self) -> Callable[[Batch], Array]:
        """What validation runs on a batch: the losses of its targets, or else the output that the loss reads."""
        return self.scorer.losses if self.loss.output == "logits" else self.readout(self.loss.output).of

    @cached_property
    def decoder(self) -> Decoder:
        return self.decoder_with(slots=1)

    @cached_property
    def paired_decoder(self) -> Decoder:
        return self.decoder_with(slots=2)

    def decoder_with(self, slots: int) -> Decoder:
        return Decoder(self.device, self.trace, self.context, slots)

    def readout(self, result: Result, batch: Batch | None = None) -> Readout:
        """One that suits this batch, or else any."""
        capacity = self._capacity(batch)
        if batch:
            capacity = min(capacity, max(MIN_READOUT, power_of_two(len(batch.inputs))))
        if result not in self._readouts or self._readouts[result].capacity < capacity:
            self._readouts.pop(result, None)
            context = min(self.context, capacity)
            self._readouts[result] = Readout(self.device, self.trace, result, capacity, context)
        return self._readouts[result]

    def count_step(self) -> None:
        """For the model's `training_step`."""
        if STEPS in self.trace.weights:
            steps = self.device.variable(STEPS.variable, STEPS.shape)
            steps.write(steps.read() + 1)

    def diagnose(self, batch: Batch, training: bool = True) -> Diagnosis | None:
        """The first op that keeps this batch's loss or gradients from being finite; None if they are. Nothing moves."""
        if not training:
            return diagnose_scoring(self.device, self.scorer_for(batch), batch)
        return diagnose(self.device, self.accumulator.training, batch, self.seed, self.step)

    def train_step(self, batch: Batch, rate: float, whole: Whole | None = None, add_up: AddUp | None = None) -> float:
        """The batch's mean loss before the update. NaN if it or a gradient is not finite, and then nothing moves.

        Under half, a step that only overflowed is skipped: it lowers the loss scale, and still returns its loss.
        If the batch is a part of a `whole`, `add_up` sums the loss, the metrics and the gradients over all the parts.
        """
        scaled = self.device.backend.precision == "half"
        scale = self.loss_scale if scaled else 1.0
        loss = self.accumulator.accumulate(batch, self.seed, self.step, scale, whole)
        metrics = self.accumulator.metrics.tolist()
        if add_up:
            loss, *metrics = add_up([loss, *metrics], self.accumulator.gradients)
        self.metrics = dict(zip(self.trace.metric_names, metrics, strict=True))
        if not math.isfinite(loss):
            clear_gradients(self.device, self.accumulator.weights)
            self.grad_norm = math.nan
            return math.nan
        self.grad_norm = self.updater.update(rate, self.step + 1, scale)
        if not math.isfinite(self.grad_norm):
            if scale <= 1:
                return math.nan
            self.loss_scale /= 2
            self.count_step()
            return loss
        self.step += 1
        self.count_step()
        if scaled and self.step % LOSS_SCALE_STEPS == 0:
            self.loss_scale = min(2 * scale, MAX_LOSS_SCALE)
        return loss
