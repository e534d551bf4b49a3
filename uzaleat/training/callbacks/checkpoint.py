"""Saves a run so that no earlier model is lost, and so that the disk has room for the next save."""

import shutil
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from uzaleat.errors import UzaleatError
from uzaleat.legacy.model_file import ForeignModel
from uzaleat.modelfile import CheckpointWriter
from uzaleat.modelfile.header import BEST
from uzaleat.modelfile.siblings import earlier_path, keep, last_path, original_path
from uzaleat.modelfile.weights import content_of
from uzaleat.monitor import Monitor
from uzaleat.training.callbacks.best import BestWeights
from uzaleat.training.plan.setup import Prepared
from uzaleat.training.repeating import with_flag

HISTORY_BYTES = 2**18  # that a run may add to the header


class Saver:
    def __init__(self, prepared: Prepared, best: BestWeights, writer: CheckpointWriter, monitor: Monitor) -> None:
        self._stored, self._model, self._run = prepared.stored, prepared.model, prepared.stored.runs[-1]
        self._best, self._writer, self._monitor = best, writer, monitor
        self._keeps_earlier = prepared.keeps_earlier
        self._size = 0  # of a checkpoint, once it is known
        self.is_plugins = "model_save" in self._model.hooks.own

    def reserve(self) -> None:
        """Takes the disk's room for the next checkpoint, or says at once that there is none."""
        writer, engine = self._writer, self._model.engine
        if not self._size:
            whole = self._stored.size(writer, self._model) + HISTORY_BYTES
            state = sum(content_of(buffer).size for buffer in engine.optimizer_state().values()) if engine else 0
            best = (whole - state) * self._best.are_sought
            self._size = whole * (1 + self.is_plugins) + best  # what a plugin writes is then copied into the file
            writer.reserve(self._size + best * (not self._best.file))  # the best weights have a draft of their own
        writer.reserve(self._size)

    def save(self) -> None:
        stored, writer = self._stored, self._writer
        writer.reserve(0)
        kept = None
        if self._keeps_earlier and writer.path.exists() and writer.path.stat().st_size:
            kept = writer.sibling(
                (original_path if isinstance(stored, ForeignModel) else earlier_path)(writer.path).name
            )
            self._run.flags = with_flag(self._run.flags, "--continue-from", [str(kept)])
        if isinstance(stored, ForeignModel):
            has_weights = stored.write(writer, self._model, self._keeps_earlier)
        else:
            self._write(kept)
            has_weights = bool(self._model.engine or stored.plugin_files)
        if not has_weights:
            self._monitor.warning(f"model_save of {self._model.source.name} wrote nothing, so no weights are saved")
        if kept and kept.exists():
            self._monitor.note(f"{writer.shown} as it was is kept as {kept}.")
        self._keeps_earlier = bool(kept and not kept.exists())

    def _write(self, kept: Path | None) -> None:
        stored, writer, run, best = self._stored, self._writer, self._run, self._best.file
        ends_on_best = bool(best and run.finished and run.chosen)
        if best and ends_on_best:
            last = replace(stored.forked(), runs=[*stored.runs[:-1], replace(run, best=None)])
            last.draft(writer, self._model, "last")
            writer.write_draft("model", stored.with_weights_of(best).facts(), best.contents())
        else:
            stored.draft(writer, self._model, "model", {BEST: best.as_tensor()} if best and not run.finished else {})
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
