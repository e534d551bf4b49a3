"""`llama` and `rwkv7` beside the packages that run their published checkpoints, from the same random weights."""

import contextlib
import importlib

import pytest
import torch
from torch.nn import functional

from tests.engine.samples import (
    CONTEXT,
    HIDDEN,
    LAYERS,
    VOCAB,
    built_in,
    loss_and_gradients,
    next_logits,
    random_batch,
    values_of,
)
from uzaleat.backends.cpu import CpuBackend
from uzaleat.errors import UzaleatError

BATCH = random_batch([CONTEXT])


def leaves_of(engine):
    return {name: torch.tensor(values, requires_grad=True) for name, values in values_of(engine.weights()).items()}


def published(leaves):
    """PyTorch's linear layers hold the transposes of ours."""
    return {
        name: x.T if x.ndim == 2 and name.endswith(".weight") and "emb" not in name else x for name, x in leaves.items()
    }


def assert_agrees(engine, logits, leaves):
    """`logits` are the oracle's for the batch, and follow from `leaves`."""
    decoded = [next_logits(engine, BATCH.inputs[:7])]
    decoded += [next_logits(engine, BATCH.inputs[i : i + 1], i) for i in range(7, CONTEXT)]
    assert logits.std() > 0.5
    torch.testing.assert_close(torch.stack([*map(torch.tensor, decoded)]), logits[6:], rtol=0, atol=1e-4)

    loss = functional.cross_entropy(logits, torch.tensor(BATCH.targets).long())
    loss.backward()
    ours = loss_and_gradients(engine, BATCH)
    assert ours.pop("loss") == pytest.approx(loss.item(), abs=1e-5)
    assert ours.keys() == leaves.keys()
    for name, leaf in leaves.items():
        assert (torch.tensor(ours[name]) - leaf.grad).abs().max() < 1e-4 * leaf.grad.abs().max(), name


@pytest.mark.parametrize(("kv_heads", "tied"), [(2, False), (6, True)])
def test_llama_is_that_of_transformers(backend, kv_heads, tied):
    from transformers import LlamaConfig, LlamaForCausalLM

    engine = built_in("llama", backend, heads=6, kv_heads=kv_heads, intermediate=37, rope_base=500.0, tied=tied)
    config = LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=HIDDEN,
        intermediate_size=37,
        num_hidden_layers=LAYERS,
        num_attention_heads=6,
        num_key_value_heads=kv_heads,
        rms_norm_eps=1e-5,
        rope_parameters={"rope_type": "default", "rope_theta": 500.0},
        tie_word_embeddings=tied,
    )
    leaves, tokens = leaves_of(engine), torch.tensor(BATCH.inputs).long()[None]
    oracle = LlamaForCausalLM(config)
    result = torch.func.functional_call(oracle, published(leaves) | dict(oracle.named_buffers()), tokens, strict=True)
    assert_agrees(engine, result.logits[0], leaves)


@pytest.fixture(scope="module")
def rwkv():
    """The package's model, as plain Python: TorchScript would take copies of its weights."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RWKV_V7_ON", "1")
        patch.setattr(torch.jit, "ScriptModule", torch.nn.Module)
        for decorator in ("script", "script_method"):
            patch.setattr(torch.jit, decorator, lambda function: function)
        return importlib.import_module("rwkv.model").RWKV


def test_rwkv7_is_that_of_the_rwkv_package(backend, rwkv, tmp_path, monkeypatch):
    engine = built_in("rwkv7", backend)
    leaves, tokens = leaves_of(engine), BATCH.inputs.tolist()
    torch.save({name: x.detach() for name, x in published(leaves).items()}, tmp_path / "random.pth")
    oracle = rwkv(str(tmp_path / "random"), "cpu fp32")
    as_loaded, _ = oracle.forward(tokens, None, full_output=True)

    # The package only infers. For gradients, it runs again on tensors that record them, prepared as its own are.
    oracle.z |= {name: x.flatten() if name.endswith("r_k") else x for name, x in leaves.items()}
    first_norm = leaves["blocks.0.ln0.weight"], leaves["blocks.0.ln0.bias"]
    oracle.z["emb.weight"] = functional.layer_norm(leaves["emb.weight"], [HIDDEN], *first_norm)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "no_grad", contextlib.nullcontext)
        state = oracle.generate_zero_state()
        logits = torch.stack([oracle.forward(token, state)[0] for token in tokens])
    torch.testing.assert_close(logits, as_loaded, rtol=0, atol=1e-4)
    assert_agrees(engine, logits, leaves)


def test_keys_that_cannot_be_shared_evenly_are_refused():
    with pytest.raises(UzaleatError, match="3 heads cannot share 2 keys"):
        built_in("llama", CpuBackend(1), kv_heads=2)
