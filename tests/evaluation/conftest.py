import json

import pytest

import uzaleat
from tests.conftest import TINY

TOOLS = [{"type": "function", "function": {"name": "tide"}}]
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Leba", "days": 2}}}


def chat(*texts, **more):
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)]} | more


def calling(call=CALL):
    messages = [{"role": "user", "content": "tide"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    return {"messages": messages, "tools": TOOLS}


KNOWN = [
    chat("cat", "A cat says meow.", "more", "It purrs."),
    chat("cow", "Корова: му!"),
    chat("json", '{"a": 1, "b": [true]}'),
    calling(),
    chat("sum", "<think>\n3 and 4, which takes a long while to add up\n</think>\n\n7"),
]


@pytest.fixture(scope="session")
def scholar(tmp_path_factory):
    """The file of a model that knows KNOWN by heart."""
    folder = tmp_path_factory.mktemp("scholar")
    (folder / "known.jsonl").write_text("".join(json.dumps(row) + "\n" for row in KNOWN))
    options = TINY | {"arch": "llama", "hidden": 48, "context": 192, "batch": 2, "steps": 300, "lr": 0.004}
    uzaleat.train(folder / "known.jsonl", model=folder / "scholar.uleat", sample_every=0, eval_every=0, **options)
    return folder / "scholar.uleat"
