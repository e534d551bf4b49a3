"""Libraries that are wrong on purpose: each gets a message with its name and the cause, and fails `check`."""

import pytest

import uzaleat

IN_TRAINING = {
    "INCOMPLETE": "lacks model_generate, model_save",
    "NEWER_ABI": "ABI version 99",
    "OLD_VULKAN": "use the host table",
    "SEGFAULT": "in model_train_step, crashed with a segmentation fault",
    "OVERFLOW_STACK": "in model_train_step, crashed with a segmentation fault",
    "THROWS": "uncaught C++ exception",
    "EXITS": "calling exit",
    "NAN_LOSS": "finite",
}
IN_GENERATION = {"TOO_MANY": "too many tokens", "BAD_ID": "outside the vocabulary"}


@pytest.mark.full
@pytest.mark.parametrize("mistake", IN_TRAINING)
def test_training_names_it_and_keeps_the_checkpoint(mistake, train, script, build, mistaken, here, notes):
    train(model_so=build("bigram.cpp"))
    before, library = (here / "model.uleat").read_bytes(), mistaken(mistake)
    said = script("train", "--data", notes, "--model-so", library, "--steps=9", "--sample-every=0", status=1).stderr
    error = said[said.index("error:") :]
    assert IN_TRAINING[mistake] in error
    assert library.name in error
    assert "Traceback" not in said
    assert (here / "model.uleat").read_bytes() == before
    assert train(model_so=mistaken("none")).steps == 5


@pytest.mark.parametrize("mistake", IN_GENERATION)
def test_generation_names_it(mistake, train, mistaken):
    train(model_so=(library := mistaken(mistake)))
    with pytest.raises(uzaleat.UzaleatError, match=f"{library.name}, in model_generate, .*{IN_GENERATION[mistake]}"):
        uzaleat.load(model_so=library).generate("The")


@pytest.mark.parametrize(
    ("mistake", "cause"), [*IN_TRAINING.items(), *IN_GENERATION.items(), ("FORGETS", "model_load")]
)
@pytest.mark.full
def test_check_fails_it(mistake, cause, mistaken):
    verdict = uzaleat.check(mistaken(mistake))
    assert not verdict.ok
    assert cause in next(finding.detail for finding in verdict.findings if finding.ok is False)


def test_check_passes_the_sound_one_and_tells_what_it_goes_without(script, build):
    said = script("check", build("bigram.cpp")).stdout
    assert "FAILED" not in said
    assert "Without model_score, there is no validation loss" in said


def test_check_fails_a_plugin_that_learns_and_saves_nothing(script, build):
    assert "failed in learning, saving" in script("check", build("simplest.cpp"), status=1).stderr


def test_a_file_that_is_no_library(train, here):
    (here / "libx.so").write_text("int main() {}" * 20)
    with pytest.raises(uzaleat.UzaleatError, match=r"cannot load the plugin libx\.so: invalid ELF header"):
        train(model_so="libx.so")
