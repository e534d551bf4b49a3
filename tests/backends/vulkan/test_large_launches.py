"""The ways of running an op that only large tensors, or a large device, bring out."""

from dataclasses import replace

import pytest

from tests.backends.vulkan.devices import open_vulkan, take_sizes
from tests.graph.cases import CASES, Case, f, ids, real, whole
from tests.graph.cases.general import packed, untied
from tests.graph.jobs import largest_error
from uzaleat.backends.vulkan import tuning
from uzaleat.graph import TOKENS, GraphError
from uzaleat.graph.ops.indexing import ScatterAdd
from uzaleat.graph.ops.quantized import quantized_matmul


def assert_agrees(case, backend):
    job = case.job()
    assert largest_error(job.run(backend), job.interpret()) < 1e-5


def tiny_bindings(device):
    return replace(device, binding_bytes=1200)


def small_bindings(device):
    return replace(device, binding_bytes=4600)


def discrete(device):
    return replace(device, kind="discrete")


@pytest.mark.full
@pytest.mark.parametrize(
    "name",
    [
        *(
            "tanh",
            "strided operands",
            "broadcast (tokens, 1) with (300,)",
            "sum along 1",
            "max along 0",
            "max along None",
        ),
        *("matmul 13x47x67", "matmul of heads", "matmul of 5 by a transpose", "embedding of width 37"),
        *("picking 5 tokens", "embedding by a grid of ids", "layer_norm of width 37", "rope of width 74"),
        *("dropout of width 19", "cross-entropy of 37", "AdamW of shape (131, 127)", "adding to a variable"),
    ],
)
def test_ops_on_windows(name):
    assert_agrees(CASES[name], open_vulkan(tiny_bindings))


@pytest.mark.full
@pytest.mark.parametrize(
    "name",
    [
        "bf16 matmul 9x131x65",
        "int8 matmul 17x70x149",
        "rounded matmul 199x132x260",
        "rounded matmul 4x65x17",
        "int8 embedding 301x131",
    ],
)
def test_packed_matrices_on_windows(name):
    assert_agrees(CASES[name], open_vulkan(small_bindings))


def test_attention_that_no_binding_holds_is_refused():
    with pytest.raises(GraphError, match="choose a smaller context or batch"):
        CASES["attention over 211"].job().run(open_vulkan(tiny_bindings))


TILES = dict.fromkeys([*tuning.ROOMY.tiles, *tuning.LEAN.tiles, tuning.LEAN.small_tile])


@pytest.mark.parametrize(
    "tile", [pytest.param(tile, marks=[pytest.mark.full] * (tile != tuning.ROOMY.tiles[-1])) for tile in TILES]
)
def test_each_tile_of_the_matmul(vulkan, monkeypatch, tile):
    if tile.shared_bytes > vulkan.info.shared_bytes:
        tile = tile._replace(rows=64, columns=64, down=1, across=1)
    take_sizes(monkeypatch, tiles=(), small_tile=tile)
    assert_agrees(Case(f.matmul, (real(TOKENS, 132), real(132, 260)), segments=(131,)), vulkan)


@pytest.mark.full
@pytest.mark.parametrize("tokens", [3, 131])
@pytest.mark.parametrize("tile", [tuning.Tile(128, 128, 16, 2, 2), tuning.LEAN.tiles[0]])
def test_the_widest_tiles_of_the_packed_matmul(vulkan, monkeypatch, tokens, tile):
    take_sizes(monkeypatch, tiles=(), small_tile=tile)
    case = Case(lambda x: quantized_matmul(x, *packed("int8", 260, 1092), False), (real(TOKENS, 1092),), (tokens,))
    assert_agrees(case, vulkan)


@pytest.mark.parametrize("name", ["matmul 1031x67x263", "matmul 13x773x67", "sum in parts", "max of one token"])
def test_work_shared_out_for_a_large_device(name):
    assert_agrees(CASES[name], open_vulkan(discrete))


@pytest.mark.parametrize(
    "case",
    [
        Case(f.matmul, (real(TOKENS, 70001), real(70001, 3)), segments=(2,)),
        Case(f.matmul, (real(TOKENS, 3), real(3, 3)), segments=(70001,)),
        Case(ScatterAdd((1, 3)), (whole(TOKENS, 3), ids(TOKENS, below=1)), segments=(70001,), backward=False),
    ],
    ids=["depth", "tokens", "ids"],
)
def test_sums_longer_than_a_loop_may_run(vulkan, case):
    assert_agrees(case, vulkan)


@pytest.mark.full
@pytest.mark.parametrize(
    ("form", "rounds", "tokens", "rows", "columns"),
    [("int8", True, 2, 3, 70001), ("bf16", False, 5, 3, 70001), ("int8", False, 2, 70001, 3)],
)
def test_packed_sums_longer_than_a_loop_may_run(vulkan, form, rounds, tokens, rows, columns):
    case = Case(
        lambda x: quantized_matmul(x, *packed(form, rows, columns), rounds), (untied(TOKENS, columns),), (tokens,)
    )
    assert_agrees(replace(case, backward=not rounds), vulkan)
