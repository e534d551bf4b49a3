"""What each function computes, forward and backward, against PyTorch in float64. The op cases take it from there."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.graph.cases import CASES, Case, f, ids, positive, real, whole
from tests.graph.cases.sequences import LINEAR_KINDS, linear_case, wkv7_operands
from tests.graph.jobs import largest_error, new_job
from uzaleat.graph import TOKENS as T
from uzaleat.graph.ops.leaves import Variable
from uzaleat.graph.ops.loss import CrossEntropy
from uzaleat.graph.ops.updates import AdamW

SEGMENTS = (5, 1, 7)
SEGMENT = torch.arange(len(SEGMENTS)).repeat_interleave(torch.tensor(SEGMENTS))
POSITION = torch.cat([torch.arange(length) for length in SEGMENTS])


def assert_defined_by(definition, case):
    job, operands = case.forward()
    leaves = {name: torch.tensor(values) for name, values in job.values.items() if name.startswith("leaf")}
    leaves = {name: x.double().requires_grad_() if x.is_floating_point() else x.long() for name, x in leaves.items()}
    expected = definition(*leaves.values())
    seeds, grads = job.differentiate(operands)
    job.outputs += grads
    (seed,) = seeds.values()
    expected.backward(torch.tensor(job.values[seed.node.op.name]).double())
    expected_grads = [leaves[x.node.op.name].grad.numpy() for x in operands]
    assert largest_error(job.interpret(), [expected.detach().numpy(), *expected_grads]) < 1e-12


@pytest.mark.parametrize(
    "name",
    [
        *("square", "exp", "sin", "cos", "tanh", "sigmoid", "abs", "relu", "silu", "softplus", "sqrt", "rsqrt", "log"),
        *("add", "subtract", "multiply", "divide", "maximum", "minimum", "clamp"),
    ],
)
def test_functions_of_the_same_name(name):
    assert_defined_by(getattr(torch, name, None) or getattr(functional, name), CASES[name])


DEFINITIONS = {
    "gelu": (f.gelu, lambda x: functional.gelu(x, approximate="tanh"), real(T, 7, scale=3)),
    "gelu_exact": (f.gelu_exact, functional.gelu, real(T, 7, scale=3)),
    "whole power": (lambda x: x**-5, lambda x: x**-5, real(T, 7)),
    "power": (f.pow, torch.pow, positive(T, 7), real(7)),
    "softmax": (f.softmax, lambda x: x.softmax(-1), real(T, 7)),
    "log_softmax": (f.log_softmax, lambda x: x.log_softmax(-1), real(T, 7)),
    "mean of the tokens": (lambda x: f.mean(x, 0), lambda x: x.mean(0), real(T, 7)),
    "mean of all": (lambda x: f.mean(x, None), torch.mean, real(T, 7)),
    "max": (lambda x: f.max(x, 1, True), lambda x: x.amax(1, True), real(T, 7, 3)),
    "min": (f.min, lambda x: x.amin(-1), real(T, 7)),
    "indices": (lambda x: x[:, -2, 1:-1], lambda x: x[:, -2, 1:-1], real(T, 3, 7)),
    "split": (lambda x: f.split(x, [2, 4, 1])[1], lambda x: x.split([2, 4, 1], -1)[1], real(T, 7)),
    "matmul": (f.matmul, torch.matmul, real(T, 3, 7), real(7, 5)),
    "softmax along an axis": (lambda x: f.softmax(x, 1), lambda x: x.softmax(1), real(T, 7, 3)),
    "logsumexp": (lambda x: f.logsumexp(x, 1), lambda x: x.logsumexp(1), real(T, 7, 3, scale=500)),
    "cumsum": (lambda x: f.cumsum(x, 1), lambda x: x.cumsum(1), real(T, 7, 3)),
    "round, sign": (
        lambda x: f.round(x / 2) * x + f.sign(x),
        lambda x: (x / 2).round() * x + x.sign(),
        whole(T, 37),
    ),
    "argmax": (lambda x: f.argmax(x, 1)[:, None] * x, lambda x: x.argmax(1, True) * x, whole(T, 7, 3)),
    "top_k": (lambda x: f.top_k(x, 3)[0], lambda x: x.topk(3).values, real(T, 2, 7)),
    "expert_matmul": (
        f.expert_matmul,
        lambda x, w, chosen: torch.einsum("tk,tckn->tcn", x, w[chosen]),
        *(real(T, 7), real(4, 7, 5), ids(T, 3, below=4)),
    ),
    "embedding": (f.embedding, lambda table, rows: table[rows], real(5, 7), ids(T, below=5)),
    "rms_norm": (f.rms_norm, lambda x, w: functional.rms_norm(x, [7], w, 1e-6), real(T, 3, 7), real(7)),
    "layer_norm": (f.layer_norm, lambda x, w, b: functional.layer_norm(x, [7], w, b), real(T, 7), real(7), real(7)),
    "group_norm": (
        lambda x, w, b: f.group_norm(x, 3, w, b),
        lambda x, w, b: functional.group_norm(x, 3, w, b),
        *(real(T, 21), real(21), real(21)),
    ),
    "shift": (f.shift, lambda x: x.roll(1, 0) * (POSITION > 0)[:, None], real(T, 7)),
    "shift by 3": (lambda x: f.shift(x, 3), lambda x: x.roll(3, 0) * (POSITION > 2)[:, None], real(T, 7)),
    "shift back": (lambda x: f.shift(x, -2), lambda x: (x * (POSITION > 1)[:, None]).roll(-2, 0), real(T, 7)),
    "causal_conv": (
        f.causal_conv,
        lambda x, w: torch.cat(
            [functional.conv1d(s.T, w.T[:, None], padding=3, groups=7).T[:-3] for s in x.split(SEGMENTS)]
        ),
        *(real(T, 7), real(4, 7)),
    ),
    "cumsum along the tokens": (
        lambda x: f.cumsum(x, 0),
        lambda x: torch.cat([segment.cumsum(0) for segment in x.split(SEGMENTS)]),
        real(T, 7),
    ),
    "cross-entropy": (
        CrossEntropy(),
        lambda logits, targets: functional.cross_entropy(logits, targets, reduction="none"),
        *(real(T, 37, scale=5), ids(T, below=37)),
    ),
}


@pytest.mark.parametrize("name", DEFINITIONS)
def test_definition(name):
    ours, definition, *operands = DEFINITIONS[name]
    assert_defined_by(definition, Case(ours, operands, SEGMENTS))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        *(((T, 3, 4), (T, 4, 5)), ((T, 4), (T, 4, 5)), ((T, 3, 4), (T, 4)), ((T, 4), (T, 4))),
        *(((T, 2, 3, 4), (T, 4, 5)), ((T, 1, 3, 4), (T, 2, 4, 5)), ((T, 4), (T, 2, 4, 5)), ((T, 3, 4), (4,))),
        *(((T, 2, 3, 4), (2, 4, 5)), ((T, 4), (2, 4, 5)), ((T, 6, 2, 3, 4), (6, 1, 4, 5))),
        *(((3, 4), (T, 4, 5)), ((4,), (T, 4, 5)), ((2, 3, 4), (T, 2, 4, 5)), ((3, 4), (T, 4))),
        *(((2, 3, 4), (2, 4, 5)), ((3, 4), (2, 4, 5)), ((4,), (4,))),
    ],
    ids=str,
)
def test_matmul_is_pytorchs_within_each_token(a, b):
    axes = tuple(0 if shape[0] == T else None for shape in (a, b))
    definition = torch.vmap(torch.matmul, axes) if 0 in axes else torch.matmul
    assert_defined_by(definition, Case(f.matmul, (real(*a), real(*b)), SEGMENTS))


@pytest.mark.parametrize(
    "expression",
    [
        *("x.reshape(-1, 4, 6)", "x.reshape([-1, 24])", "x.view(x.shape[0], 2, -1)", "x.flatten(1)"),
        *("x.sum()", "x.mean()", "x.max()", "x.sum(-1)", "x.mean(dim=1, keepdim=True)", "x.sum(axis=1, keepdims=True)"),
        *("x[..., :4]", "x[..., None]", "x[:, None, ..., -1]", "x[..., 1::2]", "x[:, ::2, 1:7:3]", "x[..., 2, :]"),
        *("x.mT", "x.transpose(1, 2)", "x.unsqueeze(-2)", "x[:, :1].squeeze(1)", "x[:, :1].broadcast_to(x.shape)"),
        *("abs(x).sqrt().log()", "x.square().rsqrt().pow(3)", "x.sin().cos().exp().tanh().sigmoid()", "x * x.ndim"),
        *("x.clamp(-1, 0.5).relu()", "x.softmax(-1)", "x.log_softmax(dim=1)", "x.cumsum(1).logsumexp(-1)"),
        *("x + (x.round() - x.floor() * x.sign()).detach()", "x.argmax(-1, keepdim=True) * x", "x.clamp(min=0)"),
    ],
)
def test_a_method_means_what_pytorchs_does(expression):
    function = eval(f"lambda x: {expression}")
    assert_defined_by(function, Case(function, [real(T, 3, 8)], SEGMENTS))


def test_logsumexp_of_infinities():
    job = new_job([1])
    rows = [[-np.inf, -np.inf], [-np.inf, 2], [np.inf, 1]]
    job.outputs = [f.logsumexp(f.tensor(rows))]
    assert job.interpret()[0].tolist() == torch.tensor(rows).logsumexp(-1).tolist()


def test_rope_is_a_complex_rotation():
    def rotated(x):
        angles = POSITION[:, None, None] * 500.0 ** -(torch.arange(5).double() / 5)
        turned = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag], -1)

    assert_defined_by(rotated, Case(lambda x: f.rope(x, 500.0), [real(T, 3, 10)], SEGMENTS))
    frequencies = 500.0 ** (f.arange(5) / -5)
    assert_defined_by(rotated, Case(lambda x: f.rope(x, frequencies=frequencies), [real(T, 3, 10)], SEGMENTS))
    for part in ({"base": 500.0, "width": 10}, {"frequencies": frequencies}):
        case = Case(lambda x, part=part: f.rope(x, **part), [real(T, 3, 17)], SEGMENTS)
        assert_defined_by(lambda x: torch.cat([rotated(x[..., :10]), x[..., 10:]], -1), case)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("window", [0, 1, 3])
@pytest.mark.parametrize(("key_heads", "scale"), [(6, None), (2, 0.7)])
def test_attention(causal, window, key_heads, scale):
    distance = POSITION[:, None] - POSITION
    visible = (SEGMENT[:, None] == SEGMENT) & (distance.abs() < (window or 99)) & (distance >= (0 if causal else -99))

    def attended(*qkv):
        by_head = (x.transpose(0, 1) for x in qkv)
        return functional.scaled_dot_product_attention(*by_head, visible, scale=scale, enable_gqa=True).transpose(0, 1)

    operands = real(T, 6, 5), real(T, key_heads, 5), real(T, key_heads, 5)
    assert_defined_by(attended, Case(lambda *qkv: f.attention(*qkv, causal, window, scale), operands, SEGMENTS))


@pytest.mark.parametrize(("decay", "delta"), LINEAR_KINDS)
@pytest.mark.parametrize("heads", [(6,) * 5, (1, 2, 6, 3, 2), (6, 2, 3, 1, 6)])
@pytest.mark.parametrize("strength", [0.3, 200])
def test_linear_attention(decay, delta, heads, strength):
    def recurrence(*operands):
        results, ungrouped = [], [x.repeat_interleave(6 // x.shape[1], 1) for x in operands]
        for position, *vectors in zip(POSITION, *ungrouped, strict=True):
            q, k, v, *gates = (x.reshape(6, -1, 1) for x in vectors)
            if position == 0:
                state = torch.zeros(6, 5, 7).double()
            if decay:
                state = state * gates[0].exp()
            state = state + (gates[-1] * k @ (v - state.mT @ k).mT if delta else k @ v.mT)
            results.append((state.mT @ q)[:, :, 0])
        return torch.stack(results)

    assert_defined_by(recurrence, linear_case(decay, delta, heads, strength=strength, segments=SEGMENTS))


def test_linear_attention_with_constant_gates():
    def retained(q, k, v, log_decay):
        distance = POSITION[:, None] - POSITION
        visible = (SEGMENT[:, None] == SEGMENT) & (distance >= 0)
        return torch.einsum(
            "ihk,jhk,ijh,jhd->ihd", q, k, (distance[..., None] * log_decay).exp() * visible[..., None], v
        )

    qkv = real(T, 2, 5), real(T, 2, 5), real(T, 2, 3)
    assert_defined_by(retained, Case(f.linear_attention, (*qkv, real(2, scale=0.1)), SEGMENTS))
    rate = torch.tensor([-0.25] * 2).double()
    assert_defined_by(lambda *xs: retained(*xs, rate), Case(lambda *xs: f.linear_attention(*xs, -0.25), qkv, SEGMENTS))


def test_wkv7():
    def recurrence(*operands):
        results = []
        for position, *vectors in zip(POSITION, *operands, strict=True):
            r, log_w, k, v, kappa, a = (x[:, :, None] for x in vectors)
            if position == 0:
                state = torch.zeros(3, 5, 5).double()
            state = state @ (log_w.exp() * torch.eye(5) - kappa @ (kappa * a).mT) + v @ k.mT
            results.append((state @ r)[:, :, 0])
        return torch.stack(results)

    assert_defined_by(recurrence, Case(f.wkv7, wkv7_operands(T, 3, 5), SEGMENTS))


@pytest.mark.parametrize("size", [0.01, 10], ids=["not clipped", "clipped"])
def test_adamw(size):
    job = new_job([1])
    weight = torch.tensor(job.rng.standard_normal(37), requires_grad=True)
    optimizer = torch.optim.AdamW([weight], lr=0.2, betas=(0.8, 0.95), weight_decay=0.3)
    state = [job.leaf((37,), np.zeros(37), Variable) for _ in range(4)]
    job.effects = [AdamW(0.8, 0.95, clip=1.0, lr=2.0, decay=True).node(*state, job.noise((4,)), job.noise(()))]
    ours, mean, variance = weight.detach().numpy().copy(), np.zeros(37), np.zeros(37)
    for step in range(1, 6):
        grad = size * job.rng.standard_normal(37)
        schedule = np.array([0.1, 0.3, 1 - 0.8**step, 1 - 0.95**step])
        values = ours, grad, mean, variance, schedule, np.linalg.norm(grad)
        ours, cleared, mean, variance = job.interpret({f"leaf{2 + i}": x for i, x in enumerate(values)})
        weight.grad = torch.tensor(grad)
        torch.nn.utils.clip_grad_norm_([weight], 1.0)
        optimizer.step()
        assert ours == pytest.approx(weight.detach().numpy(), abs=1e-12)
        assert not cleared.any()


def test_dropout_drops_its_share_anew_for_each_seed_and_step():
    job = new_job([400])
    job.outputs = [f.dropout(f.ones([T, 250]), 0.25)]
    masks = [job.interpret({"random": np.array([seed, step, 0])})[0] for seed, step in [(0, 0), (0, 1), (1, 0)]]
    assert np.unique(masks) == pytest.approx([0, 1 / 0.75])
    assert np.mean(masks, axis=(1, 2)) == pytest.approx(1, abs=0.01)
    shifted = [np.roll(masks[0], 1, axis) for axis in (0, 1)]
    assert np.corrcoef(np.reshape(masks + shifted, (5, -1))) == pytest.approx(np.eye(5), abs=0.02)
