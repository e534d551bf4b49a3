import numpy as np
import pytest

from uzaleat import UzaleatError
from uzaleat.sampling import Sampler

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
