"""The files of the C++ uzaLEAT: its models, and tokenizer.bin."""
