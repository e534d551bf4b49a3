"""GUTR, a small language for model architectures. Running a program builds a graph; the backends do the arithmetic."""

from uzaleat.gutr.diagnostics import GutrError as GutrError
from uzaleat.gutr.program import Module as Module
from uzaleat.gutr.program import Program as Program
from uzaleat.gutr.program import parse as parse
from uzaleat.gutr.settings import Setting as Setting
from uzaleat.gutr.source import read_source as read_source
