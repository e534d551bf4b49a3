"""What AMD's and Intel's own compilers make of the shaders that are chosen for their weaker GPUs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import random_gguf, simulated_gpus

pytestmark = pytest.mark.full

MODELS = "gpt", "gpt2", "lstm", "rwkv7", "qwen3_5_text", "gemma4_text", "mamba2", "modernbert"
SPILLS = "Spilled VGPRs", "Spilled SGPRs", "Spill Count"
WAVES, MIN_WAVES, MIN_MATMUL_WAVES = "Subgroups per SIMD", 2, 4
GPUS = "renoir", "polaris12", "raphael_mendocino", "gfx1150", "kbl", "tgl", "dg2"


def output_on(gpu, *command):
    if not simulated_gpus.mirror():
        pytest.skip("the drivers come from Debian 12's backports")
    environment = simulated_gpus.environment(gpu)
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    return done.stdout, done.stderr


def falls_short(shader):
    figures = shader["statistics"]
    assert figures.keys() & SPILLS
    least = MIN_MATMUL_WAVES if "matmul" in shader["shader"] else MIN_WAVES
    return any(map(figures.get, SPILLS)) or figures.get(WAVES, least) < least


@pytest.mark.parametrize("gpu", GPUS)
def test_no_shader_spills_or_leaves_too_few_waves(tmp_path, gpu):
    random_gguf.write(base := tmp_path / "a.gguf", random_gguf.SHAPES["Llama-3.2-1B"]._replace(layers=2, vocab=8192))
    lines, errors = output_on(gpu, sys.executable, "-m", "tests.backends.vulkan.surveying", *MODELS, base)
    *shaders, last = map(json.loads, lines.splitlines() or ["null"])
    assert shaders and last == "done", errors
    short = {(one["shader"], one["statistics"].get(WAVES)) for one in filter(falls_short, shaders)}
    assert short == ({("packed_matmul", 3)} if gpu in ("renoir", "polaris12") else set())  # as docs/gpu.md says


def test_the_command_shows_the_drivers_figures_where_nothing_could_run(script_path):
    shown, _ = output_on("renoir", script_path, "bench", "--device=0", "--layers=1", "--shaders")
    assert "RENOIR" in shown and "Spilled VGPRs=0" in shown and "\nmatmul [" in shown
    assert "computes wrong numbers" in output_on("renoir", script_path, "bench", "--device=0", "--layers=1")[1]
