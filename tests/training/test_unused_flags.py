"""A flag of `train` takes effect, or is refused."""

import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from pyarrow import Table
from pyarrow.parquet import write_table

import uzaleat
from tests.models.roster import BUILT_IN, EXAMPLES
from tests.native.building import library_of
from uzaleat import UzaleatError
from uzaleat.backends.cpu import CpuBackend
from uzaleat.options import ModelOptions
from uzaleat.plugins.engine_runtime import open_runtime
from uzaleat.plugins.sizes import Sizes
from uzaleat.plugins.source import PluginSource
from uzaleat.training.plan.unused_flags import PLUGIN_SIZES, uses_size

TEMPLATES = EXAMPLES.parent / "template/models"
RESERVOIR = EXAMPLES / "gutr/reservoir.gutr"
BIGRAM = 'fn forward(tokens) { return embedding(param("table", [V, V]), tokens); }  // no H, no L'
COUNTER = """
def model_init(vocab_size): pass
def model_train_step(): return 1.0
def model_generate(): return 0
def model_save(path): open(path, "w").write("none")
def model_load(): pass
"""


def used_sizes(settings=None, **choice):
    source = PluginSource.chosen_by(ModelOptions(**choice))
    with open_runtime(replace(source, pack=None), CpuBackend(1), print) as model:
        model.start(Sizes(32, 2, 300, 16), settings or {}, seed=0)
        return {name for name in PLUGIN_SIZES if uses_size(model, name, settings or {})}


@pytest.mark.full
@pytest.mark.parametrize("arch", BUILT_IN)
def test_a_built_in_model_uses_its_width_and_depth_alone(arch):
    assert used_sizes(arch=arch) == {"hidden", "layers"}


@pytest.mark.parametrize(
    ("path", "sizes"),
    [
        (EXAMPLES / "gutr/experts.gutr", "hidden layers num_experts"),
        (EXAMPLES / "gutr/factored.gutr", "hidden layers tt_rank proj_rank"),
        (EXAMPLES / "gutr/hybrid.gutr", "hidden layers window_size"),
        (RESERVOIR, "hidden update_interval layers"),
        (TEMPLATES / "forward.py", "hidden layers"),
        (TEMPLATES / "five_functions.py", "hidden"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_plugin_uses_the_sizes_that_it_reads(path, sizes):
    assert used_sizes(plugin=path) == set(sizes.split())


@pytest.mark.full
def test_a_library_uses_the_sizes_of_its_forward_pass_or_those_that_it_is_handed():
    assert used_sizes(model_so=library_of(EXAMPLES / "plugins/experts/experts.cpp")) == {
        *("hidden", "layers", "num_experts")
    }
    assert used_sizes(model_so=library_of("bigram.cpp")) == set(PLUGIN_SIZES) - {"proj_rank"}


@pytest.mark.parametrize(
    ("declaration", "settings", "is_used"),
    [
        ('param("t", [V, V], std = 1.0 / tt_rank)', {}, True),
        ('param("t", [V, V], init = zeros([V, V]) + tt_rank)', {}, True),
        ('param("t", [V, V]) * setting("gain", tt_rank)', {}, True),
        ('param("t", [V, V]) * setting("gain", tt_rank)', {"gain": 3}, False),
    ],
)
def test_a_size_counts_by_its_effect(here, declaration, settings, is_used):
    Path("own.gutr").write_text(f"fn forward(tokens) {{ return embedding({declaration}, tokens); }}")
    assert used_sizes(settings, plugin="own.gutr") == ({"tt_rank"} if is_used else set())


@pytest.fixture
def plugins(here):
    Path("bigram.gutr").write_text(BIGRAM)
    Path("counter.py").write_text(COUNTER)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"num_experts": 6}, "--num-experts would do nothing, since gpt does not use that size; leave it out"),
        ({"arch": "modernbert", "window_size": 8}, "--window-size .* modernbert does not use"),
        ({"plugin": "bigram.gutr", "layers": None}, "--hidden .* bigram does not use"),
        ({"plugin": "counter.py", "hidden": None}, r"--layers .* counter\.py does not use"),
        ({"plugin": "counter.py", "lr": 0.1}, "--lr .* takes no learning_rate"),
        ({"plugin": "counter.py", "holdout": "bigram.gutr"}, "--holdout .* neither model_score nor"),
        ({"plugin": "counter.py", "weight_decay": 0.1}, "--weight-decay .* has its own"),
        ({"plugin": RESERVOIR, "weight_decay": 0.1}, "--weight-decay .* has its own"),
        ({"text_key": "body"}, "--text-key .* plain text, which has no columns"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_flag_that_would_do_nothing_is_refused(train, plugins, options, words):
    with pytest.raises(UzaleatError, match=words):
        train(**options)
    assert not Path("model.uleat").exists()


def test_a_vocabulary_that_the_tokenizer_file_keeps_smaller_is_refused(train):
    train(tokenizer="words.json")
    with pytest.raises(UzaleatError, match=r"--vocab would do nothing, since words\.json has 300 tokens"):
        train(vocab=400, tokenizer="words.json", model="other.uleat")


def test_a_vocabulary_that_the_data_cannot_fill_is_told_of_and_its_command_runs_twice(train, heard):
    for name in ("model.uleat", "other.uleat"):
        train(vocab=5000, tokenizer="words.json", model=name, monitor=heard)
    filled = uzaleat.load().info()["sizes"]["vocab"]
    assert heard.notes.count(f"fills only {filled:,} tokens of --vocab 5000") == 2


@pytest.mark.full
@pytest.mark.parametrize(
    "options",
    [{"plugin": "bigram.gutr"}, {"plugin": RESERVOIR}, {"vocab": 5000, "tokenizer": "words.json"}],
    ids=["unused sizes", "own rule", "unfilled vocabulary"],
)
def test_the_printed_command_is_accepted(train, plugins, script, weight_bits, options):
    script(*shlex.split(train(steps=2, **options).command)[1:], "--model", "again.uleat")
    assert weight_bits("again.uleat") == weight_bits()


def test_a_command_that_spells_out_every_choice_is_accepted_with_a_note(train, heard):
    train(num_experts=4, lr=0.006, seed=0, monitor=heard)
    assert "--num-experts does nothing, since gpt does not use that size" in heard.notes


def test_a_command_of_the_cpp_program_is_accepted_with_a_note_but_no_unknown_setting(here, notes, heard):
    np.ones((258, 258), np.float32).tofile("old.uleat")
    Path("tokenizer.bin").write_text("2\nt h\nth e\n")
    options = {"model_so": library_of("bigram.cpp"), "steps": 1, "monitor": heard}
    uzaleat.train(notes, proj_rank=8, vocab=5000, tokenizer="tokenizer.bin", **options)
    uzaleat.train(notes, model="old.uleat", hidden=8, **options)
    assert all(f"{flag} does nothing" in heard.notes for flag in ("--proj-rank", "--vocab", "--hidden"))
    with pytest.raises(UzaleatError, match="has no setting 'heads'"):
        uzaleat.train(notes, model="old.uleat", settings={"heads": 2}, **options)


def test_the_seed_of_a_further_run_reaches_a_plugin_with_its_own_rule(train, here):
    Path("seeded.py").write_text(COUNTER + 'def model_seed(seed): open("seed", "w").write(str(seed))')
    for seed in (1, 2):
        train(plugin="seeded.py", seed=seed)
        assert Path("seed").read_text() == str(seed)
    train(plugin="seeded.py")
    assert Path("seed").read_text() == "0"


def test_keys_count_if_any_file_has_columns_and_an_encoding_if_any_is_not_parquet(train, notes, jsonl):
    rows = [{"body": f"line {number} of a long and dull list"} for number in range(40)]
    assert train(text_key="body", holdout=jsonl("held.jsonl", rows)).val_loss
    write_table(Table.from_pylist(rows), "rows.parquet")
    with pytest.raises(UzaleatError, match=r"--encoding would do nothing, since .* Parquet"):
        train("rows.parquet", text_key="body", encoding="cp1252", model="other.uleat")
    assert train(["rows.parquet", notes], text_key="body", encoding="utf-8", model="other.uleat").steps == 5


def test_the_printed_command_is_accepted_with_keys_from_the_environment(trained, notes, here, script, monkeypatch):
    monkeypatch.setenv("UZALEAT_INPUT_KEY", "question")
    command = uzaleat.train(notes, from_=trained, lora=2, steps=1, sample_every=0, threads=1).command
    assert "--input-key question" in command
    script(*shlex.split(command)[1:], "--model", "again.uleat")


def test_a_stored_run_resumes_with_the_flags_that_it_began_with_and_no_other_unused_one(train, stopper, heard):
    with pytest.raises(KeyboardInterrupt):
        train(text_key="body", lr=0.006, seed=0, monitor=stopper(2))
    with pytest.raises(UzaleatError, match="--input-key would do nothing"):
        train(input_key="question", output_key="answer")
    assert train(text_key="body", monitor=heard).steps == 5
    assert "Resuming model.uleat after step 2" in heard.notes


def test_a_benchmark_refuses_an_unused_size():
    with pytest.raises(UzaleatError, match="--num-experts would do nothing"):
        uzaleat.bench(hidden=32, layers=1, num_experts=4, seconds=0.01)
