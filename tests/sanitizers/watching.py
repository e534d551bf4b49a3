"""A pytest plugin for a child process that has a sanitizer's runtime preloaded. It swaps in kernels built for it."""

import os
from pathlib import Path

os.environ.pop("LD_PRELOAD", None)  # the compilers and ninja, which tests start, are not under test

import numpy as np

from tests.sanitizers.apart import loading_apart
from uzaleat.backends import host_memory
from uzaleat.backends.cpu import CpuBackend, library

library._HERE = Path(os.environ["SANITIZED_KERNELS"])

if "ASAN_OPTIONS" in os.environ:
    CpuBackend.load = loading_apart(CpuBackend.load)
    host_memory.zeroed_bytes = lambda size: np.zeros(size, np.uint8)
