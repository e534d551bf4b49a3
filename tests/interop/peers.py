"""What transformers and llama.cpp make of a model. llama.cpp is on PATH, or in the folder that LLAMA_CPP names."""

import json
import os
import shutil
import subprocess
import tempfile

import pytest


def transformers_model(folder):
    """In fp32. Every weight must be there, and no other."""
    import torch
    import transformers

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


def _llama_cpp(program, gguf, prompt, *flags):
    if not (path := shutil.which(program, path=os.environ.get("LLAMA_CPP"))):
        pytest.skip(f"{program} is not on PATH, nor in a folder that LLAMA_CPP names")
    with tempfile.NamedTemporaryFile() as file:
        file.write(prompt.encode())
        file.flush()
        reading = "--file" if program == "llama-tokenize" else "--binary-file"  # else a last newline is dropped
        command = [path, "--model", gguf, reading, file.name, "--no-escape", *flags]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode(errors="replace")


def llama_cpp_ids(gguf, prompt):
    """Control tokens that the prompt spells count as such."""
    return json.loads(_llama_cpp("llama-tokenize", gguf, prompt, "--ids", "--log-disable"))


def llama_cpp_greedy(gguf, prompt, count, chat=False):
    """The text that follows raw text, in which control tokens count; with `chat`, the reply to a user's message."""
    flags = ["--predict", str(count), "--temp", "0", "--threads", "1", "--no-display-prompt", "--no-warmup"]
    flags += ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", "--ctx-size", "512"]
    flags += ["--jinja", "--single-turn"] if chat else ["-no-cnv"]
    text = _llama_cpp("llama-completion", gguf, prompt, *flags).removesuffix("\n\n")
    return text.removesuffix(" [end of text]\n")
