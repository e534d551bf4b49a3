import json
import re
from pathlib import Path

import pytest

import uzaleat

PAGE = (Path(__file__).parents[2] / "docs/debugging.md").read_text("utf-8")
BROKEN, *WORKING = re.findall(r"```gutr\n(.*?)```", PAGE, re.S)


def test_the_error_is_as_shown(train):
    Path("mine.gutr").write_text(BROKEN)
    with pytest.raises(uzaleat.UzaleatError) as error:
        train(plugin="mine.gutr", layers=None)
    assert f"{error.value}\n".endswith(re.search(r"```error\n(.*?)```", PAGE, re.S)[1])


@pytest.mark.parametrize("source", WORKING, ids=["metrics", "noise", "targets"])
def test_an_example_learns_passes_the_check_and_logs_its_names(train, source):
    Path("mine.gutr").write_text(source)
    train(plugin="mine.gutr", layers=None, steps=40, log="log.jsonl")
    first, *_, last = map(json.loads, Path("log.jsonl").read_text().splitlines())
    assert last["loss"] < first["loss"] - 0.3
    assert set(re.findall(r'log_metric\("([^"]*)",', source)) <= last.keys()
    verdict = uzaleat.check("mine.gutr")
    assert verdict.ok, verdict.findings
