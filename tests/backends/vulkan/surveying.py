"""Compiles the training and decoding of models on Vulkan's first device, and prints each pipeline as a line of JSON."""

import json
import sys
from contextlib import ExitStack
from dataclasses import asdict

from uzaleat import Monitor
from uzaleat.backends.vulkan import ShaderSurvey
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


if __name__ == "__main__":
    backend = ShaderSurvey(0)
    for model in sys.argv[1:]:
        known = len(backend.shaders)
        survey(backend, model)
        for shader in [*backend.shaders.values()][known:]:
            print(json.dumps(asdict(shader) | {"model": model}), flush=True)
