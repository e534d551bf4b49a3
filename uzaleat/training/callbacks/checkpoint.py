"""Saves a run so that no earlier model is lost, and so that the disk has room for the next save."""

import math
import shutil
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
from msgspec import convert

from uzaleat.batch import Batch
from uzaleat.errors import UzaleatError
from uzaleat.legacy.model_file import ForeignHeader
from uzaleat.modelfile import CheckpointWriter, Content
from uzaleat.modelfile.header import BEST, take_base
from uzaleat.modelfile.run import STATE, Position
from uzaleat.modelfile.siblings import earlier_path, last_path, original_path
from uzaleat.modelfile.slots import Slots
from uzaleat.options import seconds_of
from uzaleat.plugins.engine_runtime import EngineRuntime
from uzaleat.system.files import keep
from uzaleat.training.callbacks import Callback
from uzaleat.training.callbacks.progress import LOSS_POINTS
from uzaleat.training.callbacks.validation import BestWeights
from uzaleat.training.loop import Trainer

HISTORY_BYTES = 2**18  # that a run may add to the header
METRIC_BYTES = 20  # that a metric adds to each point of the loss curve, besides its name
TRIAL_SECONDS = 5  # after which a plugin that saves itself does so once, to show how much room it needs


def _bytes_of(tensors: Mapping[str, Content], prefix: str = "") -> int:
    return sum(content.size for name, content in tensors.items() if name.startswith(prefix))


class Checkpoints(Callback):
    def __init__(self, trainer: Trainer, best: BestWeights) -> None:
        self._header, self._runtime, self._run = trainer.plan.header, trainer.runtime, trainer.run
        self._best, self._writer, self._monitor = best, trainer.writer, trainer.monitor
        self._keeps_earlier = trainer.plan.keeps_earlier
        self._every = seconds_of(trainer.config.save_every, "save_every")
        self._saves_itself = "model_save" in trainer.runtime.plugin
        self._size = 0  # of a checkpoint, once it is known
        self._slot_size = 0  # of what that has besides a frozen base
        self._slots, self._is_ending = Slots(trainer.writer), False
        self._objective, self._callbacks_state = trainer.plan.objective, trainer.state
        self._batch: Batch | None = None  # of the last step

    def on_train_begin(self, trainer: Trainer) -> None:
        self._run.setup_seconds += trainer.tick()
        self._start_period()

    def on_step_end(self, trainer: Trainer, batch: Batch) -> None:
        self._batch = batch
        if not trainer.is_over and self._run.seconds - self._saved_at >= self._every and trainer.group.is_settled:
            self._checkpoint(trainer)
            self._start_period()
        elif not trainer.is_over and self._run.seconds >= self._reserve_at:
            self._reserve()

    def on_last_step(self, trainer: Trainer) -> None:
        self._is_ending = True
        trainer.is_saved = self._checkpoint(trainer)

    def _start_period(self) -> None:
        self._saved_at, self._reserve_at = self._run.seconds, self._run.seconds + TRIAL_SECONDS
        if not self._saves_itself:
            self._reserve()

    def _reserve(self) -> None:
        """Takes the disk's room for the next checkpoint, or says at once that there is none."""
        writer, self._reserve_at = self._writer, math.inf
        if not self._size:
            with self._header.tensors(writer, self._runtime) as tensors:  # a plugin that saves itself does so to tell
                rest, base = len(writer.header(self._header.facts(), tensors)), take_base(self._runtime, tensors)
            names = self._runtime.engine.trace.metric_names if isinstance(self._runtime, EngineRuntime) else []
            rest += HISTORY_BYTES + LOSS_POINTS * sum(len(ascii(name)) + METRIC_BYTES for name in names)
            rest, frozen = rest + _bytes_of(tensors | self._state()), _bytes_of(base)
            best = (rest - _bytes_of(tensors, "optimizer.")) * self._best.are_sought
            self._slot_size = rest * (1 + self._saves_itself) + best  # a plugin's files are copied in
            # A file with a base has a second slot; or at the end, the best weights and the last each have a file.
            self._size = self._slot_size + (frozen and frozen + max(self._slot_size, frozen * self._best.are_sought))
            writer.reserve(self._size + best * (not self._best.file))  # the best weights have a draft of their own
        writer.reserve(self._size)

    def _state(self) -> dict[str, Content]:
        states = {} if self._run.finished else {"objective.": self._objective.state, STATE: self._callbacks_state}
        return {owner + name: Content.of(array) for owner, state in states.items() for name, array in state.items()}

    def _checkpoint(self, trainer: Trainer) -> bool:
        """Returns whether it saved. Weights that have blown up never take the place of a sound checkpoint."""
        run, runtime, vocab, updated = self._run, self._runtime, self._header.sizes.vocab, None
        # A step's loss is from before its update, which can leave weights that are finite and yet overflow in use.
        if self._batch and runtime.can_score:
            losses = self._objective.score(runtime, self._batch)
            if not math.isfinite(updated := float(losses.sum(dtype=np.float64)) / max(len(losses), 1)):
                raise trainer.diverged()
        if not run.finished and (run.has_diverged(vocab) or run.has_diverged(vocab, updated)):
            advice = f"use a lower --lr than {run.config.lr:g}"
            self._monitor.warning(f"the loss has blown up, so step {run.step:,} is not saved; {advice}")
            return False
        trainer.tick()
        run.position = convert(trainer.batches.position, Position)
        if isinstance(runtime, EngineRuntime):
            run.updates, run.loss_scale = runtime.engine.step, runtime.engine.loss_scale
        run.thin_history()
        self._save()
        trainer.notify("on_save", path=self._writer.shown)
        return True

    def _save(self) -> None:
        header, writer = self._header, self._writer
        writer.reserve(0)
        kept = None
        if self._keeps_earlier and writer.path.exists() and writer.path.stat().st_size:
            kept = writer.sibling(
                (original_path if isinstance(header, ForeignHeader) else earlier_path)(writer.path).name
            )
            self._run.config = self._run.config.changed(continue_from=str(kept))
        if isinstance(header, ForeignHeader):
            has_weights = header.write(writer, self._runtime, self._keeps_earlier)
        else:
            self._write(kept)
            has_weights = bool(self._runtime.plugin.is_forward_pass or header.plugin_files)
        if not has_weights:
            self._monitor.warning(f"model_save of {self._runtime.source.name} wrote nothing, so no weights are saved")
        if kept and kept.exists():
            self._monitor.note(f"{writer.shown} as it was is kept as {kept}.")
        self._keeps_earlier = bool(kept and not kept.exists())

    def _write(self, kept: Path | None) -> None:
        header, writer, run, best = self._header, self._writer, self._run, self._best.file
        ends_on_best = bool(best and run.finished and run.chosen)
        if best and ends_on_best:
            header.forked().with_last_run(best=None).draft(writer, self._runtime, "last")
        with header.tensors(writer, self._runtime) as tensors:
            base, facts = take_base(self._runtime, tensors), header.facts()
            tensors |= self._state()
            if best and ends_on_best:
                facts, tensors = header.with_weights_of(best).facts(), best.contents()
            elif best and not run.finished:
                tensors[BEST] = best.as_tensor()
            if not base or run.finished or (self._is_ending and not self._slots):
                writer.write_draft("model", facts, base | tensors)
            elif self._slots.update(facts, tensors):
                return
            else:
                self._slots.draft("model", facts, tensors, base, self._slot_size)
        with writer.saving():
            if kept:
                keep(writer.path, kept)
                with suppress(FileNotFoundError):
                    last_path(writer.path).rename(last_path(kept))
        if ends_on_best:
            self._install_last()
        writer.install(writer.drafts / "model")

    def _install_last(self) -> None:
        writer, best = self._writer, self._run.chosen
        assert best
        last, draft = writer.sibling(last_path(writer.path).name), writer.drafts / "last"
        with ExitStack() as stack, writer.saving():
            try:
                other = stack.enter_context(CheckpointWriter(last))
            except UzaleatError:  # another run has that name, or the file is read-only
                other = stack.enter_context(CheckpointWriter(last := earlier_path(last)))
            if last.exists():  # its own model was deleted or renamed
                keep(other.path, earlier_path(other.path))
            with suppress(OSError):
                shutil.copymode(writer.path, draft)  # a private model's weights stay private
            other.install(draft)
        which = f"those of step {best.step:,}" if best.step else "those that this run began with"
        self._monitor.note(
            f"{writer.shown} gets the best weights, which are {which}. The weights of its last step are in {last}."
        )
