"""The report, read back as HTML."""

import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

import uzaleat
from tests.browser import chromium
from uzaleat.reporting.history import History
from uzaleat.reporting.page import Axis

HOSTILE = "</td></pre><script>document.title = 1</script><img src=x>\x1b"


class Parsed(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


def test_a_page_has_the_curves_the_samples_and_the_command(script, train):
    train(steps=60, sample_every=20, keep_samples=True)
    assert script("report").stdout == "report.html\n"
    page, (run,) = Parsed("report.html"), uzaleat.load().info()["runs"]
    counts = [len(run[name]) for name in ("losses", "validations", "losses", "losses")]
    assert [len(line["points"].split()) for line in page.all("polyline")] == counts
    assert run["command"] in page.text and f"{run['validations'][-1]['bits_per_byte']:.3f} bits per byte" in page.text
    assert run["samples"] and all(sample["prompt"] + sample["text"] in page.text for sample in run["samples"])
    assert not any(attributes.keys() & {"src", "href"} for _, attributes in page.tags)


def test_two_tokenizers_meet_in_bits_per_byte(train, notes):
    for vocab in (259, 600):
        train(model=f"{vocab}.uleat", vocab=vocab, steps=30, lr=1e-9, batch=16)  # which learns nothing
        drawn = np.mean([one.value for one in History.of(Path(f"{vocab}.uleat")).training])
        assert drawn == pytest.approx(uzaleat.load(f"{vocab}.uleat").evaluate(notes).bits_per_byte, rel=0.03)
    page = Parsed(uzaleat.report(["259.uleat", "600.uleat"]))
    assert [chart["aria-label"].partition(",")[0] for chart in page.all("svg")] == ["Loss", "Speed", "Peak memory"]
    assert len(page.all("polyline")) == 8


def test_runs_lie_end_to_end(train):
    train(steps=4)
    train(steps=3)
    history = History.of(Path("model.uleat"))
    assert [one.step for one in history.training] == list(range(1, 8))
    assert sorted(times := [one.seconds for one in history.speed]) == times
    page = Parsed(uzaleat.report())
    assert all(run["command"] in page.text for run in uzaleat.load().info()["runs"])
    (border,) = (line["x1"] for line in page.all("line") if line.get("class") == "border")
    assert page.all("polyline")[0]["points"].split()[3].startswith(f"{border},")


def test_an_encoder_is_not_charted_beside_a_writer(train, trained):
    train(arch="modernbert")
    page = Parsed(uzaleat.report(["model.uleat", trained]))
    assert [chart["aria-label"] for chart in page.all("svg")][:2] == ["Loss, in bits per byte", "Loss, in nats"]
    assert page.text.count("on masked tokens") == 1


def test_a_stray_file_name_gets_a_hint(script):
    assert "did you mean --model a.uleat" in script("report", "a.uleat", status=2).stderr


def test_learning_by_heart_is_named(train, here, english, other_notes):
    (here / "little.txt").write_text(english[:600])
    result = train("little.txt", holdout=other_notes, steps=300)
    text = Parsed(uzaleat.report()).text
    assert "by heart" in result.verdict and f"best weights, from step {result.best_step} " in result.verdict
    assert result.verdict in text
    assert f"{uzaleat.load().evaluate(other_notes).bits_per_byte:.3f} bits per byte" in text


def test_models_of_one_name_are_told_apart_and_repeated_in_files_of_their_own(train):
    train(model="first/model.uleat")
    train(model="second/model.uleat")
    text = Parsed(uzaleat.report(["first/model.uleat", "second/model.uleat"])).text
    assert all(words in text for words in ("model.uleat (1)", "model.uleat (2)", " repeat.uleat", " repeat-2.uleat"))


@pytest.mark.parametrize("arch", ["gpt", "modernbert"])
@pytest.mark.parametrize(("lr", "words"), [(3e-6, "a higher --lr than 3e-06"), (0.3, "a lower --lr than 0.3")])
def test_a_run_that_failed_is_not_shown_in_green(train, other_notes, arch, lr, words):
    train(arch=arch, holdout=other_notes, lr=lr, steps=100)
    page = Parsed(uzaleat.report())
    assert page.all("p") == [{"class": "verdict poor"}] and words in page.text


@pytest.fixture
def hostile(train, here):
    (here / "<i>.txt").write_text(HOSTILE * 20)
    train("<i>.txt", model="<u>.uleat", steps=150, sample_every=150, temperature=0, lr=0.01, keep_samples=True)
    return uzaleat.report("<u>.uleat", out="new/page.html")


def test_text_stays_text(hostile):
    page = Parsed(hostile)
    assert "<script>" in page.text and "<i>.txt" in page.text and "<u>.uleat" in page.text
    assert not page.all("script") + page.all("img") + page.all("u") and "\x1b" not in page.text and "\\x1b" in page.text


@pytest.mark.full
def test_a_browser_fetches_nothing_else(hostile):
    with chromium() as page:
        page.visit(url := hostile.resolve().as_uri())
        assert (page.fetched, page.value("document.title")) == ([url], "<u>.uleat")
        assert page.value("document.querySelector('polyline').getBoundingClientRect().width") > 300


def test_a_stored_file_of_format_1(here):
    old = Path(__file__).parents[1] / "fixtures/format-1/model.uleat"
    assert Parsed(uzaleat.report(old)).all("polyline")


def test_a_page_replaces_only_an_unedited_one_of_the_same_models(train, here, trained):
    def refused(reason, models="model.uleat", out="report.html"):
        before = Path(out).read_bytes()
        with pytest.raises(uzaleat.UzaleatError, match=f"{out} {reason}.*name another --out"):
            uzaleat.report(models, out=out)
        assert Path(out).read_bytes() == before

    train()
    first = uzaleat.report().read_bytes()
    train()
    assert uzaleat.report().read_bytes() != first
    refused("was made from another model", trained)
    uzaleat.report([shutil.copy(trained, "renamed.uleat"), "model.uleat"])
    refused("was made from another model")
    page = uzaleat.report(["model.uleat", trained])
    page.write_text(page.read_text("utf-8").replace("</body>", "My notes</body>"), "utf-8")
    refused("has been changed", ["model.uleat", trained])
    Path("index.html").write_text("<!doctype html><p>My site")
    for taken in "index.html", "model.uleat":
        refused("exists, and is not stamped as a report", out=taken)


@pytest.mark.parametrize(("low", "high"), [(0, 0), (2.5, 2.5), (1.93, 3.4), (0, 1), (-7, 0.02), (0, 12_345_678)])
def test_an_axis_holds_its_values_and_its_labels_are_true(low, high):
    axis = Axis(low, high, 300, 10, 36)
    assert 10 <= axis.place(high) <= axis.place(low) <= 300 and 2 <= len(axis.ticks) <= 10
    assert [axis.place(float(label.replace(",", ""))) for _, label in axis.ticks] == pytest.approx(
        [place for place, _ in axis.ticks], abs=0.5
    )
