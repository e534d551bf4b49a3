"""Notices when the validation loss turns upward, and keeps the weights from before that.

Nobody knows that weights were the best until later ones are worse. So each new best is written as a draft, which the
run's checkpoints carry along, and which becomes NAME.best.uleat if the loss rises. No copy is held in memory.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from uzaleat.checkpoint import Checkpoint, CheckpointWriter, Content
from uzaleat.errors import UzaleatError
from uzaleat.monitor import Monitor
from uzaleat.plugins.live import LiveModel
from uzaleat.training.facts import Best
from uzaleat.training.foreign import ForeignModel
from uzaleat.training.stored import StoredModel

RISE = 0.01  # of the lowest loss; less is noise
CARRIED = "best"  # the tensor that holds the draft


def best_path(path: Path) -> Path:
    return path.with_name(f"{path.name.removesuffix('.uleat')}.best.uleat")


class BestWeights:
    def __init__(self, stored: StoredModel, model: LiveModel, writer: CheckpointWriter, monitor: Monitor) -> None:
        self._stored, self._model, self._writer, self._monitor = stored, model, writer, monitor
        self._path, self._draft = best_path(writer.shown), writer.drafts / "best"
        self._held_out = f"{stored.runs[-1].fingerprint} {stored.runs[-1].holdout_fingerprint}"
        self._told = False
        earlier, stored.best = stored.best, None
        if earlier and earlier.held_out == self._held_out:
            with suppress(UzaleatError):  # without those weights, the search starts again
                stored.best = self._from_own_file(earlier) if earlier.kept else self._from_checkpoint(earlier)
        if not stored.step and self._path.exists():
            monitor.warning(f"{self._path} is left from an earlier model, and this run may replace it")

    def _from_own_file(self, earlier: Best) -> Best | None:
        """A run that was killed may have put better weights there than its checkpoint knows of."""
        other = StoredModel.read(Checkpoint(self._path))
        best = other.best
        suits = best and (best.held_out, best.step) == (self._held_out, other.step) and best.loss <= earlier.loss
        return best if suits else None

    def _from_checkpoint(self, earlier: Best) -> Best:
        with self._writer.drafting(self._draft) as draft:
            draft.writelines(piece.data for piece in Checkpoint(self._writer.path).pieces(CARRIED, "uint8"))
        return earlier

    def carried(self) -> dict[str, Content]:
        """What a checkpoint must hold for the search to go on after it."""
        needed = self._stored.best and not self._stored.runs[-1].finished and self._draft.exists()
        return {CARRIED: Content.of_file(self._draft)} if needed else {}

    def consider(self, loss: float) -> None:
        """`loss` is that of the present weights."""
        stored, best = self._stored, self._stored.best
        if best is None or loss < best.loss:
            stored.best, self._told = Best(stored.step, loss, self._held_out, bool(best and best.kept)), False
            if not stored.runs[-1].finished:
                self._write(stored.best)
        elif loss > best.loss + RISE * abs(best.loss) and not self._told:
            self._told = True
            if not best.kept and self._draft.exists():
                self._install(best)
            self._monitor.warning(
                f"the validation loss has turned upward, from {best.loss:.3f} at step {best.step:,} to {loss:.3f}, so "
                "the model may be learning its data by heart; more data or a shorter run would help"
                + f". The best weights are kept in {self._path}"
                * bool(stored.best and stored.best.kept)
            )

    def conclude(self) -> None:
        """Once the finished run is saved."""
        if not (best := self._stored.best) or not best.kept:
            return
        if best.step < self._stored.step:
            self._monitor.note(
                f"{self._path} has the best weights, from step {best.step:,}, with a validation loss of "
                f"{best.loss:.3f}. Name it with --model to use them."
            )
            return
        with suppress(UzaleatError, OSError), CheckpointWriter(self._path):
            self._path.unlink()
            self._monitor.note(f"The last weights are the best after all, so {self._path} is removed.")

    def _write(self, best: Best) -> None:
        if isinstance(self._stored, ForeignModel):  # only its plugin knows its sizes
            return
        *earlier, run = self._stored.runs
        runs = [*earlier, replace(run, finished=True)] if run.step else earlier
        with self._giving_way():
            replace(self._stored, runs=runs, best=replace(best, kept=True)).draft(
                self._writer, self._model, self._draft
            )
            if best.kept:
                self._install(best)

    def _install(self, best: Best) -> None:
        with self._giving_way(), CheckpointWriter(self._path) as writer:
            with suppress(OSError):
                shutil.copymode(self._writer.path, self._draft)  # a private model's weights stay private
            writer.install(self._draft)
            self._stored.best = replace(best, kept=True)

    @contextmanager
    def _giving_way(self) -> Iterator[None]:
        """The run matters more than this file."""
        try:
            yield
        except UzaleatError as error:
            self._draft.unlink(missing_ok=True)
            self._stored.best = self._stored.best and replace(self._stored.best, kept=False)
            self._monitor.warning(f"the best weights so far are not kept: {error}")
