import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import uzaleat
from uzaleat.modelfile import Checkpoint, CheckpointWriter


@pytest.mark.parametrize("arch", ["gpt", "gpt2"])
def test_a_run_stopped_twice_ends_on_the_same_bits(train, stop, weight_bits, arch):
    options = {"arch": arch, "steps": 20, "settings": {"dropout": 0.1}, "weight_decay": 0.1}
    straight = train(model="straight.uleat", **options)
    assert stop(1, [signal.SIGINT], **options).signal == signal.SIGINT
    assert stop(13, [signal.SIGTERM], **options).signal == signal.SIGTERM
    resumed = train(**options)
    assert weight_bits() == weight_bits("straight.uleat")
    assert (resumed.tokens, resumed.loss, resumed.val_loss) == (straight.tokens, straight.loss, straight.val_loss)


def test_a_run_stopped_at_an_epochs_end_ends_on_the_same_bits(train, stop, runs, weight_bits):
    options = {"epochs": 2, "batch": 16, "shuffle_buffer": 50}
    train(model="straight.uleat", **options)
    stop(lambda progress: progress.done >= 0.5, **options)
    assert runs()[0]["epochs"] == 1
    train(**options)
    assert weight_bits() == weight_bits("straight.uleat")


def test_resuming_needs_only_the_data(train, stop, notes, heard, weight_bits):
    options = {"steps": 9, "lr": 0.01, "seed": 5}
    train(model="straight.uleat", **options)
    stop(4, **options)
    uzaleat.train(notes, monitor=heard, threads=2, sample_every=2)
    assert "Resuming model.uleat after step 4" in heard.notes
    assert weight_bits() == weight_bits("straight.uleat")


def test_a_second_interrupt_leaves_at_once_and_the_earlier_file_stays(here, stop):
    stop(2)
    before = Path("model.uleat").read_bytes()
    stop(4, [signal.SIGINT, signal.SIGINT])
    assert Path("model.uleat").read_bytes() == before
    assert [path.name for path in here.iterdir()] == ["model.uleat"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_run_that_died_goes_on_from_its_last_periodic_save(train, stop, runs, weight_bits):
    train(model="straight.uleat")
    stop(4, [signal.SIGINT, signal.SIGINT], save_every="0.000001s")
    assert runs()[0]["step"] == 3
    train()
    assert weight_bits() == weight_bits("straight.uleat")


def test_a_finished_run_is_followed_by_a_new_one_from_its_weights(train, runs, heard):
    first = train(steps=40)
    train(monitor=heard)
    assert "has finished its training, so a new run goes on from its weights" in heard.notes
    assert heard.steps[0].loss == pytest.approx(first.loss, abs=0.5)
    assert [(run["step"], run["finished"]) for run in runs()] == [(40, True), (5, True)]
    assert uzaleat.load().info()["step"] == 45


def test_a_file_with_no_runs_is_trained_from_its_weights(train, trained, runs, heard):
    with CheckpointWriter(Path("model.uleat")) as writer:
        writer.write(Checkpoint(trained).facts | {"runs": []}, load_file(trained))
    train(monitor=heard)
    assert "holds no run to resume, so a new run goes on from its weights" in heard.notes
    assert heard.steps[0].loss == pytest.approx(uzaleat.load(trained).info()["runs"][0]["loss"], abs=0.5)
    assert [run["step"] for run in runs()] == [5]


def test_a_terminal_that_hangs_up_twice_still_saves(stop, runs):
    usual = signal.signal(signal.SIGHUP, signal.default_int_handler)
    try:
        assert stop(2, [signal.SIGHUP, signal.SIGHUP]).saved
    finally:
        signal.signal(signal.SIGHUP, usual)
    assert runs()[0]["step"] == 2


def test_a_new_rate_is_applied_and_announced(train, stop, heard, weight_bits):
    train(model="straight.uleat", lr=0.01)
    stop(2, lr=0.01)
    assert "--lr 0.02" in train(lr=0.02, monitor=heard).command
    assert "--lr changes from 0.01 to 0.02" in heard.notes
    assert weight_bits() != weight_bits("straight.uleat")


@pytest.mark.parametrize("asked", [8, 3], ids=["longer", "as taken"])
def test_a_new_length_counts_from_the_start_of_the_run(train, stop, runs, heard, asked):
    stop(3)
    assert train(steps=asked, monitor=heard).steps == asked
    assert f"from --steps 5 to --steps {asked}" in heard.notes
    assert [run["finished"] for run in runs()] == [True]


def test_other_data_starts_a_new_run(train, stop, other_notes, runs, heard):
    stop(3)
    train(other_notes, model="model.uleat", monitor=heard)
    assert "on other data, so a new run" in heard.notes
    assert [run["step"] for run in runs()] == [3, 5]


@pytest.mark.parametrize("name", ["batch", "seed", "shuffle_buffer"])
def test_another_order_of_the_data_starts_a_new_run(train, stop, runs, heard, name):
    stop(3)
    train(monitor=heard, **{name: 7})
    assert f"was being trained with --{name.replace('_', '-')}" in heard.notes
    assert [run["step"] for run in runs()] == [3, 5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hidden": 64}, "--hidden is 64, but model.uleat has 32"),
        ({"context": 16}, "--context is 16, but model.uleat has 32"),
        ({"vocab": 400}, "--vocab is 400, but model.uleat has 300"),
        ({"arch": "gpt2"}, "--arch is gpt2, but model.uleat holds a gpt"),
        ({"settings": {"heads": 2}}, "--set gives heads=2, but model.uleat has heads=1"),
    ],
)
def test_a_contradicting_flag_is_refused(train, stop, options, message):
    stop(2)
    before = Path("model.uleat").read_bytes()
    with pytest.raises(uzaleat.UzaleatError, match=f"{message}.*new --model"):
        train(**options)
    assert Path("model.uleat").read_bytes() == before


def test_training_works_off_the_main_thread_where_there_are_no_signals(train):
    with ThreadPoolExecutor() as pool:
        assert pool.submit(train).result().steps == 5


@pytest.mark.parametrize(("unit", "amount"), [("time", "0.001s"), ("steps", 2), ("epochs", 1e-4)])
def test_a_length_that_is_already_past_is_refused_and_the_optimiser_keeps_its_state(train, stop, unit, amount):
    stop(3)
    before = Path("model.uleat").read_bytes()
    with pytest.raises(uzaleat.UzaleatError, match=rf"counts from the run's start.*give --{unit} \d"):
        train(**{unit: amount})
    assert Path("model.uleat").read_bytes() == before
