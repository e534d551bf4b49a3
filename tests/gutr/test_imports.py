"""Imports of files and of installed models, and what a model file keeps of them."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import uzaleat
from tests.engine.agreement import assert_same_to_rounding
from tests.engine.samples import CONTEXT, VOCAB, engine_of, loss_and_gradients, random_batch
from tests.native.conftest import build as build
from uzaleat.backends.cpu import CpuBackend
from uzaleat.gutr import GutrError
from uzaleat.options import ModelOptions
from uzaleat.plugins.engine_runtime import open_runtime
from uzaleat.plugins.sizes import Sizes
from uzaleat.plugins.source import PluginSource

TEMPLATES = Path(__file__).parents[2] / "template/models"
TABLE = 'fn look_up(tokens) { return embedding(param("table", [V, V]), tokens); }'
ENTRY_POINTS = """[uzaleat.models]
in_gutr = guests:main.gutr
in_python = guests.forward:Model
in_cpp = guests:libforward.so
five = guests.five_functions:Model
"""


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.fixture(scope="module")
def site(tmp_path_factory, build):
    folder = tmp_path_factory.mktemp("site")
    files = {
        "guests-1.0.dist-info/METADATA": "Name: guests\nVersion: 1.0\n",
        "guests-1.0.dist-info/entry_points.txt": ENTRY_POINTS,
        "guests/__init__.py": "",
        "guests/main.gutr": 'import "parts/table.gutr"; fn forward(tokens) { return table.look_up(tokens); }',
        "guests/parts/table.gutr": TABLE,
    }
    write({folder / name: text for name, text in files.items()})
    for file in (TEMPLATES / "forward.py", TEMPLATES / "five_functions.py", build(str(TEMPLATES / "forward.cpp"))):
        shutil.copy(file, folder / "guests")
    return folder


@pytest.fixture
def uninstall(site, here):
    """A pack with a model in each language is installed, until this is called."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        yield patch.undo


def started(hidden=16, settings=None, **choice):
    model = open_runtime(PluginSource.chosen_by(ModelOptions(**choice)), CpuBackend(1), print)
    model.start(Sizes(hidden, 1, VOCAB, CONTEXT), settings or {}, seed=0)
    return model


def importing(name, braces=";"):
    write({"mine.gutr": f'import "{name}" as guest {braces}\nfn forward(tokens) {{ return guest.forward(tokens); }}'})
    return {"plugin": "mine.gutr"}


@pytest.mark.parametrize("name", ["in_gutr", "llama", "in_python", "in_cpp"])
def test_an_imported_model_computes_what_it_does_alone(uninstall, name):
    settings = {} if name == "in_gutr" else {"heads": 4}
    braces = "{ H = 24; " + "".join(f"{key} = {value};" for key, value in settings.items()) + " }"
    models = started(24, settings, arch=name), started(**importing(name, braces))
    alone, imported = (engine_of(model.plugin.forward, CpuBackend(1)) for model in models)
    for key, weight in alone.weights().items():
        imported.weights()[key.replace("weights.", "weights.guest.")].write(weight.read())
    batch = random_batch([9, 20])
    results = {key.removeprefix("guest."): value for key, value in loss_and_gradients(imported, batch).items()}
    assert_same_to_rounding(results, loss_and_gradients(alone, batch))


@pytest.mark.parametrize("name", ["in_python", "in_cpp"])
def test_a_model_imported_twice_has_two_sets_of_weights(uninstall, name):
    imports = f'import "{name}" as a; import "{name}" as b {{ H = 8; }}'
    write({"mine.gutr": imports + "fn forward(tokens) { return a.forward(tokens) + b.forward(tokens); }"})
    shapes = started(plugin="mine.gutr").weight_shapes()
    assert (shapes["a.embed"], shapes["b.embed"]) == ((VOCAB, 16), (VOCAB, 8))


@pytest.mark.parametrize("name", ["in_python", "in_cpp"])
def test_the_users_setting_beats_the_importers_and_is_stored(uninstall, train, name):
    result = train(settings={"guest.heads": 4}, **importing(name, "{ heads = 3; }"))  # 3 does not divide the width
    assert uzaleat.load().info()["settings"] == {"guest.heads": 4}
    assert train().loss < result.loss


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ('import "five";', "1:8: .*has the five functions and no forward pass"),
        ('import "in_cpp" { haeds = 1; }', "1:8: .*no size or setting `haeds`. Did you mean `heads`"),
        ('import "in_python" { heads = 3; }', "1:8: .*multiple of twice the setting"),
        ('import "in_cpp"; in_cpp.forward([1]);', "1:18: `forward` needs a tensor of token ids"),
    ],
)
def test_a_mistake_with_a_foreign_model(uninstall, source, cause):
    write({"mine.gutr": source})
    with pytest.raises(GutrError, match=f"(?s)mine.gutr:{cause}"):
        started(plugin="mine.gutr")


def test_the_model_file_outlives_the_files_and_packs_that_it_imported(uninstall, train, weight_bits):
    main = 'import "parts/both.gutr"; fn forward(tokens) { return both.sum(tokens); }'
    both = """import "../table.gutr"; import "in_gutr";
        fn sum(tokens) { return table.look_up(tokens) + in_gutr.forward(tokens); }"""
    write({"src/mine.gutr": main, "src/parts/both.gutr": both, "src/table.gutr": TABLE})
    train(plugin="src/mine.gutr")
    before, text = weight_bits(), uzaleat.load().generate("The", max_tokens=8, seed=1).text
    shutil.rmtree("src")
    uninstall()

    assert before.keys() == {"weights.table", "weights.in_gutr.table"}
    assert uzaleat.load().generate("The", max_tokens=8, seed=1).text == text
    train()
    assert all(bits != before[name] for name, bits in weight_bits().items())


def test_a_foreign_model_must_stay_installed(uninstall, train):
    train(**importing("in_python"))
    Path("mine.gutr").unlink()
    assert uzaleat.load().generate("The", max_tokens=8, temperature=0).text
    uninstall()
    with pytest.raises(uzaleat.UzaleatError, match="needs the model guests:in_python; install its pack, guests"):
        uzaleat.load().generate()


def test_a_changed_import_is_not_resumed(train):
    write({"mine.gutr": 'import "table.gutr"; forward = table.look_up;', "table.gutr": TABLE})
    train(plugin="mine.gutr")
    write({"table.gutr": TABLE.replace("return", "return 2 *")})
    with pytest.raises(uzaleat.UzaleatError, match="another text of its import table"):
        train(plugin="mine.gutr")


@pytest.mark.parametrize(
    ("target", "stored", "cause"),
    [
        ("private.gutr", {}, "the model file does not hold it"),
        ("{here}/private.gutr", {}, "lies in the main program's folder"),
        ("../{here.name}/private.gutr", {}, "lies in the main program's folder"),
        ("private.py", {}, "only a `.gutr` file"),
        ("gpt", {}, "the model file does not hold it"),
        ("private", {"imported_models": {"private:": "private.py"}}, "needs the model private.py"),
    ],
)
def test_the_source_in_a_model_file_reads_no_file(here, trained, target, stored, cause):
    write({"private.gutr": 'require(false, "it was read");', "private.py": 'raise SystemExit("it was read")'})
    with safe_open(trained, "numpy") as file:
        metadata = file.metadata()
    facts = json.loads(metadata["uzaleat.facts"])
    source = f'import "{target.format(here=here)}" as other;\n' + facts["plugin"]["gutr"]
    facts["plugin"] |= {"gutr": source, "filename": str(here / "mine.gutr"), "pack": None, **stored}
    save_file(load_file(trained), "model.uleat", metadata | {"uzaleat.facts": json.dumps(facts)})
    with pytest.raises(uzaleat.UzaleatError, match=cause):
        uzaleat.load().generate()


def test_a_link_out_of_the_folder_is_not_followed(here):
    write({"table.gutr": TABLE, "src/mine.gutr": 'import "link.gutr";'})
    Path("src/link.gutr").symlink_to(here / "table.gutr")
    with pytest.raises(GutrError, match=r"mine.gutr:1:8: .*is a link that leaves the program's folder"):
        started(plugin="src/mine.gutr")


def test_a_circle_through_the_main_file(here):
    write({"mine.gutr": 'import "other.gutr";', "other.gutr": 'import "mine.gutr";'})
    with pytest.raises(GutrError, match=r"circle, other.gutr -> mine.gutr -> other.gutr"):
        started(plugin="mine.gutr")


def test_the_parts_of_gpt_can_be_called_with_their_first_arguments(here):
    body = """x = embedding(param("embed", [V, H]), tokens);
              return gpt.into("head", gpt.attend("attention", x) + gpt.feed_forward("mlp", gpt.out_of("mix", x)), V);"""
    write({"mine.gutr": f'import "gpt"; fn forward(tokens) {{ {body} }}'})
    assert {"gpt.attention.qkv", "gpt.mlp.down", "gpt.mix", "gpt.head"} <= set(
        started(plugin="mine.gutr").weight_shapes()
    )
