"""`bench --profile`: what it counts, and where it points. No time is asserted."""

import json

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import uzaleat
from benchmarks import random_gguf
from tests.backends.vulkan.devices import open_vulkan
from tests.engine.samples import VOCAB, built_in, engine_of, random_batch
from uzaleat.backends.cpu import CpuBackend
from uzaleat.benchmarking import profiling
from uzaleat.benchmarking.profiling import Ceilings
from uzaleat.graph.ops.attention import AttentionSpec
from uzaleat.graph.ops.creation import param
from uzaleat.graph.ops.indexing import embedding

MODEL = """fn linear(name, x, width) {
    return matmul(x, param(name, [H, width]));
}
fn forward(tokens) {
    x = embedding(param("embed", [V, H]), tokens);
    for l = 0, L { x = tanh(linear("w" + string(l), x, H)); }
    return linear("head", x, V);
}
"""
SIZES = {"hidden": 24, "layers": 3, "vocab": 50, "context": 16, "batch": 2, "seconds": 0.01, "threads": 1}


def test_rows_name_their_lines_and_count_torchs_operations(here, monkeypatch):
    (here / "mine.gutr").write_text(MODEL)
    monkeypatch.setattr(profiling, "measure_ceilings", lambda backend: Ceilings(1, 1e30))
    ops = uzaleat.bench(plugin="mine.gutr", profile=True, **SIZES).profile.ops
    calls = {(op.op, op.source): op.calls for op in ops}
    assert calls["matmul [24, 24]", "mine.gutr:2 < 6"] == 6
    assert calls["matmul gradient [24, 50]", "mine.gutr:2 < 7"] == calls["scatter_add", "mine.gutr:5"] == 1
    assert calls["adamw", ""] == 5
    with FlopCounterMode(display=False) as counter:
        x = torch.zeros(32, 24, requires_grad=True)
        for width in (24, 24, 24, 50):
            x = (x @ torch.zeros(24, width, requires_grad=True)).tanh()
        x.sum().backward()
    assert sum(op.share_of_ceiling * op.seconds for op in ops) == pytest.approx(counter.get_total_flops())


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("window", [0, 1, 4, 20])
def test_attention_counts_the_pairs_that_it_sees(causal, window):
    spec, x = AttentionSpec(causal, window, 1), torch.zeros(9, 1, 1).numpy()
    assert spec.pairs(9) == (spec.scores(x, x) == 0).sum()


@pytest.mark.parametrize("kind", [CpuBackend, pytest.param(open_vulkan, marks=pytest.mark.full)])
@pytest.mark.parametrize(("name", "kernel"), [("gpt", "attention gradient"), ("lstm", "scan"), ("rwkv7", "wkv7")])
def test_each_kind_of_model_is_timed(kind, name, kernel):
    engine = built_in(name, kind())
    result = profiling.profile(engine, lambda: engine.train_step(random_batch([41, 7]), 0), 2)
    assert all(op.seconds > 0 and op.share_of_ceiling > 0 for op in result.ops if op.op == kernel)
    assert kernel in {op.op for op in result.ops}


def test_a_step_whose_kernels_are_too_small_to_share_is_all_serial(monkeypatch):
    monkeypatch.setattr(profiling, "measure_ceilings", lambda backend: Ceilings(1, 1))

    def scaling(threads, lengths):
        engine = engine_of(lambda tokens: embedding(param("table", [VOCAB, VOCAB]), tokens), CpuBackend(threads))
        return profiling.profile(engine, lambda: engine.train_step(random_batch(lengths), 0), 1).scaling

    assert scaling(2, [3]) == profiling.Scaling(1, 0) and scaling(1, [3]) is None
    shared = scaling(2, [41] * 20)
    assert 0 < shared.serial_share < shared.serial_share + shared.waiting_share < 1


@pytest.mark.full
def test_the_command_prints_a_table_and_json(script):
    flags = ["bench", "--profile", *(f"--{name}={value}" for name, value in (SIZES | {"hidden": 32}).items())]
    assert "gpt.gutr:" in script(*flags).stdout
    assert json.loads(script(*flags, "--json").stdout)["profile"]["ceilings"].keys() == {"flops", "bytes_per_s"}


@pytest.mark.full
def test_it_times_the_plan_that_a_fine_tune_has(here, monkeypatch):
    random_gguf.write(here / "base.gguf", random_gguf.Shape("llama", "llama-bpe", 4200, 256, 1, 4, 2, 64, 256))
    monkeypatch.setattr(profiling, "measure_ceilings", lambda backend: Ceilings(1, 1))
    result = uzaleat.bench(from_="base.gguf", lora=4, context=16, batch=1, seconds=0.01, profile=True)
    names = {op.op for op in result.profile.ops}
    assert "matmul gradient [4, 256]" in names and "matmul gradient [256, 256]" not in names
    assert names & {"quantized_matmul", "int8_matmul"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora": 8}, "name them with --from"),
        ({"precision": "int8"}, "int8 needs --lora"),
        ({"shaders": True}, "--shaders is for a GPU"),
        ({"shaders": True, "profile": True}, "--shaders runs nothing"),
        ({"from_": "a.gguf", "arch": "gpt"}, "leave out --arch"),
    ],
)
def test_flags_that_need_or_exclude_others(options, message):
    with pytest.raises(uzaleat.UzaleatError, match=message):
        uzaleat.bench(**options)
