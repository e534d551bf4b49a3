"""Watches the largest value among the weights, whose growth often comes before a loss blows up."""

import sys

import numpy as np
from uzaleat import Callback, Trainer


class LargestWeight(Callback):
    every: int = 100  # steps between two looks, each of which copies the weights

    def __post_init__(self) -> None:
        if self.every < 1:
            raise ValueError("every must be at least 1")

    def on_step_end(self, trainer: Trainer, step: int) -> None:
        if step > 1 and step % self.every and trainer.done < 1:
            return
        peaks = {name: float(np.abs(values).max()) for name, values in trainer.weights().items()}
        if peaks:  # a plugin may keep its weights to itself
            name = max(peaks, key=peaks.__getitem__)
            trainer.log(largest_weight=peaks[name])
            line = f"At step {step}, the largest weight is {peaks[name]:.4f}, in {name}."
            print(line, file=sys.stderr)  # standard output is for the result, which may be --json
