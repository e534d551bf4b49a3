"""From records to tokens on disk, in a child process with a budget of memory."""
