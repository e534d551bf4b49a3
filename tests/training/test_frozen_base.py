"""A LoRA's frozen base: streamed from the disk, and left out of checkpoints."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import uzaleat
from uzaleat.modelfile import Checkpoint
from uzaleat.modelfile.filling import with_mean_rows
from uzaleat.modelfile.header import Header
from uzaleat.training.callbacks import Callback

MODEL, EACH_STEP = Path("model.uleat"), "0.000001s"


@pytest.fixture(scope="module")
def base(tmp_path_factory, notes):
    folder = tmp_path_factory.mktemp("base")
    sizes = {"hidden": 256, "layers": 1, "context": 32, "vocab": 300}
    uzaleat.train(notes, model=folder / "fp32.uleat", arch="llama", batch=2, steps=3, sample_every=0, **sizes)
    uzaleat.import_model(folder / "fp32.uleat", model=folder / "base.uleat", quantize="q4_k_m")
    return folder / "base.uleat"


@pytest.fixture
def tune(here, base, other_notes):
    def tune(data=other_notes, **options):
        usual = {"from_": base, "lora": 2, "steps": 6, "batch": 2, "threads": 1, "sample_every": 0, "precision": "fp32"}
        return uzaleat.train(data, **usual | options)

    return tune


class Each(Callback):
    def __init__(self, act):
        self._act = act

    def on_save(self, step):
        self._act(step)


def weights_in(path):
    file = Checkpoint(Path(path))
    names = sorted(name for name in file.contents() if name.startswith("weights."))
    return {name: b"".join(map(bytes, file.contents()[name].pieces)) for name in names}


def step_of(path):
    return Header.read(Checkpoint(Path(path))).step


def copies(tune, **options):
    """Of the file after each step, which is what a kill would have left."""
    tune(save_every=EACH_STEP, callback=[Each(lambda step: shutil.copy(MODEL, f"{step}.uleat"))], **options)


def test_streaming_changes_no_weight_and_is_told(tune, short_of_memory, heard, base):
    tune(model="resident.uleat", monitor=heard)
    assert "streams" not in heard.notes
    short_of_memory()
    tune(monitor=heard, sample_every=None)
    assert "of frozen weights from the disk" in heard.notes and not heard.samples
    assert weights_in(MODEL) == weights_in("resident.uleat")
    assert weights_in(base).items() < weights_in(MODEL).items()
    assert {path.name for path in Path().iterdir()} == {"model.uleat", "resident.uleat"}


@pytest.mark.full
def test_a_dry_run_tells_the_disks_share(here, base, other_notes, short_of_memory):
    assert not uzaleat.forecast(other_notes, from_=base, lora=2, steps=9).disk_seconds
    short_of_memory()
    result = uzaleat.forecast(other_notes, from_=base, lora=2, steps=9, model="new/model.uleat")
    codes = sum(len(data) for name, data in weights_in(base).items() if name.endswith((":codes", ":scales")))
    assert result.streamed_mb == codes / 2**20 and result.disk_seconds > 0
    assert not any(Path().iterdir())


@pytest.mark.parametrize("streams", [False, True])
def test_any_checkpoint_alone_resumes_to_the_same_bits(tune, short_of_memory, streams, heard):
    if streams:
        short_of_memory()
    copies(tune)
    for step in (1, 2, 3):
        assert step_of(f"{step}.uleat") == step
        tune(model=f"{step}.uleat", from_=None, save_every=EACH_STEP, monitor=heard)
        assert f"after step {step}" in heard.notes
        assert weights_in(f"{step}.uleat") == weights_in(MODEL)
    assert not any(name.startswith("checkpoint.") for name in Checkpoint(MODEL)._entries)


def test_a_checkpoint_writes_only_what_learns(tune, base):
    seen = []
    tune(save_every=EACH_STEP, callback=[Each(lambda step: seen.append((MODEL.stat().st_ino, MODEL.read_bytes())))])
    assert len({inode for inode, _ in seen[:-1]}) == 1
    before, after = (np.frombuffer(data, np.uint8) for _, data in seen[2:4])
    assert 0 < (before != after).sum() < base.stat().st_size / 4
    assert (before != after).argmax() > 0.9 * base.stat().st_size


def test_a_checkpoint_that_is_torn_anywhere_gives_way_to_the_one_before(tune):
    copies(tune)
    before, after = (np.fromfile(f"{step}.uleat", np.uint8) for step in (3, 4))
    changed, expected = np.flatnonzero(before != after), weights_in("3.uleat")
    for cut in [changed[1], changed[-1], *np.random.default_rng(0).choice(changed[1:], 6)]:
        for torn in (np.r_[after[:cut], before[cut:]], np.r_[before[:cut], after[cut:]]):  # a disk keeps no order
            torn.tofile("torn.uleat")
            assert step_of("torn.uleat") == 3 and weights_in("torn.uleat") == expected
    after[changed[0]] ^= 1
    after[np.flatnonzero(np.fromfile("2.uleat", np.uint8) != before)[0]] ^= 1
    after.tofile("torn.uleat")
    with pytest.raises(uzaleat.UzaleatError, match="neither of its checkpoints is whole"):
        uzaleat.load("torn.uleat")


def test_a_reader_a_hard_link_and_a_deletion_are_respected(tune, other_notes):
    kept = {}

    def meddle(step):
        assert step_of(MODEL) == step
        if step == 1:
            shutil.copy(MODEL, "first.uleat")
            kept["reader"] = uzaleat.load(threads=1)
        elif step == 3:
            os.link(MODEL, "link.uleat")
        elif step == 5:
            MODEL.unlink()

    tune(steps=8, save_every=EACH_STEP, callback=[Each(meddle)])
    assert kept["reader"].evaluate(other_notes) == uzaleat.load("first.uleat", threads=1).evaluate(other_notes)
    assert (step_of("link.uleat"), step_of(MODEL)) == (3, 8)


def test_the_best_weights_have_no_base_of_their_own_until_the_end(tune, overfit, base):
    Path("short.txt").write_text(Path("short.txt").read_text()[:300])
    options = overfit | {"steps": 40, "lr": 0.01, "lora": 8, "batch": 8}
    copies(tune, **options)
    best = Header.read(Checkpoint(MODEL)).runs[-1].chosen
    assert best and best.step < 39
    assert Checkpoint(Path("39.uleat")).nested("best").as_tensor().size < base.stat().st_size / 2
    losses = [uzaleat.load(path).evaluate("held.txt").loss for path in (MODEL, f"{best.step}.uleat", "39.uleat")]
    assert losses[0] == losses[1] == losses[2]
    tune(model="39.uleat", from_=None, **options)
    assert weights_in("39.uleat") == weights_in(MODEL) != weights_in("model.last.uleat") == weights_in("39.last.uleat")


def test_new_tokens_leave_the_rows_of_a_quantized_embedding_as_they_are(base):
    old = Header.read(file := Checkpoint(base))
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        stored = old.weights_in(file).stored(name).matrix
        grown = with_mean_rows(stored, 330)
        assert grown.layout.form == stored.layout.form
        np.testing.assert_array_equal(grown[:300], stored[:])
        mean = stored[:].mean(0)
        assert abs(grown[300:] - mean).max() < abs(mean).max() / 7
