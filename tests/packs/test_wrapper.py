"""The header-only C++ wrapper."""

import shutil
import subprocess
from pathlib import Path

import pytest

import uzaleat
from tests.packs.glslang import SHADER, compile_shader
from uzaleat.graph import FUNCTIONS

ROOT = Path(__file__).parents[2]
STRICT = ["-std=c++17", "-Wall", "-Wextra", "-Werror", f"-I{ROOT}/sdk/include"]


def test_it_has_every_function_of_the_op_table(here):
    names = ("operator xor" if name == "xor" else name for name in FUNCTIONS)
    Path("all.cpp").write_text("#include <uzaleat.hpp>\n" + "".join(f"using uz::{name};\n" for name in names))
    assert subprocess.call(["c++", *STRICT, "-fsyntax-only", "all.cpp"]) == 0


@pytest.mark.full
@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_the_examples_and_scaffolds_compile_without_a_warning(here, compiler):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    sources = [*ROOT.glob("template/models/*.cpp"), *ROOT.glob("examples/plugins/*/*.cpp")]
    compile_shader(SHADER.read_text(), here)
    assert subprocess.call([compiler, *STRICT, "-I.", "-fsyntax-only", *sources]) == 0


def test_arguments_results_and_settings_keep_their_kinds(here, train):
    source = Path(__file__).with_name("kinds.cpp")
    subprocess.run(["c++", *STRICT, "-fPIC", "-shared", source, "-o", "libkinds.so"], check=True)
    train(model_so="libkinds.so", settings={"count": 3, "style": 'a "b"'})
    settings = uzaleat.load(model_so="libkinds.so").info()["settings"]
    assert repr(sorted(settings.items())) == repr([("count", 3), ("gain", 1.0), ("style", 'a "b"'), ("tied", False)])
    with pytest.raises(uzaleat.UzaleatError, match="`count` must be a whole number"):
        train(model="other.uleat", model_so="libkinds.so", settings={"count": "many"})
