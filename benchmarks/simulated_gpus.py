"""AMD's and Intel's real shader compilers, with no such GPU: Mesa's drivers, over a shim in place of the kernel's.

`python -m benchmarks.simulated_gpus renoir uzaleat bench --device 0 --shaders` runs a command on one. Nothing is
executed there, so every result is zero. The first use fetches Mesa 25 from Debian 12's backports into build/mesa.
"""

import argparse
import functools
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "build" / "mesa"
LIBRARIES = FOLDER / "usr/lib/x86_64-linux-gnu"
AMD, INTEL = ("renoir", "polaris12", "raphael_mendocino", "gfx1150", "navi31"), ("kbl", "tgl", "dg2", "lnl")
PACKAGES = "mesa-vulkan-drivers", "mesa-drm-shim", "libdrm2", "libdrm-amdgpu1", "libdrm-dev"

# Debian has no package of Intel's shim. Mesa's own build would make it only with much else.
SOURCE_FOLDERS = "include/", "src/drm-shim/", "src/intel/", "src/util/", "src/c11/", "src/compiler/shader_enums.h"
GENERATED = {
    "gen_wa_helpers.py": ["mesa_defs.json", "intel_wa.h", "intel_wa.c"],
    "intel_device_info_gen_h.py": ["intel_device_info_gen.h"],
    "intel_device_info_serialize_gen_c.py": ["serialize.c"],
}
SOURCES = {
    "intel/tools": "intel_noop_drm_shim",
    "intel/dev": "intel_device_info i915/intel_device_info intel_wa serialize intel_debug",
    "drm-shim": "device drm_shim",
    "c11/impl": "threads_posix",
    "util": "hash_table set ralloc vma anon_file u_debug os_misc simple_mtx futex parson log u_call_once u_process",
}
FEATURES = """PTHREAD STRUCT_TIMESPEC ENDIAN_H MEMFD_CREATE LINUX_FUTEX_H SECURE_GETENV PROGRAM_INVOCATION_NAME
FUNC_ATTRIBUTE_VISIBILITY FUNC_ATTRIBUTE_PACKED"""


def _run(*command: str | Path, cwd: Path) -> str:
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def mirror() -> str | None:
    """This machine's own, if it is a Debian 12 on x86-64."""
    wanted = "Codename: bookworm", "Origin: Debian", "Architecture: amd64"
    found = shutil.which("apt-get") and _run("apt-get", "indextargets", "--format=$(REPO_URI)", *wanted, cwd=Path())
    return found.split()[0] if found else None


def _fetch(work: Path) -> None:
    """With lists of its own, so the system's packages stay as they are."""
    (work / "lists/partial").mkdir(parents=True)
    (work / "sources.list").write_text("".join(f"{x} {mirror()} bookworm-backports main\n" for x in ("deb", "deb-src")))
    places = {"Etc::SourceList": "sources.list", "Etc::SourceParts": "none", "State::Lists": "lists", "Cache": "."}
    apt = ["apt-get", "-qq", "-oAPT::Sandbox::User=root", *(f"-oDir::{x}={work / to}" for x, to in places.items())]
    _run(*apt, "update", cwd=work)
    _run(*apt, "download", *(f"{name}/bookworm-backports" for name in PACKAGES), cwd=work)
    _run(*apt, "source", "--download-only", "mesa", cwd=work)
    for package in work.glob("*.deb"):
        _run("dpkg", "--extract", package, FOLDER, cwd=work)


def _build_intel_shim(work: Path) -> None:
    with tarfile.open(next(work.glob("mesa_*.orig.tar.xz"))) as archive:
        members = (one for one in archive if one.isfile() and one.name.partition("/")[2].startswith(SOURCE_FOLDERS))
        archive.extractall(work, members, filter="data")
    source = next(work.glob("mesa-*/src"))
    for script, files in GENERATED.items():
        _run(sys.executable, script, *files, cwd=source / "intel/dev")
    folders = "../include", ".", "intel", "intel/dev", "util", FOLDER / "usr/include", FOLDER / "usr/include/libdrm"
    flags = ["-shared", "-fPIC", "-w", "-fvisibility=hidden", "-ffunction-sections", "-Wl,--gc-sections,-z,defs"]
    flags += ["-D_GNU_SOURCE", "-DUSE_GCC_ATOMIC_BUILTINS", *(f"-DHAVE_{name}" for name in FEATURES.split())]
    flags += [*(f"-I{folder}" for folder in folders), "-lm"]
    files = (f"{folder}/{name}.c" for folder, names in SOURCES.items() for name in names.split())
    _run("cc", *files, *flags, "-o", LIBRARIES / "libintel_noop_drm_shim.so", cwd=source)


@functools.cache
def _install() -> None:
    if not (LIBRARIES / "libintel_noop_drm_shim.so").exists():
        shutil.rmtree(FOLDER, ignore_errors=True)
        _fetch(work := FOLDER / "work")
        _build_intel_shim(work)
        shutil.rmtree(work)


def environment(gpu: str) -> dict[str, str]:
    """In which that GPU is Vulkan's only device."""
    _install()
    shim, driver, name = (
        ("amdgpu", "radeon", "AMDGPU_GPU_ID") if gpu in AMD else ("intel", "intel", "INTEL_STUB_GPU_PLATFORM")
    )
    return os.environ | {
        name: gpu,
        "LD_LIBRARY_PATH": str(LIBRARIES),
        "LD_PRELOAD": str(LIBRARIES / f"lib{shim}_noop_drm_shim.so"),
        "VK_DRIVER_FILES": str(FOLDER / f"usr/share/vulkan/icd.d/{driver}_icd.json"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gpu", choices=AMD + INTEL)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    sys.exit(subprocess.run(options.command, env=environment(options.gpu)).returncode)


if __name__ == "__main__":
    main()
