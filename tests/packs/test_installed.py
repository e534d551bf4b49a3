"""The examples and the scaffolds, installed by pip with no file edited."""

import math
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import uzaleat
from tests.backends.vulkan.devices import chosen_device
from tests.packs.glslang import require_glslang

GUESSING = math.log(512)
TOY = {"hidden": 64, "layers": 2, "context": 64, "batch": 8, "vocab": 512}


@pytest.fixture
def train_installed(packs, train, monkeypatch):
    """In this process, which spares starting the program for each."""
    monkeypatch.syspath_prepend(packs.site)
    return lambda name, **options: train(arch=name, **TOY | options)


def learns_and_chats(train_installed, name):
    assert train_installed(name, steps=30).loss < GUESSING - 1
    with uzaleat.load(threads=1) as model:
        assert "".join(model.chat(max_tokens=10, seed=1).reply("The")).strip()


def test_example_conforms_learns_and_chats(packs, example, train_installed):
    assert packs.json(f"check {example}")["ok"]
    learns_and_chats(train_installed, example)


def test_scaffold_learns_and_chats(scaffold, train_installed):
    learns_and_chats(train_installed, scaffold)


@pytest.mark.full
@pytest.mark.parametrize("name", ["five-cpp", "forward-py"])
def test_the_program_finds_them_too(packs, name, here, notes, toy):
    assert packs.json(f"train --arch {name} --steps 30 --data {notes} {toy}")["loss"] < GUESSING - 1
    assert packs.run("uzaleat chat --max-tokens 10 --seed 1", typed="The\n").strip()


@pytest.mark.full
def test_the_example_with_a_shader_gives_the_cpus_losses(packs):
    require_glslang()
    findings = packs.json(f"check adagrad --device {chosen_device().index}")["findings"]
    assert {finding["name"]: finding["ok"] for finding in findings}["comparing"] is True


@pytest.mark.full
def test_scaffold_passes_its_own_tests(packs, scaffold):
    """They are `uzaleat check`, and three questions that differ only in their first word."""
    assert "2 passed" in packs.run("pytest", packs.folder / scaffold)


def test_a_name_means_the_model_even_beside_its_folder(packs):
    assert packs.json("check forward_gutr", packs.folder)["ok"]


def test_one_forward_pass_in_three_languages(train_installed):
    names = ["forward_gutr", "forward-py", "Forward-Cpp"]
    losses = [train_installed(name, model=f"{name}.uleat", steps=10, settings={"heads": 4}).loss for name in names]
    assert losses == pytest.approx([losses[0]] * 3, rel=1e-6)
    first, *others = (load_file(f"{name}.uleat") for name in names)
    for other in others:
        assert other.keys() == first.keys()
        for name in filter(lambda name: name.startswith("weights."), first):
            np.testing.assert_allclose(other[name], first[name], atol=1e-5, err_msg=name)


@pytest.mark.full
def test_a_native_pack_ships_trained_weights(packs, here, notes, toy):
    """The guide does the same with a GUTR pack."""
    shutil.copytree(packs.folder / "five-cpp", "pack")
    packs.run(f"uzaleat train --arch five-cpp --data {notes} {toy} --steps 20 --model trained.uleat")
    writing = "generate --prompt The --temperature 0 --max-tokens 10"
    expected = packs.json(f"{writing} --model trained.uleat")["text"]
    packs.run("mv trained.uleat pack/src/five_cpp/five-cpp.uleat; pip install ./pack; rm -r pack")
    assert packs.json(f"{writing} --arch five-cpp")["text"] == expected


@pytest.mark.full
def test_scaffold_learns_shakespeare_in_under_three_bits_per_byte(packs, scaffold, here, toy):
    if not (folder := os.environ.get("UZALEAT_TEST_DATA")):
        pytest.skip("UZALEAT_TEST_DATA names no folder of real data")
    text = Path(folder, "text", "tinyshakespeare.txt").read_text()
    cut = len(text) * 9 // 10
    Path("train.txt").write_text(text[:cut])
    Path("test.txt").write_text(text[cut:])
    packs.run(f"uzaleat train --arch {scaffold} --data train.txt {toy} --steps 300")
    assert packs.json("eval --data test.txt")["bits_per_byte"] < 3
