import os
import subprocess
import sys

import pytest

from uzaleat.data import Source, unpacked_size
from uzaleat.errors import UzaleatError


def test_a_folder_is_read_in_order_and_other_files_are_named(write, read, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name in "z.txt", "b/c.md", "a.txt":
        write(name, name + "\n")
    for name in (
        "model.uleat",
        "tokenizer.json",
        ".git/x.txt",
        "~$a.xlsx",
        "__MACOSX/a.txt",
        "cache/uzaleat/data/x/manifest.json",
    ):
        write(name, '{"text": "never"}')
    write("late.jsonl", b'{"text": "fine"}\n' * 100_000 + b"\xff")
    write("config.json", '{"size": 1}')
    write("paper.rtf", "{")
    write("photo.png", b"\x89PNG")
    (tmp_path / "b" / "loop").symlink_to(tmp_path)

    records, report = read(tmp_path)
    assert records == ["a.txt\n", "b/c.md\n", "z.txt\n"]
    notes = {os.path.relpath(note.split(": ")[0], tmp_path): note for note in report.notes()}
    assert set(notes) == {"late.jsonl", "config.json", "paper.rtf", "photo.png", "b/loop"}
    assert "--encoding" in notes["late.jsonl"] and "plain text" in notes["paper.rtf"]
    with pytest.raises(UzaleatError, match=r"config\.json"):
        read(tmp_path, strict=True)


def test_globs_and_files_named_twice(write, read, tmp_path):
    paths = [write(name, name + "\n") for name in ("a/x.py", "b/c/y.py", "b/[z].txt")]
    assert read(tmp_path / "**/*.py", paths[0], paths[2])[0] == ["a/x.py\n", "b/c/y.py\n", "b/[z].txt\n"]
    assert read(tmp_path / "b/*")[0] == ["b/[z].txt\n"]
    assert unpacked_size(Source((paths[0], paths[0], str(tmp_path / "b"))), 99) == len("a/x.py\nb/[z].txt\n")


def test_nothing_to_read(read, tmp_path):
    with pytest.raises(UzaleatError, match="No usable record"):
        read(tmp_path)
    for path in str(tmp_path / "absent.txt"), str(tmp_path / "*.txt"), "":
        with pytest.raises(UzaleatError, match="no such file"):
            Source((path,)).find()
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UzaleatError, match="pipe or device"):
        read(tmp_path / "pipe")


@pytest.mark.parametrize("options", [{"encoding": "klingon"}, {"encoding": "hex"}, {"text_key": "a", "input_key": "b"}])
def test_options_that_cannot_work(options):
    with pytest.raises(UzaleatError, match=r"--encoding|--text-key"):
        Source(("a.txt",), **options)


def test_the_environment_gives_the_default_keys(monkeypatch):
    monkeypatch.setenv("UZALEAT_INPUT_KEY", "q")
    monkeypatch.setenv("UZALEAT_OUTPUT_KEY", "a")
    assert Source.from_environment((), encoding="cp1252", strict=True) == Source(
        (), None, "q", "a", encoding="cp1252", strict=True
    )
    assert Source.from_environment((), input_key="mine") == Source((), None, "mine", "a")
    assert Source.from_environment((), text_key="body") == Source((), "body")
    monkeypatch.setenv("UZALEAT_INPUT_KEY", "")
    assert Source.from_environment((), output_key="mine") == Source((), None, None, "mine")


def test_a_holdout_file_in_a_folder_is_ordinary_data(write, read, tmp_path):
    write("holdout.jsonl", ["kept"])
    assert read(tmp_path)[0] == ["kept"]


def test_heavy_libraries_load_only_when_needed():
    heavy = {
        "pyarrow",
        "jinja2",
        "mammoth",
        "selectolax",
        "python_calamine",
        "pypdfium2",
        "huggingface_hub",
        "pathspec",
    }
    code = f"import sys, uzaleat.data; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
