"""The checked-in SPIR-V is that of the sources, and the Python side agrees with them."""

import json
import re
import runpy
from pathlib import Path

from uzaleat.backends.vulkan import tuning
from uzaleat.backends.vulkan.kernels.fused_programs import OPCODES
from uzaleat.backends.vulkan.pipelines import built_in
from uzaleat.graph.ops.elementwise import FORMULAS

SHADERS = Path(__file__).parents[3] / "shaders"


def test_the_spirv_is_current_and_installed():
    build = runpy.run_path(str(SHADERS / "build.py"))
    assert json.loads(build["RECORD"].read_text()) == build["hashes"](), "run `make shaders`"
    for name in [source.stem for source in SHADERS.glob("*.comp")] + [f"{name}_half" for name in build["WITH_HALVES"]]:
        assert built_in(name) == (SHADERS / "spirv" / f"{name}.spv").read_bytes()


def test_every_formula_has_the_same_opcode_on_both_sides():
    declaration = re.search(r"const int (LOAD = .*?);", (SHADERS / "steps.glsl").read_text(), re.S)[1]
    assert re.findall(r"(\w+) = (\d+)", declaration) == [(name.upper(), str(i)) for i, name in enumerate(OPCODES)]
    assert set(FORMULAS) <= set(OPCODES)


def test_the_base_tiles_keep_to_the_floor():
    own, others, depth = tuning.ATTENTION_TILE
    attention = own * others // 16, 4 * depth * (own + others + 2) + 4 * own * others + 8 * own
    tiles = (tile for x in (tuning.ROOMY, tuning.LEAN) for tile in (x.tiles[-1], x.small_tile, x.rounded_tile))
    matmuls = [(tile.threads, tile.shared_bytes) for tile in tiles]
    assert all(threads <= 128 and shared <= 2**14 for threads, shared in [attention, *matmuls])
