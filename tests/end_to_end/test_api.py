import pytest

import uzaleat


def test_every_public_name_is_there_and_documented():
    assert all(getattr(uzaleat, name).__doc__ for name in dir(uzaleat))
    with pytest.raises(AttributeError, match="trian"):
        _ = uzaleat.trian


def test_the_library_prints_nothing(train, notes, other_notes, capfd):
    train([notes, str(other_notes)], sample_every=2)
    model = uzaleat.load()
    model.generate("long " * 99, max_tokens=2)
    model.chat(max_tokens=2).reply("Hello").finish()
    model.evaluate(notes)
    uzaleat.bench(hidden=32, layers=1, seconds=0.01)
    assert capfd.readouterr() == ("", "")


def test_changing_what_info_returns_does_not_change_the_model(trained):
    model = uzaleat.load(trained)
    model.info()["runs"][0]["losses"].clear()
    assert model.info()["runs"][0]["losses"]
