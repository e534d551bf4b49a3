"""What one request may ask for, and how many may wait. docs/limits.md states these."""

MAX_BODY_BYTES = 2**20
MAX_BODY_SECONDS = 30
MAX_STALL_SECONDS = 30  # for a request's headers to arrive, or for a client to read some of its reply
MAX_CONNECTIONS = 512
MAX_WAITING = 64  # replies that have not begun
MAX_PROMPT_TOKENS = 2**15  # or the model's context, if that is less
MAX_REPLY_TOKENS = 2**15
MAX_MESSAGES = 1024
MAX_CHOICES = 16  # prompts times `n`
MAX_STOPS, MAX_STOP_CHARS = 16, 256
MAX_EMBEDDED_TEXTS, MAX_EMBEDDED_TOKENS = 2048, 300_000  # as OpenAI's, by which clients cut their batches
