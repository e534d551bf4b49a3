"""Knows source code by its name, and the files beside it that are not to be learned."""

import re
from pathlib import Path

HEAD_BYTES = 1 << 16
MAX_MEAN_LINE = 400  # characters; code with longer lines is minified or generated

_CODE = re.compile(
    r"""(?x) (GNUm|M|m)akefile | Dockerfile | Containerfile | Rakefile | Gemfile | Justfile | BUILD | CMakeLists\.txt
    | meson\.build | .*\.(?i:
        py|pyi|pyx|c|h|cc|cpp|cxx|hh|hpp|hxx|cu|cuh|m|mm|s|asm|rs|go|zig|nim|d|swift|java|kt|kts|scala|groovy|gradle
        |cs|fs|vb|js|jsx|mjs|cjs|ts|tsx|mts|vue|svelte|css|scss|sass|less|php|rb|pl|pm|lua|r|jl|dart|ex|exs|erl|hrl
        |hs|ml|mli|clj|cljs|lisp|el|scm|rkt|elm|f|f90|f95|pas|adb|ads|sh|bash|zsh|fish|ps1|bat|sql|proto|graphql
        |cmake|mk|bzl|nix|tf|glsl|hlsl|wgsl|comp|vert|frag|metal|v|sv|vhd|vhdl|sol|gd|vim|lean|gutr)"""
)
_SETTINGS = re.compile(r".*\.(toml|ya?ml)|go\.mod|pom\.xml")
_MANIFESTS = re.compile(r"(package|composer|deno|[tj]sconfig.*|.*-lock|npm-shrinkwrap|compile_commands)\.json")
_NOTICES = re.compile(
    r"(?i)(readme|licen[cs]e|copying|notice|changelog|changes|contributing|authors|requirements[\w-]*)(\.md|\.rst|\.txt)?"
)
_UNFIT_NAMES = re.compile(
    r"(?i).*(\.min\.\w+|[-.]lock\.ya?ml)|(.*[-_.])?(secrets?|credentials?)([-_.].*)?\.(toml|ya?ml)"
)
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?:\\n|[\s\"'+])+[A-Za-z0-9+/]{20}")
_LIBRARY_NAMES = "node_modules", "bower_components", "site-packages"
_ENVIRONMENT_MARKS = "pyvenv.cfg", "conda-meta"


def is_code(path: Path) -> bool:
    return bool(_CODE.fullmatch(path.name))


def is_settings(path: Path) -> bool:
    """Whether it is learned along with source code, though it lies as often beside data."""
    return bool(_SETTINGS.fullmatch(path.name))


def is_manifest(path: Path) -> bool:
    """Whether it is a build tool's JSON, which holds no records."""
    return bool(_MANIFESTS.fullmatch(path.name))


def is_notice(path: Path) -> bool:
    """Whether it is a README or the like, which any folder may have."""
    return bool(_NOTICES.fullmatch(path.name))


def is_unfit(path: Path) -> bool:
    """Whether a file with the name of code or settings is binary, minified or a lock file, or holds a secret."""
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
    is_minified = len(head) > MAX_MEAN_LINE * (head.count(b"\n") + 2)
    return bool(_UNFIT_NAMES.fullmatch(path.name) or b"\0" in head or is_minified or _PRIVATE_KEY.search(head))


def is_library(folder: Path) -> bool:
    """Whether it holds other people's code: packages, a virtual environment, or the scripts of a saved web page."""
    page = folder.name.removesuffix("_files")
    marks = [folder / mark for mark in _ENVIRONMENT_MARKS]
    marks += [folder.parent / f"{page}.{ending}" for ending in ("html", "htm") if page != folder.name]
    return folder.name in _LIBRARY_NAMES or any(map(Path.exists, marks))
