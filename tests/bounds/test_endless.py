"""A stranger's model file may ask for hours of work in one kernel. Every command still ends on a signal."""

import signal
import subprocess
import sys
import threading
import time

import pytest

from tests.bounds.test_strangers import RULE, forge
from tests.bounds.test_strangers import honest as honest
from tests.graph.cases import f
from tests.training.conftest import stopper as stopper
from uzaleat.backends.cpu import CpuBackend
from uzaleat.graph import Evaluator
from uzaleat.graph.ops.leaves import Variable
from uzaleat.graph.ops.updates import assign
from uzaleat.system.signals import THREAD_NAME

# It says when it has been in native code for a while, and may take 4 GiB and a minute of the processor.
WATCHED = f"""
import os, resource, signal, threading, time, uzaleat.cli

def watch():
    seen = []
    while not any(thread.is_alive() for thread in seen):
        seen = [thread for thread in threading.enumerate() if thread.name == {THREAD_NAME!r}]
        time.sleep(1)
    os.write(2, b"\\nbusy\\n")

resource.setrlimit(resource.RLIMIT_DATA, (2**32, 2**32))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Thread(target=watch, daemon=True).start()
uzaleat.cli.main()
"""
VAST = "sum(sin(broadcast_to(x[:, :1], [shape(x)[0], big])), 1, true)"
ENDLESS = f"for i = 0, 50 {{ x += {VAST} * 1e-12; }}", ""
ALGEBRA = "", RULE.replace("BODY", "svd(random_normal([3000, 3000]));")
COMMANDS = {
    "generate": (ENDLESS, ["generate", "--prompt=The"], signal.SIGINT),
    "chat": (ENDLESS, ["chat"], signal.SIGTERM),
    "eval": (ENDLESS, ["eval", "--data={notes}"], signal.SIGTERM),
    "train": (ENDLESS, ["train", "--data={notes}", "--model=model.uleat", "--steps=2", "--batch=2"], signal.SIGTERM),
    "svd": (ALGEBRA, ["generate", "--prompt=The"], signal.SIGTERM),
}


@pytest.mark.full
@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_ends_on_one_signal(honest, here, notes, name):
    source, words, number = COMMANDS[name]
    forge(honest, *source)
    before = (here / "model.uleat").read_bytes()
    command = [sys.executable, "-c", WATCHED, *(word.format(notes=notes) for word in words), "--threads=1"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        print("The", file=process.stdin, flush=True)
        assert "busy\n" in process.stderr
        process.send_signal(number)
        assert process.wait() == 128 + number
    assert (here / "model.uleat").read_bytes() == before


def test_a_step_that_never_ends_is_given_up(here, train, stopper, monkeypatch):
    def stuck(progress):
        signal.raise_signal(signal.SIGINT)
        threading.Event().wait(60)

    monkeypatch.setattr("uzaleat.system.signals.MIN_GRACE_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt) as stop:
        train(monitor=stopper(stuck))
    assert "nothing more was saved" in stop.value.__notes__[0]


def test_an_interrupted_plan_stops_and_its_backend_works_on(stopper):
    backend, x = CpuBackend(1), f.ones([1])
    for _ in range(100):
        x = f.sum(f.sin(f.broadcast_to(x, [2**26])), 0, True)
    evaluator, result = Evaluator(backend), backend.allocate((1,), "float32")

    def interrupt():
        while not backend._lock.locked():
            time.sleep(0.01)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        evaluator.run([], assign([Variable("result", (1,))()], [f.abs(x) + 1]), lambda _: result)
    assert evaluator.read(f.arange(3) * 2).tolist() == [0, 2, 4]
    assert result.read() == 0
