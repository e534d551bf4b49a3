"""From rows to records. `shapes.py` has the table of shapes, and `survey.py` finds which of them a file has."""
