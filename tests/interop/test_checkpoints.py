"""A Hugging Face folder or name as --model."""

import os
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from huggingface_hub import constants
from safetensors.numpy import load_file, save_file

import uzaleat
from tests.interop import test_hub
from tests.interop.checkpoints import CHATML, edit
from tests.interop.test_hub import NAME, hub  # noqa: F401
from uzaleat import UzaleatError, checkpoints
from uzaleat.cli.inference import chat

IDS = [5, 6, 7]


@pytest.fixture(autouse=True)
def entries(here, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(here / "ours"))
    return lambda: list((here / "ours/uzaleat/models").glob("*"))


def double_the_head(folder):
    """As a copy that keeps the times would, so that only the content tells."""
    status, tensors = (file := folder / "model.safetensors").stat(), load_file(folder / "model.safetensors")
    save_file(tensors | {"lm_head.weight": 2 * tensors["lm_head.weight"]}, file, {"format": "pt"})
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_a_folder_is_imported_once_and_again_when_it_changes(llama, heard, entries):
    uzaleat.import_model(llama)
    first = uzaleat.load("llama", monitor=heard)
    assert (first.logits(IDS) == uzaleat.load().logits(IDS)).all()
    (llama / "train.log").write_text("no part of the model")
    assert uzaleat.load(llama, monitor=heard).path == first.path and heard.notes.count("Imported llama into") == 1

    double_the_head(llama)
    assert (uzaleat.load("llama").logits(IDS) == 2 * first.logits(IDS)).all()
    (llama / "chat_template.jinja").write_text(CHATML)
    assert uzaleat.load("llama").info()["dialogue"] and not first.info()["dialogue"]
    assert len(entries()) == 1


def test_other_code_or_damage_imports_it_again(llama, monkeypatch):
    expected = uzaleat.load(llama).logits(IDS)
    with (path := uzaleat.load(llama).path).open("r+b") as file:
        file.seek(path.stat().st_size // 3)
        file.write(bytes(10_000))
    assert (uzaleat.load(llama).logits(IDS) == expected).all()
    monkeypatch.setattr(checkpoints, "_code", lambda: ["a later release"])
    assert uzaleat.load(llama).path != path


def test_the_least_recently_used_go_over_the_limit(llama, monkeypatch, entries):
    first, second = (uzaleat.load(shutil.copytree(llama, name)).path for name in "ab")
    monkeypatch.setattr(checkpoints, "MAX_BYTES", 2.5 * first.stat().st_size)
    uzaleat.load("a")
    uzaleat.load(llama)
    assert (first.exists(), second.exists(), len(entries())) == (True, False, 2)
    monkeypatch.setattr(checkpoints, "MAX_BYTES", 1)
    assert entries() != [uzaleat.load("b").path.parent] == entries()


def test_a_failed_import_leaves_nothing(llama, entries):
    edit(llama / "config.json", num_hidden_layers=3)
    with pytest.raises(UzaleatError, match="llama lacks the tensor"):
        uzaleat.load("llama")
    assert not entries()


def test_a_name_follows_the_hub_and_works_without_it(hub, llama, heard, monkeypatch, entries):  # noqa: F811
    first, fetched = uzaleat.load(NAME), len(hub.fetched)
    assert (first.name, first.info()["from"]) == (NAME, NAME)
    assert uzaleat.load(f"hf://{NAME}").path == first.path and len(hub.fetched) == fetched

    double_the_head(llama)
    monkeypatch.setattr(test_hub, "COMMIT", "d" * 40)
    second = uzaleat.load(NAME)
    assert (second.logits(IDS) == 2 * first.logits(IDS)).all() and len(entries()) == 1
    hub.close()
    assert uzaleat.load(NAME, monitor=heard).path == second.path and "as it is in the cache" in heard.notes


def test_what_was_imported_from_a_part_of_the_files_is_not_used_online(hub, llama, here, monkeypatch, entries):  # noqa: F811
    (llama / "chat_template.jinja").write_text(CHATML)
    uzaleat.import_model(NAME)
    next(here.glob("cache/**/chat_template.jinja")).unlink()
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert not uzaleat.load(NAME).info()["dialogue"]
    assert uzaleat.load(NAME).info()["dialogue"] and len(entries()) == 1


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("modle.uleat", "modle.uleat does not exist; train it first"),
        ("modle", "modle does not exist; .* give its owner too"),
        ("runs/a", "runs/a does not exist; .* give hf://runs/a"),
        ("runs/b", "did you mean runs/b.uleat"),
        ("runs", "runs is not a file, and has no config.json"),
        ("gone/a.uleat", "does not exist"),
        ("./gone/a", "does not exist"),
        ("gone/a.pth", "does not exist"),
        ("runs/a/b.pth", "give hf://runs/a/b.pth"),
        ("gone/a/b", "does not exist"),
        (Path("gone/a"), "does not exist"),
    ],
)
def test_a_mistyped_path_is_not_looked_for_on_the_hub(here, monkeypatch, name, message):
    monkeypatch.delattr("uzaleat.interop.hf.hub.Hub")
    (here / "runs").mkdir()
    (here / "runs/b.uleat").touch()
    with pytest.raises(UzaleatError, match=message):
        uzaleat.load(name)


def test_what_is_given_in_the_place_of_a_checkpoint_is_explained(llama, here):
    (here / "m.gguf").write_bytes(b"GGUF" + bytes(60))
    (here / "cached/snapshots/abc").mkdir(parents=True)
    (here / "cached/snapshots/abc/config.json").write_text("{}")
    for name, message in [
        ("https://example.invalid/maker/small/tree/main", "give the model's name, maker/small$"),
        (llama / "model.safetensors", f"name its folder, {llama}$"),
        (llama / "config.json", f"name its folder, {llama}$"),
        ("m.gguf", "is a GGUF file"),
        ("cached", "such as cached/snapshots/abc$"),
    ]:
        with pytest.raises(uzaleat.UzaleatError, match=message):
            uzaleat.load(name)


def test_a_template_may_lie_in_the_file_of_a_processor(llama):
    edit(llama / "chat_template.json", chat_template=CHATML)
    assert uzaleat.load(llama).info()["dialogue"]


def test_messages_name_what_was_typed(llama):
    assert "llama learned from plain text" in CliRunner().invoke(chat, ["--model", "llama/"], input="").stderr
    with pytest.raises(UzaleatError, match="--hidden is 8, but llama has 32"):
        uzaleat.load("llama", hidden=8)


def test_to_train_it_is_still_the_file_to_write(llama, train, monkeypatch):
    monkeypatch.delattr("uzaleat.interop.hf.hub.Hub")
    train(model=NAME)
    assert uzaleat.load(NAME).path == Path(NAME)
    with pytest.raises(UzaleatError, match="to tune the checkpoint llama, give it as --from"):
        train(model="llama")
