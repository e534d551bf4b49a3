"""The tutorial's programs run, and its figures and its error are as shown."""

import re
import shlex
from pathlib import Path

import pytest

import uzaleat

PAGE = (Path(__file__).parents[2] / "docs/tutorial.md").read_text("utf-8")
ADDITIONS = re.findall(r"```gutr\n(.*?)```", PAGE, re.S)
STAGES = re.findall(r"^\| (\d) \|.*\| ([\d,]+) \| ([\d.]+) \|$", PAGE, re.M)
COMMAND = shlex.split(re.search(r"```sh\nuzaleat (train.*?)```", PAGE, re.S)[1].replace("\\\n", ""))
SIZES = {flag[2:]: int(value) for flag, value in zip(COMMAND[1::2], COMMAND[2::2], strict=True) if value.isdigit()}


def program(stage):
    """The reader's file: a function takes the place of an earlier one of its name, or else goes at the end."""
    functions = re.finditer(r"^fn (\w+).*?^}\n", "".join(ADDITIONS[: int(stage)]), re.S | re.M)
    return "\n".join({function[1]: function[0] for function in functions}.values())


def trained(stage, data, **changes):
    Path("mine.gutr").write_text(program(stage))
    return uzaleat.train(data, plugin="mine.gutr", threads=1, sample_every=0, **SIZES | changes)


def test_each_program_is_a_stage():
    assert [int(stage) for stage, _, _ in STAGES] == list(range(1, len(ADDITIONS) + 1))


@pytest.mark.parametrize(("stage", "parameters"), [stage[:2] for stage in STAGES])
def test_a_stage_learns(here, notes, stage, parameters):
    assert trained(stage, notes, steps=40).val_bits_per_byte < 4
    assert f"{uzaleat.load().info()['parameters']:,}" == parameters


@pytest.mark.full
@pytest.mark.parametrize(("stage", "bits"), [stage[::2] for stage in STAGES])
def test_a_stage_scores_as_shown(here, shakespeare, stage, bits):
    assert trained(stage, shakespeare).val_bits_per_byte == pytest.approx(float(bits), abs=0.02)


def test_check_finds_the_mistake(here, script):
    mistaken = program(len(STAGES)).replace("[zeros([H]), zeros([H])]", "[zeros([H]), zeros([1])]")
    Path("mine.gutr").write_text(mistaken)
    shown = re.search(r"```error\n(.*?)```", PAGE, re.S)[1]
    assert shown in script("check", "mine.gutr", "--threads=1", status=1).stdout
