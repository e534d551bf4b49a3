"""DPO, KTO and the ORPO pack, with TRL as the oracle. Under plain SGD, equal steps are equal gradients."""

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from safetensors.numpy import load_file

import uzaleat

pytestmark = pytest.mark.usefixtures("examples")
STEPS, RATE, COUNT = 3, 0.02, 5
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = ["tin", "a piece of lead", "iron ore", "gold", "zinc, or else copper"]


def turns(*texts, first="user"):
    roles = ["user", "assistant"] if first == "user" else ["assistant"]
    return [{"role": roles[number % 2], "content": text} for number, text in enumerate(texts)]


def answer(text):
    return turns(text, first="assistant")


PROMPTS = [turns(*["Hello", "Hi"] * (number % 2), f"Name metal {number}") for number in range(COUNT)]
PAIRS = [
    {"prompt": prompt, "chosen": answer(f"It is {word}."), "rejected": answer(word[::-1] * 2)}
    for prompt, word in zip(PROMPTS, WORDS, strict=True)
]
THUMBS = [
    {"prompt": pair["prompt"], "completion": pair["chosen" if number != 3 else "rejected"], "label": number != 3}
    for number, pair in enumerate(PAIRS)
]
# For the baseline, we give each prompt the answer of the row half the data on. TRL shuffles the rows by its seed, and
# gives it that of the row before. In this order the two agree.
PLACES = np.argsort(np.random.default_rng(42).permutation(COUNT))
THUMBS_FOR_TRL = [THUMBS[-place * (COUNT // 2) % COUNT] for place in PLACES]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder, alphabet = tmp_path_factory.mktemp("base"), sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    letters.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    letters.decoder = tokenizers.decoders.ByteLevel()
    letters.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    specials = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=letters, chat_template=TEMPLATE, **specials)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=258, bos_token_id=256, eos_token_id=257, initializer_range=0.1, max_position_embeddings=128, **sizes
    )
    for part in (transformers.LlamaForCausalLM(config), tokenizer):
        part.save_pretrained(folder)
    return folder


@pytest.fixture
def ours(base, jsonl, logged):
    """The losses of a few steps on all the rows, and what they added to each weight."""

    def ours(rows, settings=None, steps=STEPS, **options):
        plain = {"optimizer": "sgd", "lr": RATE, "schedule": "constant", "warmup": 0, "clip": 0, "precision": "fp32"}
        plain |= {"settings": {"momentum": 0} | (settings or {}), "batch": COUNT, "context": 96, "sample_every": 0}
        result = uzaleat.train(jsonl("rows.jsonl", rows), from_=base, steps=steps, log="log.jsonl", **plain | options)
        assert not result.cpu_fallbacks
        uzaleat.load().export("tuned", format="hf")
        return logged("loss"), changes(load_file("tuned/model.safetensors"), base)

    return ours


def changes(weights, base):
    return {name: np.asarray(weights[name]) - x for name, x in load_file(base / "model.safetensors").items()}


def theirs(objective, base, rows, **settings):
    from benchmarks.trl_preferences import trainer_for  # TRL takes seconds to import

    plain = {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    plain |= {"max_steps": STEPS, "per_device_train_batch_size": COUNT}
    (trainer := trainer_for(objective, str(base), rows, "trl", **plain | settings)).train()
    return trainer.state.log_history[:STEPS], changes(trainer.model.state_dict(), base)


def assert_equal(got, losses, expected):
    assert got[0] == pytest.approx(losses, abs=2e-5)
    for name, change in expected.items():
        assert abs(got[1][name] - change).max() < 1e-3 * abs(change).max() + 2e-7, name  # a weight's last bit


def test_dpo_has_trls_losses_and_gradients(ours, base, logged):
    log, expected = theirs("dpo", base, PAIRS, beta=0.3)
    assert log[-1]["loss"] < 0.6
    assert_equal(ours(PAIRS, {"beta": 0.3}, objective="dpo"), [line["loss"] for line in log], expected)
    assert logged("reward_accuracy") == pytest.approx([line["rewards/accuracies"] for line in log])


@pytest.mark.full
def test_so_it_has_with_the_chosen_answers_cross_entropy_which_is_the_default(ours, base):
    log, expected = theirs("dpo", base, PAIRS, loss_type=["sigmoid", "sft"])
    assert_equal(ours(PAIRS), [line["loss"] for line in log], expected)


@pytest.mark.full
@pytest.mark.parametrize(("name", "rows", "their_rows"), [("dpo", PAIRS, PAIRS), ("kto", THUMBS, THUMBS_FOR_TRL)])
def test_both_have_trls_on_vulkan(ours, base, device, name, rows, their_rows):
    log, expected = theirs(name, base, their_rows)
    assert_equal(ours(rows, objective=name, device=device), [line["loss"] for line in log], expected)


def test_kto_has_trls_losses_and_gradients(ours, base):
    settings = {"beta": 0.2, "desirable_weight": 0.7, "undesirable_weight": 1.5}
    log, expected = theirs("kto", base, THUMBS_FOR_TRL, **settings)
    assert log[-1]["kl"] > 0.1
    assert_equal(ours(THUMBS, settings, objective="kto"), [line["loss"] for line in log], expected)


def log_probs(model, base, side):
    """Of each token of each pair's answer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    for pair in PAIRS:
        ids = torch.tensor(tokenizer.apply_chat_template(pair["prompt"] + pair[side])["input_ids"])
        losses = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        yield -losses[-len(pair[side][0]["content"]) - 1 :]


@pytest.mark.full
def test_orpo_has_the_papers_loss_and_gradient(ours, base):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    good, bad = (torch.stack([x.mean() for x in log_probs(model, base, side)]) for side in ("chosen", "rejected"))
    ratio = torch.logit(good.exp()) - torch.logit(bad.exp())
    (loss := (-good - 0.5 * torch.nn.functional.logsigmoid(ratio)).mean()).backward()
    expected = {name: -RATE * weight.grad.numpy() for name, weight in model.named_parameters()}
    assert_equal(ours(PAIRS, {"beta": 0.5}, 1, objective="orpo"), [loss.item()], expected)


@pytest.mark.full
def test_by_default_kto_adds_the_cross_entropy_of_the_good_answers_alone(ours, base):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    good = [x for x, thumb in zip(log_probs(model, base, "chosen"), THUMBS, strict=True) if thumb["label"]]
    (loss := -torch.cat(good).mean()).backward()
    log, kto = theirs("kto", base, THUMBS_FOR_TRL, max_steps=1)
    expected = {name: kto[name] - RATE * weight.grad.numpy() for name, weight in model.named_parameters()}
    assert_equal(ours(THUMBS, steps=1), [log[0]["loss"] + loss.item()], expected)


def test_eval_gives_the_share_in_which_the_chosen_answer_is_the_likelier(base, jsonl):
    model = transformers.AutoModelForCausalLM.from_pretrained(base).requires_grad_(False)
    good, bad = (list(log_probs(model, base, side)) for side in ("chosen", "rejected"))
    result = uzaleat.load(base).evaluate(jsonl("pairs.jsonl", PAIRS))
    assert 0 < result.accuracy == np.mean([x.sum() > y.sum() for x, y in zip(good, bad, strict=True)]) < 1
    assert (result.loss, result.tokens) == (pytest.approx(-torch.cat(good).mean().item()), sum(map(len, good)))
