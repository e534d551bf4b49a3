"""Under the templates of published models, ids and scores are those of transformers."""

import datetime
import random

import pytest

from tests.interop.peers import transformers_tokenizer
from tests.tokenizer.published import FOLDER, published, template
from uzaleat.tokenizer import Dialogue, Message, ToolCall
from uzaleat.tokenizer.dialogue import exchange

NAMED = "qwen2_5 qwen3 qwen3_5_think qwen3_5_nothink llama3_1 llama3_2 gemma3 gemma4 lfm2 lfm2_2_5 phi4 phi4_mini"
NAMED = [*NAMED.split(), "mistral", "mistral_7b_v0_3", "mistral_nemo", "smollm2", "smollm3"]
WITHOUT_CALLS = {"gemma3", "lfm2", "phi4", "phi4_mini", "mistral", "smollm2", "smollm3"}
ODD = ["inkling", "llama3_1_v2"]  # one's end token cannot be guessed, and the other always writes a generation prompt
OTHERS = sorted({path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training")} - {*NAMED, *ODD})

PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "<name>"}}, "required": ["port"]}
TIDE = {"type": "function", "function": {"name": "tide", "description": "The next [high] tide.", "parameters": PORT}}
CALL = ToolCall("tide", {"port": "Łeba <east>", "days": [1, 2]}, "call00001")
RESULT = Message("tool", '{"time": "14:05"}', tool_call_id=CALL.id, name="tide")
ASKED, TOLD = Message("user", "When is high tide?"), Message("assistant", "At five past two.")
MORE = exchange(" And if a < b[0]?\n", "Then a is less.").messages
THOUGHT = Message("assistant", "No.", reasoning="7 times 13 is 91.")
DIALOGUES = {
    "plain": exchange("Name a tree.", "The alder."),
    "with a system message": exchange("Name a tree.", "The alder.").with_system("Be brief."),
    "many turns": Dialogue((ASKED, TOLD, *MORE, ASKED, TOLD)),
    "many turns and a system message": Dialogue((ASKED, TOLD, *MORE, *exchange("user", "a").messages)).with_system(
        "S."
    ),
    "weights": Dialogue((ASKED, Message("assistant", "Never.", weight=0), *MORE)),
    "reasoning": Dialogue((ASKED, THOUGHT)),
    "reasoning in many turns": Dialogue((ASKED, THOUGHT, MORE[0], THOUGHT)),
    "tools": Dialogue((ASKED, Message("assistant", "", tool_calls=(CALL,)), RESULT, TOLD), (TIDE,)),
    "tools, reasoning and more": Dialogue(
        (ASKED, Message("assistant", "", reasoning="I will look.", tool_calls=(CALL,)), RESULT, THOUGHT, *MORE), (TIDE,)
    ),
}


def their_ids(theirs, dialogue, count, prompts=False, **more):
    given = Dialogue(dialogue.messages[:count], dialogue.tools).to_json()
    return theirs.apply_chat_template(
        given["messages"], given.get("tools"), add_generation_prompt=prompts, return_dict=False, **more
    )


def answers_of(ours, layout):
    """For each scored stretch, the ids before it and its own, as the answers come."""
    found = []
    for ids, scored in map(ours.encode_spans, layout.sequences):
        assert scored[-1]
        starts = [at for at in range(1, len(ids)) if scored[at] and not scored[at - 1]]
        found += [(ids[:at], ids[at : [*scored, False].index(False, at)]) for at in starts]
    return found


def check(ours, theirs, dialogue, layout, **variables):
    """Each answer is scored once, after its generation prompt, as it is written when it is the last."""
    found, spell = answers_of(ours, layout), ours.spell
    learned = [number for number, message in enumerate(dialogue.messages) if message.is_learned]
    assert len(found) == len(learned)
    for number in learned:
        prompt, whole = (their_ids(theirs, dialogue, n, n == number, **variables) for n in (number, number + 1))
        assert ours.chat_prompt(Dialogue(dialogue.messages[:number], dialogue.tools)).ids == prompt
        if dialogue.messages[number].reasoning:  # which may be generated only with thinking on
            opened = their_ids(theirs, dialogue, number, True, **{"enable_thinking": True} | variables)
            prompt = opened if whole[: len(prompt)] != prompt and whole[: len(opened)] == opened else prompt
        ((before, own),) = [
            (before, own)
            for before, own in found
            if len(prompt) - 1 <= len(before) <= len(prompt) and spell(before + own).startswith(spell(prompt))
        ]
        assert dialogue.messages[number].content.strip() in spell(own)
        if spell(whole).startswith(spell(prompt)):
            assert before + own == whole[: len(before + own)]
            assert not ours.decode(whole[len(before + own) :]).strip()


@pytest.mark.parametrize("name", NAMED)
def test_ids_are_those_of_transformers(name, tmp_path):
    ours, theirs = published(tmp_path, name), transformers_tokenizer(tmp_path)
    for (kind, dialogue), layout in zip(DIALOGUES.items(), ours.lay_out([*DIALOGUES.values()]), strict=True):
        assert bool(layout.refusal) == (kind.startswith("tools") and name in WITHOUT_CALLS), (kind, layout.refusal)
        if not layout.refusal:
            check(ours, theirs, dialogue, layout)
            ids, _ = ours.encode_spans(layout.sequences[-1])
            loses_system = name.startswith("mistral_") and "system" in kind  # once an answer follows
            assert (ids == their_ids(theirs, dialogue, None)[: len(ids)]) != loses_system, kind


@pytest.mark.full
@pytest.mark.parametrize("name", OTHERS)
def test_every_other_template_agrees_or_refuses(name, tmp_path):
    ours, theirs = published(tmp_path, name), transformers_tokenizer(tmp_path)
    for dialogue, layout in zip(DIALOGUES.values(), ours.lay_out([*DIALOGUES.values()]), strict=True):
        if not layout.refusal:
            check(ours, theirs, dialogue, layout)
        elif not layout.refusal.startswith(("it writes no", "it does not write")):
            with pytest.raises(Exception, match=layout.refusal[:12]):
                [their_ids(theirs, dialogue, count) for count in range(2, len(dialogue.messages) + 1)]


@pytest.mark.parametrize("name", [name for name in NAMED if (FOLDER / f"{name}_training.jinja").exists()])
def test_what_is_scored_is_what_the_twin_marks(name, tmp_path):
    """A twin may mark the generation prompt too, and the space after the end of a turn."""
    ours, theirs = published(tmp_path, name), transformers_tokenizer(tmp_path)
    kinds = ["plain"] + ["reasoning"] * (name != "qwen3_5_nothink")  # whose twin takes reasoning for the prompt's
    kinds += ["tools"] * (name not in {*WITHOUT_CALLS, "qwen3"})
    for dialogue in map(DIALOGUES.get, kinds):
        given, twin = dialogue.to_json(), template(f"{name}_training")
        marked = theirs.apply_chat_template(
            given["messages"], given.get("tools"), chat_template=twin, return_assistant_tokens_mask=True
        )
        ids, scored = ours.encode_spans(ours.lay_out([dialogue])[0].sequences[-1])
        assert ids == marked["input_ids"][: len(ids)]
        pairs = list(zip(ids, scored, marked["assistant_masks"], strict=False))
        unmarked = [token for token, is_scored, is_marked in pairs if is_scored and not is_marked]
        assert ours.spell(unmarked).replace("\n\n", "") == ""  # that token begins in Qwen3.5's generation prompt
        extra = ours.spell(token for token, is_scored, is_marked in pairs if is_marked and not is_scored)
        prompt = ours.spell(their_ids(theirs, dialogue, 1, True)[len(their_ids(theirs, dialogue, 1)) :])
        assert all(word in prompt for word in extra.split()), extra


def spelled(ours, dialogue):
    (layout,) = ours.lay_out([dialogue])
    return [ours.spell(own) for _, own in answers_of(ours, layout)], layout


def test_an_answer_that_qwen3_rewrites_has_a_sequence_of_its_own(tmp_path):
    ours = published(tmp_path, "qwen3")
    answers, layout = spelled(ours, DIALOGUES["reasoning in many turns"])
    assert answers == ["<think>\n7 times 13 is 91.\n</think>\n\nNo.<|im_end|>"] * 2
    assert (len(layout.sequences), layout.losses) == (2, [])
    assert len(published(tmp_path, "qwen2_5").lay_out([DIALOGUES["many turns"]])[0].sequences) == 1


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "deepseek_r1_distill"])
def test_reasoning_in_the_text_is_the_same_as_in_its_field(name, tmp_path):
    ours = published(tmp_path, name)
    (answer,), _ = spelled(ours, exchange(ASKED.content, "<think>\n7 times 13 is 91.\n</think>\n\nNo."))
    assert [answer] == spelled(ours, DIALOGUES["reasoning"])[0] and "7 times 13 is 91.\n</think>\n\nNo.<" in answer


def test_a_variable_moves_text_from_the_answer_to_the_prompt(tmp_path):
    ours, theirs = published(tmp_path, "qwen3"), transformers_tokenizer(tmp_path)
    assert spelled(ours, DIALOGUES["plain"])[0] == ["<think>\n\n</think>\n\nThe alder.<|im_end|>"]
    ours = ours.with_template(ours.chat_template, {"enable_thinking": False})
    for dialogue, layout in zip(DIALOGUES.values(), ours.lay_out([*DIALOGUES.values()]), strict=True):
        check(ours, theirs, dialogue, layout, enable_thinking=False)
    assert spelled(ours, DIALOGUES["plain"])[0] == ["The alder.<|im_end|>"]
    answers, layout = spelled(ours, DIALOGUES["reasoning"])
    assert (answers, layout.losses) == (["No.<|im_end|>"], ["reasoning"])


def test_what_a_template_leaves_out_is_told(tmp_path):
    offered = Dialogue((ASKED, THOUGHT), (TIDE,))
    assert published(tmp_path, "smollm2").lay_out([offered])[0].losses == ["reasoning", "tools"]
    talking = Dialogue((ASKED, Message("assistant", "I will look.", tool_calls=(CALL,))))
    assert published(tmp_path, "llama3_1").lay_out([talking])[0].losses == ["text"]
    assert [one.losses for one in published(tmp_path, "qwen3").lay_out([offered, talking])] == [[], []]


def test_a_greeting_is_scored_only_where_the_template_has_a_prompt_for_it(tmp_path):
    dialogue = Dialogue((Message("assistant", "Hello."), ASKED, TOLD)).with_system("S.")
    assert [len(spelled(published(tmp_path, name), dialogue)[0]) for name in ("qwen2_5", "qwen3_5_think")] == [2, 1]


def test_a_result_or_a_later_system_message_that_a_template_drops(tmp_path):
    assert "no tool results" in published(tmp_path, "phi4").lay_out([Dialogue((ASKED, RESULT, TOLD))])[0].refusal
    dialogue = Dialogue((ASKED, TOLD, Message("system", "S."), *MORE))
    assert [published(tmp_path, n).lay_out([dialogue])[0].losses for n in ("smollm3", "qwen3")] == [
        ["later system"],
        [],
    ]


@pytest.mark.parametrize(("name", "text"), [("gemma4", "<think>So.</think>"), ("qwen3_5_nothink", "So.\n</think>\n")])
def test_reasoning_in_the_text_beside_a_call(name, text, tmp_path):
    answers = Message("assistant", text, tool_calls=(CALL,)), Message("assistant", "", 1, "So.", (CALL,))
    inline, apart = published(tmp_path, name).lay_out([Dialogue((ASKED, answer)) for answer in answers])
    assert inline == apart and "reasoning" not in inline.losses


def test_the_date_is_today_or_the_one_given(tmp_path):
    ours = published(tmp_path, "llama3_2")
    for day, written in ("2031-02-03", "03 Feb 2031"), (None, datetime.date.today().strftime("%Y")):
        (layout,) = ours.lay_out([DIALOGUES["plain"]], day)
        assert written in ours.spell(ours.encode_spans(layout.sequences[0])[0])


@pytest.mark.parametrize("name", NAMED)
def test_text_that_spells_a_control_token_stays_text(name, tmp_path):
    ours, rng = published(tmp_path, name), random.Random(0)

    def controls(text):
        call = Message("assistant", "", 1, text, (ToolCall("f", {text: [text]}, CALL.id),))
        tool = {"type": "function", "function": {"name": "f", "description": text, "parameters": PORT}}
        calls = () if name in WITHOUT_CALLS else (call, Message("tool", text, tool_call_id=CALL.id))
        messages = (Message("user", text), *calls, Message("assistant", text))
        (layout,) = ours.lay_out([Dialogue(messages, (tool,)).with_system(text)])
        ids, _ = ours.encode_spans(layout.sequences[-1])
        assert text in ours.decode(ids)
        return [token for token in ids if token in ours.control_ids]

    texts = [ours.spell([token]) for token in ours.control_ids]
    hostile = ["".join(texts), "ꀀꀁ<|im_/thinkend|>", *("x".join(rng.sample(texts, 2))[2:-2] for _ in range(3))]
    assert all(controls(text) == controls("a") for text in hostile)


def test_a_long_dialogue_is_one_sequence_or_has_a_bounded_history(tmp_path):
    dialogue = Dialogue(tuple(m for n in range(60) for m in exchange(f"Q{n}?", f"A{n}.").messages)).with_system("S.")
    ours, theirs = published(tmp_path, "gemma3"), transformers_tokenizer(tmp_path)
    answers, layout = spelled(ours, dialogue)
    assert answers == [f"A{n}.<end_of_turn>" for n in range(60)]
    assert ours.encode_spans(*layout.sequences)[0] == their_ids(theirs, dialogue, None)[:-1]

    ours, theirs = published(tmp_path, "qwen3"), transformers_tokenizer(tmp_path)
    answers, layout = spelled(ours, dialogue)
    assert answers == [f"<think>\n\n</think>\n\nA{n}.<|im_end|>" for n in range(60)]
    recent = Dialogue(dialogue.messages[-68:-2]).with_system("S.")
    assert ours.encode_spans(layout.sequences[-2])[0] == their_ids(theirs, recent, None)[:-1]
