"""What a run shows and records as it goes: its loss curve, samples, advice on the GPU, and the file of --log."""

import json
import math
import os
from pathlib import Path
from typing import BinaryIO

from uzaleat.backends.cpu import CpuBackend
from uzaleat.batch import UNSCORED, Batch
from uzaleat.compute import is_gpu, measure_speed
from uzaleat.errors import UzaleatError
from uzaleat.generation import Completion
from uzaleat.modelfile.run import Point
from uzaleat.monitor import Progress
from uzaleat.options import SamplingOptions
from uzaleat.system.memory import peak_megabytes
from uzaleat.training.callbacks import Callback
from uzaleat.training.loop import Trainer
from uzaleat.training.plan.sizing import step_seconds

LOSS_POINTS, SAMPLES = 200, 4  # in a run, spread evenly
SAMPLE_TOKENS = 50
PLAIN_SAMPLE_EVERY = 50  # steps, as in the C++ uzaLEAT
GPU_TRIAL_STEPS, SLOW_STEP_SECONDS = 10, 0.5
GPU_MARGIN = 1.3  # the CPU's time is only an estimate
LOG_OPENING = b'{"run": '


class LossCurve(Callback):
    def on_last_step(self, trainer: Trainer) -> None:
        if trainer.run.stopped and trainer.step not in [point["step"] for point in trainer.run.losses[-1:]]:
            self._record(trainer)

    def _record(self, trainer: Trainer) -> None:
        run = trainer.run
        assert run.loss is not None
        speed, peak = run.tokens_per_s, peak_megabytes()
        run.losses.append(
            Point(
                step=run.step, tokens=run.tokens, seconds=run.seconds, loss=run.loss, tokens_per_s=speed, peak_mb=peak
            )
        )
        if metrics := {name: float(f"{value:.6g}") for name, value in trainer.metrics.items() if math.isfinite(value)}:
            run.losses[-1]["metrics"] = metrics

    def on_step_end(self, trainer: Trainer, batch: Batch) -> None:
        run, objective = trainer.run, trainer.plan.objective
        if not (trainer.is_due(LOSS_POINTS) or trainer.done >= 1):
            return
        self._record(trainer)
        if objective.output == "logits" and not objective.records:
            run.masked, targets = objective.task == "masked", batch.targets[batch.targets != UNSCORED]
            run.sampled_targets += len(targets)
            run.sampled_bytes += int(trainer.plan.data.tokenizer.byte_lengths[targets].sum())


class Samples(Callback):
    _is_owed = False

    def on_step_end(self, trainer: Trainer, step: int) -> None:
        """A sample waits until the weights are settled, and so are those of a whole cluster."""
        config, data = trainer.config, trainer.plan.data
        every = config.samples_every
        if every is None and trainer.runtime.plugin.declares_nothing:
            every = PLAIN_SAMPLE_EVERY
        self._is_owed |= trainer.is_due(SAMPLES) if every is None else bool(every) and step % every == 0
        writes = trainer.runtime.plugin.writes and trainer.plan.objective.output == "logits"
        if not (self._is_owed and trainer.group.is_settled and writes):
            return
        self._is_owed, (prompt, is_reply) = False, (data.held_out or data.train).sample_prompt()
        length = SAMPLE_TOKENS if config.max_tokens is None else config.max_tokens
        options = SamplingOptions(
            max_tokens=length, temperature=config.temperature, top_p=config.top_p, seed=config.seed + step
        )
        text = Completion(trainer.runtime, data.tokenizer, prompt, options, is_reply=is_reply).finish().text
        shown = data.tokenizer.decode(prompt[-SAMPLE_TOKENS:])
        trainer.run.samples.append({"step": step, "prompt": shown, "text": text})
        trainer.run.thin_history()
        trainer.monitor.sample(step, shown, text)


class ProgressReport(Callback):
    def on_step_end(self, trainer: Trainer, step: int) -> None:
        run, done = trainer.run, trainer.done
        assert run.loss is not None
        left = (run.seconds - run.setup_seconds) * max(0, 1 - done) / done
        val_loss, info = run.validations[-1]["loss"] if run.validations else None, trainer.runtime.metrics.summary()
        speed, metrics = run.tokens_per_s, trainer.metrics
        trainer.monitor.progress(Progress(step, min(done, 1), run.loss, val_loss, speed, left, info, metrics))


class GpuAdvice(Callback):
    """Says early if the GPU does no good. It judges by the fastest of the first few steps."""

    def on_train_begin(self, trainer: Trainer) -> None:
        # In a cluster, a step's time is the slowest rank's, and the network's.
        self._is_watching = is_gpu(trainer.runtime.backend) and trainer.group.ranks == 1
        self._calls_before, self._steps = trainer.runtime.backend.gpu_calls, list[tuple[int, float]]()

    def on_step_end(self, trainer: Trainer, batch: Batch, seconds: float) -> None:
        if not self._is_watching:
            return
        runtime, backend = trainer.runtime, trainer.runtime.backend
        self._steps.append((len(batch.inputs), seconds))
        if not runtime.plugin.is_forward_pass:
            self._is_watching = False
            if backend.gpu_calls == self._calls_before and not runtime.metrics.gpu_calls:
                how = "it computes for itself, and not on the host table"
                trainer.monitor.warning(f"the plugin {runtime.source.name} does not use the GPU; {how}")
        elif len(self._steps) >= (2 if seconds > SLOW_STEP_SECONDS else GPU_TRIAL_STEPS):
            self._is_watching, (tokens, seconds) = False, max(self._steps, key=lambda step: step[0] / step[1])
            on_cpu = step_seconds(runtime.sizes, tokens, measure_speed(CpuBackend(trainer.config.threads)))
            if seconds >= GPU_MARGIN * on_cpu:
                flags = "--gpu, --device or --precision" if backend.precision == "half" else "--gpu or --device"
                trainer.monitor.warning(
                    f"{backend.name} trains {tokens / seconds:,.0f} tokens/s, and the CPU should manage about "
                    f"{tokens / on_cpu:,.0f}; to move there, press Ctrl-C and give the same command without {flags}"
                )


class JsonLog(Callback):
    """It only appends, and only to a file that is new or is such a log."""

    _file: BinaryIO | None = None

    def on_train_begin(self, trainer: Trainer) -> None:
        if trainer.config.log is None:
            return
        path = Path(trainer.config.log)
        try:
            ending = _ending_of_log(path) if path.is_file() and path.stat().st_size else b"\n"
            if not ending or path.resolve() == trainer.writer.path:
                raise UzaleatError(f"{path} is no log of `train`, and is left as it is; name another --log")
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("ab", buffering=0)
            if ending != b"\n":  # a crash has cut a line off
                self._file.write(b"\n")
        except OSError as error:
            raise UzaleatError(f"cannot write --log {path}: {error.strerror}") from error

    def on_log(self, trainer: Trainer, record: dict[str, float | None]) -> None:
        try:
            if self._file:
                self._file.write(json.dumps({"run": len(trainer.plan.header.runs)} | record).encode() + b"\n")
        except OSError as error:  # the run matters more than its log
            trainer.monitor.warning(f"--log {trainer.config.log} ends before step {record['step']:,}: {error.strerror}")
            self.on_train_end()

    def on_train_end(self) -> None:
        if file := self._file:
            self._file = None
            file.close()


def _ending_of_log(path: Path) -> bytes:
    """Its last byte; nothing if it is no log."""
    with path.open("rb") as file:
        is_log = (line := file.readline(2**12)).startswith(LOG_OPENING) and b'"grad_norm": ' in line
        file.seek(-1, os.SEEK_END)
        return file.read(1) * is_log
