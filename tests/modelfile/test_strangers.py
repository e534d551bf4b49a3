"""A model file is data. Whatever it says, using it touches no other file, and starts and imports nothing of its own."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.modelfile.mangling import Parts

# Uses each file in one process, and reports what Python's audit hooks saw of each use.
WATCHED = """
import json, sys
import uzaleat

events, report = [], {}
sys.addaudithook(lambda event, arguments: events.append((event, [x for x in arguments if isinstance(x, (str, list))])))
for name in sys.argv[1:]:
    events.clear()
    try:
        with uzaleat.load(name, threads=1) as model:
            model.info()
            model.chat(max_tokens=1).reply("Hi").finish()
        refusal = ""
    except uzaleat.UzaleatError as error:
        refusal = str(error)
    kinds = ("open", "import", "os.", "shutil.", "subprocess.", "socket.", "ctypes.", "pickle.")
    report[name] = refusal, [f"{event} {arguments}" for event, arguments in events[:] if event.startswith(kinds)]
print(json.dumps(report))
"""
PYTHON = {"language": "python", "gutr": None}
OS = "cycler.__init__.__globals__.os"


def attempts(here, source):
    """By name: changes to the plugin's entry, to other facts or to the template, and the refusal that is due."""
    text, module, program = (str(here / f"bait.{suffix}") for suffix in ("txt", "py", "gutr"))

    def running(line, **more):
        return {"plugin": {"gutr": f"{line}\n{source}", **more}}

    return {
        "python file": ({"plugin": PYTHON | {"pack": None, "filename": module}}, "needs its plugin's code"),
        "library": ({"plugin": PYTHON | {"language": "native", "pack": None, "filename": text}}, "needs its plugin's"),
        "place": ({"plugin": PYTHON | {"place": module}}, "damaged"),
        "module as pack": ({"plugin": PYTHON | {"pack": "bait", "name": "bait", "filename": "bait"}}, "install its"),
        "module in our pack": ({"plugin": PYTHON | {"name": "bait", "filename": "bait:x"}}, "install its pack"),
        "filename of a mistake": (running("oops;", filename=text), "oops"),
        "import by path": (running(f'import "{program}";'), "cannot import"),
        "import from beside": (running('import "bait.gutr";', filename=program), "does not hold it"),
        "import of a model": (running('import "bait";', imported_models={"bait:": "bait:bait"}), "install its"),
        "import of a file": (running('import "m";', imported_models={"m:": module}), "install its"),
        "module as op": (running("bait(1);"), "bait"),
        "reading": (running(f'load_tensors("{text}");'), "works only in"),
        "writing": (running(f'save_tensors("{text}", weights());'), "works only in"),
        "absolute file": ({"plugin_files": [text]}, "damaged"),
        "file above": ({"plugin_files": [f"../../../../..{text}"]}, "damaged"),
        "include": ({"template": f"{{% include '{text}' %}}"}, "no loader"),
        "extends": ({"template": "{% extends 'bait.txt' %}"}, "no loader"),
        "globals": ({"template": f"{{{{ {OS}.remove('{text}') }}}}"}, "unsafe"),
        "attr": ({"template": "{{ (cycler | attr('__init__')).__globals__.os }}"}, "unsafe"),
        "format": ({"template": "{{ '{0.__init__.__globals__}'.format(cycler) }}"}, "unsafe"),
    }


@pytest.fixture
def bait(here):
    files = {"bait.txt": "secret", "bait.gutr": "print(1);", "bait.py": "open('sprung', 'w')"}
    for name, text in files.items():
        Path(name).write_text(text)
    yield
    assert {name: Path(name).read_text() for name in files} == files
    assert not Path("sprung").exists()


def test_nothing_that_a_file_names_is_reached(here, trained, bait):
    cases = attempts(here, Parts.of(trained).facts["plugin"]["gutr"])
    cases = {"honest": ({}, ""), "honest template": ({"template": "{{ messages[0].content }}"}, "")} | cases
    for name, (changes, _) in cases.items():
        parts = Parts.of(trained)
        parts.facts["plugin"] |= changes.get("plugin", {})
        parts.facts |= {"knows_turns": True, "plugin_files": changes.get("plugin_files")}
        parts.tensors |= {f"plugin.{file}": np.uint8([1]) for file in changes.get("plugin_files", [])}
        parts.tokenizer["chat_template"] = changes.get("template", parts.tokenizer["chat_template"])
        parts.save(name)
    report = json.loads(subprocess.run([sys.executable, "-c", WATCHED, *cases], check=True, stdout=-1).stdout)

    assert report.pop("honest")[0] == ""
    refusal, events = report.pop("honest template")
    assert refusal == "" and sum(event.startswith("subprocess.Popen") for event in events) == 1  # its confinement
    for name, (refusal, events) in report.items():
        assert cases[name][1] in refusal and "secret" not in refusal, name
        assert any(event.startswith(f"open ['{name}'") for event in events), name
        harmless = ("open", "import", "os.listdir", "os.scandir")
        assert [event for event in events if "bait" in event or not event.startswith(harmless)] == [], name
