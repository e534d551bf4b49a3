import random

import numpy as np
import pytest

import uzaleat
from uzaleat.generation import Completion
from uzaleat.generation.sequence import StopStrings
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


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}], ids=str)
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


@pytest.mark.parametrize(
    ("stop", "pieces"),
    [("END", ["a", "ENя", "b"]), (["zz", "Nя"], ["a", "E"]), ("ENDc!", ["a", "ENя", "b", "ENDc"]), ("a", [])],
    ids=str,
)
def test_no_part_of_a_stop_string_is_shown(complete, stop, pieces):
    completion = complete("aENяbENDc", stop=stop)
    assert list(completion) == pieces
    assert (completion.text, completion.stopped) == ("".join(pieces), True)


def test_text_that_was_held_back_is_shown_at_the_limit(complete):
    completion = complete("aEND", stop="END", max_tokens=3).finish()
    assert (completion.text, completion.stopped) == ("aEN", False)


def test_a_stop_falls_in_the_same_place_however_the_text_is_cut():
    rng = random.Random(0)
    for _ in range(500):
        text, *stops = ("".join(rng.choices("ab", k=length)) for length in (12, rng.randint(1, 6), rng.randint(3, 6)))
        ends = (end - len(s) for end in range(13) for s in sorted(stops, key=len)[::-1] if text[:end].endswith(s))
        cuts, watcher, shown = [0, *sorted(rng.sample(range(13), 4)), 12], StopStrings(stops), ""
        for index in range(5):
            shown += "" if watcher.found else watcher.push(text[cuts[index] : cuts[index + 1]], index == 4)
        assert shown == text[: next(ends, None)]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"stop": ""}, "--stop must be text that is not empty"),
        ({"stop": 3}, "--stop must be text"),
        ({"negative_prompt": "a"}, "needs --cfg-scale"),
        ({"min_p": 1.5}, "at most 1"),
        ({"mirostat_tau": 0}, "above 0"),
    ],
    ids=str,
)
def test_a_wrong_option_is_named(model, options, words):
    with pytest.raises(uzaleat.UzaleatError, match=words):
        model.generate(**options)


@pytest.mark.parametrize(
    "option",
    [{"typical_p": 0.3}, {"mirostat_tau": 1}, {"mirostat_rate": 1}, {"presence_penalty": 3}, {"frequency_penalty": 3}],
    ids=str,
)
def test_each_option_reaches_the_sampler(model, option):
    usual = {"max_tokens": 40, "seed": 0, "top_p": 1}
    assert model.generate("The", **usual, **option).text != model.generate("The", **usual).text


def test_guidance_at_scale_one_is_none(model):
    plain = model.generate("The", seed=0, max_tokens=30).text
    assert model.generate("The", seed=0, max_tokens=30, cfg_scale=1, negative_prompt="x").text == plain
    assert model.generate("The", seed=0, max_tokens=30, cfg_scale=1 + 1e-9, negative_prompt="x").text == plain


@pytest.mark.parametrize("negative", [None, "def f("])
def test_guidance_follows_two_whole_passes(model, negative):
    encode, written = model._header.tokenizer.encode, []
    starts = encode("The class"), encode(negative) if negative else [model._header.tokenizer.start_id]
    for _ in range(12):
        wanted, unwanted = (model.logits(start + written)[-1] for start in starts)
        written.append(int(np.argmax(unwanted + 3 * (wanted - unwanted))))
    greedy = {"temperature": 0, "max_tokens": 12}
    assert model.generate("The class", cfg_scale=3, negative_prompt=negative, **greedy).token_ids == written
    assert model.generate("The class", **greedy).token_ids != written


def test_guidance_goes_on_past_the_context(model):
    assert len(model.generate("The", max_tokens=70, seed=0, cfg_scale=1.5).token_ids) == 70
