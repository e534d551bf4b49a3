"""The only code that knows the operating system: cores, memory, files, child processes and signals."""
