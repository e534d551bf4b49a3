"""`uzaleat serve` on SmolLM2-135M-Instruct in fp32, through the official client, beside llama.cpp's llama-server."""

import json
import os
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from typing import Any

import jsonschema
import openai

from benchmarks.measuring import UZALEAT, Figures, in_turns, parser_for, print_heading, print_method, print_row
from benchmarks.published import gguf_file, model_file

NAME, CLIENTS, TOKENS = "SmolLM2-135M", 8, 128
TOPICS = ["rivers", "bread", "the moon", "bicycles", "owls", "winter", "chess", "volcanoes"]
PERSON = {"name": {"type": "string"}, "age": {"type": "integer", "minimum": 0, "maximum": 120}}
SCHEMAS: list[dict[str, Any]] = [
    {"type": "object", "properties": PERSON, "required": ["name", "age"], "additionalProperties": False},
    {"type": "array", "items": {"type": "string", "maxLength": 20}, "minItems": 2, "maxItems": 4},
    {
        "type": "object",
        "properties": {"mood": {"enum": ["glad", "sad"]}, "sure": {"type": "boolean"}},
        "required": ["mood"],
    },
    {"anyOf": [{"type": "null"}, {"type": "string", "pattern": "^[A-Z][a-z]{2,8}-[0-9]{3}$"}, {"type": "number"}]},
]
_NUMBERS = count(1)  # which open the prompts, so that no server has seen one before


@contextmanager
def server(command: list[object]) -> Iterator[openai.OpenAI]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=12)
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*map(str, command), "--port", str(port)], **quiet) as process:
        try:
            ask(client, "Hello", max_tokens=1)
            yield client
        finally:
            process.terminate()


def ask(client: openai.OpenAI, text: str, **fields: Any) -> Any:
    return client.chat.completions.create(model=NAME, messages=[{"role": "user", "content": text}], **fields)


def streamed(client: openai.OpenAI, text: str) -> tuple[str, int]:
    fields = {"stream": True, "stream_options": {"include_usage": True}, "temperature": 0, "max_tokens": TOKENS}
    *chunks, last = ask(client, text, **fields)
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks), last.usage.completion_tokens


def essay(topic: str) -> str:
    return f"Write a long essay about {topic}."


def speeds(client: openai.OpenAI) -> Figures:
    """By the clients' clock, with the reading of the prompts."""
    figures = {}
    for clients in (1, CLIENTS):
        texts = [f"{next(_NUMBERS)}. {essay(topic)}" for topic in TOPICS[: max(clients, 2)]]
        with ThreadPoolExecutor(clients) as pool:
            began = time.perf_counter()
            tokens = sum(tokens for _, tokens in pool.map(partial(streamed, client), texts))
            figures[str(clients)] = tokens / (time.perf_counter() - began)
    return figures


def print_checks(client: openai.OpenAI) -> None:
    texts = list(map(essay, TOPICS))
    alone = [ask(client, text, temperature=0, max_tokens=TOKENS).choices[0].message.content for text in texts]
    with ThreadPoolExecutor(CLIENTS) as pool:
        together = [text for text, _ in pool.map(partial(streamed, client), texts)]
        same = sum(one == other for one, other in zip(alone, together, strict=True))
        print(f"\n{same} of {CLIENTS} greedy replies are the same alone, and streamed among {CLIENTS}.")
        outcomes = list(pool.map(partial(keeps_to_schema, client), range(100)))
    print(f"Of 100 replies under a schema, {100 - outcomes.count(None)} ended, and {outcomes.count(True)} validate.")


def keeps_to_schema(client: openai.OpenAI, seed: int) -> bool | None:
    schema = SCHEMAS[seed % len(SCHEMAS)]
    asked = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    text = f"Invent something about {TOPICS[seed % 7]}, in JSON."
    (choice,) = ask(client, text, seed=seed, temperature=1, max_tokens=64, response_format=asked).choices
    is_valid = jsonschema.Draft202012Validator(schema).is_valid
    return is_valid(json.loads(choice.message.content)) if choice.finish_reason == "stop" else None


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--llama-server", default=shutil.which("llama-server", path=os.environ.get("LLAMA_CPP")))
    parser.add_argument("--no-checks", action="store_true", help="only time it")
    options = parser.parse_args()
    commands = {"uzaLEAT": [UZALEAT, "serve", "--model", model_file(NAME, "fp32"), "--threads", options.threads]}
    if options.llama_server:
        sizes = ["-t", options.threads, "-np", CLIENTS, "-c", 1024 * CLIENTS, "-ngl", 0]
        commands["llama.cpp"] = [options.llama_server, "-m", gguf_file(NAME, "fp32"), *sizes]
    with ExitStack() as stack:
        clients = [stack.enter_context(server(command)) for command in commands.values()]
        print_method(options, "openai")
        print_heading("Tokens/s in all", "One client", f"{CLIENTS} at once", "Factor")
        for name, side in zip(
            commands, in_turns([partial(speeds, one) for one in clients], options.rounds), strict=True
        ):
            one, many = side.values()
            print_row([name, f"{one:.1f}", f"{many:.1f}", f"{many / one:.2f}"])
        if not options.no_checks:
            print_checks(clients[0])


if __name__ == "__main__":
    main()
