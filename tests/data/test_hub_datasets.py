"""Data sets by name, from a hub of our own on the loopback interface."""

import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

import uzaleat
from tests.hub_client import point_at
from tests.training.conftest import stop as stop
from tests.training.conftest import stopper as stopper
from uzaleat.data.finding.hub_splits import Layout
from uzaleat.errors import UzaleatError

NAME = "hf://datasets/maker/small"
CARD = """---
configs:
- config_name: en
  default: true
  data_files:
  - {split: train, path: en/first-*}
  - {split: test, path: [en/second.jsonl]}
- config_name: de
  data_dir: de
---
# A card
"""


def rows(*texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


def commit_of(files):
    return hashlib.sha1(repr(files).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, path = self.server, urlsplit(self.path).path
        is_api = path.startswith("/api/")
        repo, _, rest = path.partition("/datasets/")[2].partition("/revision/" if is_api else "/resolve/")
        revision, _, name = map(unquote, rest.partition("/"))
        files = (hub.revisions | {commit_of(one): one for one in hub.revisions.values()}).get(revision)
        body, status, headers = b"", 200, {"X-Repo-Commit": commit_of(files)}
        if hub.busy:
            status = hub.busy.pop()
        elif repo not in ("maker/small", "old"):
            status, headers = 401, {"X-Error-Code": "RepoNotFound"}
        elif files is None:
            status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
        elif is_api:
            siblings = [{"rfilename": one} for one in files]
            body = json.dumps({"id": repo, "sha": commit_of(files), "siblings": siblings}).encode()
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            status, headers = 401, {"X-Error-Code": "GatedRepo"}
        else:
            headers["ETag"] = hashlib.sha256(body := files[name].encode()).hexdigest()
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        return name, body

    def do_GET(self):
        name, body = self.do_HEAD()
        self.server.fetched += [name] * bool(name)
        self.wfile.write(body[: len(body) // 2] if name == self.server.breaks_off else body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files = {"README.md": CARD, "en/first-1.jsonl": rows("one"), "en/first-2.jsonl": rows("two")}
    server.files |= {"en/second.jsonl": rows("held"), "de/train.csv": "text\neins\n", "de/test.csv": "text\nzwei\n"}
    server.revisions = {"main": server.files, "v1/old": {"a.jsonl": rows("old")}}
    server.fetched, server.busy, server.token, server.breaks_off = [], [], None, None
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    server.address = f"http://127.0.0.1:{server.server_port}"
    tokens = {"HF_TOKEN_PATH": str(tmp_path / "token"), "HF_HUB_DISABLE_IMPLICIT_TOKEN": False}
    point_at(server.address, tmp_path / "hub", monkeypatch, **tokens)
    monkeypatch.setenv("HF_TOKEN", "hf_mine")
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    yield server
    server.shutdown()
    server.server_close()


def test_only_the_train_split_of_the_default_config_is_fetched(hub, read, capfd):
    hub.busy += [429, 503]
    assert read(NAME)[0] == read(NAME + "/")[0] == ["one", "two"]
    assert hub.fetched == ["README.md", "en/first-1.jsonl", "en/first-2.jsonl"]
    assert capfd.readouterr() == ("", "")


def test_a_path_names_a_config_a_split_a_file_a_glob_or_a_revision(hub, read):
    hub.revisions["refs/convert/parquet"] = {"plain/train/0.jsonl": rows("made"), "plain/test/0.jsonl": rows("no")}
    for path, texts in {
        "/de": ["eins"],
        "/de/test": ["zwei"],
        "/test": ["held"],
        "/en/second.jsonl": ["held"],
        "@main/**/*.csv": ["zwei", "eins"],
        "@v1%2Fold": ["old"],
        f"@{commit_of(hub.files)}/en": ["one", "two"],
        "@refs/convert/parquet": ["made"],
    }.items():
        assert read(NAME + path)[0] == texts, path
    assert read("hf://datasets/old")[0] == ["one", "two"]


def test_files_in_no_split_are_named(hub, heard):
    hub.revisions["main"] = dict.fromkeys(["train.jsonl", "train.csv", "test.jsonl", "more.jsonl"], rows("one"))
    assert list(uzaleat.Records(f"{NAME}/test", monitor=heard)) and not heard.warnings
    assert list(uzaleat.Records(NAME, monitor=heard)) == [{"text": "one"}]
    assert "in no split: more.jsonl; " in "".join(heard.warnings)


def test_offline_the_cache_serves_but_never_a_part_of_a_split(hub, read, monkeypatch):
    def offline(path):
        with monkeypatch.context() as patch:
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
            return read(path)[0]

    hub.breaks_off = "en/first-2.jsonl"
    with pytest.raises(UzaleatError, match=r"download of en/first-2\.jsonl broke off"):
        read(NAME)
    with pytest.raises(UzaleatError, match=r"not in the cache.*HF_HUB_OFFLINE is set"):
        offline(NAME)
    hub.breaks_off = None
    assert read(NAME)[0] == ["one", "two"]
    hub.files["en/first-2.jsonl"] = rows("new")
    assert (offline(NAME), read(NAME)[0], offline(NAME)) == (["one", "two"], ["one", "new"], ["one", "new"])


def test_what_cannot_be_had_is_explained(hub, read):
    hub.revisions |= {"script": {"small.py": "", "README.md": ""}, "card": {"README.md": "---\n[\n---\n", "a.txt": "a"}}
    for path, cause in {
        "hf://maker/small": "no data set's path, such as",
        "hf://datasets/maker/smal": "no data set of that name; check the spelling",
        f"{NAME}@v9": "no branch, tag or commit called v9",
        f"{NAME}@script": f"loading script.*name {NAME}@refs/convert/parquet",
        f"{NAME}@card": f"YAML in its README.md is not valid; name its files, as in {NAME}@card/a.txt",
        f"{NAME}/dev": "no file, folder, config or split called dev; its splits are train, test",
        f"{NAME}/*.parquet": r"no data file matches \*.parquet; it has de/test.csv",
    }.items():
        with pytest.raises(UzaleatError, match=cause):
            read(path)
    hub.token = "hf_other"
    with pytest.raises(UzaleatError, match="gated; accept its terms"):
        read(NAME)
    hub.token = "hf_mine"
    assert read(NAME)[0] == ["one", "two"]


@pytest.mark.parametrize(
    ("files", "configs", "train"),
    [
        ("README.md LICENSE.txt .gitattributes dataset_infos.json data.csv notes.md", None, "data.csv"),
        (
            "data/train-00000-of-00001.parquet data/test-00000-of-00001.parquet",
            None,
            "data/train-00000-of-00001.parquet",
        ),
        ("my_train_file.csv test-file.csv validation1.csv restrained.csv", None, "my_train_file.csv"),
        ("training/eval_sums.json dev/train.json train_test.json", None, "training/eval_sums.json"),
        ("train.csv train.parquet", None, "train.parquet"),
        ("a.txt b/contest.txt", None, "a.txt b/contest.txt"),
        ("a.csv b.csv c/a.csv", [{"config_name": "only", "data_files": "./a.csv"}], "a.csv"),
        ("a.csv b.csv c.csv", [{"config_name": "x"}, {"data_files": ["a.csv", "c.*"]}], "a.csv c.csv"),
        ("d/a.csv d/b.csv", [{"data_dir": "d", "data_files": {"train": "b.csv", "test": "a.csv"}}], "d/b.csv"),
        ("a.csv b.csv", [{"data_files": [{"split": "everything", "path": "a.csv"}]}], "a.csv"),
    ],
)
def test_the_train_split_by_the_conventions_of_the_hub(files, configs, train):
    assert Layout(NAME, files.split(), configs).files("") == train.split()


@pytest.mark.parametrize(
    ("configs", "advice"),
    [
        ([{"config_name": "en"}, {"config_name": "de"}], f"several configs: en, de; name one, as in {NAME}/en"),
        (None, f"no files in a train split; its splits are test; name a split or a file, as in {NAME}/a.csv"),
        ([{"data_files": {"test_sft": "test.csv", "train_sft": "a.csv"}}], f"as in {NAME}/train_sft"),
    ],
)
def test_with_no_clear_train_split_the_choices_are_listed(configs, advice):
    with pytest.raises(UzaleatError, match=advice):
        Layout(NAME, ["a.csv", "test.csv"], configs).files("")


@pytest.mark.full
def test_a_run_trains_resumes_and_scores_on_the_hub(hub, prose, train, stop, heard, weight_bits, script):
    hub.files["en/first-1.jsonl"] = rows(*(prose(60, seed) for seed in range(30)))
    hub.files["en/second.jsonl"] = rows(prose(200, 99))
    options = {"data": NAME, "holdout": f"{NAME}/test"}
    train(model="whole.uleat", **options)
    stop(2, **options)
    train(monitor=heard, **options)
    assert "Resuming" in heard.notes and weight_bits() == weight_bits("whole.uleat")
    (run,) = uzaleat.load().info()["runs"]
    assert f"--data {NAME} " in run["command"] and f"--holdout {NAME}/test" in run["command"]
    assert uzaleat.load().evaluate(f"{NAME}/test").loss > 0
    env = {"HF_ENDPOINT": hub.address, "HF_HUB_CACHE": constants.HF_HUB_CACHE, "HF_HUB_OFFLINE": "0"}
    assert script("data", f"{NAME}/de", "--dump", env=env).stdout == '{"text": "eins"}\n'
