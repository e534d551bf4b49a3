"""Models call a pack's op from GUTR, Python and C++, and their files remember the pack."""

import json
import sys
from pathlib import Path

import pytest

import uzaleat
from tests.backends.vulkan.devices import chosen_device
from tests.native.conftest import build as build
from uzaleat.graph import FUNCTIONS

GUTR = """
fn forward(tokens) {
    x = embedding(param("embed", [V, H], std = 1), tokens);
    return MIX(x, param("head", [H, V]), x[:, :1], gain = 2);
}
"""
BUILT_IN = "fn MIX(x, w, scale, gain) { return gain * tanh(matmul(x, w)) * scale; }"
PYTHON = """
from uzaleat import ops
from uzaleat.ops import mix_in_c

class Model:
    def model_init(self, hidden_size, vocab_size):
        self.hidden, self.vocab = hidden_size, vocab_size

    def model_forward(self, tokens):
        x = ops.embedding(ops.param("embed", [self.vocab, self.hidden], std=1), tokens)
        return mix_in_c(x, ops.param("head", [self.hidden, self.vocab]), x[:, :1], gain=2)
"""


def written(name, text):
    Path(name).write_text(text)
    return name


def uninstall(monkeypatch, site):
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder != str(site)])


def outcome(train, name, **source):
    loss = train(model=f"{name}.uleat", **source).loss
    with uzaleat.load(f"{name}.uleat", **source) as model:
        return loss, model.generate("The", max_tokens=8, temperature=0).token_ids


def expected_outcome(train):
    loss, tokens = outcome(train, "built-in", plugin=written("built.gutr", BUILT_IN + GUTR))
    return pytest.approx(loss, rel=1e-5), tokens


@pytest.mark.full
def test_cpp_learns_as_with_built_in_ops(train, build):
    library = build(str(Path(__file__).with_name("mixer.cpp")))
    assert outcome(train, "cpp", model_so=library) == expected_outcome(train)


@pytest.mark.parametrize(
    ("name", "text"),
    [("mixer.gutr", GUTR.replace("MIX", "mix_in_numpy")), ("mixer.py", PYTHON)],
    ids=["gutr", "python"],
)
def test_a_model_learns_as_with_built_in_ops(train, name, text):
    assert outcome(train, "mixer", plugin=written(name, text)) == expected_outcome(train)


@pytest.mark.full
def test_under_gpu_an_op_with_no_shader_counts_as_a_fallback(train):
    on_gpu = {"device": chosen_device().index, "precision": "fp32"}
    files = [written(f"{form}.gutr", GUTR.replace("MIX", form)) for form in ("mix_in_both", "mix_in_c")]
    shader, no_shader = (train(plugin=file, model=f"{file}.uleat", **on_gpu) for file in files)
    assert shader.cpu_fallbacks == 0
    assert no_shader.cpu_fallbacks >= no_shader.steps
    assert [shader.loss, no_shader.loss] == pytest.approx([train(plugin=files[0]).loss] * 2, rel=1e-4)


def test_the_examples_model_learns(train):
    assert train(arch="recall", steps=60).loss < train(arch="recall", steps=1, model="fresh.uleat").loss - 1


def test_a_model_file_names_the_pack_that_it_lacks(train, op_site, monkeypatch):
    written("part.gutr", "fn pick(x) { return sparsemax(x); }")
    main = 'import "part.gutr"; fn forward(t) { return part.pick(embedding(param("e", [V, V]), t)); }'
    train(plugin=written("main.gutr", main))
    uninstall(monkeypatch, op_site)
    message = "model.uleat needs the op sparsemax; install its pack, uzaleat-sparsemax 0.1.0"
    with pytest.raises(uzaleat.UzaleatError, match=message):
        uzaleat.load("model.uleat").generate("The")
    with pytest.raises(uzaleat.UzaleatError, match=message):
        train(steps=10)


def test_a_model_that_only_shares_an_ops_name_needs_no_pack(train, op_site, add_pack, monkeypatch):
    add_pack("clashing", string="samples.good:MixInC")
    own = """// mix_in_c
        [sparsemax] = [string(1)];
        fn forward(raises) { return embedding(param("crashes" + sparsemax, [V, V]), raises); }
    """
    train(plugin=written("own.gutr", own))
    uninstall(monkeypatch, op_site)
    uninstall(monkeypatch, Path.cwd())
    assert uzaleat.installed_ops() == []
    assert uzaleat.load("model.uleat").generate("The", max_tokens=3, seed=1).token_ids


def test_a_stored_model_keeps_a_packs_op_when_its_name_becomes_built_in(train, monkeypatch):
    train(
        plugin=written("picky.gutr", 'fn forward(t) { return sparsemax(embedding(param("e", [V, V], std = 1), t)); }')
    )
    before = uzaleat.load().logits([1, 2])
    monkeypatch.setitem(FUNCTIONS, "sparsemax", FUNCTIONS["softmax"])
    assert (uzaleat.load().logits([1, 2]) == before).all()


def test_a_misspelt_op_gets_advice(train):
    with pytest.raises(uzaleat.UzaleatError, match=r"(?i)did you mean `mix_in_both`"):
        train(plugin=written("typo.gutr", GUTR.replace("MIX", "mix_in_botth")))


def test_listing_imports_no_pack(script, add_pack):
    add_pack("rival", sparsemax="absent:Op")
    assert {"name": "sparsemax", "pack": "rival", "version": "1.0"} in json.loads(script("plugins", "--json").stdout)[
        "ops"
    ]
    done = script("plugins")
    listed = [line.split() for line in done.stdout.partition("\nOps\n")[2].splitlines()]
    assert ["mix_in_c", "samples", "1.0"] in listed
    assert ["rival:sparsemax", "rival", "1.0"] in listed
    assert "2 packs have an op called sparsemax" in done.stderr
