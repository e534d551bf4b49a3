import pytest

import uzaleat
from uzaleat.generation import Completion
from uzaleat.options import SamplingOptions


@pytest.fixture
def complete(actor, tokenizer):
    return lambda line, **options: Completion(actor(line), tokenizer, [], SamplingOptions(**options))


@pytest.fixture(scope="module")
def model(trained):
    return uzaleat.load(trained, threads=1)


def test_a_character_split_over_tokens_is_held_until_whole(complete):
    completion = complete("aя日🙂")
    assert list(completion) == ["a", "я", "日", "🙂"]
    assert (completion.text, len(completion.token_ids), completion.stopped) == ("aя日🙂", 10, True)


@pytest.mark.parametrize(("limit", "text"), [(0, ""), (1, "a"), (2, "a\ufffd"), (3, "aя")])
def test_the_limit_cuts_the_text_where_decoding_at_once_would(complete, tokenizer, limit, text):
    completion = complete("aя日", max_tokens=limit).finish()
    assert completion.text == tokenizer.decode(completion.token_ids) == text
    assert not completion.stopped


def test_a_stream_is_made_as_it_is_read_and_equals_the_whole(model):
    stream = model.stream("The", seed=3, max_tokens=20)
    first = next(iter(stream))
    assert stream.text == first
    assert first + "".join(stream) == model.generate("The", seed=3, max_tokens=20).text != first


def test_a_fresh_seed_is_told_and_repeats_the_text(model):
    fresh = [model.generate(max_tokens=20) for _ in range(3)]
    assert len({completion.text for completion in fresh}) > 1
    assert model.generate(max_tokens=20, seed=fresh[0].seed).text == fresh[0].text


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}], ids=str)
def test_the_narrowest_choice_is_the_greedy_one(model, narrow):
    greedy = model.generate("The", temperature=0, max_tokens=20).text
    assert model.generate("The", max_tokens=20, **narrow).text == greedy
    assert model.generate("The", max_tokens=20, seed=0).text != greedy


def test_generation_goes_on_past_the_context(model):
    assert len(model.generate("The", max_tokens=5 * 32, seed=0).token_ids) == 5 * 32


def test_of_a_long_prompt_the_end_is_read_and_the_user_is_told(trained, english, heard):
    model, end = uzaleat.load(trained, monitor=heard), english[:500]
    assert model.generate("One " + end, seed=0).text == model.generate("Another " + end, seed=0).text
    assert "reads only the last 32" in heard.warnings


@pytest.mark.parametrize("prompt", ["", "日本語", "\udcff", "<|endoftext|>"], ids=ascii)
def test_any_prompt_is_continued(model, prompt):
    assert len(model.generate(prompt, max_tokens=3, seed=0).token_ids) == 3
