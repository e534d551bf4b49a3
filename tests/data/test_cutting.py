"""A dialogue that is longer than the context. Each token here is its own place, so it tells where it came from."""

import itertools
import random

import numpy as np
import pytest

from uzaleat.data.batches.cutting import cut_dialogue
from uzaleat.data.store import token_ids


def dialogue(head, *lengths):
    """Prompts and answers of those lengths in turn, and where the prompts begin."""
    scored = np.repeat([False, *itertools.islice(itertools.cycle([False, True]), len(lengths))], [head, *lengths])
    places = np.arange(len(scored), dtype=np.int32)
    return np.where(scored, places, ~places), np.cumsum([head, *lengths])[:-1:2].tolist()


def shown(parts):
    return [(token_ids(part[part < 0]).tolist(), part[part >= 0].tolist()) for part in parts]


def test_whole_exchanges_go_and_the_head_stays():
    parts = cut_dialogue(*dialogue(2, 2, 2, 2, 1, 1, 2), [], context=8)
    assert shown(parts) == [([0, 1, 2, 3], [4, 5]), ([0, 1, 6, 7, 9], [8, 10, 11])]


def test_an_answer_after_a_long_prompt_sees_the_head_and_the_end_of_the_prompt():
    assert shown(cut_dialogue(*dialogue(2, 20, 3), [], context=8)) == [([0, 1, 18, 19, 20, 21], [22, 23, 24])]


def test_a_long_answer_sees_its_whole_prompt_and_then_half_the_context():
    parts = cut_dialogue(*dialogue(1, 5, 13), [], context=8)
    assert shown(parts) == [
        ([0, 1, 2, 3, 4, 5], [6, 7, 8]),
        ([0, 6, 7, 8], [9, 10, 11, 12, 13]),
        ([0, 11, 12, 13], [14, 15, 16, 17, 18]),
    ]


def test_a_greeting_is_scored_once_and_stays_in_the_head():
    stored, (_, *openings) = dialogue(0, 2, 2, 2, 1, 2, 1)
    assert shown(cut_dialogue(stored, openings, [], context=6)) == [
        ([0, 1, 4, 5], [2, 3, 6]),
        ([0, 1, 2, 3, 7, 8], [9]),
    ]


@pytest.mark.parametrize("context", [1, 2, 3, 8, 33])
def test_every_target_is_in_one_part_after_the_token_that_it_follows(context):
    rng = random.Random(context)
    for _ in range(300):
        lengths = [rng.choice([1, 2, 5, 40]) for _ in range(2 * rng.randrange(1, 5))]
        stored, openings = dialogue(rng.choice([0, 1, 4, 30]), *lengths)
        parts = cut_dialogue(stored, [at for at in openings if rng.random() < 0.8], rng.sample(range(40), 9), context)
        assert all(2 <= len(part) <= context + 1 and part[-1] >= 0 for part in parts)
        pairs = [(a, b) for part in parts for a, b in zip(token_ids(part), part[1:], strict=False) if b >= 0]
        assert pairs == [(target - 1, target) for target in stored[stored >= 0]]
