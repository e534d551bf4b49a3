"""The most that a model file may hold. docs/limits.md lists these."""

MOST_HEADER_BYTES = 2**24
MOST_TENSORS = 2**16
MOST_AXES = 32
MOST_TOKENIZER_BYTES = 2**27
