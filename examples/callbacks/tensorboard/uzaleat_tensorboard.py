"""Writes each step's numbers to the folder LOGDIR/MODEL, for `tensorboard --logdir LOGDIR`."""

from pathlib import Path

from tensorboard.summary import Writer

from uzaleat import Callback, Trainer


class TensorBoard(Callback):
    logdir: str = "runs"

    def on_train_begin(self, trainer: Trainer) -> None:
        self.writer = Writer(str(Path(self.logdir, trainer.model_path.stem)))

    def on_log(self, record: dict[str, float | None]) -> None:
        for name, value in record.items():
            if name != "step" and value is not None:
                self.writer.add_scalar(name, value, record["step"])

    def on_train_end(self) -> None:
        self.writer.close()
