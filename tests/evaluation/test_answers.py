"""Written answers: in batches as they are alone, scored by `evaluate`, and beside another model's."""

import gc
import json
import pickle
import weakref
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

import uzaleat
from tests.backends.vulkan.devices import chosen_device
from tests.evaluation.conftest import CALL, KNOWN, calling, chat
from uzaleat.data import Source, prepare
from uzaleat.engine import decode_state
from uzaleat.engine.memory import slot_bytes
from uzaleat.evaluation import answer_all, questions_in, questions_of
from uzaleat.evaluation.answers import GREEDY
from uzaleat.model import opened
from uzaleat.modelfile.header import Header
from uzaleat.tokenizer import Dialogue, Message

TEMPLATE = Path(__file__).parents[2] / "template/models/five_functions.py"
PROMPTS = ["The", "A class", "x", "Objects are", "of the " * 3]
PARROT = """
class Parrot:
    def model_init(self, vocab_size): pass
    def model_train_step(self, input, target): return 1.0
    def model_save(self, path): open(path, "w").write("x")
    def model_load(self, path): pass
    def model_generate(self, prompt, output, max_tokens):
        output[:2] = prompt[-2:]
        return 2
"""


def dialogues(prompts):
    return {number: Dialogue((Message("user", text),)) for number, text in enumerate(prompts)}


def test_what_it_knows_is_right(scholar, jsonl):
    model = uzaleat.load(scholar)
    result = model.evaluate(data := jsonl("known.jsonl", KNOWN), answers=True)
    assert (result.answers, result.exact_match, result.f1, result.cut_off) == (6, 1, 1, 0)
    assert (result.json_answers, result.json_match, result.tool_calls, result.tool_call_match) == (1, 1, 1, 1)
    assert asdict(result).items() >= asdict(model.evaluate(data)).items()


def test_other_answers_are_scored_by_structure_and_by_tokens(scholar, jsonl):
    elsewhere = {"function": CALL["function"] | {"arguments": {"days": 2, "port": "Hel"}}}
    rows = [chat("cat", "a dog says meow"), chat("json", '{"b":[true],"a":1}'), calling(elsewhere), chat("sum", "7")]
    model, data = uzaleat.load(scholar), jsonl("other.jsonl", rows)
    result = model.evaluate(data, answers=True)
    assert (result.exact_match, result.json_match, result.tool_call_parse, result.tool_call_match) == (0.5, 1, 1, 0)
    assert result.cut_off == 0  # though the reasoning is longer than the limit for "7"
    assert model.evaluate(data, answers=True, limit=1).f1 == 0.75
    short = model.evaluate(data, answers=True, max_tokens=3)
    assert (short.cut_off, short.exact_match, short.json_parse) == (1, 0, 0)


def test_each_learned_turn_is_a_question_with_the_prompt_of_a_chat(scholar, jsonl):
    rows = [chat("a", "b", "c", "d", "e", "f", system="S"), {"text": "No answer."}]
    rows[0]["messages"][3]["weight"] = 0
    tokenizer = opened(uzaleat.load(scholar))[1].tokenizer
    documents = prepare(Source((str(jsonl("rows.jsonl", rows)),)), tokenizer=tokenizer).documents
    first, last = questions_in(documents, tokenizer)
    assert [(one.text, tokenizer.decode(one.wanted_ids)) for one in (first, last)] == [("a", "b"), ("e", "f")]
    history = " ".join(tokenizer.decode(last.prompt.ids).split())
    assert history == "system S user a assistant b user c assistant d user e assistant"
    assert tokenizer.decode(last.prompt.ids[: last.prompt.head]).split() == ["system", "S", "user"]


def test_plain_text_has_no_answers(trained, notes):
    with pytest.raises(uzaleat.UzaleatError, match="--answers needs prompts with answers"):
        uzaleat.load(trained).evaluate(notes, answers=True)
    with pytest.raises(uzaleat.UzaleatError, match="add --answers"):
        uzaleat.load(trained).evaluate(notes, limit=3)


@pytest.mark.parametrize(
    "code",
    [{"arch": "gpt2"}, pytest.param({"arch": "rwkv7"}, marks=pytest.mark.full), {"plugin": TEMPLATE}],
    ids=["attention", "recurrent", "plugin"],
)
def test_a_batch_writes_what_each_prompt_gets_alone(train, code):
    train(**code)
    model = uzaleat.load(plugin=code.get("plugin"))
    for sampling in {"temperature": 0}, {"top_k": 9, "stop": "e", "cfg_scale": 1.5}:
        together = model.answer(PROMPTS, slots=3, seed=7, max_tokens=30, **sampling)
        alone = [model.generate(text, seed=7 + at, max_tokens=30, **sampling) for at, text in enumerate(PROMPTS)]
        assert [(one.text, one.token_ids, one.stopped) for one in together] == [
            (one.text, one.token_ids, one.stopped) for one in alone
        ]


def test_a_plugin_with_only_five_functions_has_answers_and_no_loss(train, here, jsonl):
    (plugin := here / "parrot.py").write_text(PARROT)
    train(data := jsonl("known.jsonl", KNOWN[:2]), plugin=plugin)
    result = uzaleat.load(plugin=plugin).evaluate(data, answers=True)
    assert (result.loss, result.answers, result.exact_match) == (None, 3, 0)


def test_on_vulkan(scholar):
    prompts = ["cow", "json", "cat"]
    answers = uzaleat.load(scholar, device=chosen_device().index, precision="fp32").answer(prompts, temperature=0)
    assert [answer.text for answer in answers] == ["Корова: му!", '{"a": 1, "b": [true]}', "A cat says meow."]


def test_a_prompt_beyond_the_context_keeps_its_system_text_and_its_end(scholar, heard, monkeypatch):
    read, usual = [], uzaleat.generation.batching.SlotBatch.admit
    monkeypatch.setattr(
        "uzaleat.generation.batching.SlotBatch.admit",
        lambda batch, job: read.append([*job.work.readings[0]]) or usual(batch, job),
    )
    model = uzaleat.load(scholar, monitor=heard)
    model.answer(["z" * 400 + " end"], system="Be brief", max_tokens=20)
    assert len(read[0]) == 192 - 20 and "1 of the prompts" in heard.warnings
    assert "Be brief" in model.decode(read[0]) and model.decode(read[0]).endswith("z end\nassistant\n")


@pytest.mark.parametrize("arch", ["gpt2", pytest.param("rwkv7", marks=pytest.mark.full)])
def test_between_steps_it_moves_no_weight_and_keeps_no_memory(train, weight_bits, arch):
    written = []

    class Asking(uzaleat.Callback):
        def on_step_end(self, trainer, step, loss, batch, seconds):
            runtime, tokenizer = trainer.runtime, trainer.plan.data.tokenizer
            held = runtime.engine.device.bytes
            questions = questions_of(dialogues(PROMPTS), tokenizer, knows_turns=False)
            written.append(answer_all(runtime, tokenizer, questions, replace(GREEDY, max_tokens=5), slots=4))
            assert runtime.engine.device.bytes == held

    train(arch=arch, steps=3, callback=Asking())
    train(arch=arch, steps=3, model="quiet.uleat")
    assert weight_bits() == weight_bits("quiet.uleat")
    last = uzaleat.load().answer(PROMPTS, temperature=0, max_tokens=5)
    assert sorted(answer.token_ids for answer in written[-1]) == sorted(answer.token_ids for answer in last)


def test_slots_read_past_a_short_context_and_no_question_is_begun_after_the_time(scholar, heard, monkeypatch):
    runtime, header = opened(uzaleat.load(scholar))
    runtime.use_context(8)
    ask = partial(answer_all, runtime, header.tokenizer, questions_of(dialogues(["cow", "cat"]), header.tokenizer))
    assert [answer.text for answer in ask(context=192, monitor=heard)] == ["Корова: му!", "A cat says meow."]
    assert not heard.warnings
    ended = []
    monkeypatch.setattr("uzaleat.evaluation.answers.time", SimpleNamespace(monotonic=lambda: len(ended)))
    assert [answer.text for answer in ask(context=192, slots=1, seconds=1, on_answer=ended.append)] == ["Корова: му!"]


def test_answers_that_do_not_fit_the_memory_together_take_turns(scholar, monkeypatch):
    prompts, model = [letter * 100 for letter in "wxyz"], uzaleat.load(scholar)
    expected = [answer.text for answer in model.answer(prompts, temperature=0, max_tokens=8)]
    monkeypatch.setattr(decode_state, "FIRST_BYTES", 0)
    monkeypatch.setattr(decode_state, "MIN_ROOM", 2)
    engine = opened(model)[0].engine
    spare = (slot_bytes(engine, 192) - slot_bytes(engine, 64)) * 3  # of cache, for under three prompts
    monkeypatch.setattr(
        engine.device,
        "spare_bytes",
        lambda unwritten=0, before=engine.device.bytes: spare + before - engine.device.bytes,
    )
    assert [answer.text for answer in model.answer(prompts, slots=4, temperature=0, max_tokens=8)] == expected


def test_against_has_the_other_models_own_figures_and_holds_one_at_a_time(scholar, trained, jsonl, heard, monkeypatch):
    data, running, start = jsonl("known.jsonl", KNOWN[:2]), weakref.WeakSet(), Header.start
    alone = [asdict(uzaleat.load(path).evaluate(data, answers=True)) for path in (scholar, trained)]

    def watched(*arguments):
        assert not running
        running.add(runtime := start(*arguments))
        return runtime

    monkeypatch.setattr(Header, "start", watched)
    model = uzaleat.load(scholar, monitor=heard)
    gc.disable()
    try:
        both = model.evaluate(data, answers=True, against=trained)
        assert asdict(both) == alone[0] | {"against": alone[1]}
        assert "the tokenizers differ" in heard.warnings
        heard.warnings = ""
        same = model.evaluate(data, against=uzaleat.load(scholar))
    finally:
        gc.enable()
    assert same.against.loss == same.loss and not heard.warnings
    assert pickle.loads(pickle.dumps(both)) == both


@pytest.mark.full
def test_what_is_wrong_with_the_second_model_is_said_of_it(train, scholar, jsonl, heard):
    train(arch="bert", steps=1, model="encoder.uleat")
    model, data = uzaleat.load(scholar, monitor=heard), jsonl("known.jsonl", KNOWN)
    for other, message in ("none.uleat", "does not exist.*name another$"), ("encoder.uleat", "is an encoder"):
        with pytest.raises(uzaleat.UzaleatError, match=f"^--against: {other} {message}"):
            model.evaluate(data, answers=True, against=other)
    model.evaluate(data, against="encoder.uleat")
    assert "no figure of the loss compares" in heard.warnings


@pytest.mark.full
def test_a_published_model_answers_as_in_transformers():
    import transformers

    name, prompts = "HuggingFaceTB/SmolLM2-135M-Instruct", ["What is the capital of Japan?", "Name a colour.", "Hi"]
    try:
        answers = uzaleat.load(name).answer(prompts, temperature=0, max_tokens=12)
    except uzaleat.UzaleatError as error:
        if "cannot be reached" not in str(error):
            raise
        pytest.skip(str(error))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name).float()
    for prompt, answer in zip(prompts, answers, strict=True):
        asked = tokenizer.apply_chat_template(
            chat(prompt)["messages"], add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        ids = theirs.generate(**asked, do_sample=False, max_new_tokens=12)[0, asked["input_ids"].shape[1] :]
        assert answer.text == tokenizer.decode(ids, skip_special_tokens=True)


def test_the_commands_show_both_models(script, scholar, trained, jsonl):
    flags = ["--model", scholar, "--against", trained]
    data = ["--data", jsonl("known.jsonl", KNOWN[:2]), "--answers"]
    result = json.loads(script("eval", *flags, *data, "--json").stdout)
    assert list(result) == [*result["against"], "against"] and result["exact_match"] > result["against"]["exact_match"]
    rows = [line.split() for line in script("eval", *flags, *data).stdout.splitlines()]
    assert rows[0] == [str(scholar), str(trained)] and ["Exact", "match", "100.0%", "0.0%"] in rows

    other = uzaleat.load(trained).chat(temperature=0, max_tokens=20)
    first, second = (other.reply(line).finish().text.removesuffix("\n") for line in ("cat", "more"))
    said = script("chat", *flags, "--temperature=0", "--max-tokens=20", typed="cat\nmore\n").stdout
    replies = zip(("A cat says meow.", "It purrs."), (first, second), strict=True)
    assert said == "".join(f"[{scholar}]\n{own}\n[{trained}]\n{its}\n" for own, its in replies)
