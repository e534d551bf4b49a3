"""A model file in parts, read and written by the safetensors library, and ways to spoil the parts."""

import json
import math
from dataclasses import dataclass

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

ABSENT = object()
ODD_VALUES = [
    *(ABSENT, None, True, False, [], {}, [[]], [None], {"a": 1}, "", "7", "\0", "\ud800", "../a", "x" * 5000),
    *(0, 1, 2, 3, -1, 0.5, -0.5, 1e-320, 1e300, 10**6, 2**31, 2**52, 2**63 - 1, 10**400, math.nan, math.inf),
]


@dataclass
class Parts:
    facts: dict
    tokenizer: dict  # with its tokenizer.json parsed too
    tensors: dict
    version: str

    @classmethod
    def of(cls, path):
        with safe_open(path, "numpy") as file:
            facts, version = json.loads(file.metadata()["uzaleat.facts"]), file.metadata()["uzaleat.format"]
        tensors = load_file(path)
        tokenizer = json.loads(tensors.pop("tokenizer").tobytes())
        return cls(facts, tokenizer | {"tokenizer": json.loads(tokenizer["tokenizer"])}, tensors, version)

    def save(self, path):
        tokenizer = self.tokenizer | {"tokenizer": json.dumps(self.tokenizer.get("tokenizer"))}
        tensors = self.tensors | {"tokenizer": np.frombuffer(json.dumps(tokenizer).encode(), np.uint8)}
        save_file(tensors, path, {"uzaleat.format": self.version, "uzaleat.facts": json.dumps(self.facts)})


def places(value, path=()):
    """The path to each value within. Of a long list or table, only the first few."""
    if isinstance(value, dict | list):
        keys = list(value) if isinstance(value, dict) else range(len(value))
        for key in keys if len(keys) < 50 else keys[:2]:
            yield (*path, key)
            yield from places(value[key], (*path, key))


def put(root, path, value):
    for key in path[:-1]:
        root = root[key]
    if value is ABSENT:
        del root[path[-1]]
    else:
        root[path[-1]] = value
