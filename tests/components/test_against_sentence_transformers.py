"""Learning embeddings, with sentence-transformers as the oracle. Under plain SGD, equal steps are equal gradients."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import uzaleat
from tests.components.test_against_trl import TEMPLATE, assert_equal, changes
from tests.interop.checkpoints import TEXT, save_checkpoint
from tests.interop.encoders import save_encoder
from tests.interop.test_pooling import PROMPTS, bare_decoder, with_modules
from uzaleat.objectives import embedding
from uzaleat.pooling import MODES

pytestmark = pytest.mark.usefixtures("examples")
STEPS, RATE, WORDS = 2, 0.005, TEXT.split()
# Some are too long for the model, and together they fill several micro-batches.
TEXTS = [" ".join(WORDS[40 * number : 40 * number + 3 + number * 7 % 22]) for number in range(36)]
TRIPLETS = [{"anchor": a, "positive": b, "negative": c} for a, b, c in zip(*[iter(TEXTS)] * 3, strict=True)]
PAIRS = [{"query": row["anchor"], "passage": row["positive"]} for row in TRIPLETS]
PLAIN = {"optimizer": "sgd", "lr": RATE, "schedule": "constant", "warmup": 0, "clip": 0, "precision": "fp32"}


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("bare"), "bert", "Model")


@pytest.fixture
def base(bare, here):
    return with_modules(shutil.copytree(bare, here / "base"), {"pooling_mode": "mean"}, "Normalize")


@pytest.fixture
def ours(jsonl, logged):
    """The losses of a few steps on all the rows, and what they added to each weight."""

    def ours(base, rows, settings=None, steps=STEPS, **options):
        data, held = jsonl("rows.jsonl", rows), jsonl("held.jsonl", [{"anchor": "a", "positive": "b"}])
        options = PLAIN | {"settings": {"momentum": 0} | (settings or {}), "batch": len(rows), "steps": steps} | options
        result = uzaleat.train(data, from_=base, holdout=held, eval_every=0, log="log.jsonl", threads=1, **options)
        assert result.objective == "embed" and not result.cpu_fallbacks
        uzaleat.load().export("tuned", format="hf")
        return logged("loss"), changes(load_file("tuned/model.safetensors"), base)

    return ours


def opened(folder):
    from sentence_transformers import SentenceTransformer  # which takes seconds to import

    return SentenceTransformer(str(folder), device="cpu").eval()


def theirs(base, rows, **settings):
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    model, losses = opened(base), []
    objective, body = MultipleNegativesRankingLoss(model, **settings), model[0].auto_model
    optimizer = torch.optim.SGD(body.parameters(), RATE)  # a Dense module does not learn
    for _ in range(STEPS):
        columns = enumerate(zip(*map(dict.values, rows), strict=True))
        features = [model.preprocess([*texts], prompt=None if side else PROMPTS["query"]) for side, texts in columns]
        optimizer.zero_grad()
        (loss := objective(features, None)).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.99 * losses[0]
    return losses, changes(body.state_dict(), base)


def test_it_has_the_losses_and_gradients_of_multiple_negatives_ranking(ours, base, monkeypatch):
    monkeypatch.setattr(embedding, "COMPARED_TOGETHER", 5 * 24)
    assert_equal(ours(base, TRIPLETS, {"scale": 30}), *theirs(base, TRIPLETS, scale=30))
    expected = uzaleat.load().embed(TEXTS, prompt_name="query")
    np.testing.assert_allclose(opened("tuned").encode_query(TEXTS), expected, rtol=0, atol=1e-5)


@pytest.mark.full
def test_so_it_has_on_vulkan(ours, base, device):
    assert_equal(ours(base, TRIPLETS, device=device), *theirs(base, TRIPLETS))


@pytest.mark.full
def test_and_through_every_mode_and_dense_modules_with_the_prompt_left_out(ours, bare, here):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    torch.manual_seed(0)
    steps = [modules.Dense(6 * 32, 20), modules.Normalize(), modules.Dense(20, 7, False, torch.nn.Identity())]
    whole = [modules.Transformer(str(bare), max_seq_length=40), modules.Pooling(32, (*MODES,), include_prompt=False)]
    SentenceTransformer(modules=whole + steps, device="cpu", prompts=PROMPTS).save("base", create_model_card=False)
    assert_equal(ours(here / "base", PAIRS), *theirs(here / "base", PAIRS))


@pytest.mark.full
def test_and_on_a_decoder_that_embeds_its_last_token(ours, here):
    base = with_modules(bare_decoder(here / "qwen", True), {"pooling_mode_lasttoken": True}, "Normalize")
    assert_equal(ours(base, PAIRS), *theirs(base, PAIRS))


@pytest.mark.full
@pytest.mark.parametrize("family", ["bert", "llama", "gpt2"])
def test_a_model_with_no_pooling_gains_one_and_exports_it(family, here, jsonl):
    base = (save_encoder if family == "bert" else save_checkpoint)(here / "base", family)
    if family == "llama":  # which a text must not be put into
        (base / "chat_template.jinja").write_text(TEMPLATE)
    uzaleat.train(jsonl("rows.jsonl", PAIRS), from_=base, objective="embed", lora=2, lr=0.01, steps=2, threads=1)
    (model := uzaleat.load()).export("tuned", format="hf")
    np.testing.assert_allclose(opened("tuned").encode(TEXTS), model.embed(TEXTS), rtol=0, atol=1e-5)


@pytest.mark.full
def test_a_text_that_the_batch_has_twice_is_no_false_negative(ours, base):
    (base / "config_sentence_transformers.json").unlink()  # so that an anchor can be another's positive
    pairs = [(0, 1), (2, 1), (0, 3), (1, 4), (5, 0)]
    negatives = [[4], [3, 4, 0], [4], [3], [1, 3, 4]]
    vectors = opened(base).encode(TEXTS[:6], convert_to_tensor=True)
    rows = (20 * vectors[[b, *others]] @ vectors[a] for (a, b), others in zip(pairs, negatives, strict=True))
    expected = np.mean([-logits.log_softmax(0)[0].item() for logits in rows])
    losses, _ = ours(base, [{"anchor": TEXTS[a], "positive": TEXTS[b]} for a, b in pairs], steps=1)
    assert losses == pytest.approx([expected], abs=2e-5)


@pytest.mark.full
def test_both_passes_have_the_same_dropout(ours, base, logged):
    """If so, a small step lowers the loss under those masks by the rate times the gradient's squared norm."""
    (without,), _ = ours(base, TRIPLETS, steps=1, lr=1e-30)
    shutil.rmtree("tuned")
    dropping = {"settings": {"dropout": 0.3}, "steps": 1, "lr": 1e-4}
    losses = []
    for start in base, "first":
        for name in "model.uleat", "log.jsonl":
            (base.parent / name).unlink()
        losses += ours(base.parent / start, TRIPLETS, **dropping)[0]
        shutil.move("tuned", "first")
    assert abs(losses[0] - without) > 0.1
    assert losses[0] - losses[1] == pytest.approx(1e-4 * logged("grad_norm")[0] ** 2, rel=0.03)


@pytest.mark.full
def test_eval_gives_the_recall_of_their_evaluator(base, jsonl):
    from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

    rows = [row | {"positive": row["anchor"] + " too"} if n % 3 else row for n, row in enumerate(TRIPLETS)]
    corpus = {f"{key} {n}": row[key] for n, row in enumerate(rows) for key in ("positive", "negative")}
    queries, wanted = {n: row["anchor"] for n, row in enumerate(rows)}, {n: {f"positive {n}"} for n in range(12)}
    expected = InformationRetrievalEvaluator(queries, corpus, wanted, mrr_at_k=[24])(opened(base))
    result = uzaleat.load(base, threads=1).evaluate(jsonl("rows.jsonl", rows))
    figures = {"recall@1": result.recall_at_1, "recall@10": result.recall_at_10, "mrr@24": result.mrr}
    assert figures == pytest.approx({name: expected[f"cosine_{name}"] for name in figures})
    assert 0 < result.recall_at_1 < result.recall_at_10 < 1 and (result.pairs, result.candidates) == (12, 24)
