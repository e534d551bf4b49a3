"""Folders of source code, and .gitignore. The oracle for what is ignored is git."""

import random
import subprocess
from pathlib import Path

import pytest

from uzaleat.data import Source
from uzaleat.data.finding.folders import MANY_CODE_FILES

CODE = "int main() {\n\treturn 0;\n}\n"
ROW = '{"text": "a record"}\n'


@pytest.fixture(autouse=True)
def tree(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def tree(*names, **contents):
        for name in names:
            write(name, ROW * 9 if name.endswith(("jsonl", "json")) else CODE)
        for name, content in contents.items():
            write(name, content)

    return tree


def found(*paths):
    files, notes = Source(paths).find()
    return [str(file.path) for file in files], notes


def names(*paths):
    return found(*paths)[0]


def git(folder, *words):
    env = {"PATH": "/usr/bin:/bin:/usr/local/bin", "GIT_CONFIG_NOSYSTEM": "1"}  # with no HOME, no rules of the user's
    return subprocess.check_output(["git", "-C", folder, *words], env=env, text=True, stderr=subprocess.DEVNULL)


def test_a_repository_is_read_without_what_should_not_be_learned(tree, read):
    key = "-----BEGIN RSA PRIVATE KEY-----\n" + "MIIEow" * 10
    kept = ["Makefile", "README.md", "ci.yml", "src/a.py", "src/b.C", "src/c.ts", "web/index.html"]
    tree(*kept, ".env", ".github/a.py", "server.pem", "secrets.yaml", "Cargo.lock", "pnpm-lock.yaml", "a.min.js")
    tree("node_modules/x/a.js", "env/pyvenv.cfg", "env/bin/a.py", "package.json", "tsconfig.base.json")
    tree(**{"key.py": key, "bundle.js": "a();" * 999, "film.ts": b"G\0\0", "src/__init__.py": "", "a.json": "{}"})
    tree(**{f"img/{number}.png": b"\x89PNG" for number in range(30)})
    records, report = read(".", strict=True)
    assert [file.path for file in report.files] == kept and records == [CODE] * len(kept)
    assert [note.partition(":")[0] for note in report.notes()] == [
        "env, node_modules",
        "Cargo.lock, img/0.png, img/1.png and 29 more",
        "a.json",
        "a.min.js, bundle.js, film.ts and 3 more",
        "package.json, tsconfig.base.json",
    ]
    assert names("**/*.py") == ["src/a.py"]
    assert names("node_modules/x") == names("node_modules/*/*.js") == ["node_modules/x/a.js"]
    assert names("key.py") == ["key.py"]


@pytest.mark.parametrize(
    ("data", "others"),
    [
        (["train.jsonl"], ["prepare.py"]),
        (["train.jsonl"], ["get.sh", "prepare.py", "tools/clean.py", "run.toml"]),
        (["README.md", "input.txt"], ["prepare.py"]),
        (["a.md", "b.md", "c.md"], ["build.py", "Makefile"]),
        (["a.md", "b.md"], ["build.py"]),
        (["page.html"], ["page_files/a.js", "page_files/b.js", "page_files/c.css"]),
    ],
)
def test_scripts_beside_data_are_named_and_not_learned(tree, data, others):
    tree(*data, *others)
    files, notes = found(".")
    assert files == data and others[0].partition("/")[0] in "".join(notes)


def test_many_files_of_code_outweigh_large_data(tree):
    code = [f"m{number:02}.py" for number in range(MANY_CODE_FILES)]
    tree(*code, **{"big.jsonl": ROW * 999})
    files, notes = found(".")
    assert files == code and "mostly source code" in notes["big.jsonl"]
    assert found(".", "big.jsonl") == ([*code, "big.jsonl"], {})


@pytest.mark.parametrize(("modules", "page"), [(2, "Hi\n"), (MANY_CODE_FILES, "A long page.\n" * 99)])
def test_pages_of_text_do_not_outvote_code(tree, modules, page):
    code, pages = [f"src/{n:02}.py" for n in range(modules)], [f"docs/{n:02}.md" for n in range(modules + 5)]
    tree(*code, **dict.fromkeys(pages, page))
    assert found(".") == (pages + code, {})


def test_a_lone_script_is_not_learned_however_short_the_notes(tree):
    tree(**{"a.md": "Hi\n", "b.md": "Ho\n", "build.py": CODE * 99})
    assert names(".") == ["a.md", "b.md"]


@pytest.mark.parametrize(
    "text",
    [
        'END = """\n</s>\n"""\nprint("Stop.<|endoftext|>Go on.")\n',
        "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHo<|im_end|>\n",
        "1/2/24, 09:30 - Ann: Hi\n1/2/24, 09:31 - Bob: Ho\n1/2/24, 09:32 - Ann: Bye\n",
    ],
)
def test_code_is_read_as_it_is_written(tree, read, text):
    tree(**dict.fromkeys(["app/a.py", "app/Makefile", "app/a.yaml", "app/a.html", "app/b.c", "a.txt"], text))
    assert read("app")[0] == [text] * 5
    assert read("app/*.py")[0] == read("app/Makefile")[0] == read("app/a.yaml")[0] == [text]
    assert read("a.txt", speaker="Bob" if "Bob" in text else None)[0] != [text]


def test_a_readme_beside_records_is_no_data(tree):
    tree("LICENSE", "README.md", "requirements.txt", "a.jsonl", "story.txt")
    files, notes = found(".")
    assert files == ["a.jsonl", "story.txt"] and "is no data" in notes["LICENSE, README.md, requirements.txt"]
    assert names(".", "README.md") == [*files, "README.md"]


def test_a_test_split_beside_the_train_split_is_read_with_a_warning(tree, read):
    tree("a/train.jsonl", "a/test.jsonl", "a/valid.jsonl", "b/train/0.txt", "b/dev/0.txt")
    tree("test/train.jsonl", "test/more.jsonl", "code/train.py", "code/test_a.py", "code/testing.md")
    for folder, start, count in ("a", "a/test.jsonl and 1 more: ", 27), ("b", "b/dev/0.txt: ", 2):
        records, report = read(folder)
        (note,) = report.notes()
        assert len(records) == count and note.startswith(start) and "--holdout" in note
    assert not any(read(path)[1].notes() for path in ("test", "code", "a/test.jsonl"))
    assert not read("b", excluded=frozenset([Path("b/dev/0.txt").resolve()]))[1].notes()


def test_what_a_run_leaves_does_not_turn_code_into_data(tree):
    report = "<!doctype html>\n<!-- uzaleat:report: -->" + "<p>Loss</p>\n" * 999
    tree("main.py", **{"report.html": report, "log.txt": "", "tokenizer.json": "{}" * 999, "model.uleat": "x"})
    assert found(".") == (["main.py"], {"report.html": "uzaLEAT wrote it; name it directly to read it"})
    Path("main.py").rename("notes.txt")
    assert names(".") == ["notes.txt"]


PARTS = ["a", "b", "build", "x y", "#c", "é"]
PATTERNS = ["{0}", "{0}/", "/{0}", "{0}/{1}", "{0}/*", "{0}/**", "**/{0}", "{0}/**/{1}.py", "{0}.py", "/{0}.c", "*.c"]
PATTERNS += ["*", "*/", "*.py", "[ab].*", "?.py", "{0}.py  ", "\\{0}.c", "{0}/*/", "**/{0}/*.c", "", "[", "{0}/{1}/"]


@pytest.mark.parametrize("seed", range(40))
def test_what_git_ignores_is_left_out(tree, seed):
    rng = random.Random(seed)
    git(".", "init", "repo")
    folders = ["/".join(["repo/top", *rng.choices(PARTS, k=rng.randint(0, 3))]) for _ in range(12)]
    tree(*(f"{folder}/{rng.choice(PARTS)}.{rng.choice(['py', 'c'])}" for folder in folders * 4))
    for place in ["repo/.git/info/exclude", *(f"{one}/.gitignore" for one in ["repo", "repo/top", *folders[:3]])]:
        rules = [rng.choice(["", "", "!"]) + one.format(*rng.choices(PARTS, k=2)) for one in rng.sample(PATTERNS, 3)]
        tree(**{place: rng.choice(["", "\ufeff"]) + rng.choice(["\n", "\r\n"]).join(rules)})
    for folder in "repo", "repo/top":
        listed = git(folder, "ls-files", "-z", "--others", "--exclude-standard").split("\0")
        if expected := {f"{folder}/{name}" for name in listed if name.endswith((".py", ".c"))}:
            assert set(names(folder)) == expected
        if expected := {name for name in expected if name.endswith(".py")}:
            assert set(names(f"{folder}/**/*.py")) == expected


def test_data_that_is_kept_out_of_git_is_still_read(tree):
    git(".", "init")
    tree(**{".gitignore": "/raw\n*.jsonl\n_build/\nlocal/*\n", "dvc/.gitignore": "*", "raw/.gitignore": "old.jsonl"})
    tree("raw/a.txt", "raw/old.jsonl", "local/README.md", "local/a.txt", "dvc/a.jsonl")
    tree("mixed/a.txt", "mixed/b.jsonl", "mixed/_build/a.txt")
    why = "ignored by git; name a file or folder directly to read it"
    assert found("raw") == (["raw/a.txt"], {"raw/old.jsonl": why})
    assert found("raw", "raw/old.jsonl") == (["raw/a.txt", "raw/old.jsonl"], {})
    assert found("mixed") == (["mixed/a.txt", "mixed/b.jsonl"], {"mixed/_build": why})
    assert names("local") == ["local/README.md", "local/a.txt"]
    tree("project/prepare.py", "project/raw/a.jsonl", "app/main.rs", "app/_build/a.json", "app/_build/b.json")
    assert names("project", "app") == ["project/raw/a.jsonl", "app/main.rs"]
    assert names("dvc") == names("dvc/*.jsonl") == ["dvc/a.jsonl"]


def test_rules_above_a_repository_or_outside_any_do_not_count(tree):
    tree(
        "plain/a.py", "plain/b.py", "plain/c.c", "plain/inner/d.c", **{".gitignore": "a.py", "plain/.gitignore": "*.c"}
    )
    git("plain/inner", "init")
    assert names("plain") == ["plain/a.py", "plain/b.py", "plain/inner/d.c"]
