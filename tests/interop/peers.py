"""What transformers, llama.cpp and Ollama make of a model. llama.cpp is on PATH, or in the folder LLAMA_CPP."""

import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager, suppress

import pytest


def transformers_model(folder):
    """In fp32. Every weight must be there, and no other."""
    import torch
    import transformers

    torch.set_num_threads(1)  # the other cores have tests of their own
    is_encoder = transformers.AutoConfig.from_pretrained(folder).model_type == "modernbert"
    loader = transformers.AutoModelForMaskedLM if is_encoder else transformers.AutoModelForCausalLM
    model, problems = loader.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(problems.values()), problems
    return model.eval()


def transformers_tokenizer(folder):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(folder)


def transformers_logits(model, ids):
    """[tokens, vocabulary]"""
    import torch

    with torch.no_grad():
        return model(torch.tensor([list(ids)]), use_cache=False).logits[0].numpy()


def transformers_greedy(folder, ids, count):
    """The ids that follow `ids`, up to `count` of them, and without the end token."""
    import torch

    model, prompt = transformers_model(folder), torch.tensor([list(ids)])
    written = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, do_sample=False)
    new, ends = written[0, len(ids) :].tolist(), model.generation_config.eos_token_id
    return new[:-1] if new[-1] in (ends if isinstance(ends, list) else [ends]) else new


class Server:
    def __init__(self, port):
        self._port = port

    def ask(self, path, **request):
        with closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout=600)) as connection:
            connection.request("POST" if request else "GET", path, json.dumps(request) if request else None)
            return json.load(connection.getresponse())


class LlamaCpp(Server):
    """A running llama-server. Its sibling llama-completion at times exits before it has printed everything."""

    def ids(self, prompt):
        """Control tokens that the prompt spells count as such."""
        return self.ask("/tokenize", content=prompt, add_special=True)["tokens"]

    def greedy(self, prompt, count):
        """Has the new text as `content`, and its ids, with any end token, as `tokens`."""
        return self.ask("/completion", prompt=prompt, n_predict=count, temperature=0, return_tokens=True)

    def embedding(self, text):
        """As a unit vector."""
        return self.ask("/v1/embeddings", input=text)["data"][0]["embedding"]

    def reply(self, text, count):
        """Through the file's chat template."""
        return self.greedy(self.ask("/apply-template", messages=[{"role": "user", "content": text}])["prompt"], count)


@contextmanager
def llama_cpp(gguf, context=512, *more):
    if not (program := shutil.which("llama-server", path=os.environ.get("LLAMA_CPP"))):
        pytest.skip("llama-server is not on PATH, nor in a folder that LLAMA_CPP names")
    peer = LlamaCpp(port := _spare_port())
    flags = f"--host 127.0.0.1 --port {port} --threads 1 --parallel 1 --ctx-size {context} --no-warmup --jinja "
    flags += "--cache-type-k f32 --cache-type-v f32 --flash-attn off"
    with _serving([program, "--model", gguf, *flags.split(), *more], lambda: peer.ask("/health").get("status") == "ok"):
        yield peer


def _spare_port():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return spare.getsockname()[1]


@contextmanager
def _serving(command, is_ready, **options):
    """Its children end with it."""
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log, process_group=0, **options) as server,
    ):
        try:
            deadline = time.monotonic() + 120
            while True:
                with suppress(ConnectionError):
                    if is_ready():
                        break
                assert server.poll() is None and time.monotonic() < deadline, log.seek(0) or log.read()[-2000:]
                time.sleep(0.05)
            yield
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


class Ollama(Server):
    """A running Ollama, with a store of its own."""

    def __init__(self, port, program, home):
        super().__init__(port)
        self.store, self._program = home / "models", program
        self.variables = {"HOME": str(home), "OLLAMA_MODELS": str(self.store), "OLLAMA_HOST": f"127.0.0.1:{port}"}
        self.variables |= {"OLLAMA_NO_CLOUD": "1", "OLLAMA_MAX_LOADED_MODELS": "1", "PATH": os.environ["PATH"]}

    def create(self, name, folder):
        done = subprocess.run([self._program, "create", name], cwd=folder, env=self.variables, capture_output=True)
        assert done.returncode == 0, done.stderr[-2000:]

    def chat(self, name, messages, count=1, **request):
        options = {"temperature": 0, "num_predict": count, "num_thread": 1, "num_ctx": 2048}
        messages = [{"role": message.role, "content": message.content} for message in messages]
        answer = self.ask("/api/chat", model=name, messages=messages, stream=False, options=options, **request)
        assert "error" not in answer, answer
        return answer

    def prompt(self, name, messages, **request):
        return self.chat(name, messages, _debug_render_only=True, **request)["_debug_info"]["rendered_template"]


@contextmanager
def ollama(home):
    if not (program := shutil.which(os.environ.get("OLLAMA", "ollama"))):
        pytest.skip("ollama is not on PATH, nor the program that OLLAMA names")
    peer = Ollama(_spare_port(), program, home)
    with _serving([program, "serve"], lambda: peer.ask("/api/version"), env=peer.variables):
        yield peer


def llama_cpp_ids(gguf, text):
    """Of a raw prompt, in which control tokens are only text. The file needs no tensors."""
    if not (program := shutil.which("llama-tokenize", path=os.environ.get("LLAMA_CPP"))):
        pytest.skip("llama-tokenize is not on PATH, nor in a folder that LLAMA_CPP names")
    command = [program, "--model", gguf, "--stdin", "--ids", "--no-escape", "--no-parse-special"]
    done = subprocess.run(command, input=text.encode(), capture_output=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(done.stdout)


def llama_cpp_greedy(gguf, prompt, count, chat=False):
    """The text that follows raw text, in which control tokens count; with `chat`, the reply to a user's message."""
    with llama_cpp(gguf) as peer:
        return (peer.reply if chat else peer.greedy)(prompt, count)["content"]
