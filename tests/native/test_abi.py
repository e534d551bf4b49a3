"""The header, the hookspecs and the native adapter say the same, and old plugins go on loading."""

import inspect
import subprocess
from dataclasses import fields

import pycparser
import pytest

import uzaleat
from uzaleat.locations import sdk_folder
from uzaleat.plugins import hookspecs
from uzaleat.plugins.native import abi, adapter
from uzaleat.plugins.plugin import ABI_VERSION, HOOKS

OFFSETS = {"step": 0, "loss": 8, "ppl": 12, "fl_updates": 16, "gpu_calls": 24, "cpu_fallbacks": 32, "custom_info": 40}


@pytest.fixture(scope="module")
def declared():
    """The header's functions with their arguments' names, as a C parser reads them."""
    text = subprocess.run(["cc", "-E", "-P", "-"], input=abi.DECLARATIONS, capture_output=True, text=True).stdout
    tree = pycparser.CParser().parse("typedef long size_t, int64_t, uint32_t, uint64_t;" + text)
    functions = [node for node in tree.ext if isinstance(node.type, pycparser.c_ast.FuncDecl)]
    return {node.name: [one.name for one in node.type.args.params if one.name] for node in functions}


def test_hookspecs_have_the_headers_names_and_arguments(declared):
    assert {name: list(inspect.signature(getattr(hookspecs, name)).parameters) for name in HOOKS} == declared


def test_the_adapter_passes_every_argument(declared):
    calls = adapter._Calls({})
    passed = {name: list(inspect.signature(calls.hook(name)).parameters) for name in abi.FUNCTIONS}
    assert passed == declared


def test_metrics_keep_their_layout():
    assert {name: field.offset for name, field in abi.ffi.typeof("ModelMetrics").fields} == OFFSETS
    assert abi.ffi.sizeof("ModelMetrics") == 296
    assert [field.name for field in fields(hookspecs.Metrics)] == list(OFFSETS)


def test_the_host_table_only_grows():
    first = ["size", "last_error", "create", "upload", "read", "release", "shape", "op", "gradients", "assign"]
    assert [name for name, _ in abi.ffi.typeof("UzHost").fields][: len(first)] == first
    assert abi.constants.UZALEAT_ABI_VERSION == ABI_VERSION


@pytest.mark.parametrize("language", [["cc", "-xc", "-std=c99"], ["c++", "-xc++", "-std=c++17"]])
def test_the_header_compiles_with_no_warning(language):
    command = [
        *language,
        "-Wall",
        "-Wextra",
        "-Wpedantic",
        "-Werror",
        "-fsyntax-only",
        sdk_folder() / "include/uzaleat.h",
    ]
    assert subprocess.run(command).returncode == 0


def test_a_plugin_of_the_first_header_passes_check(build):
    verdict = uzaleat.check(build("first_release.c"))
    assert verdict.ok, verdict.findings
    assert verdict.weights == {"embed": [320, 64], "head": [64, 320]}
