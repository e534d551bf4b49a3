import json
import os
import signal
import subprocess
from contextlib import contextmanager

import pytest

import uzaleat


@contextmanager
def running(*command):
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8") as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGHUP, 129)])
def test_a_signal_saves_and_the_run_resumes(script, script_path, here, notes, tiny_flags, number, status):
    flags = ["train", "--data", notes, *tiny_flags, "--json"]
    with running("env", "--default-signal", script_path, *flags, "--steps=1000000", "--sample-every=3") as process:
        next(line for line in process.stderr if line.startswith("Sample at step"))
        process.send_signal(number)
        output, log = process.communicate()
    assert (process.returncode, output) == (status, "")
    assert "saved to model.uleat" in log
    assert [path.name for path in here.iterdir()] == ["model.uleat"]

    step = uzaleat.load().info()["step"]
    assert "unfinished" in script("info").stdout
    resumed = script(*flags, "--steps", step + 2)
    assert f"Resuming model.uleat after step {step:,}" in resumed.stderr
    assert json.loads(resumed.stdout)["steps"] == step + 2


def test_under_nohup_a_run_outlives_its_terminal(script_path, here, notes, tiny_flags):
    flags = ["train", "--data", notes, *tiny_flags, "--steps=1000000", "--sample-every=3"]
    with running("nohup", script_path, *flags) as process:
        next(line for line in process.stderr if line.startswith("Sample at step"))
        process.send_signal(signal.SIGHUP)
        process.terminate()
        assert "saved to model.uleat" in process.communicate()[1]
    assert process.returncode == 143


def test_a_signal_before_the_first_step_leaves_nothing_behind(script_path, here, notes):
    os.mkfifo("words.json")  # the run waits at this tokenizer, with its model already claimed
    with running(script_path, "train", "--data", notes, "--tokenizer=words.json") as process:
        with (here / "words.json").open("w"):
            process.terminate()
        assert process.wait() == 143
    assert [path.name for path in here.iterdir()] == ["words.json"]
