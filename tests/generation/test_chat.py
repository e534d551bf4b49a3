from pathlib import Path

import pytest

import uzaleat
from uzaleat.generation import Chat
from uzaleat.options import SamplingOptions


@pytest.fixture
def chat(tokenizer, heard):
    def chat(model, system=None, knows_turns=True):
        return Chat(model, tokenizer, knows_turns, system, SamplingOptions(), heard.warning)

    return chat


def seen_for(model, conversation, text):
    """What the model has in view as it starts to answer."""
    before = len(model.views)
    conversation.reply(text).finish()
    return model.views[before]


def test_the_history_reaches_the_model(actor, chat):
    conversation = chat(model := actor("Hello", "Well"), system="Be kind")
    conversation.reply("Hi").finish()
    assert seen_for(model, conversation, "And?") == (
        "system\nBe kind\nuser\nHi\nassistant\nHello\nuser\nAnd?\nassistant\n"
    )
    assert [message["content"] for message in conversation.messages] == ["Be kind", "Hi", "Hello", "And?", "Well"]


def test_for_a_model_of_plain_text_the_conversation_is_one_text(actor, chat):
    conversation = chat(model := actor(" a time", ""), knows_turns=False)
    conversation.reply("Once upon").finish()
    assert seen_for(model, conversation, "there") == "Once upon a time\nthere"


def test_clearing_keeps_only_the_system_text(actor, chat):
    conversation = chat(model := actor("Hello", "Well"), system="Be kind")
    conversation.reply("Hi").finish()
    conversation.clear()
    assert seen_for(model, conversation, "And?") == "system\nBe kind\nuser\nAnd?\nassistant\n"


def test_the_oldest_turns_go_and_the_user_is_told_once(actor, chat, heard):
    conversation = chat(model := actor(*"ABCDE", context=70), system="Be kind")
    views = [seen_for(model, conversation, number) for number in "12345"]
    assert views[-1] == "system\nBe kind\nuser\n4\nassistant\nD\nuser\n5\nassistant\n"
    assert heard.warnings.count("oldest turns are dropped") == 1
    assert len(conversation.messages) == 11


def test_the_system_text_outlasts_a_question_longer_than_the_context(actor, chat, heard):
    conversation = chat(model := actor("Yes", context=50), system="Be kind")
    view = seen_for(model, conversation, "very " * 30 + "long?")
    assert view.startswith("system\nBe kind\n")
    assert view.endswith("very long?\nassistant\n")
    assert "reads only 50" in heard.warnings


def test_the_system_text_outlasts_an_answer_longer_than_the_context(actor, chat):
    model = actor(answer := "on and " * 30, context=50)
    assert chat(model, system="Be kind").reply("Hi").finish().text == answer
    assert all(view.startswith("system\nBe kind\n") for view in model.views)


def test_a_reply_that_was_cut_short_is_remembered_as_far_as_it_came(actor, chat):
    conversation = chat(model := actor("Hello"))
    next(iter(conversation.reply("Hi")))
    assert seen_for(model, conversation, "Stop") == "user\nHi\nassistant\nH\nuser\nStop\nassistant\n"


def test_a_recurrent_model_forgets_no_turn(train, heard, english):
    train(arch="lstm")
    conversation = uzaleat.load(monitor=heard).chat(max_tokens=2)
    for _ in range(3):
        conversation.reply(english[:200]).finish()
    assert heard.warnings == ""


ECHO = """
fn init(config) {}
fn save(path) {}
fn load(path) {}
fn train_step(input, target, lr) { return 1.0; }
fn generate(prompt, max_tokens, temperature, top_p) { return prompt; }
"""


def test_the_system_text_stays_for_a_plugin_that_generates_by_itself(train, heard):
    Path("echo.gutr").write_text(ECHO)
    train(plugin="echo.gutr")
    seen = uzaleat.load(monitor=heard).chat("Be kind", max_tokens=32).reply("very " * 30 + "long?").finish()
    assert seen.text.startswith("Be kind\n") and seen.text.endswith("long?")
    assert len(seen.token_ids) == 32
    assert "reads only 32" in heard.warnings
