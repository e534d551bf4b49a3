"""A vast prompt, or a stranger's tokenizer, gets a result or a refusal under a cap on memory and processor time."""

import json
import resource
import subprocess
import sys

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import uzaleat
from tests.conftest import TINY
from tests.serving.servers import serving
from tests.tokenizer.test_tokenizer_json import replace, sequence
from uzaleat.generation import Chat
from uzaleat.generation.sequence import MAX_PROMPT_CHARS
from uzaleat.options import SamplingOptions

CAPS = {resource.RLIMIT_DATA: 600 << 20, resource.RLIMIT_CPU: 30}
COMPLETE = "/v1/completions"
REFUSAL = "is over the limit of 1,048,576 characters"
USES = {
    "generate": lambda model, text: model.generate(text),
    "negative prompt": lambda model, text: model.generate(cfg_scale=2, negative_prompt=text),
    "system": lambda model, text: model.chat(text),
    "message": lambda model, text: model.chat().reply(text),
    "question": lambda model, text: model.choose(text, ["a", "b"]),
    "option": lambda model, text: model.choose("a", [text, "b"]),
    "logits": lambda model, text: model.logits(text),
}


@pytest.fixture(scope="module")
def honest(tmp_path_factory, notes):
    path = tmp_path_factory.mktemp("honest") / "model.uleat"
    uzaleat.train(notes, model=path, steps=1, **TINY)
    return path


def forge(honest, **parts):
    """The same model, with other parts in its tokenizer.json."""
    with safe_open(honest, "numpy") as file:
        metadata, tensors = file.metadata(), load_file(honest)
    stored = json.loads(tensors["tokenizer"].tobytes())
    stored["tokenizer"] = json.dumps(json.loads(stored["tokenizer"]) | parts)
    save_file(tensors | {"tokenizer": np.frombuffer(json.dumps(stored).encode(), np.uint8)}, "forged.uleat", metadata)
    return "forged.uleat"


def capped(*arguments, **streams):
    def cap():
        for kind, most in CAPS.items():
            resource.setrlimit(kind, (most, most))

    command = [sys.executable, "-m", "uzaleat", *map(str, arguments)]
    return subprocess.run(command, preexec_fn=cap, capture_output=True, encoding="utf-8", timeout=120, **streams)


@pytest.mark.full
def test_the_longest_line_is_answered(honest):
    done = capped(
        "chat", "--model", honest, "--threads=1", "--max-tokens=2", input="🙂" * MAX_PROMPT_CHARS + "\r\nHi\n"
    )
    assert done.returncode == 0 and "takes 4,194,304 tokens" in done.stderr


def test_a_line_that_never_ends_is_refused(honest):
    with open("/dev/zero", "rb") as endless:  # noqa: PTH123
        done = capped("chat", "--model", honest, "--threads=1", stdin=endless)
    assert done.returncode == 1 and f"error: the message {REFUSAL}" in done.stderr


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_text_past_the_limit_is_refused(honest, use):
    with pytest.raises(uzaleat.UzaleatError, match=REFUSAL):
        use(uzaleat.load(honest), "a" * (MAX_PROMPT_CHARS + 1))


def test_a_long_message_is_not_encoded_again_for_each_turn_that_it_displaces(actor, tokenizer, heard, monkeypatch):
    conversation = Chat(actor(*"a" * 65, context=9999), tokenizer, False, None, SamplingOptions(), heard.warning)
    for _ in range(64):
        conversation.reply("b").finish()
    texts, encode = [], tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text: texts.append(text) or encode(text))
    conversation.reply("c" * 10_000)
    assert texts[-1] == "c" * 10_000 and len(texts) <= 8


@pytest.mark.full
@pytest.mark.parametrize("command", ["info", "generate"])
def test_a_normalizer_that_doubles_its_text_is_refused(honest, here, command):
    forged = forge(honest, normalizer=sequence("normalizers", *[replace("a", "aa")] * 40))
    done = capped(command, "--model", forged)
    assert done.returncode == 1 and "tokenizer failed" in done.stderr and "its limit of" in done.stderr


@pytest.mark.full
def test_one_that_only_the_data_sets_off_is_refused_too(honest, here, notes):
    forged = forge(honest, normalizer=sequence("normalizers", *[replace("e", "ee")] * 40))
    done = capped("eval", "--model", forged, "--data", notes, "--threads=1")
    assert done.returncode == 1 and "tokenizer failed" in done.stderr and "its limit of" in done.stderr


def test_the_server_outlives_a_normalizer(honest, here):
    schema = {"type": "json_object", "schema": {"const": "zebra"}}
    with serving(forge(honest, normalizer=sequence("normalizers", *[replace("z", "zz")] * 40))) as server:
        assert "tokenizer failed" in server.ask(COMPLETE, {"prompt": "z"})[1]["error"]["message"]
        assert server.ask(COMPLETE, {"response_format": schema})[1]["choices"][0]["text"] == '"zebra"'


def test_the_server_outlives_a_vast_token(honest, here):
    model = json.loads(json.loads(load_file(honest)["tokenizer"].tobytes())["tokenizer"])["model"]
    model["vocab"]["x" * 2**18] = vast = model["vocab"].pop("~")
    with serving(forge(honest, model=model)) as server:
        for body, message in [
            ({"prompt": [vast] * 5, "echo": True}, "echo is over the limit"),
            ({"logit_bias": {vast: 100}}, "tokens spell over"),
            ({"response_format": {"type": "json_object"}}, "does not work with this model's tokenizer"),
        ]:
            assert message in server.ask(COMPLETE, body)[1]["error"]["message"]
        assert server.ask(COMPLETE, {"prompt": "a", "max_tokens": 1})[0] == 200
