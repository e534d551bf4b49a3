import json

import pytest

import uzaleat
from tests.conftest import TINY
from tests.serving.servers import serving

ANSWERS = {"cat": "A cat says meow.", "dog": "A dog says woof.", "cow": "Корова: му!", "tag": "<img src=x><b>&amp;"}


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    """The file of a model that knows ANSWERS by heart."""
    folder = tmp_path_factory.mktemp("talker")
    rows = [{"prompt": question, "response": answer} for question, answer in ANSWERS.items()] * 4
    (folder / "animals.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = TINY | {"arch": "llama", "context": 192, "batch": 2, "steps": 400, "lr": 0.002, "sample_every": 0}
    uzaleat.train(folder / "animals.jsonl", model=folder / "animals.uleat", **options)
    return folder / "animals.uleat"


@pytest.fixture(scope="module")
def server(talker):
    with serving(talker) as running:
        yield running
        assert running.end() == ""


@pytest.fixture
def chat(server):
    return lambda messages, **fields: server.client.chat.completions.create(model="any", messages=messages, **fields)
