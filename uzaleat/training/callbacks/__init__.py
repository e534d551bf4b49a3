"""All that happens in a run besides its steps."""
