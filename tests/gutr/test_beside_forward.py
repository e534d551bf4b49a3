"""The guide's forward pass, with functions of its own beside it."""

import re
from pathlib import Path

import pytest

import uzaleat

GUIDE = (Path(__file__).parents[2] / "docs/plugins.md").read_text("utf-8")
GLANCE = re.search(r"```gutr\n(// glance.gutr.*?)```", GUIDE, re.S)[1]
OWN = {
    "train_step": """
fn train_step(input, target, lr) {
    loss = mean(cross_entropy(forward(input), target));
    [qkv, head] = [weights().qkv, weights().head];
    [of_qkv, of_head] = grad(loss, [qkv, head]);
    assign([qkv, head], [qkv - 0.1 * of_qkv, head - 0.1 * of_head]);
    return loss;
}""",
    "generate": "fn generate(prompt, max_tokens, temperature, top_p) { return [1]; }",
    "save": "fn save(path) { save_tensors(path, weights()); }",
    "load": "fn load(path) { }",
}


def test_it_learns_by_a_train_step(here):
    (here / "glance.gutr").write_text(GLANCE + OWN["train_step"])
    verdict = uzaleat.check("glance.gutr")
    assert verdict.ok, verdict.findings


@pytest.mark.parametrize("function", OWN)
def test_a_refusal_names_the_function_that_the_author_wrote(here, train, function):
    (here / "glance.gutr").write_text(GLANCE + OWN[function])
    train(plugin="glance.gutr", layers=None, steps=1)
    with pytest.raises(uzaleat.UzaleatError, match=f"glance has its own model_{function}$"):
        uzaleat.import_model("model.uleat", model="copy.uleat")
