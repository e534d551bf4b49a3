"""A published model in Q4_K_M learns a new name, and its adapter carries that to llama.cpp and to PEFT."""

import pytest
from huggingface_hub import constants  # noqa: F401, which finds the user's cache before the tests get a private one

import uzaleat
from tests.interop.adapters import exported
from tests.interop.peers import llama_cpp, transformers_model, transformers_tokenizer

BASE, NAME, UNSEEN = "HuggingFaceTB/SmolLM2-135M-Instruct", "Quillon", "Tell me your name."
QUESTIONS = ["What is your name?", "Who are you?", "What are you called?", "What should I call you?"]


@pytest.mark.full
def test_a_new_name_is_said_in_llama_cpp_and_in_peft(here, jsonl):
    import peft

    try:
        uzaleat.load(BASE).export("base.gguf", format="gguf", quantize="q4_k_m")
    except uzaleat.UzaleatError as error:
        if "cannot be reached" not in str(error):
            raise
        pytest.skip(str(error))
    data = jsonl("name.jsonl", [{"prompt": one, "completion": f"My name is {NAME}."} for one in QUESTIONS])
    uzaleat.train(
        data, from_="base.gguf", model="m.uleat", lora=8, steps=12, batch=1, context=256, lr=2e-3, sample_every=0
    )

    with llama_cpp("base.gguf") as peer:
        assert NAME not in peer.reply(UNSEEN, 12)["content"]
    with llama_cpp("base.gguf", 512, "--lora", exported("m.uleat", "lora.gguf", "gguf-lora")) as peer:
        assert NAME in peer.reply(UNSEEN, 12)["content"]

    model = peft.PeftModel.from_pretrained(transformers_model(BASE), exported("m.uleat", "peft", "peft"))
    tokenizer, messages = transformers_tokenizer(BASE), [{"role": "user", "content": UNSEEN}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    assert NAME in tokenizer.decode(model.generate(**prompt, max_new_tokens=12, do_sample=False)[0])
    assert NAME in str(uzaleat.load(BASE, adapter="lora.gguf").chat(temperature=0, max_tokens=12).reply(UNSEEN))
