"""The functions that the template calls. They need no uzaLEAT, so cookiecutter alone can use the template."""

import keyword
import re
import sys
from pathlib import Path

from cookiecutter.exceptions import FailedHookException
from jinja2 import Environment
from jinja2.ext import Extension

TEMPLATE = Path(__file__).resolve().parent
SUFFIXES = {"cpp": "cpp", "python": "py", "gutr": "gutr"}


class Refusal(FailedHookException):
    """Of a kind that cookiecutter shows without a traceback."""


def package_name(name: str) -> str:
    if len(name) > 64 or not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*", name):
        raise Refusal(
            f"{name!r} cannot name a pack; use up to 64 ASCII letters and digits, a letter first, "
            "with - or _ between words, such as my-model"
        )
    package = name.lower().replace("-", "_")
    if package in {"uzaleat", "test", *keyword.kwlist, *sys.stdlib_module_names}:  # the list leaves out `test`
        owner = "uzaLEAT" if package == "uzaleat" else "Python"
        raise Refusal(f"{owner} itself uses the name {package}; choose another, such as my-{name}")
    return package


def model_source(lang: str, five_functions: bool) -> str:
    return f"models/{'five_functions' if five_functions else 'forward'}.{SUFFIXES[lang]}"


def text_of(path: str) -> str:
    """A file as it is, with no rendering. The path starts at the template, and the SDK lies beside that."""
    return (TEMPLATE / path).read_text("utf-8").removesuffix("\n")


class Functions(Extension):
    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        environment.globals.update(package_name=package_name, model_source=model_source, text_of=text_of)
