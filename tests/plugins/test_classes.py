"""`train(plugin=MyClass)`, from a script, a module and a notebook."""

import json
import linecache
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import uzaleat
from tests.training.conftest import stopper as stopper
from uzaleat import UzaleatError

CLASSES = """
from uzaleat import ops

class Bigram:
    scale = 1.0

    def model_init(self, vocab_size):
        self.vocab = vocab_size

    def model_forward(self, tokens):
        return self.scale * ops.embedding(ops.param("table", [self.vocab, self.vocab]), tokens)

class Sharper(Bigram):
    scale = 2.0
"""
TRAINING = 'print(__import__("uzaleat").train({!r}, plugin=Bigram, steps=3, vocab=300, threads=1).command)\n'


@pytest.fixture
def cell(monkeypatch):
    """Runs a text as a notebook does: in a module with no file, and with its lines in `linecache`."""

    def cell(text=CLASSES):
        name, names = f"<cell-{hash(text)}>", {"__name__": "notebook"}
        monkeypatch.setitem(linecache.cache, name, (len(text), None, text.splitlines(keepends=True), name))
        exec(compile(text, name, "exec"), names)
        return names["Bigram"]

    return cell


@pytest.fixture
def train_class(train):
    return lambda plugin, **options: train(plugin=plugin, hidden=None, layers=None, **options)


def run_script(text):
    Path("mine.py").write_text(text)
    return subprocess.run([sys.executable, "mine.py"], check=True, capture_output=True, text=True).stdout


def test_a_scripts_class_opens_and_repeats_from_the_command_line(here, notes, script, weight_bits):
    command = run_script(CLASSES + 'if __name__ == "__main__": ' + TRAINING.format(str(notes)))
    said = script("generate", status=1).stderr
    assert "give plugin=Bigram in Python, or add --plugin mine.py, or wherever it is now" in said
    assert "warning" not in script("generate", "--plugin", "mine.py", "--max-tokens", 2).stderr
    script(*shlex.split(command)[1:])
    assert weight_bits("repeat.uleat") == weight_bits()
    assert str(here).encode() not in Path("model.uleat").read_bytes()


def test_a_script_that_would_train_as_it_is_imported_is_stopped(here, notes, script):
    run_script(CLASSES + TRAINING.format(str(notes)))
    before = Path("model.uleat").read_bytes()
    assert 'under `if __name__ == "__main__":`' in script("generate", "--plugin", "mine.py", status=1).stderr
    assert {path.name: path.read_bytes() for path in here.glob("*.uleat")} == {"model.uleat": before}


def test_a_modules_class_is_told_from_its_neighbour(here, train_class, monkeypatch, heard):
    Path("two_models.py").write_text(CLASSES)
    monkeypatch.syspath_prepend(here)
    monkeypatch.delitem(sys.modules, "two_models", raising=False)
    bigram = __import__("two_models").Bigram
    train_class(bigram)
    plugins = bigram, "two_models.py", "two_models.py:Sharper"
    given, by_file, other = (uzaleat.load(plugin=one, monitor=heard).logits([1]) for one in plugins)
    assert (given == by_file).all() and (other == 2 * given).all()
    assert heard.warnings == "model.uleat was made with Bigram, and now runs on Sharper\n"
    with pytest.raises(UzaleatError, match=r"two_models\.py has no class Trigram"):
        uzaleat.load(plugin="two_models.py:Trigram").logits([1])


def test_a_notebooks_class_resumes_and_can_be_saved_in_a_file(train_class, cell, heard, script, weight_bits, stopper):
    whole = train_class(cell(), model="whole.uleat")
    with pytest.raises(KeyboardInterrupt):
        train_class(cell(), monitor=stopper(2))
    train_class(cell(CLASSES + "# run again"), monitor=heard)
    assert "Resuming" in heard.notes and "has changed" not in heard.warnings
    assert weight_bits() == weight_bits("whole.uleat")

    with pytest.raises(UzaleatError, match=r"plugin=Bigram in Python, or add --plugin FILE\.py, with a file that"):
        uzaleat.load().generate()
    assert "Bigram is in no file" in script(*shlex.split(whole.command)[1:], status=1).stderr
    Path("saved.py").write_text(CLASSES)
    done = script("generate", "--plugin", "saved.py", "--max-tokens", 2, "--json")
    assert json.loads(done.stdout)["token_ids"] and "warning" not in done.stderr


def test_an_edit_of_the_class_is_noticed_and_can_start_from_the_old_weights(train_class, cell, heard):
    train_class(cell())
    edited = cell(CLASSES.replace("scale = 1.0", "scale = 3.0"))
    uzaleat.load(plugin=edited, monitor=heard).logits([1])
    assert "the code of Bigram has changed" in heard.warnings
    train_class(edited, from_="model.uleat", model="edited.uleat", monitor=heard)
    assert "Bigram takes 1 of its 1 weights" in heard.notes


@pytest.mark.full
@pytest.mark.parametrize("is_apart", [False, True])
def test_an_edit_of_a_base_class_is_noticed(here, notes, script, is_apart):
    base, _, derived = CLASSES.partition("class Sharper")
    training = 'if __name__ == "__main__": ' + TRAINING.format(str(notes)).replace("Bigram", "Sharper")
    Path("bases.py").write_text(base)
    run_script(("from bases import Bigram\n" if is_apart else base) + "class Sharper" + derived + training)
    Path("importer.py").write_text("from mine import Sharper")
    assert "warning" not in script("generate", "--plugin", "importer.py", "--max-tokens", 2).stderr
    edited = Path("bases.py" if is_apart else "mine.py")
    edited.write_text(edited.read_text().replace("self.scale *", "-self.scale *"))
    assert "the code of Sharper has changed" in script("generate", "--plugin", "mine.py", "--max-tokens", 2).stderr


def test_an_instance_or_a_class_that_needs_arguments_is_refused(train_class, cell):
    class Needy(cell()):
        def __init__(self, width):
            self.width = width

    with pytest.raises(UzaleatError, match="a plugin is a file or a class"):
        train_class(cell()())
    with pytest.raises(UzaleatError, match=r"Needy, as it was made, failed: TypeError.*'width'"):
        train_class(Needy)
