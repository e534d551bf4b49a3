"""Drives Chromium through its DevTools pipe."""

import base64
import json
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager

import pytest

WAIT = "new Promise((done, fail) => { setTimeout(fail, 60000); setInterval(() => (%s) && done(true), 20); })"


class Page:
    def __init__(self, orders, answers):
        self._orders, self._answers, self._held = orders, answers, b""
        self._session, self._count, self.events = {}, 0, []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Network", "Runtime"):
            self.call(f"{domain}.enable")

    def _next(self):
        while b"\0" not in self._held:
            self._held += (piece := os.read(self._answers, 2**20))
            assert piece, "Chromium has ended"
        message, self._held = self._held.split(b"\0", 1)
        self.events.append(json.loads(message))
        return self.events[-1]

    def call(self, method, **params):
        self._count += 1
        order = {"id": self._count, "method": method, "params": params, **self._session}
        os.write(self._orders, json.dumps(order).encode() + b"\0")
        while (answer := self._next()).get("id") != self._count:
            pass
        assert "result" in answer and "exceptionDetails" not in answer["result"], (params, answer)
        return answer["result"]

    def heard(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def visit(self, url):
        self.events.clear()
        self.call("Page.navigate", url=url)
        while not self.heard("Page.loadEventFired"):
            self._next()

    def value(self, script):
        return self.call("Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True)["result"].get(
            "value"
        )

    def wait(self, condition):
        self.value(WAIT % condition)

    def texts(self, selector):
        return self.value(f"[...document.querySelectorAll({selector!r})].map((one) => one.textContent)")

    def click(self, selector):
        self.value(f"document.querySelector({selector!r}).click()")

    def type(self, selector, text, enter=False):
        self.value(f"document.querySelector({selector!r}).select(); document.querySelector({selector!r}).focus()")
        self.call("Input.insertText", text=text)
        if enter:
            self.call("Input.dispatchKeyEvent", type="keyDown", key="Enter", text="\r", windowsVirtualKeyCode=13)

    @property
    def fetched(self):
        return [one["request"]["url"] for one in self.heard("Network.requestWillBeSent")]

    def picture(self):
        return base64.b64decode(self.call("Page.captureScreenshot", captureBeyondViewport=True)["data"])


@contextmanager
def chromium():
    """It takes orders on descriptor 3, and answers on 4."""
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    flags = [
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--disable-background-networking",
        "--remote-debugging-pipe",
    ]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [
            "sh",
            "-c",
            'exec "$@" 3<&0 4>&1 >/dev/null 2>&1',
            "sh",
            program,
            *flags,
            f"--user-data-dir={profile}",
        ]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            try:
                yield Page(process.stdin.fileno(), process.stdout.fileno())
            finally:
                process.terminate()
