"""Plugins in Python, as files and as installed packs, sound and wrong on purpose."""

import json
import re
import shutil
import sys
from textwrap import dedent

import pytest

import uzaleat

FORWARD = """
    from uzaleat import ops

    class Bigram:
        def model_init(self, vocab_size):
            self.vocab = vocab_size

        def model_describe(self):
            return {"defaults": {"lr": 0.1}}

        def model_forward(self, tokens):
            return ops.embedding(ops.param("table", [self.vocab, self.vocab]), tokens)
"""

FIVE = """
    from pathlib import Path

    seen = []

    def model_init():
        pass

    def model_train_step(input):
        seen.append(int(input[0]))
        return 1 / len(seen)

    def model_generate(output):
        output[:2] = [48 + len(seen) // 10, 48 + len(seen) % 10]
        return 2

    def model_save(path):
        Path(path + ".beside").write_bytes(bytes(len(seen)))

    def model_load(path):
        seen.extend(Path(path + ".beside").read_bytes())
"""

MISTAKES = {
    "a misspelt hook": (FORWARD.replace("model_describe", "model_descrbe"), "no hook; did you mean model_describe"),
    "a misspelt argument": (FORWARD.replace("self, tokens", "self, tokns"), "the argument tokns"),
    "an error at import": ("import nothing_like_it", r"imported, failed: ModuleNotFoundError.*\n.*mine.py:1: import"),
    "a syntax error": ("def model_init(:", r"SyntaxError.*\n.*mine.py:1"),
    "an exit at import": ("raise SystemExit(0)", "imported, failed: SystemExit"),
    "no hooks": ("x = 1", "expected functions such as model_forward"),
    "missing hooks": ("def model_init(): ...", "lacks model_train_step, model_generate, model_save, model_load"),
    "an exception": (FIVE.replace("1 / len(seen)", "1 / 0"), r"model_train_step, failed: ZeroDivision.*\n.*mine.py:11"),
    "no loss": (FIVE.replace("return 1 / len(seen)", ""), "returned None, where the loss was expected"),
    "no logits": (FORWARD.replace("return ops", "ops"), "gave None, where a tensor belongs"),
    "a wrong shape": (FORWARD.replace("vocab]", "vocab + 1]"), r"mine.py:12: the logits must be"),
    "mixed tokens": (FORWARD.replace("tokens)\n", "tokens) * ops.sum(tokens)\n"), "mine.py:12: this mixes the tokens"),
    "a wrong default": (FORWARD.replace("0.1", "-1"), "default lr as -1, which must be a number above 0"),
}


@pytest.fixture
def plugin_file(here):
    def plugin_file(source):
        (here / "mine.py").write_text(dedent(source))
        return "mine.py"

    return plugin_file


@pytest.fixture
def install(tmp_path_factory, monkeypatch):
    """Lays a pack out as pip does, in a folder that this process and its children see."""
    site = tmp_path_factory.mktemp("site")
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site))

    def install(pack, model, source):
        monkeypatch.setitem(sys.modules, pack, None)  # so that it is forgotten afterwards
        del sys.modules[pack]
        for folder in (pack, f"{pack}-1.2.dist-info"):
            (site / folder).mkdir()
        (site / pack / "__init__.py").write_text(dedent(source))
        (site / f"{pack}-1.2.dist-info/METADATA").write_text(f"Name: {pack}\nVersion: 1.2\n")
        (site / f"{pack}-1.2.dist-info/entry_points.txt").write_text(f"[uzaleat.models]\n{model} = {pack}:Bigram\n")
        return site / pack

    return install


def test_a_forward_pass_trains_to_the_bits_of_the_same_one_in_gutr(train, plugin_file, here, weight_bits):
    source = 'sect defaults { lr = 0.1; } fn forward(tokens) { return embedding(param("table", [V, V]), tokens); }'
    (here / "same.gutr").write_text(source)
    train(plugin=plugin_file(FORWARD), model="python.uleat")
    train(plugin="same.gutr", model="gutr.uleat")
    assert weight_bits("python.uleat") == weight_bits("gutr.uleat")


def test_extra_loss_reaches_the_gradients(train, plugin_file, weight_bits):
    pull = "self, tokens, extra_loss):\n            extra_loss.append(ops.sum(ops.param('pulled', [2], fill=0)))"
    train(plugin=plugin_file(FORWARD.replace("self, tokens):", pull)))
    assert weight_bits()["weights.pulled"] != bytes(8)


def test_a_modules_state_is_its_models_own_and_files_beside_the_saved_one_are_kept(train, plugin_file):
    plugin = plugin_file(FIVE)
    train(plugin=plugin, steps=3)
    train(plugin=plugin, steps=2)
    assert uzaleat.load(plugin=plugin).generate("x").text == "20"


def test_a_model_file_never_runs_the_python_that_it_names(train, plugin_file):
    train(plugin=plugin_file(FORWARD))
    with pytest.raises(uzaleat.UzaleatError, match=r"add --plugin mine\.py"):
        uzaleat.load().generate("x")


@pytest.mark.full
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_named_and_fails_check(mistake, train, plugin_file, here):
    source, cause = MISTAKES[mistake]
    with pytest.raises(uzaleat.UzaleatError, match=f"(?s)the plugin mine.py, .*{cause}"):
        train(plugin=plugin_file(source))
    assert not (here / "model.uleat").exists()
    assert any(not one.ok and re.search(cause, one.detail) for one in uzaleat.check("mine.py").findings)


def test_listing_imports_no_pack_and_a_broken_one_harms_no_other(install, script, train):
    install("broken_pack", "broken", "raise RuntimeError('boom')")
    install("sound_pack", "sound", FORWARD)
    listed = json.loads(script("plugins", "--json").stdout)["models"]
    assert {"name": "broken", "pack": "broken_pack", "version": "1.2"} in listed
    assert train(arch="sound").parameters == 300 * 300
    assert uzaleat.load().generate("The", max_tokens=3).token_ids
    with pytest.raises(uzaleat.UzaleatError, match="the plugin broken, as it was imported, failed: RuntimeError: boom"):
        train(arch="broken", model="other.uleat")


def test_two_packs_with_one_name(install, script, train):
    install("first_pack", "twin", FORWARD)
    install("second_pack", "twin", FORWARD)
    assert "2 packs have a model called twin" in script("plugins").stderr
    with pytest.raises(uzaleat.UzaleatError, match="--arch first_pack:twin or --arch second_pack:twin"):
        train(arch="twin")
    train(arch="second_pack:twin")
    assert uzaleat.load().info()["pack"] == "second_pack 1.2"
    assert uzaleat.load().generate("The", max_tokens=3).token_ids


def test_a_pack_ships_its_weights_but_training_starts_afresh(install, train, here, heard):
    package = install("trained_pack", "ready", FORWARD)
    train(arch="ready", steps=7)
    shutil.move(here / "model.uleat", package / "ready.uleat")
    train(arch="ready", steps=2, monitor=heard)
    assert "goes on" not in heard.notes
    assert (uzaleat.load(arch="ready").info()["step"], uzaleat.load().info()["step"]) == (7, 2)


def test_a_model_whose_pack_is_gone_names_it(install, train):
    package = install("gone_pack", "gone", FORWARD)
    train(arch="gone")
    shutil.rmtree(package.with_name("gone_pack-1.2.dist-info"))
    with pytest.raises(uzaleat.UzaleatError, match=r"install its pack, gone_pack 1\.2"):
        uzaleat.load().generate("x")


def test_changed_code_is_announced(train, plugin_file, heard):
    train(plugin=plugin_file(FORWARD))
    uzaleat.load(plugin="mine.py", monitor=heard).generate("x", max_tokens=1)
    assert not heard.warnings
    uzaleat.load(plugin=plugin_file(FORWARD.replace("tokens)\n", "tokens) * 2\n")), monitor=heard).generate(
        "x", max_tokens=1
    )
    assert "the code of mine.py has changed" in heard.warnings


def test_an_edited_gutr_pack_contradicts_its_model_until_it_has_a_new_version(install, train):
    package = install("gutr_pack", "edited", "")
    info = package.with_name("gutr_pack-1.2.dist-info")
    (info / "entry_points.txt").write_text("[uzaleat.models]\nedited = gutr_pack:m.gutr\n")
    source = 'fn forward(tokens) { return embedding(param("table", [V, V]), tokens); }'
    (package / "m.gutr").write_text(source)
    train(arch="edited")
    (package / "m.gutr").write_text(source.replace("table", "renamed"))
    with pytest.raises(uzaleat.UzaleatError, match=r"another text of m\.gutr"):
        train(arch="edited")
    info = info.rename(info.with_name("gutr_pack-1.3.dist-info"))
    (info / "METADATA").write_text("Name: gutr_pack\nVersion: 1.3\n")
    assert train(arch="edited").steps == 5


def test_the_notes_of_a_failed_import_are_shown(install, train):
    install("noted_pack", "noted", "error = ImportError('no build'); error.add_note('a.cpp:1: oops\\n'); raise error")
    with pytest.raises(uzaleat.UzaleatError, match=r"ImportError: no build\na\.cpp:1: oops\n"):
        train(arch="noted")
