"""Train language models on ordinary hardware, and chat with them."""
