"""`data`, `train`, `eval`, `chat`, the server and exports see the same ids."""

import json
import math
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest

import uzaleat
from tests.interop.checkpoints import edit, save_checkpoint
from tests.interop.peers import llama_cpp, transformers_logits, transformers_model, transformers_tokenizer
from tests.serving.servers import serving
from tests.tokenizer.published import FOLDER, save_published
from uzaleat import UzaleatError
from uzaleat.objectives import NextToken

TOOL = {"type": "function", "function": {"name": "tide", "parameters": {"type": "object", "properties": {}}}}
CALL = {"id": "call00001", "type": "function", "function": {"name": "tide", "arguments": {"port": "Łeba"}}}
CALLING = [
    {"role": "user", "content": "When?"},
    {"role": "assistant", "content": "", "reasoning_content": "I will look.", "tool_calls": [CALL]},
    {"role": "tool", "content": "14:05", "tool_call_id": "call00001"},
]


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + turns


SPACES = "", "\n\n", "  ", "", "\n"  # which join the end of a role line
ROWS = [
    {"messages": chat(*(f"{SPACES[n * m % 5]}{n}, and {m}." for m in range(1, 3 + n % 4 * 4)), system="Count.")}
    for n in range(40)
]


@pytest.fixture
def base(here):
    def base(name):
        save_checkpoint(here / "base", "llama", vocab_size=420, max_position_embeddings=512)
        edit(here / "base/config.json", eos_token_id=...), (here / "base/generation_config.json").unlink()
        return str(save_published(here / "base", name))

    return base


@pytest.fixture
def data(jsonl):
    return jsonl("chats.jsonl", ROWS).name


def tokens(script, *arguments):
    return list(map(json.loads, script("data", *arguments, "--tokens").stdout.splitlines()))


@pytest.mark.full
def test_data_needs_only_a_tokenizer_of_any_family(here, script, jsonl):
    edit(save_published(here / "m", "gemma3") / "config.json", model_type="gemma3", text_config={"vocab_size": 999})
    rows = [chat("a", "b"), [*chat("Are you there?"), *chat("Hello?", "Yes.")], chat("<start_of_turn>", "c\x1b")]
    jsonl("d.jsonl", [{"messages": row} for row in rows])
    first, _ = tokens(script, "d.jsonl", "--from", "m")
    theirs = transformers_tokenizer("m")
    assert first["ids"] == theirs.apply_chat_template(rows[0], return_dict=False)[:-1]
    assert first["scored"] == [False] * (len(first["ids"]) - 2) + [True, True]

    done = script("data", "d.jsonl", "--from", "m", "--context", 16)
    assert "d.jsonl:2: skipped: the chat template refuses it: Conversation roles must alternate" in done.stderr
    assert "2 read, 1 skipped" in done.stdout and "⟦b<end_of_turn>⟧" in done.stdout and "\x1b" not in done.stdout
    summary = json.loads(script("data", "d.jsonl", "--from", "m", "--context", 20, "--json").stdout)
    assert [summary[name] for name in ("records", "skipped", "sequences", "cut")] == [2, 1, 2, 1]
    assert summary["lengths"]["shortest"] == len(first["ids"]) - 1
    assert "d.jsonl:2: the chat" in script("data", "d.jsonl", "--from", "m", "--strict", status=1).stderr


@pytest.mark.full
@pytest.mark.parametrize("name", ["qwen3", "gemma3"])
def test_train_and_eval_take_the_sequences_that_data_prints(base, data, jsonl, name, monkeypatch):
    printed = list(uzaleat.Sequences(data, from_=base(name), context=64))
    whole, theirs = list(uzaleat.Sequences(data, from_="base")), transformers_tokenizer("base")
    assert max(len(one["ids"]) for one in printed) <= 65 < max(len(one["ids"]) for one in whole)
    assert sum(sum(one["scored"]) for one in printed) == sum(sum(one["scored"]) for one in whole)
    # Each is the record with some of its exchanges left out, as a chat leaves them out.
    parts = {
        tuple(theirs.apply_chat_template(row["messages"][:1] + row["messages"][first:last], return_dict=False)[:-1])
        for row in ROWS
        for first in range(1, len(row["messages"]), 2)
        for last in range(first + 2, len(row["messages"]) + 1, 2)
    }
    assert {tuple(one["ids"]) for one in printed} <= parts

    seen = []

    def spy(self, batch, random):
        seen.extend((one.inputs.tolist(), (one.targets >= 0).tolist()) for one in batch.split(1))
        return batch

    monkeypatch.setattr(NextToken, "transform", spy)
    held = jsonl("held.jsonl", [{"messages": chat("x", "y")}])
    uzaleat.train(data, from_="base", context=64, epochs=1, holdout=held, lr=1e-9, sample_every=0, precision="fp32")
    assert sorted(seen) == sorted((one["ids"][:-1], one["scored"][1:]) for one in printed)

    peer, nats = transformers_model("base"), []
    for ids, scored in (one.values() for one in printed):
        logits = transformers_logits(peer, ids[:-1]).astype(float)
        nats += [
            math.log(sum(math.e**row)) - row[i] for row, i, yes in zip(logits, ids[1:], scored[1:], strict=True) if yes
        ]
    result = uzaleat.load(context=64, precision="fp32").evaluate(data)
    assert (result.tokens, result.loss) == (len(nats), pytest.approx(sum(nats) / len(nats), 1e-4))


def test_a_chat_that_outgrows_the_context_sees_what_training_sees(base, jsonl, monkeypatch):
    uzaleat.import_model(base("gemma3"))
    texts, prompts = [f"{n}." for n in range(24)], []

    def replying(runtime, tokenizer, prompt, *_):
        prompts.append(prompt)
        return SimpleNamespace(text=(text := texts[2 * len(prompts) - 1]), token_ids=[*tokenizer.encode(text), 0])

    monkeypatch.setattr("uzaleat.generation.chat.Completion", replying)
    conversation = uzaleat.load(context=64).chat("Count.")
    for text in texts[::2]:
        conversation.reply(text)
    data = jsonl("d.jsonl", [{"messages": conversation.messages}])
    *earlier, last = uzaleat.Sequences(data, from_="model.uleat", context=64)
    assert earlier and last["ids"][: len(prompts[-1])] == prompts[-1]
    assert last["scored"][len(prompts[-1]) - 1 :] == [False, *[True] * (len(last["ids"]) - len(prompts[-1]))]


def test_a_record_of_several_sequences_is_held_out_whole(base, jsonl):
    rows = [{"messages": chat(*(f"Record {n}, {m}." for m in range(6)))} for n in range(200)]

    class Looking(uzaleat.Callback):
        def on_train_begin(self, trainer):
            self.data = trainer.plan.data

    uzaleat.train(jsonl("d.jsonl", rows), from_=base("qwen3"), steps=1, sample_every=0, callback=(looking := Looking()))
    sides = looking.data.train, looking.data.held_out
    numbers = [[one.messages[0].content for one in side.records(looking.data.tokenizer)] for side in sides]
    assert len(numbers[0]) + len(numbers[1]) == 600 and set(numbers[0]).isdisjoint(numbers[1])
    assert (looking.data.copies, looking.data.unlearned_tokens) == (0, 0)


@pytest.fixture
def without_thinking(base, data):
    uzaleat.train(data, from_=base("qwen3"), template_set={"enable_thinking": False}, steps=2, sample_every=0)
    return transformers_tokenizer("base")


def test_a_variable_stays_with_the_model_in_chat_the_server_and_an_export(without_thinking, monkeypatch):
    def expected(messages, thinks=False):
        options = {"add_generation_prompt": True, "return_dict": False, "enable_thinking": thinks}
        return without_thinking.apply_chat_template(messages, **options)

    prompts = []
    monkeypatch.setattr("uzaleat.generation.chat.Completion", lambda *arguments: prompts.append(arguments[2]))
    uzaleat.load().chat().reply("Hi")
    uzaleat.load(template_set="enable_thinking=True").chat().reply("Hi")
    assert prompts == [expected(chat("Hi")), expected(chat("Hi"), thinks=True)]
    assert "--template-set enable_thinking=false" in uzaleat.load().info()["runs"][0]["command"]

    sent = json.loads(json.dumps(CALLING))
    sent[1]["tool_calls"][0]["function"]["arguments"] = json.dumps(CALL["function"]["arguments"])
    with serving("model.uleat") as server:
        common = {"model": "model", "max_tokens": 8, "temperature": 0}
        reply = server.client.chat.completions.create(messages=sent, **common)
        same = server.client.completions.create(prompt=expected(CALLING), **common)
    assert (reply.usage.prompt_tokens, reply.choices[0].message.content) == (
        len(expected(CALLING)),
        same.choices[0].text,
    )

    uzaleat.load().export("hf", format="hf")
    exported, options = transformers_tokenizer("hf"), {"add_generation_prompt": True, "return_dict": False}
    assert exported.apply_chat_template(CALLING, **options) == expected(CALLING)
    assert exported.apply_chat_template(CALLING, **options, enable_thinking=True) == expected(CALLING, thinks=True)


@pytest.mark.full
@pytest.mark.parametrize("template", [None, "chatml"])
def test_llama_cpp_sees_the_same_ids(without_thinking, template):
    model = uzaleat.load(template=template)
    model.export("m.gguf", format="gguf")
    model.export("hf", format="hf")
    given = {"messages": [*CALLING, *chat("Is that so?", "Yes.")[1:], *chat("Thanks.")], "tools": [TOOL]}
    with llama_cpp("m.gguf") as peer:
        ids = peer.ids(peer.ask("/apply-template", **given)["prompt"])
    theirs = transformers_tokenizer("hf")
    text = theirs.apply_chat_template(given["messages"], given["tools"], add_generation_prompt=True, tokenize=False)
    assert theirs.decode(ids).replace(', "description": ""', "") == text  # llama.cpp gives every tool one


@pytest.mark.full
@pytest.mark.parametrize("name", ["qwen3_5_nothink", "llama3_1"])
def test_the_variables_that_llama_cpp_passes_change_no_prompt(base, name):
    uzaleat.import_model(base(name))
    uzaleat.load().export("m.gguf", format="gguf")
    with llama_cpp("m.gguf") as peer:
        ids = peer.ids(peer.ask("/apply-template", messages=chat("Hi"))["prompt"])
    theirs = transformers_tokenizer("base")
    assert ids == theirs.apply_chat_template(chat("Hi"), add_generation_prompt=True, return_dict=False)


def test_an_empty_system_message_turns_off_the_default_text(here, jsonl):
    messages = [{"role": "system", "content": ""}, *chat("a", "b")]
    (sequence,) = uzaleat.Sequences(
        jsonl("d.jsonl", [{"messages": messages}]), from_=save_published(here / "m", "smollm2")
    )
    assert sequence["ids"] == transformers_tokenizer("m").apply_chat_template(messages, return_dict=False)[:-1]


def test_a_template_from_a_file_replaces_the_model_s(base, data, here, heard):
    text = "{% for m in messages %}\n{{ m.role }}: {{ m.content }}{{ eos_token }}\n{% endfor %}\n"
    text += "{% if add_generation_prompt %}assistant:{% endif %}"
    Path("plain.jinja").write_text(text)
    Path("windows.jinja").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    Path("config.json").write_text(json.dumps({"chat_template": text}))
    folder, row = base("gemma3"), ROWS[0]["messages"]
    expected = transformers_tokenizer(folder).apply_chat_template(row, chat_template=text, return_dict=False)[:-1]
    for name in "plain.jinja", "windows.jinja", "config.json":
        assert next(iter(uzaleat.Sequences(data, from_=folder, template=name)))["ids"] == expected
    uzaleat.train(data, from_=folder, template=here / "plain.jinja", steps=1, sample_every=0)
    assert next(iter(uzaleat.Sequences(data, from_="model.uleat")))["ids"] == expected
    assert str(here).encode() not in Path("model.uleat").read_bytes()

    uzaleat.train(data, model="new.uleat", template="plain.jinja", steps=1, hidden=32, layers=1, sample_every=0)
    assert "⟦ 0, and 2.<|im_end|>⟧" in "".join(uzaleat.Sequences(data, from_="new.uleat").lines())
    uzaleat.Sequences(data, from_="new.uleat", template=FOLDER / "gemma3.jinja", monitor=heard)
    assert "will not learn to stop" in heard.warnings


def test_chatml_gives_tools_to_a_model_whose_template_has_none(base, jsonl):
    data = jsonl("d.jsonl", [{"messages": [*CALLING, {"role": "assistant", "content": "Soon."}], "tools": [TOOL]}])
    with pytest.raises(UzaleatError, match=r"d.jsonl:1: .* writes no tool calls \(--template chatml does\)"):
        uzaleat.train(data, from_=base("gemma3"), steps=1)
    uzaleat.train(data, from_="base", template="chatml", lora=2, steps=1, sample_every=0)
    shown = "\n".join(uzaleat.Sequences(data, from_="model.uleat").lines()).replace("  | ", "")
    call = '<tool_call>\n{"name": "tide", "arguments": {"port": "Łeba"}}\n</tool_call>'
    assert f"⟦<think>\nI will look.\n</think>\n\n{call}<|im_end|>⟧" in shown


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"template": "none.jinja"}, "cannot use --template none.jinja. No such file"),
        ({"template": "chats.jsonl"}, "cannot use --template chats.jsonl"),
        ({"template_set": "enable_thinkin=false"}, "enable_thinkin, which the chat template does not use"),
        ({"template_set": {"enable_thinking": 0}}, "must be true or false"),
        ({"template_set": "messages=[]"}, "cannot give messages"),
        ({"template_set": "enable_thinking"}, "must be NAME=VALUE"),
    ],
)
def test_template_options_that_cannot_work(here, data, options, message):
    with pytest.raises(UzaleatError, match=message):
        uzaleat.Sequences(data, from_=save_published(here / "m", "qwen3"), **options)


def test_a_run_under_a_template_with_a_date_resumes_on_another_day(base, data, heard, monkeypatch, weight_bits):
    class Stopping(uzaleat.Monitor):
        def progress(self, progress):
            if progress.step == 2:
                signal.raise_signal(signal.SIGINT)

    options = {"from_": base("llama3_2"), "steps": 4, "context": 128, "sample_every": 0}
    monkeypatch.setattr("uzaleat.training.plan.datasets.today", lambda: "2031-02-03")
    uzaleat.train(data, model="whole.uleat", **options)
    with pytest.raises(KeyboardInterrupt):
        uzaleat.train(data, monitor=Stopping(), **options)
    monkeypatch.setattr("uzaleat.training.plan.datasets.today", lambda: "2031-02-04")
    uzaleat.train(data, monitor=heard, **options)
    assert "Resuming" in heard.notes and weight_bits() == weight_bits("whole.uleat")
    uzaleat.train(data, model="later.uleat", **options)
    assert weight_bits("later.uleat") != weight_bits("whole.uleat")
