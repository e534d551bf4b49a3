"""Tests of the installed pack."""

from pathlib import Path

import numpy as np
import uzaleat

NAME = "{{ pack.entry }}"
SMALL = {"hidden": 32, "layers": 1, "context": 32, "vocab": 300}


def test_it_conforms() -> None:
    assert [finding for finding in uzaleat.check(NAME).findings if finding.ok is False] == []


def test_a_step_moves_all_values_of_a_weight_equally_far(tmp_path: Path) -> None:
    weights = []

    class Watch(uzaleat.Callback):
        def on_step_end(self, trainer: uzaleat.Trainer) -> None:
            weights.append(trainer.weights()["embed"])

    (data := tmp_path / "counting.txt").write_text("one two three four five " * 200)
    uzaleat.train(data, model=tmp_path / "m.uleat", optimizer=NAME, callback=Watch(), steps=3, weight_decay=0, **SMALL)
    moves = np.abs(weights[2] - weights[1])
    assert moves.any()
    assert np.allclose(moves[moves > 0], moves.max(), rtol=1e-3)
