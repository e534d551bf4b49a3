"""The table of op cases. Every backend runs each case, forward and backward; so do the finite differences."""

from tests.graph.cases import attention, general, noise, sequences
from tests.graph.cases.table import (
    CASES,
    WIDTHS,
    Case,
    Operand,
    around,
    case,
    f,
    given,
    ids,
    positive,
    real,
    tuned,
    variable,
    whole,
)

__all__ = [
    "CASES",
    "WIDTHS",
    "Case",
    "Operand",
    "around",
    "attention",
    "case",
    "f",
    "general",
    "given",
    "ids",
    "noise",
    "positive",
    "real",
    "sequences",
    "tuned",
    "variable",
    "whole",
]
