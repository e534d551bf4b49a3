"""Tests of the installed pack."""

import json
import subprocess
import sys
from pathlib import Path

import uzaleat

NAME = "{{ cookiecutter.name }}"
ANSWERS = {
    "Cats make what sound?": "They purr.",
    "Dogs make what sound?": "They bark.",
    "Cows make what sound?": "They moo.",
}


def test_it_conforms() -> None:
    assert subprocess.call([sys.executable, "-m", "uzaleat", "check", NAME]) == 0


def test_it_looks_back_to_the_first_word(tmp_path: Path) -> None:
    data, path = tmp_path / "sounds.jsonl", tmp_path / "sounds.uleat"
    data.write_text("\n".join(json.dumps({"prompt": prompt, "answer": text}) for prompt, text in ANSWERS.items()))
    uzaleat.train(data, arch=NAME, model=path, hidden=64, layers=2, context=64, batch=8, vocab=512, steps=300)

    model = uzaleat.load(path)
    assert {prompt: "".join(model.chat(temperature=0).reply(prompt)) for prompt in ANSWERS} == ANSWERS
