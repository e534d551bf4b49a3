"""The published models that are timed, in each form, made when first asked for."""

import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import uzaleat
from benchmarks.measuring import KEPT

REPOSITORIES = {
    "GPT-2": "openai-community/gpt2",
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "ModernBERT-base": "answerdotai/ModernBERT-base",
}
FORMS = {"fp32": None, "INT8": "int8"}
ENGLISH = topics["execmodel"] + topics["types"]  # from Python's manual


def model_file(name: str, form: str) -> Path:
    path = KEPT / f"{name}-{form}.uleat"
    if not path.exists():
        KEPT.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=KEPT) as folder:  # imported directly, a checkpoint in bf16 stays so
            uzaleat.load(REPOSITORIES[name]).export(widened := Path(folder, name), format="hf", dtype="float32")
            uzaleat.import_model(widened, model=path, quantize=FORMS[form])
    return path


def gguf_file(name: str, form: str) -> Path:
    path = KEPT / f"{name}-{form}.gguf"
    if not path.exists():
        uzaleat.load(model_file(name, "fp32")).export(path, format="gguf", quantize=FORMS[form])
    return path
