import numpy as np
import pytest
import torch
import transformers

import uzaleat.sampling
from uzaleat import UzaleatError
from uzaleat.sampling import Mirostat, Sampler, guided

CHANCES = np.array([0.15, 0.5, 0.05, 0.3])
DRAWS = 3000


def draws(chances, count=DRAWS, **settings):
    sampler, logits = Sampler(**settings), np.log(chances).astype(np.float32) + 100
    return [sampler.draw(logits) for _ in range(count)]


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"temperature": 1}, CHANCES),
        ({"temperature": 0.5}, CHANCES**2),
        ({"temperature": 2}, CHANCES**0.5),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-320}, [0, 1, 0, 0]),
        ({"temperature": 1, "top_k": 1}, [0, 1, 0, 0]),
        ({"temperature": 1, "top_k": 3}, [0.15, 0.5, 0, 0.3]),
        ({"temperature": 1, "top_k": 99}, CHANCES),
        ({"temperature": 1, "top_p": 0.001}, [0, 1, 0, 0]),
        ({"temperature": 1, "top_p": 0.79}, [0, 0.5, 0, 0.3]),
        ({"temperature": 1, "top_p": 0.81}, [0.15, 0.5, 0, 0.3]),
        ({"temperature": 1, "min_p": 0.29}, [0.15, 0.5, 0, 0.3]),
        ({"temperature": 1, "min_p": 0.31}, [0, 0.5, 0, 0.3]),
        ({"temperature": 1, "min_p": 1}, [0, 1, 0, 0]),
        # The entropy is 1.14 nats, and the surprises are 1.90, 0.69, 3.00 and 1.20.
        ({"temperature": 1, "typical_p": 0.29}, [0, 0, 0, 1]),
        ({"temperature": 1, "typical_p": 0.31}, [0, 0.5, 0, 0.3]),
        ({"temperature": 1, "typical_p": 0.81}, [0.15, 0.5, 0, 0.3]),
        pytest.param({"temperature": 0.5, "min_p": 0.29}, [0, 0.25, 0, 0.09], id="min-p follows temperature"),
        pytest.param({"temperature": 1, "top_k": 2, "top_p": 0.6}, [0, 1, 0, 0], id="top-p follows top-k"),
        pytest.param({"temperature": 0.5, "top_p": 0.6}, [0, 1, 0, 0], id="top-p follows temperature"),
    ],
    ids=str,
)
def test_tokens_come_as_often_as_the_definition_says(settings, weights):
    expected = np.divide(weights, np.sum(weights))
    seen = np.bincount(draws(CHANCES, **settings), minlength=4) / DRAWS
    assert np.all(abs(seen - expected) <= 4 * np.sqrt(expected * (1 - expected) / DRAWS))


def test_a_wide_nucleus_holds_exactly_the_likeliest_tokens():
    weights = np.random.default_rng(0).permutation(np.linspace(1, 2, 300))
    order = np.argsort(-weights)
    size = np.count_nonzero(weights[order].cumsum() < 0.4 * weights.sum()) + 1
    assert set(draws(weights, temperature=1, top_p=0.4)) == set(order[:size])


@pytest.mark.parametrize("spread", [0.5, 3, 8])
@pytest.mark.parametrize(
    ("rule", "oracle", "amount"),
    [
        ("top_p", "TopPLogitsWarper", 0.9),
        ("top_p", "TopPLogitsWarper", 0.3),
        ("typical", "TypicalLogitsWarper", 0.7),
        ("min_p", "MinPLogitsWarper", 0.05),
        ("top_k", "TopKLogitsWarper", 40),
    ],
)
def test_each_cut_keeps_the_tokens_that_transformers_keeps(rule, oracle, amount, spread):
    logits = np.random.default_rng(1).normal(0, spread, 5000).astype(np.float32)
    warped = getattr(transformers, oracle)(amount)(None, torch.tensor(logits).double()[None])[0]
    kept = getattr(uzaleat.sampling, rule)(np.exp(logits - logits.max()), amount)
    assert sorted(kept) == np.flatnonzero(warped.isfinite()).tolist()


@pytest.mark.parametrize(("presence", "frequency"), [(0.7, 0), (0, 0.3), (0.5, 0.2), (-0.5, 0.4)])
def test_penalties_follow_from_what_has_been_written(presence, frequency):
    logits = np.random.default_rng(2).normal(0, 1, 12).astype(np.float32)
    sampler, given = Sampler(0, presence_penalty=presence, frequency_penalty=frequency), logits.copy()
    counts = np.zeros(12)
    for _ in range(60):
        expected = (logits - presence * (counts > 0) - frequency * counts).argmax()
        assert sampler.draw(given) == expected
        counts[expected] += 1
    assert np.count_nonzero(counts) > 1
    assert np.array_equal(given, logits)


@pytest.mark.parametrize("penalty", [1.3, 0.7])
def test_the_repetition_penalty_is_that_of_transformers(penalty):
    rng, ids = np.random.default_rng(4), [3, 7, 3, 11]
    sampler = Sampler(0, repetition_penalty=penalty, prompt=ids)
    theirs, changed = transformers.RepetitionPenaltyLogitsProcessor(penalty), 0
    for step in range(60):
        logits = rng.normal(3 * (-1) ** step, 0.5, 200).astype(np.float32)
        expected = int(theirs(torch.tensor([ids]), torch.tensor(logits)[None]).argmax())
        assert sampler.draw(logits) == expected
        ids, changed = [*ids, expected], changed + (expected != logits.argmax())
    assert changed > 3


def mirostat_surprises(tau, rate, steps):
    """Follows the definition beside the sampler, on changing distributions with long tails."""
    sampler, mu, rng = Sampler(1, mirostat=Mirostat(tau, rate)), 2 * tau, np.random.default_rng(3)
    for _ in range(steps):
        chances = rng.permutation(np.arange(1, 1001) ** -rng.uniform(0.9, 1.5))
        chances /= chances.sum()
        order = np.argsort(-chances)
        kept = order[: np.count_nonzero(-np.log2(chances) <= mu) + 1]
        token = sampler.draw(np.log(chances).astype(np.float32))
        assert token in kept
        surprise = -np.log2(chances[token] / chances[kept].sum())
        mu = min(mu - rate * (surprise - tau), 4 * tau)
        yield surprise


@pytest.mark.parametrize(("tau", "rate"), [(3, 0.1), (1.5, 0.3), (4.5, 0.1)])
def test_mirostat_settles_at_its_target(tau, rate):
    assert np.mean(list(mirostat_surprises(tau, rate, 500))[100:]) == pytest.approx(tau, abs=0.3)


def test_mirostat_keeps_the_first_token_past_its_limit():
    first = {Sampler(1, seed=seed, mirostat=Mirostat(0.6)).draw(np.float32(np.log(CHANCES))) for seed in range(100)}
    assert first == {1, 3}  # the limit is 1.2 bits, and they surprise by 1 and 1.74


def test_mirostats_limit_stops_at_four_times_its_target():
    sampler, tail = Sampler(1, mirostat=Mirostat(1, 1)), np.float32(np.log([0.9, 0.04, 0.035, 0.025]))
    seen = set()
    for _ in range(300):
        for _ in range(9):
            sampler.draw(np.float32([0, -np.inf]))
        seen.add(sampler.draw(tail))
    assert seen == {0, 1}  # 4 bits is a chance of 0.0625


@pytest.mark.parametrize("scale", [0, 1, 2.5])
def test_guidance_moves_the_log_probabilities(scale):
    wanted, unwanted = np.array([0.5, 0.3, 0.2]), np.array([0.1, 0.6, 0.3])
    scores = guided(np.float32(np.log(wanted) + 7), np.float32(np.log(unwanted) - 2), scale)
    assert np.exp(scores) == pytest.approx(unwanted * (wanted / unwanted) ** scale, rel=1e-5)


def test_guidance_allows_no_token_that_the_prompt_rules_out():
    scores = guided(np.float32([0, -np.inf, -np.inf, 0]), np.float32([0, 0, -np.inf, -np.inf]), 0.5)
    assert np.isfinite(scores).tolist() == [True, False, False, True]


def test_the_seed_decides_the_draws():
    first, again, other = (draws(CHANCES, 50, temperature=1, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_an_impossible_token_is_never_drawn():
    sampler, logits = Sampler(1000), np.float32([-np.inf, 0, -np.inf, 0, -np.inf])
    assert {sampler.draw(logits) for _ in range(200)} == {1, 3}


@pytest.mark.parametrize("logits", [[0, np.nan], [0, np.inf], [-np.inf, -np.inf]], ids=str)
@pytest.mark.parametrize("temperature", [0, 1])
def test_scores_that_are_not_finite_are_refused(logits, temperature):
    with pytest.raises(UzaleatError, match="not finite"):
        Sampler(temperature).draw(np.float32(logits))


def test_equal_tokens_are_kept_in_the_order_of_their_ids():
    weights = np.random.default_rng(0).choice(np.array([0, 1e-42, 0.25, 1], np.float32), 2**18)
    expected = sorted(range(len(weights)), key=(-weights).tolist().__getitem__)
    assert uzaleat.sampling.top_k(weights, len(weights)).tolist() == expected
    assert (kept := uzaleat.sampling.top_p(weights, 0.9).tolist()) == expected[: len(kept)]
