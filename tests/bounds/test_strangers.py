"""GUTR in a stranger's model file cannot take a kernel outside its tensors: it is refused, or it is harmless.

Here that shows as a clear error or a finished run. tests/sanitizers runs this again, and watches the CPU kernels.
"""

import json

import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import uzaleat
from tests.conftest import TINY
from tests.gpu.conftest import device as device
from tests.gpu.conftest import trusted as trusted

SOURCE = """
inf = exp(tensor(1000));
nan = inf - inf;
big = 2147483647;
table = param("table", [V, H], std = 1);
experts = param("experts", [3, H, H]);

fn forward(tokens) {
    x = embedding(table, tokens);
    x += expert_matmul(x, experts, to_int(tokens > 100));
    heads = reshape(x, [-1, 2, H / 2]);
    extra = sum(x, nil) * 0;
    BODY
    return sect { logits = matmul(x, transpose(table)); extra_loss = extra; };
}
"""
RULE = "fn generate(prompt, most, heat, top_p) { BODY return [1]; }"  # its tensors have fixed shapes, and values
OUTSIDE, HARMLESS = "outside its table", None

# The statements, and the error that they must meet.
IDS = {
    "an id one too high": ("x += embedding(table, to_int(tokens * 0 + V));", OUTSIDE),
    "a negative id": ("x += embedding(table, to_int(-1 - tokens));", OUTSIDE),
    "an id past 32 bits": ("x += embedding(table, to_int((tokens + 1) * 4294967296));", OUTSIDE),
    "an id whose offset wraps to 0": ("x += embedding(table, to_int(tokens * 0 + 4294967296 / H));", OUTSIDE),
    "an infinite id": ("x += embedding(table, to_int(tokens + inf));", OUTSIDE),
    "a position past a short table": ("x += embedding(table[:2], positions(x));", OUTSIDE),
    "an id from a lookup that failed": (
        "x += embedding(table, to_int(embedding(table[:, 0], to_int(tokens + V)) * 1e6));",
        OUTSIDE,
    ),
    "an expert one too high": ("x += expert_matmul(x, experts, to_int(tokens * 0 + 3));", OUTSIDE),
    "experts on both sides": ("x += expert_matmul(x, experts, to_int((positions(x) - 1) * 1e9));", OUTSIDE),
    "experts that top_k chose among more": ("x += sum(expert_matmul(x, experts, top_k(x, 4)[1]), 1);", OUTSIDE),
    "a target past the classes": ("x *= reshape(cross_entropy(x, to_int(tokens + H)), [-1, 1]);", OUTSIDE),
    "an id from a scan's state": (
        "x += scan(fn(h, y) { return [h + V, embedding(table, to_int(h))]; }, 0, x);",
        OUTSIDE,
    ),
}
EXTREMES = {
    "top_k of NaNs": ("x += sum(embedding(table[:H], top_k(x * nan, H)[1]), 1) * 0.01;", HARMLESS),
    "the widest window": ("x += reshape(attention(heads, heads, heads, window = big), [-1, H]);", HARMLESS),
    "a window of one": ("x += reshape(attention(heads, heads[:, 1:], heads[:, :1], window = 1), [-1, H]);", HARMLESS),
    "many shifts": ("for i = 0, 40 { x = shift(x) + x * 0.1; }", HARMLESS),
    "a shift of one row": ("x += shift(table[V - 1:]) + shift(transpose(table))[0, :H];", HARMLESS),
    "slices past the ends": ("x += x[:, -big * 4:big * 4] + table[V - 1:big, -big:];", HARMLESS),
    "broadcasts as matrices": (
        "x += matmul(broadcast_to(x[:, -1:], shape(x)), broadcast_to(table[-1, -1], [H, H])) * 0.01;",
        HARMLESS,
    ),
}
SHAPES = {
    "a window past 32 bits": ("attention(heads, heads, heads, window = big + 1);", "window cannot be"),
    "a negative window": ("attention(heads, heads, heads, window = -1);", "window cannot be"),
    "keys of another length": ("attention(heads, ones([1, 2, H / 2]), ones([1, 2, H / 2]));", "attention takes"),
    "a head past the scratch": ("q = ones([2, 1, 1025]); attention(q, q, q);", "a head can be"),
    "a state past the scratch": ("r = ones([2, 1, 129]); wkv7(r, r, r, r, r, r);", "a head can be"),
    "experts past the scratch": ("expert_matmul(x, ones([300000, H, 1]), tokens);", "there can be"),
    "more ranks than values": ("top_k(x, H + 1);", "k must be from"),
    "an index past the end": ("x[:, H];", "outside axis"),
    "a slice that runs backwards": ("x[:, 5:2];", "length of 1 or more"),
    "a slice of the tokens": ("x[1000:];", "along the tokens"),
    "parts that wrap to the length": ("split(x, [4294967296 + H, -4294967296]);", "cannot split"),
    "a size that wraps in 32 bits": ("reshape(table, [4294967296 + V, H]);", "sizes differ"),
    "a size that wraps in 64 bits": ("zeros([4294967296, 4294967296]);", "elements"),
    "two negative lengths": ("reshape(table, [-V, -H]);", "length of 1 or more"),
    "tokens as a fixed length": ("reshape(x, [1, H]);", "must stay the tokens"),
    "a join past 31 bits": ("concat([ones([big]), ones([2])]);", "elements"),
    "seven axes": ("ones([1, 1, 1, 1, 1, 1, 1]);", "6 axes"),
    "a weight with two shapes": ('x += param("table", [V * 1000, H])[-1];', "has shape"),
    "a state that grows": ("scan(fn(h, y) { return [concat([h, y]), y]; }, zeros([1]), x);", "the state starts"),
}
RULES = {
    "an id in a rule": ("print(embedding(table, token_ids([V * 2])));", "outside|vocabulary"),
    "a computed id in a rule": ("print(embedding(table, to_int(prompt + V)));", OUTSIDE),
    "only the gradient of a lookup": (
        "print(grad(sum(embedding(table, to_int(prompt + V)), nil), table)[0, 0]);",
        OUTSIDE,
    ),
    "only the gradient of the experts": (
        "print(grad(sum(expert_matmul(table[:1], experts, to_int(tensor([3]))), nil), experts)[0, 0, 0]);",
        OUTSIDE,
    ),
    "a larger value for a weight": ("assign(table, ones([V + 1, H]));", "shape"),
}
PROGRAMS = IDS | EXTREMES | SHAPES


@pytest.fixture(scope="module")
def honest(tmp_path_factory, notes):
    folder = tmp_path_factory.mktemp("honest")
    (folder / "honest.gutr").write_text(SOURCE.replace("BODY", ""))
    uzaleat.train(notes, plugin=folder / "honest.gutr", model=folder / "model.uleat", steps=1, **TINY)
    return folder / "model.uleat"


@pytest.fixture(params=["cpu", pytest.param("vulkan", marks=pytest.mark.full)])
def compute(request):
    if request.param == "cpu":
        return {"threads": 2}
    return {"device": request.getfixturevalue("trusted"), "precision": "fp32"}


def forge(honest, body, after=""):
    """The same weights under another source."""
    with safe_open(honest, "numpy") as file:
        metadata = file.metadata()
    facts = json.loads(metadata["uzaleat.facts"])
    facts["plugin"]["gutr"] = SOURCE.replace("BODY", body) + after
    save_file(load_file(honest), "model.uleat", metadata | {"uzaleat.facts": json.dumps(facts)})


def write(compute):
    with uzaleat.load("model.uleat", **compute) as model:
        return model.generate("The for statement", max_tokens=3, temperature=0).token_ids


def learn(notes, compute):
    return uzaleat.train(notes, model="model.uleat", steps=2, batch=2, sample_every=0, **compute).steps


@pytest.mark.parametrize("name", PROGRAMS)
def test_writing(honest, here, compute, name):
    body, error = PROGRAMS[name]
    forge(honest, body)
    if error is HARMLESS:
        assert len(write(compute)) == 3
    else:
        with pytest.raises(uzaleat.UzaleatError, match=error):
            write(compute)


@pytest.mark.parametrize("name", IDS | EXTREMES)
def test_learning(honest, here, other_notes, compute, name):
    body, error = PROGRAMS[name]
    forge(honest, body)
    if error is HARMLESS:
        assert learn(other_notes, compute) >= 2
    else:
        with pytest.raises(uzaleat.UzaleatError, match=error):
            learn(other_notes, compute)


@pytest.mark.parametrize("name", RULES)
def test_a_rule_of_its_own(honest, here, compute, name):
    body, error = RULES[name]
    forge(honest, "", RULE.replace("BODY", body))
    with pytest.raises(uzaleat.UzaleatError, match=error):
        write(compute)


def test_an_id_past_the_live_tokens_of_a_batch(honest, here, other_notes, compute):
    """Only the extra loss may look across tokens. The plan has room for more of them than are live."""
    forge(honest, "extra = sum(embedding(x, to_int(tokens * 0 + sum(tokens * 0 + 1, 0))), nil);")
    with pytest.raises(uzaleat.UzaleatError, match=OUTSIDE):
        learn(other_notes, compute)
