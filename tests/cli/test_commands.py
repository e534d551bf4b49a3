"""Each command, through the installed script."""

import json
import math
import re
import shlex
from dataclasses import asdict

import numpy as np
import pytest

import uzaleat
from uzaleat.untrusted import visible


def test_train(script, notes, tiny_flags):
    done = script("--data", notes, "--steps=20", "--train", *tiny_flags, "--json")
    result = json.loads(done.stdout)
    assert (result["steps"], result["gpu_calls"], result["cpu_fallbacks"]) == (20, 0, 0)
    assert result["parameters"] == 3 * 300 * 32 + 12 * 32**2 + 3 * 32
    assert 0 < result["tokens"] <= 20 * 4 * 32
    assert max(result["loss"], result["val_loss"]) < math.log(300)
    assert min(result["val_bits_per_byte"], result["tokens_per_s"], result["seconds"]) > 0
    assert "cpu" in result["device"].lower()
    assert "Choices: " in done.stderr
    assert "Sample at step" in done.stderr


def test_the_printed_command_repeats_every_choice_to_the_bit(script, notes, weight_bits):
    report = script("train", "--data", notes, "--epochs=1.5", "--seed=3", "--model", "my model.uleat").stdout
    assert "uzaleat chat --model 'my model.uleat'" in report
    script(*shlex.split(re.search("^Repeat +uzaleat (.*)", report, re.M)[1]))
    assert weight_bits("repeat.uleat") == weight_bits("my model.uleat")


def test_generate_prints_the_seed_that_repeats_it(script, trained):
    done = script("generate", "--model", trained, "--prompt", "The", "--max-tokens=12")
    seed = int(re.fullmatch(r"Seed (\d+)\.\n", done.stderr)[1])
    text = uzaleat.load(trained).generate("The", max_tokens=12, seed=seed).text
    assert done.stdout == visible(text).removesuffix("\n") + "\n"


def test_generate_as_json(script, trained):
    flags = ["--max-tokens=12", "--seed=1", "--temperature=2", "--top-k=9", "--top-p=0.7"]
    result = json.loads(script("generate", "--model", trained, *flags, "--json").stdout)
    expected = uzaleat.load(trained).generate(max_tokens=12, seed=1, temperature=2, top_k=9, top_p=0.7)
    assert (result["text"], result["token_ids"]) == (expected.text, expected.token_ids)
    assert min(result["prompt_tokens_per_s"], result["tokens_per_s"]) > 0


@pytest.mark.parametrize("ending", ["", "\nquit\nThe\n"], ids=["end of input", "quit"])
def test_chat(script, trained, ending):
    flags = ["--model", trained, "--chat", "--hidden=32", "--seed=1", "--max-tokens=6", "--system=So"]
    done = script(*flags, typed="The\n\nA\n/clear\nThe" + ending)
    chat = uzaleat.load(trained).chat("So", seed=1, max_tokens=6)
    first, second = (chat.reply(line).finish().text.removesuffix("\n") + "\n" for line in ("The", "A"))
    assert done.stdout == visible(first + second + first)


def test_eval(script, trained, other_notes):
    flags, expected = ["eval", "--model", trained, "--data", other_notes], uzaleat.load(trained).evaluate(other_notes)
    result = json.loads(script(*flags, "--json").stdout)
    assert list(result) == ["loss", "perplexity", "bits_per_byte", "tokens"]
    assert result == pytest.approx(asdict(expected))
    assert f"Bits per byte  {expected.bits_per_byte:.4f}" in script(*flags).stdout


def test_data(script, jsonl):
    path = jsonl("rows.jsonl", [{"x": {"q": "Who?", "a": "Кот"}}, {"x": {"q": "Why?"}}])
    flags = ["data", path.name, "--input-key=x.q", "--output-key=x.a"]
    record = {"messages": [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Кот"}]}
    shown = script(*flags)
    assert "1 read, 1 skipped" in shown.stdout
    assert "assistant:\n  | Кот" in shown.stdout
    assert "rows.jsonl:2: skipped" in shown.stderr
    assert json.loads(script(*flags, "--json").stdout).items() >= {"records": 1, "skipped": 1}.items()
    assert json.loads(script(*flags, "--dump").stdout) == record
    assert list(uzaleat.Records(path, input_key="x.q", output_key="x.a")) == [record]


def test_info(script, trained):
    result = json.loads(script("info", "--model", trained, "--json").stdout)
    assert (result["arch"], result["parameters"], result["step"]) == ("gpt", 41_184, 60)
    assert re.search(r"gpt .*41,184.*hidden 32.*Run 1 +finished", script("info", "--model", trained).stdout, re.S)


@pytest.mark.full
def test_bench_takes_any_vocabulary_and_reports_its_own_memory(script, tiny_flags):
    ballast = np.ones(300 * 2**20, np.uint8)  # in the parent process
    flags = ["bench", *tiny_flags, "--vocab=7", "--seconds=0.01"]
    result = json.loads(script(*flags, "--json").stdout)
    assert result["parameters"] == 3 * 7 * 32 + 12 * 32**2 + 3 * 32
    assert result["tokens_per_s"] > 0
    assert 10 < result["peak_mb"] < ballast.nbytes / 2**20
    assert "tokens/s" in script(*flags).stdout
