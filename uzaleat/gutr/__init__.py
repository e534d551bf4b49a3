"""GUTR, a small language for model architectures. Running a program builds a graph; the backends do the arithmetic."""

from uzaleat.gutr.diagnostics import GutrError
from uzaleat.gutr.program import Module, Program, parse
from uzaleat.gutr.settings import Setting
from uzaleat.gutr.source import read_source

__all__ = ["GutrError", "Module", "Program", "Setting", "parse", "read_source"]
