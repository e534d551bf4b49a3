"""The official client, against the library's own results."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import numpy as np
import openai
import pytest

import uzaleat
from tests.interop.checkpoints import edit
from tests.serving.conftest import ANSWERS
from tests.serving.servers import serving, user

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the client calls /v1/completions

NGRAM = Path(__file__).parents[2] / "examples/plugins/ngram/uzaleat_ngram/__init__.py"
SCHEMA = {
    "type": "object",
    "properties": {
        "animal": {"enum": ["cat", "корова"]},
        "legs": {"type": "integer", "minimum": 0, "maximum": 8},
        "says": {"type": "array", "items": {"type": "string", "maxLength": 6}, "maxItems": 2},
    },
    "required": ["animal", "legs", "says"],
    "additionalProperties": False,
}


def joined(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def test_models(server):
    assert [model.id for model in server.client.models.list()] == ["animals"]
    assert server.client.models.retrieve("animals").context_length == 192
    with pytest.raises(openai.NotFoundError, match="only 'animals'"):
        server.client.models.retrieve("gpt-4")


def test_a_checkpoint_is_served_by_the_name_given_and_with_its_sampling(talker, here):
    uzaleat.load(talker).export("maker/animals", format="hf")
    own, asked = {"temperature": 3, "top_k": 3, "repetition_penalty": 1.5}, {"seed": 5, "max_tokens": 30}
    edit(here / "maker/animals/generation_config.json", **own)
    plain = uzaleat.load(talker, threads=1)
    with serving("maker/animals") as server:
        assert server.client.models.retrieve("maker/animals").sampling == own
        for given, meant in [({}, own), ({"top_k": -1}, own | {"top_k": 0})]:
            reply = server.client.completions.create(model="any", prompt="A c", extra_body=asked | given)
            assert reply.choices[0].text == plain.generate("A c", **asked, **meant).text


def test_a_greedy_reply_is_the_same_alone_streamed_and_among_eight(chat):
    def alone(question):
        return chat(user(question), temperature=0).choices[0].message.content

    def streamed(question):
        return joined(chat(user(question), temperature=0, stream=True))

    with ThreadPoolExecutor(8) as pool:
        together = [*pool.map(alone, [*ANSWERS] * 2), *pool.map(streamed, [*ANSWERS] * 2)]
    assert [*map(alone, ANSWERS)] == [*map(streamed, ANSWERS)] == [*ANSWERS.values()]
    assert together == [*ANSWERS.values()] * 4


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 2, "top_p": 0.99},
        {"temperature": 3, "presence_penalty": 1.5, "frequency_penalty": 0.5},
        {"temperature": 3, "top_k": 9, "min_p": 0.01},
        {"temperature": 3, "typical_p": 0.9},
        {"temperature": 3, "mirostat_tau": 5},
        {"temperature": 2, "cfg_scale": 2, "negative_prompt": "dog"},
    ],
    ids=lambda sampling: list(sampling)[1],
)
def test_each_sampler_gives_what_generate_does(server, talker, sampling):
    sampling = sampling | {"seed": 5, "max_tokens": 30}
    expected = uzaleat.load(talker, threads=1).generate("A c", **sampling)
    reply = server.client.completions.create(model="any", prompt="A c", extra_body=sampling)
    assert (reply.choices[0].text, reply.usage.completion_tokens) == (expected.text, len(expected.token_ids))


@pytest.mark.parametrize(
    ("fields", "reason"),
    [({}, "stop"), ({"max_tokens": 2}, "length"), ({"max_completion_tokens": 2, "max_tokens": 99}, "length")],
)
def test_a_stream_ends_with_its_reason_and_its_usage(chat, fields, reason):
    whole = chat(user("cow"), temperature=0, **fields)
    *chunks, last = chat(user("cow"), temperature=0, stream=True, stream_options={"include_usage": True}, **fields)
    assert whole.choices[0].finish_reason == reason
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [reason]
    assert (chunks[0].choices[0].delta.role, last.choices) == ("assistant", [])
    assert joined(chunks) == whole.choices[0].message.content
    assert last.usage == whole.usage and (whole.usage.completion_tokens == 2) == bool(fields)
    assert whole.usage.total_tokens == whole.usage.prompt_tokens + whole.usage.completion_tokens


def test_no_part_of_a_stop_string_is_streamed(chat):
    assert joined(chat(user("cat"), temperature=0, stop=["ys me", "zebra"], stream=True)) == "A cat sa"
    assert chat(user("cat"), temperature=0, stop="meow").choices[0].finish_reason == "stop"


def test_content_in_parts_and_what_other_servers_take(chat):
    fields = {"top_p": 0, "seed": -1, "stop": "", "user": "me", "tools": [], "extra_body": {"top_k": -1, "n": None}}
    assert chat(user([{"type": "text", "text": "dog"}]), **fields).choices[0].message.content == ANSWERS["dog"]


def test_several_prompts_and_choices(server, talker):
    model, ask = uzaleat.load(talker), {"model": "any", "temperature": 3, "max_tokens": 6}
    prompts = ["A cat", model.encode("A dog")]
    reply = server.client.completions.create(prompt=prompts, n=2, seed=7, echo=True, **ask)
    texts = [
        text + model.generate(text, seed=seed, temperature=3, max_tokens=6).text
        for text in ("A cat", "A dog")
        for seed in (7, 8)
    ]
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(texts))
    assert reply.usage.prompt_tokens == len(model.encode("A cat")) + len(model.encode("A dog"))


def test_a_bias_decides_the_token(chat):
    assert (
        chat(user("cat"), temperature=0, max_tokens=3, logit_bias={ord("z"): 100}).choices[0].message.content == "zzz"
    )


def test_the_next_turn_reuses_the_last(chat):
    first = chat(user("dog"), temperature=0)
    second = chat([*user("dog"), first.choices[0].message, *user("cat")], temperature=0)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens


def test_replies_keep_to_a_schema(chat):
    asked = {"type": "json_schema", "json_schema": {"name": "animal", "schema": SCHEMA}}
    reply = chat(user("cat"), n=16, seed=0, temperature=3, max_tokens=150, stop=",", response_format=asked)
    assert {choice.finish_reason for choice in reply.choices} == {"stop"}
    assert len({choice.message.content for choice in reply.choices}) > 8
    for choice in reply.choices:
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)


def test_a_schema_that_leaves_the_end_to_the_model(chat):
    asked = {"type": "json_schema", "json_schema": {"name": "count", "schema": {"type": "integer"}}}
    reply = chat(user("cat"), n=8, seed=0, temperature=5, top_p=1, max_tokens=150, response_format=asked)
    assert [type(json.loads(one.message.content)) for one in reply.choices if one.finish_reason == "stop"] == [int] * 8


def test_a_schema_beside_json_object(chat):
    asked = {"type": "json_object", "schema": {"const": {"legs": 4}}}
    assert json.loads(chat(user("cat"), temperature=0, response_format=asked).choices[0].message.content) == {"legs": 4}


def test_a_model_of_plain_text_reads_the_end_of_a_long_conversation(trained, english):
    def ask(*texts):
        messages = [{"role": role, "content": text} for role, text in zip(("assistant", "user"), texts, strict=True)]
        return server.client.chat.completions.create(model="any", messages=messages, max_tokens=8, temperature=0)

    with serving(trained) as server:
        short, long = (ask(english[start:9000], "The") for start in (8000, 0))
        assert short.choices == long.choices
        assert long.usage.prompt_tokens == server.client.models.list().data[0].context_length
        with pytest.raises(openai.BadRequestError, match="limit is 32"):
            ask("The", english[:9000])


def test_an_encoder_gives_embeddings(train):
    train(arch="modernbert")
    texts = [f"statement {number}" * (1 + number % 2) for number in range(20)]
    means = np.array([states.mean(0) for states in uzaleat.load().hidden_states(texts)])
    with serving("model.uleat") as server:
        for fields in ({}, {"encoding_format": "float"}):  # the client's own choice is base64
            found = [one.embedding for one in server.client.embeddings.create(model="any", input=texts, **fields).data]
            np.testing.assert_allclose(found, means / np.linalg.norm(means, axis=1, keepdims=True), atol=1e-6)
        ids = [uzaleat.load().encode(text) for text in texts]
        for given, count in (texts[0], 1), (ids[0], 1), (ids, 20):
            raw = server.client.embeddings.with_raw_response.create(
                model="any", input=given, encoding_format="float", dimensions=32, user="someone"
            )
            reply = openai.types.CreateEmbeddingResponse.model_validate_json(raw.text, strict=True)
            assert [one.index for one in reply.data] == [*range(count)]
            assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, ids[:count]))
            np.testing.assert_allclose([one.embedding for one in reply.data], found[:count], atol=1e-6)
        for body, words in [
            ({"input": ""}, "empty"),
            ({"input": []}, "at least 1"),
            ({"input": "a", "encoding_format": "int8"}, "'float' or 'base64'"),
            ({"input": "a", "prompt_name": "query"}, "no prompt named 'query'"),
            ({"input": "a " * 99}, "limit is 32"),
            ({"input": ["a", "a " * 99]}, "input[1] has"),
            ({"input": "a", "dimensions": 3}, "32"),
        ]:
            status, reply = server.ask("/v1/embeddings", body)
            assert status == 400 and words in reply["error"]["message"]
        with pytest.raises(openai.BadRequestError, match="is an encoder"):
            server.client.completions.create(model="any", prompt="a")


def test_a_plugin_of_five_functions_takes_turns(train):
    train(plugin=NGRAM, hidden=None, layers=None)
    model = uzaleat.load(plugin=NGRAM)
    with serving("model.uleat", f"--plugin={NGRAM}") as server, ThreadPoolExecutor(4) as pool:
        create = server.client.completions.create
        found = pool.map(lambda seed: create(model="any", prompt="The", seed=seed).choices[0].text, range(4))
        assert list(found) == [model.generate("The", seed=seed, max_tokens=16).text for seed in range(4)]
        with pytest.raises(openai.BadRequestError, match="response_format needs the function model_logits"):
            create(model="any", prompt="The", extra_body={"response_format": {"type": "json_object"}})
