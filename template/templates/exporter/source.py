"""Exports one safetensors file, which PyTorch, JAX and NumPy can load: the weights, and the rest as its metadata."""

import json
import math
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file
from uzaleat import Export, Exporter


class Safetensors(Exporter):
    title = "a safetensors file"
    quantizations = ("fp16",)

    def write(self, model: Export, path: Path) -> None:
        """The library's own writer would need all the weights in memory at once."""
        size = 2 if model.quantize else 4  # of a value, in bytes
        config = {name: getattr(model, name) for name in ("arch", "sizes", "settings", "chat_template", "stop_ids")}
        # By a stamp in the first 1,024 bytes, uzaLEAT knows an export that it may replace.
        metadata = {"stamp": model.stamp, "config": json.dumps(config), "tokenizer": model.tokenizer_json}
        header, end = {"__metadata__": metadata}, 0
        for name, shape in model.shapes.items():
            start, end = end, end + size * math.prod(shape)
            header[name] = {"dtype": f"F{8 * size}", "shape": shape, "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)  # so that the values are aligned
        with path.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for _, values in model.weights():
                file.write(values.astype(f"<f{size}").tobytes())

    def read_weights(self, path: Path) -> dict[str, np.ndarray]:
        """For `uzaleat check`, which compares them with the model's."""
        return load_file(path)
