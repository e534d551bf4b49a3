"""Exporter packs. The oracles are safetensors' view of the model file, and NumPy's and zipfile's of the export."""

import json
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file

import uzaleat
from tests.interop.test_outputs import snapshot
from tests.packs.conftest import ROOT
from uzaleat import UzaleatError
from uzaleat.packs import find

OLD = ROOT / "tests/fixtures/format-1"
EXAMPLE, PAGE = "exporters/npz", "exporter-packs.md"


@pytest.fixture
def refused(trained, here):
    def refused(message, format, out="new/out", model=trained, **options):
        before = snapshot(here)
        with pytest.raises(UzaleatError, match=message):
            uzaleat.load(model).export(out, format=format, **options)
        assert snapshot(here) == before

    return refused


def exporter(body, members=""):
    method = "    def write(self, model, path):\n        " + body.replace("\n", "\n        ")
    return f"class Odd(Exporter):\n    {members}\n{method}"


def stored_weights(path):
    return {name.removeprefix("weights."): x for name, x in load_file(path).items() if name.startswith("weights.")}


def read_back(format, path):
    return find("exporter", format).load_class(uzaleat.Exporter)().read_weights(Path(path))


def test_a_model_with_no_family_as_npz(trained, script):
    script("export", "--model", trained, "--format", "npz", "--out", "out")
    with np.load("out") as archive, zipfile.ZipFile("out") as members:
        assert members.testzip() is None
        arrays = dict(archive)
    config, tokenizer = json.loads(arrays.pop("config.json")), arrays.pop("tokenizer.json").decode()
    np.testing.assert_equal(arrays, stored_weights(trained))
    np.testing.assert_equal(read_back("npz", "out"), arrays)
    model = uzaleat.load(trained)
    assert all(config[key] == model.info()[key] for key in ("arch", "sizes", "settings"))
    assert tokenizers.Tokenizer.from_str(tokenizer).encode("the for statement").ids == model.encode("the for statement")


@pytest.mark.parametrize("name", ["lora.uleat", "int8.uleat"])
def test_adapted_and_quantized_weights_are_those_of_a_plain_copy(name):
    uzaleat.import_model(OLD / name, model="plain.uleat")
    uzaleat.load(OLD / name).export("out.npz", format="npz")
    np.testing.assert_equal(read_back("npz", "out.npz"), stored_weights("plain.uleat"))


def test_only_a_forward_pass_is_exported(train, refused):
    train(plugin=ROOT / "examples/gutr/gated.gutr", model="gated.uleat")
    uzaleat.load("gated.uleat").export("out.npz", format="npz")
    np.testing.assert_equal(read_back("npz", "out.npz"), stored_weights("gated.uleat"))
    train(plugin=ROOT / "examples/gutr/reservoir.gutr", model="reservoir.uleat")
    refused("export needs a model that is only a forward pass", "npz", model="reservoir.uleat")


def test_quantize_reaches_only_an_exporter_that_takes_it(trained, refused):
    refused("--format npz cannot be quantized", "npz", quantize="int8")
    refused("--quantize must be fp16 for --format arrays, not 'int8'", "arrays", quantize="int8")
    uzaleat.load(trained).export("out", format="arrays", quantize="fp16")
    halves = {name: weight.astype(np.float16) for name, weight in stored_weights(trained).items()}
    np.testing.assert_equal(read_back("arrays", "out"), halves)


@pytest.mark.parametrize("format", ["npz", "arrays"])
def test_only_the_models_own_unedited_export_is_replaced(format, train, refused):
    for _ in range(2):
        train()
        uzaleat.load().export("out", format=format)
        np.testing.assert_equal(read_back(format, "out"), stored_weights("model.uleat"))
    refused("was made from another model", format, "out")
    with Path("out/0.npy" if format == "arrays" else "out").open("ab") as file:
        file.write(b"mine")
    refused("has been changed since it was written", format, "out", "model.uleat")


def test_an_output_with_no_stamp_is_never_replaced(odd_pack, trained, refused):
    odd_pack("exporters", "odd", exporter("path.write_text(path.name)"))
    uzaleat.load(trained).export("out.odd", format="odd")
    assert Path("out.odd").read_text() == "out.odd"
    refused("is not stamped as an export in odd", "odd", "out.odd")


def test_an_edit_in_a_subfolder_is_kept(odd_pack, trained, refused):
    body = "(path / 'a').write_text(model.stamp + 'abc')\n(path / 'in').mkdir()\n(path / 'in/b').write_text('b')"
    odd_pack("exporters", "my-format.2", exporter(body, "is_folder = True"))
    for _ in range(2):
        uzaleat.load(trained).export("out", format="my-format.2")
    Path("out/in/b").write_text("mine")
    refused("has been changed since it was written", "my-format.2", "out")


BROKEN = {
    "import nothing_of_the_kind": "as it was imported, failed: ModuleNotFoundError",
    "class Odd: pass": "no subclass of uzaLEAT's Exporter",
    "class Odd(Exporter): pass": "as it was made, failed: .*abstract",
    exporter("path.write_text('half')\n1 / 0"): r"in write, failed: ZeroDivisionError.*\n.*odd.py:6",
    exporter("model.read('nothing')"): "the model has no weight 'nothing'",
    exporter("pass"): "wrote no file at its path",
    exporter("pass", "is_folder = True"): "left its folder empty",
    exporter("path.touch()\npath.with_suffix('.data').touch()"): "wrote out.data beside its path",
}


@pytest.mark.parametrize(("code", "why"), BROKEN.items())
def test_a_broken_exporter_is_named_and_leaves_nothing(odd_pack, refused, code, why):
    odd_pack("exporters", "odd", code)
    refused(f"the exporter odd of the pack odd, .*{why}", "odd")


def test_a_refusal_is_no_fault_and_an_unknown_name_lists_the_others(odd_pack, refused):
    odd_pack("exporters", "odd", exporter("raise UzaleatError(f'no {model.arch} here')"))
    refused("^no gpt here$", "odd")
    refused("--format must be one of ai00-state, arrays, gguf, .*hf, npz, odd, .*rwkv-state, not 'onnx'", "onnx")


def test_a_pack_cannot_take_a_built_in_name(odd_pack, refused):
    odd_pack("exporters", "gguf hf npz", exporter("path.write_text(model.stamp)"))
    for format in "hf", "gguf":
        uzaleat.load(OLD / "lora.uleat").export(format, format=format)
    assert "odd" not in sys.modules
    assert Path("gguf").read_bytes().startswith(b"GGUF") and Path("hf/config.json").exists()
    refused("is not stamped as", "odd:gguf", "gguf", OLD / "lora.uleat")
    refused("pick one with --format odd:npz or --format uzaleat-npz:npz", "npz")


PYTHON_MODEL = """
class Odd:
    def model_init(self, vocab_size):
        self.vocab = vocab_size

    def model_forward(self, tokens):
        return ops.embedding(ops.param("table", [self.vocab, self.vocab]), tokens)
"""


def test_a_model_in_python(odd_pack, train, refused):
    module = odd_pack("models", "odd", PYTHON_MODEL)
    train(arch="odd")
    uzaleat.load().export("out.npz", format="npz")
    np.testing.assert_equal(read_back("npz", "out.npz"), stored_weights("model.uleat"))
    train(plugin=module, model="loose.uleat")
    refused("if you trust that, add --plugin", "npz", model="loose.uleat")
    uzaleat.load("loose.uleat", plugin=module).export("loose.npz", format="npz")
    np.testing.assert_equal(read_back("npz", "loose.npz"), stored_weights("loose.uleat"))


def test_an_exporter_that_has_no_place_for_a_tuned_state_says_so(train, heard):
    train(arch="rwkv7", steps=1)
    train(state_tuning=True, steps=1)
    uzaleat.load(monitor=heard).export("out", format="npz")
    assert "what --state-tuning learned is left out, since a NumPy archive has no place for it" in heard.warnings
