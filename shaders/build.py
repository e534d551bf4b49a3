"""Compiles each shader to SPIR-V, and records what it was built from. `GLSLANG` names the compiler."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
RECORD = HERE / "hashes.json"
# Built again as NAME_half, for tensors in fp16. The plain build must ask for no feature that a weak device lacks.
WITH_HALVES = ("map", "reduce", "normalize", "rotate", "attention_notes", "cross_entropy_grad", "packed_unpack")


def hashes() -> dict[str, str]:
    files = sorted(path for pattern in ("*.comp", "*.glsl", "spirv/*.spv") for path in HERE.glob(pattern))
    return {path.relative_to(HERE).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()[:16] for path in files}


def main() -> None:
    compiler = shutil.which(os.environ.get("GLSLANG", "glslang"))
    if not compiler:
        sys.exit("glslang 13 or later is needed: install it (conda-forge has it), or set GLSLANG to its path")
    builds = [(source, source.stem, []) for source in sorted(HERE.glob("*.comp"))]
    builds += [(HERE / f"{name}.comp", f"{name}_half", ["-DHALVES"]) for name in WITH_HALVES]
    for source, name, flags in builds:
        flags += ["--quiet", "--target-env", "vulkan1.1", "-g0", "-o", str(HERE / "spirv" / f"{name}.spv")]
        if subprocess.run([compiler, *flags, source]).returncode:
            sys.exit(f"{source.name} does not compile")
    RECORD.write_text(json.dumps(hashes(), indent=2) + "\n")


if __name__ == "__main__":
    main()
