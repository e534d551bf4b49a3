import pytest

from uzaleat import UzaleatError
from uzaleat.plugins.source import find_model


@pytest.fixture
def rival_pack(tmp_path, monkeypatch):
    """An installed pack with a gpt2 of its own, and no code at all."""
    info = tmp_path / "rival-2.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: rival\nVersion: 2.0\n")
    (info / "entry_points.txt").write_text("[uzaleat.models]\ngpt2 = rival:gpt2.gutr\nlost = rival:lost.gutr\n")
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.parametrize(("name", "advice"), [("gtp2", "did you mean gpt2"), ("my.gutr", "use --plugin my.gutr")])
def test_an_unknown_name_gets_advice(name, advice):
    with pytest.raises(UzaleatError, match=advice):
        find_model(name)


def test_a_shared_name_needs_its_pack(rival_pack):
    with pytest.raises(UzaleatError, match="--arch rival:gpt2 or --arch uzaleat:gpt2"):
        find_model("gpt2")
    assert find_model("rival:gpt2").version == "2.0"


def test_a_broken_pack_is_named_and_harms_no_other(rival_pack, train):
    with pytest.raises(UzaleatError, match="lost of the pack rival, as it was imported, failed"):
        train(arch="lost")
    assert train(arch="gpt").steps == 5


def test_listing_waits_for_no_numpy(script):
    imports = script("plugins", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "uzaleat.cli" in imports and "numpy" not in imports
