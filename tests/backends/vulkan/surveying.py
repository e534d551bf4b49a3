"""Compiles the training and decoding of models on Vulkan's first device, and prints each pipeline as a line of JSON."""

import json
import sys
from contextlib import ExitStack
from dataclasses import asdict, replace
from itertools import chain

from uzaleat import Monitor
from uzaleat.backends.vulkan import ShaderSurvey
from uzaleat.backends.vulkan.precision import has_half
from uzaleat.backends.vulkan.tuning import has_int8, sizes_for
from uzaleat.benchmarking.steps import _new, _pretrained
from uzaleat.options import BenchOptions

SIZES = {"hidden": 768, "layers": 2, "context": 512, "vocab": 8192, "batch": 4}


def survey(backend, model):
    with ExitStack() as stack:
        if model.endswith(".gguf"):
            subject = _pretrained(BenchOptions(from_=model, lora=8), backend, Monitor(), stack)
        else:
            subject = _new(BenchOptions(arch=model, **SIZES), backend, Monitor(), stack)
        engine = subject.runtime.engine
        engine.micro_batch = min(engine.micro_batch, subject.rows * engine.context)
        _ = engine.updater, engine.scorer
        for number in range(0 if engine.trace.masked else len(engine.decoder._plans)):
            engine.decoder._program(number)


def variants(base):
    """What timing may choose in place of the usual."""
    info = (backend := ShaderSurvey(0, "fp32")).info
    for tile in sizes_for(info).candidates:
        backend.info = replace(info, tile=tile)
        yield backend, "gpt2"
    yield from [(ShaderSurvey(0, "half"), "gpt2")] if has_half(info) else []
    yield from [(ShaderSurvey(0, "int8"), base)] if has_int8(info) else []


if __name__ == "__main__":
    usual, models = ShaderSurvey(0), sys.argv[1:]
    for backend, model in chain(((usual, model) for model in models), variants(models[-1])):
        known = len(backend.shaders)
        survey(backend, model)
        for shader in [*backend.shaders.values()][known:]:
            print(json.dumps(asdict(shader) | {"model": model}), flush=True)
    print(json.dumps("done"))
