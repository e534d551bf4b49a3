"""Exports a model as NumPy's .npz: a zip file with an array for each weight, config.json and tokenizer.json."""

import json
import struct
import zipfile
from pathlib import Path

import numpy as np

from uzaleat import Export, Exporter

STAMP_FIELD = 0x5A55  # an id of our own among a member's extra fields, which readers of zip files pass over


class Npz(Exporter):
    title = "a NumPy archive"

    def write(self, model: Export, path: Path) -> None:
        config = {name: getattr(model, name) for name in ("arch", "sizes", "settings", "chat_template", "stop_ids")}
        first = zipfile.ZipInfo("config.json")
        # uzaLEAT fills in the stamp afterwards, so it must lie outside the content, which has a checksum.
        first.extra = struct.pack("<HH", STAMP_FIELD, len(model.stamp)) + model.stamp.encode()
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(first, json.dumps(config))
            archive.writestr(zipfile.ZipInfo("tokenizer.json"), model.tokenizer_json)
            for name in model.shapes:  # np.savez would need them all in memory at once
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, model.read(name))

    def read_weights(self, path: Path) -> dict[str, np.ndarray]:
        with np.load(path) as archive:
            return {name: values for name, values in archive.items() if isinstance(values, np.ndarray)}
