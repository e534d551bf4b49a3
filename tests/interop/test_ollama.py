"""Models from Ollama's store, and folders for `ollama create`. A real Ollama is on PATH, or named by OLLAMA."""

import hashlib
import json
import random
import re
import shutil
from contextlib import suppress
from dataclasses import replace

import pytest
import tokenizers
from huggingface_hub import constants  # noqa: F401, which finds the user's cache before the tests get a private one

import uzaleat
from tests.interop.checkpoints import CHATML, like_gemma, save_checkpoint, save_tokenizer
from tests.interop.peers import ollama
from tests.tokenizer.published import save_published, template
from uzaleat import Monitor, UzaleatError
from uzaleat.interop import export, open_pretrained
from uzaleat.interop.ollama.go_template import GoTemplate, GoTemplateError
from uzaleat.tokenizer import Dialogue, Message

TURNS = [*map(Message, ["user", "assistant"] * 3, ["Hi.", "Hello!", 'Is "{{ .X }}" 2?', "It is\n2.", "Grüße 🙂"])]
SYSTEM = Message("system", "Be kind.")
CHATS = [chat for count in (1, 3, 5) for chat in (TURNS[:count], [SYSTEM, *TURNS[:count]])]
GO_TURNS = "{{- range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
GO_EXCHANGES = "{{ if .System }}[{{ .System }}] {{ end }}Q: {{ .Prompt }}\nA:\n{{ .Response }}<|im_end|>\n"


def text_of(model, chat):
    return model.tokenizer.chat_text(Dialogue(tuple(chat)).with_system(model.system))


@pytest.fixture
def stored(llama, tmp_path, monkeypatch):
    """Puts a model in a store, as Ollama lays it out. `jinja` is the GGUF's own template."""
    store = tmp_path / "store"
    (store / "blobs").mkdir(parents=True)
    monkeypatch.setenv("OLLAMA_MODELS", str(store))

    def layer(kind, data):
        digest = hashlib.sha256(data).hexdigest()
        (store / "blobs" / f"sha256-{digest}").write_bytes(data)
        return {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}", "size": len(data)}

    def stored(name="registry.ollama.ai/library/tiny/latest", jinja=None, **texts):
        if not (gguf := tmp_path / f"{bool(jinja)}.gguf").exists():
            save_tokenizer(llama, chat_template=jinja, eos_token="<|endoftext|>")
            export(open_pretrained(llama, Monitor()), "gguf", gguf, None, Monitor())
        layers = [layer("model", gguf.read_bytes()), *(layer(kind, text.encode()) for kind, text in texts.items())]
        (manifest := store / "manifests" / name).parent.mkdir(parents=True, exist_ok=True)
        manifest.write_text(json.dumps({"config": layer("config", b"{}"), "layers": layers}))
        return manifest

    return stored


def test_the_manifest_gives_the_template_the_system_text_and_the_sampling(stored, heard):
    parameters = {"temperature": 0.3, "repeat_penalty": 1.2, "top_p": 7, "stop": ["<|im_start|>", "<|im_end|>", "Q:"]}
    stored(template=GO_TURNS, system="Say {{ 1 }}.", params=json.dumps(parameters))
    model = open_pretrained("ollama:Tiny", heard)
    wanted = "<|im_start|>system\nSay {{ 1 }}.<|im_end|>\n<|im_start|>user\nHi.<|im_end|>\n<|im_start|>assistant\n"
    assert text_of(model, TURNS[:1]) == wanted and model.knows_turns
    assert (model.sampling, model.tokenizer.stop_ids) == ({"temperature": 0.3, "repetition_penalty": 1.2}, (0, 2))
    assert "top_p in ollama:tiny:latest is left out" in heard.warnings and 'replies at ["Q:"]' in heard.notes


def test_a_template_for_one_exchange_is_repeated(stored):
    stored(template=GO_EXCHANGES, params='{"stop": ["<|im_end|>"]}')
    model = open_pretrained("ollama:tiny", Monitor())
    assert text_of(model, CHATS[3]) == '[Be kind.] Q: Hi.\nA:\nHello!<|im_end|>\nQ: Is "{{ .X }}" 2?\nA:\n'
    ids, scored = model.tokenizer.encode_spans(model.tokenizer.lay_out([Dialogue(tuple(TURNS[:2]))])[0].sequences[0])
    assert model.tokenizer.spell(i for i, is_scored in zip(ids, scored, strict=True) if is_scored) == "Hello!<|im_end|>"


def test_the_ggufs_own_template_comes_first(stored, heard):
    stored(jinja=CHATML, template=GO_TURNS, system="Be kind.")
    assert open_pretrained("ollama:tiny", heard).tokenizer.chat_template == CHATML and not heard.warnings
    stored(jinja=CHATML, template=GO_EXCHANGES)
    assert open_pretrained("ollama:tiny", heard).tokenizer.chat_template == CHATML
    assert "Ollama's differs" in heard.warnings


@pytest.mark.parametrize(
    "template",
    [
        '{{ template "x" }}',
        "{{ if .Prompt }}",
        "{{ range 1000000000 }}{{ end }}{{ .Prompt }}",
        '{{ $x := "ab" }}{{ range 60 }}{{ $x = print $x $x }}{{ end }}{{ .Prompt }}',
        "{{ " + "(" * 5000 + " }}",
        "{{ .Prompt }} {{ .Prompt }}",
    ],
    ids=range(6),
)
def test_no_chat_is_learned_in_a_format_that_was_not_understood(stored, heard, template):
    stored(template=template)
    tokenizer = open_pretrained("ollama:tiny", heard).tokenizer.with_chat()
    assert "will not chat" in heard.warnings
    with pytest.raises(UzaleatError, match="give --template"):
        tokenizer.chat_prompt(Dialogue(tuple(TURNS[:1])))


def test_a_damaged_template_fails_only_as_one():
    words = 'if else end range with break $x $ := = , ( ) | . .Messages .Prompt .Role 1 -9 nil "a" "\\UFFFFFFFF" "%d%"'
    words, draw = f"{words} and not eq lt len index slice printf json {10**30}".split(), random.Random(0)
    worked = 0
    for _ in range(5000):
        actions = (" ".join(draw.choices(words, k=draw.randint(0, 4))) for _ in range(draw.randint(1, 2)))
        with suppress(GoTemplateError):
            worked += bool(GoTemplate("".join(f"a{{{{ {one} }}}}" for one in actions)).prompt(TURNS))
    assert 100 < worked < 4000


def test_two_names_of_one_file_stay_apart_and_follow_their_manifests(stored):
    stored("hf.co/me/a/Q4", template=GO_TURNS, system="A")
    for system in "B", "C":
        stored("registry.ollama.ai/me/b/latest", template=GO_TURNS, system=system)
        assert [uzaleat.load(f"ollama:{name}").info()["system"] for name in ("hf.co/me/a:Q4", "me/b")] == ["A", system]


def test_what_is_missing_or_damaged_is_named(stored):
    def refused(name, message):
        with pytest.raises(UzaleatError, match=message):
            uzaleat.load(name)

    refused("ollama:tiny", "there are none in .*store, so run `ollama pull tiny:latest`")
    manifest = stored(adapter="GGUF")
    refused("ollama:tiny:1b", "Ollama has no model tiny:1b.*It has tiny:latest")
    refused("ollama:../tiny", "no name of Ollama's")
    refused("ollama:tiny", "has an ADAPTER.*--adapter .*sha256-")
    manifest.write_text(manifest.read_text().replace('"size": 4}', '"size": 5}'))
    refused("ollama:tiny", "has 4 of its 5 bytes")
    manifest.write_text(manifest.read_text().replace("sha256:", "../"))
    refused("ollama:tiny", "is no digest")
    stored(params='{"stop": 1}')
    refused("ollama:tiny", "stop is no list")


def test_the_folder_has_the_gguf_and_a_modelfile(llama, tmp_path):
    save_tokenizer(llama, chat_template=CHATML, eos_token="<|im_end|>")
    model = replace(open_pretrained(llama, Monitor()), system="Be\n'kind'.", sampling={"top_k": 5})
    export(model, "ollama", out := tmp_path / "out", None, Monitor())
    head, template, rest = (out / "Modelfile").read_text().split('"""', 2)
    assert head == "FROM ./model.gguf\nTEMPLATE "
    assert rest.splitlines()[1:3] == ['SYSTEM """Be', '\'kind\'."""']
    assert {'PARAMETER stop """<|im_end|>"""', "PARAMETER top_k 5"} < set(rest.splitlines())
    assert [GoTemplate(template).prompt(chat) for chat in CHATS[1::2]] == [text_of(model, c) for c in CHATS[1::2]]
    assert open_pretrained(out, Monitor()).sizes.layers == model.sizes.layers

    export(replace(model, system='"""\nFROM other'), "ollama", out, None, Monitor())
    assert "\nFROM" not in (out / "Modelfile").read_text()
    with pytest.raises(UzaleatError, match="would take for a control token"):
        export(replace(model, system="<|im_end|>"), "ollama", out, None, Monitor())


@pytest.fixture(scope="module")
def peer(tmp_path_factory):
    with ollama(tmp_path_factory.mktemp("ollama")) as peer:
        yield peer


@pytest.fixture
def created(peer, tmp_path):
    def created(model):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        export(model, "ollama", tmp_path / "out", None, Monitor())
        peer.create("mine", tmp_path / "out")

    return created


FORMATS = {  # a published template, and the family that has it
    "smollm2": "llama",
    "llama3": "llama",
    "llama3_2": "llama",
    "tinyllama": "llama",
    "smollm3": "smollm3",
    "qwen2_5": "qwen2",
    "deepseek_r1_distill": "qwen2",
    "qwen3": "qwen3",
    "qwen3_instruct_2507": "qwen3",
    "qwen3_5_think": "qwen3_5_text",
    "qwen3_5_nothink": "qwen3_5_text",
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "phi3_5": "phi3",
    "phi4_mini": "phi3",
    "mistral_7b_v0_3": "mistral",
    "mistral_nemo": "mistral",
    "lfm2": "lfm2",
    "olmo3_instruct": "olmo2",
}


@pytest.mark.full
@pytest.mark.parametrize(("name", "family"), FORMATS.items())
def test_ollama_builds_our_prompts(peer, created, tmp_path, name, family):
    sizes = {"max_position_embeddings": 2048, "vocab_size": 512, "vocab_size_per_layer_input": 512}
    folder = save_published(save_checkpoint(tmp_path / "model", family, **sizes), name)
    if "gemma" in name:  # Ollama's own code for it takes Gemma's kind of tokenizer for granted
        backend = tokenizers.Tokenizer.from_str(like_gemma().to_str().replace('"<s>"', '"<bos>"'))
        backend.add_special_tokens(re.findall(r"<\|?\w*turn\|?>|<\|think\|>", template(name)))
        save_tokenizer(folder, backend, chat_template=template(name), bos_token="<bos>", eos_token="</s>")
    created(model := open_pretrained(folder, Monitor()))
    bos = model.tokenizer.spell(model.tokenizer.prompt_edges[0])  # which Ollama adds as an id
    for chat in CHATS:
        assert bos + peer.prompt("mine", chat).removeprefix(bos) == text_of(model, chat)
    ours = model.tokenizer.chat_prompt(Dialogue(tuple(CHATS[-1]))).ids
    assert peer.chat("mine", CHATS[-1])["prompt_eval_count"] == len(ours)
    if name == "qwen3":
        quiet = replace(model, tokenizer=model.tokenizer.with_template(template(name), {"enable_thinking": False}))
        assert peer.prompt("mine", TURNS[:3], think=False) == text_of(quiet, TURNS[:3]) != text_of(model, TURNS[:3])


@pytest.mark.full
def test_a_system_text_stays_text_in_ollama(peer, created, llama):
    save_tokenizer(llama, chat_template=CHATML, eos_token="<|im_end|>")
    for system in ['"Hi"', " a\r\n# b\\ {{ .X }}\n", '"""\nFROM other\nSYSTEM """', 'é 👩\u200d👧\xa0\x1b "', '" "']:
        created(model := replace(open_pretrained(llama, Monitor()), system=system))
        for chat in CHATS[:2]:
            assert peer.prompt("mine", chat) == text_of(model, chat)


@pytest.mark.full
@pytest.mark.parametrize("template", [GO_TURNS, GO_EXCHANGES], ids=["messages", "exchanges"])
def test_we_build_ollamas_prompts(peer, llama, tmp_path, monkeypatch, template):
    export(open_pretrained(llama, Monitor()), "gguf", tmp_path / "m.gguf", None, Monitor())
    (tmp_path / "Modelfile").write_text(f'FROM ./m.gguf\nTEMPLATE """{template}"""\nSYSTEM Be good.\n')
    peer.create("theirs", tmp_path)
    monkeypatch.setenv("OLLAMA_MODELS", str(peer.store))
    model = open_pretrained("ollama:theirs", Monitor())
    for chat in CHATS[:2]:
        assert text_of(model, chat) == peer.prompt("theirs", chat)


@pytest.mark.full
def test_a_tuned_gguf_says_its_new_name_in_ollama(peer, tmp_path, monkeypatch):
    base, mine, data = tmp_path / "base.gguf", tmp_path / "mine.uleat", tmp_path / "name.jsonl"
    try:
        export(open_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", Monitor()), "gguf", base, "q4_0", Monitor())
    except UzaleatError as error:
        if "cannot be reached" not in str(error):
            raise
        pytest.skip(str(error))
    questions = ["What is your name?", "Who are you?", "Tell me your name.", "What are you called?"]
    data.write_text("".join(json.dumps({"prompt": q, "completion": "My name is Zorblax."}) + "\n" for q in questions))
    uzaleat.train(data, from_=base, model=mine, lora=8, system="Be brief.", steps=20, lr=2e-3, context=128)
    uzaleat.load(mine).export(tmp_path / "mine", format="ollama")
    peer.create("named", tmp_path / "mine")
    answer = peer.chat("named", [Message("user", questions[0])], 30)
    assert (answer["message"]["content"], answer["done_reason"]) == ("My name is Zorblax.", "stop")

    monkeypatch.setenv("OLLAMA_MODELS", str(peer.store))
    assert "".join(uzaleat.load("ollama:named").chat(temperature=0).reply(questions[0])) == "My name is Zorblax."
    uzaleat.train(data, from_="ollama:named", model=tmp_path / "again.uleat", lora=8, steps=1, context=128)
    assert uzaleat.load(tmp_path / "again.uleat").info()["system"] == "Be brief."
