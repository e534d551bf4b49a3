"""Training runs: choosing their sizes, running, storing and resuming them, and measuring the result."""
