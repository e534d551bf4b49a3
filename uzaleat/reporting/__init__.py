"""The report: one HTML page about some models' training."""
