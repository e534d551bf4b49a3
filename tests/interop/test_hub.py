"""Importing by name, from a hub of our own on the loopback interface."""

import hashlib
import json
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from huggingface_hub import constants

from tests.hub_client import point_at
from tests.interop.checkpoints import CHATML, edit
from tests.interop.rwkv_checkpoints import save_rwkv7
from uzaleat import UzaleatError
from uzaleat.interop import open_pretrained

NAME, COMMIT = "maker/small", "c" * 40


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        repo, _, rest = self.path.lstrip("/").partition("/resolve/")
        file = self.server.folder / rest.partition("/")[2]
        body, status, headers = b"", 200, {"X-Repo-Commit": COMMIT}
        if self.path.startswith(f"/api/models/{NAME}/"):
            files = ({"rfilename": one.name} for one in self.server.folder.iterdir())
            body = json.dumps({"id": NAME, "siblings": list(files)}).encode()
        elif refusals := self.server.busy.get((self.command, file.name)):
            status, headers = refusals.pop(0)
        elif repo == "maker/gated":
            status, headers = 401, {"X-Error-Code": "GatedRepo"}
        elif repo != NAME:
            status, headers = 401, {"X-Error-Code": "RepoNotFound"}
        elif file.is_file():
            headers["ETag"] = hashlib.sha256(body := file.read_bytes()).hexdigest()
        else:
            status, headers["X-Error-Code"] = 404, "EntryNotFound"
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        return file.name, body

    def do_GET(self):
        name, body = self.do_HEAD()
        self.server.fetched += [name] * ("/resolve/" in self.path)  # a listing is no file
        self.wfile.write(body[: len(body) // 2] if name == self.server.breaks_off else body)

    def log_message(self, *arguments):
        pass


class Hub(ThreadingHTTPServer):
    breaks_off = None

    def close(self):
        self.shutdown()
        self.server_close()


@pytest.fixture
def hub(llama, tmp_path, monkeypatch):
    server = Hub(("127.0.0.1", 0), Handler)
    server.folder, server.fetched, server.busy, server.waits = llama, [], {}, []
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    point_at(f"http://127.0.0.1:{server.server_port}", tmp_path / "cache", monkeypatch)
    monkeypatch.setattr(time, "sleep", server.waits.append)
    yield server
    server.close()


def test_only_what_is_needed_is_fetched_and_then_no_network_is_needed(hub, llama, heard, capfd):
    for name in "pytorch_model.bin", "vocab.json", "merges.txt", "README.md":
        (llama / name).write_text("spare")
    (llama / "chat_template.jinja").write_text(CHATML)
    stages = {}
    heard.preparing = stages.__setitem__
    expected, found = open_pretrained(llama, heard), open_pretrained(NAME, heard)
    assert stages[f"Downloading {NAME}/model.safetensors"] == 1
    open_pretrained(NAME, heard)
    small = {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
    assert (sorted(hub.fetched[:-1]), hub.fetched[-1]) == (sorted(small), "model.safetensors")

    hub.close()
    for model in found, open_pretrained(NAME, heard):
        assert (model.settings, model.tokenizer, model.knows_turns) == (expected.settings, expected.tokenizer, True)
        np.testing.assert_array_equal(model.read("lm_head.weight"), expected.read("lm_head.weight"))
    assert "as it is in the cache" in heard.notes
    assert capfd.readouterr() == ("", "")


def test_a_name_that_cannot_be_had_is_explained(hub, llama, heard, monkeypatch):
    def refused(name, message):
        with pytest.raises(UzaleatError, match=message):
            open_pretrained(name, heard)

    refused("maker/smal", "maker/smal is no folder here, and .* no model of that name; check the spelling")
    refused("maker/gated", "is gated; accept its terms")
    refused("maker/a--b", "no folder here, and no model's name")
    (llama / "config.json").unlink()
    refused(NAME, "has no config.json")
    hub.close()
    refused(NAME, "cannot be reached .*refused.*; check the network")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    refused(NAME, "HF_HUB_OFFLINE is set")


def test_a_single_file_is_named_within_its_repository(hub, tmp_path, heard):
    hub.folder = tmp_path / "rwkv"
    weights = save_rwkv7(hub.folder)
    (hub.folder / "config.json").write_text("{}")
    with pytest.raises(UzaleatError, match=f"name one of its files:\n  {NAME}/tiny-ctx256.pth\n  {NAME}/tiny.st$"):
        open_pretrained(NAME, heard)
    with pytest.raises(UzaleatError, match=f"{NAME}/large.pth has no such file"):
        open_pretrained(f"{NAME}/large.pth", heard)
    online = open_pretrained(f"{NAME}/tiny.st", heard)
    assert "tiny-ctx256.pth" not in hub.fetched
    hub.close()
    offline = open_pretrained(f"{NAME}/tiny.st", heard)
    assert offline.tokenizer == online.tokenizer
    np.testing.assert_array_equal(offline.read("blocks.1.att.w1"), weights["blocks.1.att.w1"])


def test_an_option_is_refused_before_anything_else_is_fetched(hub, llama, heard):
    edit(llama / "config.json", hidden_act="relu")
    with pytest.raises(UzaleatError, match=f"{NAME}/config.json has hidden_act"):
        open_pretrained(NAME, heard)
    assert hub.fetched == ["config.json"]


def test_a_download_that_breaks_off_leaves_nothing_that_passes_for_whole(hub, llama, heard, monkeypatch):
    hub.breaks_off = "model.safetensors"
    with pytest.raises(UzaleatError, match=f"download of {NAME}/model.safetensors broke off .* same command again"):
        open_pretrained(NAME, heard)
    with monkeypatch.context() as patch, pytest.raises(UzaleatError, match=r"the cache has no model\.safetensors"):
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        open_pretrained(NAME, heard)
    hub.breaks_off = None
    found, expected = (open_pretrained(place, heard).read("lm_head.weight") for place in (NAME, llama))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_is_asked_again_when_it_says(hub, llama, heard, status, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 2e9)
    answers = [{}, {}, {"Retry-After": "soon"}, {"Retry-After": formatdate(2e9 - 60, usegmt=True)}]
    hub.busy = {
        ("HEAD", "config.json"): [(status, headers) for headers in answers],
        ("HEAD", "model.safetensors"): [(status, {"Retry-After": "7"})],
        ("HEAD", "tokenizer.json"): [(status, {"RateLimit": '"resolvers";r=0;t=55'})],
        ("GET", "model.safetensors"): [(status, {"Retry-After": formatdate(2e9 + 40, usegmt=True)})],
    }
    found, expected = (open_pretrained(place, heard).read("lm_head.weight") for place in (NAME, llama))
    np.testing.assert_array_equal(found, expected)
    assert hub.waits == [1, 2, 4, 8, 7, 55, 40] and heard.notes.count(f"busy (it answered with status {status}") == 7


@pytest.mark.parametrize("asked", [("HEAD", "config.json"), ("HEAD", "tokenizer.json"), ("GET", "model.safetensors")])
@pytest.mark.parametrize(("seconds", "waits"), [("", [1, 2, 4, 8, 16]), ("120", [120, 120]), ("86400", [])])
def test_the_wait_for_a_busy_hub_is_bounded(hub, heard, asked, seconds, waits):
    hub.busy[asked] = [(429, {"Retry-After": seconds})] * 99
    with pytest.raises(UzaleatError, match=r"status 429.* again later"):
        open_pretrained(NAME, heard)
    assert hub.waits == waits


def test_the_cache_serves_when_the_hub_stays_busy(hub, heard):
    expected = open_pretrained(NAME, heard)
    hub.busy["HEAD", "config.json"] = [(503, {})] * 99
    assert open_pretrained(NAME, heard).tokenizer == expected.tokenizer and "as it is in the cache" in heard.notes


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"])
@pytest.mark.parametrize("has_base", [True, False])
def test_an_adapter_is_refused_before_the_base_is_fetched(hub, llama, heard, name, has_base):
    (llama / name).write_text("{}")
    if not has_base:
        (llama / "config.json").unlink()
    for place in llama, NAME:
        with pytest.raises(UzaleatError, match=rf"holds a PEFT adapter \({name}\).*--adapter"):
            open_pretrained(place, heard)
    assert set(hub.fetched) <= {"config.json", name}
    hub.close()
    with pytest.raises(UzaleatError, match="holds a PEFT adapter" if has_base else "cannot be reached"):
        open_pretrained(NAME, heard)
