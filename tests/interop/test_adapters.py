"""--adapter: PEFT's options, new tokens, every command, other bases and damaged files."""

import json
import random
import shutil
import signal
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import uzaleat
from tests.backends.vulkan.devices import chosen_device
from tests.interop import encoders
from tests.interop.adapters import WORDS, assert_same_logits, exported, logits_of, peft_logits, save_peft, tuned
from tests.interop.checkpoints import CHATML, VOCAB, byte_level, edit, save_checkpoint
from tests.interop.peers import transformers_model, transformers_tokenizer
from tests.interop.test_decoders import IDS
from tests.interop.test_hub import NAME, hub  # noqa: F401
from tests.serving.servers import serving
from uzaleat import UzaleatError
from uzaleat.interop.adapters.peft_reading import HONOURED
from uzaleat.model import opened

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_key_value_heads": 4}  # so that every matrix can be quantized
CHATS = [{"messages": [{"role": "user", "content": "a b"}, {"role": "assistant", "content": "c" * n}]} for n in (1, 2)]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Two bases, and one adapter of the untied one in each form."""
    folder = tmp_path_factory.mktemp("adapters")
    base = save_checkpoint(folder / "base", "llama", **SIZES)
    model = tuned(base, folder / "tuned.uleat", lora_alpha=8, lora_dropout=0.25)
    return SimpleNamespace(
        base=base,
        tied=save_checkpoint(folder / "tied", "llama", tie_word_embeddings=True, **SIZES),
        gguf=exported(base, folder / "base.gguf", "gguf"),
        model=model,
        peft=exported(model, folder / "peft", "peft"),
        lora=exported(model, folder / "lora.gguf", "gguf-lora"),
        logits=logits_of(model),
    )


QV, TABLES = ["q_proj", "v_proj"], ["embed_tokens", "lm_head"]
OPTIONS = {
    "alpha and a subset": {"lora_alpha": 13, "target_modules": QV},
    "rslora and patterns": {"use_rslora": True, "rank_pattern": {"v_proj": 2, "1.mlp.up_proj": 6}}
    | {"alpha_pattern": {r"layers\.0\..*_proj": 3}},
    "some layers": {"target_modules": QV, "layers_to_transform": [1]},
    "an expression": {"target_modules": r".*\.0\.mlp\..*_proj", "exclude_modules": ["up_proj"]},
    "embedding and head": {"target_modules": TABLES + QV},
    "embedding alone": {"target_modules": TABLES[:1]},
    "kept tied": {"target_modules": TABLES[:1] + QV, "ensure_weight_tying": True},
    "saved modules": {"modules_to_save": ["lm_head", "input_layernorm"]},
    "saved tables": {"modules_to_save": TABLES},
    "trainable tokens": {"trainable_token_indices": [IDS[3], IDS[1]]},
}


@pytest.mark.parametrize("base", [pytest.param("base", marks=pytest.mark.full), "tied"])
@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.full] * (i != 1)) for i, case in enumerate(OPTIONS)]
)
def test_pefts_options_give_its_logits_here_and_after_an_export(case, base, made, here):
    base = getattr(made, base)
    expected = save_peft(transformers_model(base), here / "theirs", **OPTIONS[case])
    assert_same_logits(logits_of(base, adapter="theirs"), expected)
    assert_same_logits(logits_of(exported(base, "base.gguf", "gguf"), adapter="theirs"), expected)
    uzaleat.import_model(base, model="m.uleat", adapter="theirs")
    assert_same_logits(peft_logits(transformers_model(base), exported("m.uleat", "ours", "peft")), expected)


@pytest.mark.full
@pytest.mark.parametrize("bias", ["all", "lora_only"])
def test_biases_that_learned_and_a_pickled_file(bias, here):
    base = save_checkpoint(here / "base", "qwen2")
    saving = {"safe_serialization": False}
    expected = save_peft(transformers_model(base), here / "a", saving=saving, bias=bias, target_modules=QV)
    assert_same_logits(logits_of(base, adapter="a/adapter_model.bin"), expected)


@pytest.mark.full
@pytest.mark.parametrize("base", ["base", "tied"])
@pytest.mark.parametrize(
    ("count", "options"),
    [(12, {}), (2, {}), (90, {}), (12, {"trainable_token_indices": [400, 401]})]
    + [(12, {option: TABLES}) for option in ("modules_to_save", "target_modules")],
)
def test_tokens_that_were_added_in_transformers(count, options, base, made, here):
    model, tokenizer = transformers_model(base := getattr(made, base)), transformers_tokenizer(base)
    tokenizer.add_tokens([f"<new{i}>" for i in range(count)], special_tokens=True)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    ids = [*IDS[:9], len(tokenizer) - 1, *IDS[9:12]]
    expected = save_peft(model, here / "a", ids, **options)
    tokenizer.save_pretrained(here / "a")
    assert opened(uzaleat.load(base, adapter="a"))[1].tokenizer.spell(ids[9:10]) == f"<new{count - 1}>"
    assert_same_logits(logits_of(base, ids, adapter="a"), expected)


@pytest.mark.parametrize("tied", [pytest.param(False, marks=pytest.mark.full), True])
@pytest.mark.parametrize("vocab", [pytest.param(VOCAB, marks=pytest.mark.full), VOCAB - 10])
def test_the_tokens_that_a_base_gains_for_chat_go_to_peft_and_back(vocab, tied, here, jsonl):
    base = save_checkpoint(here / "base", "llama", vocab_size=vocab, tie_word_embeddings=tied, **SIZES)
    layout = byte_level().to_str().replace("<|im_start|>", "<|one|>").replace("<|im_end|>", "<|two|>")
    (base / "tokenizer.json").write_text(layout)
    model = tuned(base, here / "m.uleat", jsonl("chats.jsonl", CHATS), context=64, system="Be brief.")
    tokenizer = transformers_tokenizer(exported(model, here / "a", "peft"))
    ids = tokenizer.encode(tokenizer.apply_chat_template(CHATS[0]["messages"], tokenize=False))
    assert {390, 391} < set(ids)
    (theirs := transformers_model(base)).resize_token_embeddings(max(vocab, 392), mean_resizing=False)
    assert_same_logits(peft_logits(theirs, "a", ids), expected := logits_of(model, ids))
    assert_same_logits(logits_of(base, ids, adapter="a"), expected)
    ours, laid = (
        uzaleat.load(one, adapter=adapter, threads=1).chat(temperature=0, max_tokens=5)
        for one, adapter in ((model, None), (base, "a"))
    )
    assert str(ours.reply("a b")) == str(laid.reply("a b")) != "" and ours.messages == laid.messages
    with pytest.raises(UzaleatError, match=r"cannot hold the tokens that this model has gained, <\|im_.*--format gguf"):
        exported(model, "a.gguf", "gguf-lora")


@pytest.mark.full
def test_an_encoder_with_no_head_has_pefts_hidden_states(here):
    import peft

    base = encoders.save_encoder(here / "base", "bert", "Model")
    theirs = peft.get_peft_model(encoders.loaded(base), peft.LoraConfig(init_lora_weights=False))
    theirs.save_pretrained("a")
    again = peft.PeftModel.from_pretrained(encoders.loaded(base), exported(base, "b", "peft", adapter="a"))
    for model in theirs, again:
        found = uzaleat.load(base, adapter="a").hidden_states([IDS])[0]
        assert_same_logits(found, encoders.hidden_states(model.base_model.model, IDS))


@pytest.mark.parametrize("form", ["peft", pytest.param("lora", marks=pytest.mark.full)])
def test_training_goes_on_from_an_adapter_and_resumes(form, made, here, heard):
    adapter = getattr(made, form)
    still = tuned(made.gguf, here / "still.uleat", adapter=adapter, lr=1e-9)
    assert_same_logits(logits_of(still), made.logits)
    config = json.loads((exported(still, here / "again", "peft") / CONFIG).read_text())
    assert (config["r"], config["lora_alpha"], config["lora_dropout"]) == (4, 8, 0.25 * (form == "peft"))

    whole = tuned(made.gguf, here / "whole.uleat", adapter=adapter, steps=4)
    assert np.abs(logits_of(whole) - logits_of(still)).max() > 0.1

    heard.progress = lambda progress: progress.step == 2 and signal.raise_signal(signal.SIGINT)
    with suppress(KeyboardInterrupt):
        tuned(made.gguf, here / "cut.uleat", adapter=adapter, steps=4, monitor=heard)
    assert not np.array_equal(logits_of("cut.uleat"), logits_of(whole))
    with pytest.raises(UzaleatError, match="did not begin with that"):
        tuned(made.gguf, here / "cut.uleat", adapter=made.lora if form == "peft" else made.peft, steps=4)
    np.testing.assert_array_equal(
        logits_of(tuned(made.gguf, here / "cut.uleat", adapter=adapter, steps=4)), logits_of(whole)
    )


@pytest.mark.full
@pytest.mark.parametrize("format", ["hf", "gguf"])
def test_an_export_of_the_whole_model_has_it_merged(format, made, here):
    expected = save_peft(transformers_model(made.tied), here / "a", target_modules=TABLES + QV)
    assert_same_logits(logits_of(exported(made.tied, f"out.{format}", format, adapter="a")), expected)
    with pytest.raises(UzaleatError, match="was made from another model"):
        exported(made.tied, f"out.{format}", format)


def test_flags_that_contradict_an_adapter_are_refused(made, here, notes):
    with pytest.raises(UzaleatError, match=r"--lora is 8, but .*peft has a LoRA of rank 4"):
        tuned(made.base, here / "m.uleat", adapter=made.peft, lora=8)
    with pytest.raises(UzaleatError, match=r"--adapter .* --from"):
        uzaleat.train(notes, adapter=made.peft, steps=1)
    with pytest.raises(UzaleatError, match="has a LoRA of its own"):
        uzaleat.load(made.model, adapter=made.peft)
    with pytest.raises(UzaleatError, match="has a LoRA of its own"):
        tuned(made.model, here / "m.uleat", adapter=made.peft)
    with pytest.raises(UzaleatError, match="has no LoRA to write"):
        exported(made.base, "out", "peft")
    with pytest.raises(UzaleatError, match=r"is a PEFT adapter.*--adapter"):
        uzaleat.load(made.peft)


@pytest.mark.full
def test_every_command_takes_it(made, here, script):
    (here / "text.txt").write_text(WORDS)
    sampling, named = ["--temperature=0", "--max-tokens=8"], [f"--model={made.gguf}", f"--adapter={made.lora}"]
    template = here / "chat.jinja"
    template.write_text(CHATML)
    script("import", made.base, "--adapter", made.peft, "--model=imported.uleat")
    for command in ["generate", "--prompt=a class", *sampling], ["chat", f"--template={template}", *sampling]:
        tuned, laid, imported, plain = (
            script(*command, *flags, typed="hello\n").stdout
            for flags in ([f"--model={made.model}"], named, ["--model=imported.uleat"], named[:1])
        )
        assert tuned == laid == imported != plain
    scored = json.loads(script("eval", f"--model={made.base}", named[1], "--data=text.txt", "--json").stdout)
    assert scored["loss"] == pytest.approx(uzaleat.load(made.model).evaluate("text.txt").loss, abs=1e-4)
    with serving(made.gguf, named[1]) as server:
        reply = server.client.completions.create(model="any", prompt="a class", temperature=0, max_tokens=8)
    assert reply.choices[0].text == str(uzaleat.load(made.model).generate("a class", temperature=0, max_tokens=8))


@pytest.mark.full
def test_it_runs_on_vulkan(made):
    assert_same_logits(
        logits_of(made.base, adapter=made.lora, device=chosen_device().index, precision="fp32"), made.logits, 1e-3
    )


@pytest.mark.full
@pytest.mark.parametrize("form", ["peft", "lora"])
def test_the_same_base_is_taken_in_any_quantization(form, made, here):
    adapter = getattr(made, form)
    uzaleat.load(made.base).export("bf16", format="hf", dtype="bfloat16")
    uzaleat.import_model(made.base, model="int8.uleat", quantize="int8", adapter=adapter)
    uzaleat.load(made.base).export(q4 := here / "q4.gguf", format="gguf", quantize="q4_0")
    assert np.abs(logits_of("int8.uleat") - made.logits).mean() < np.abs(logits_of(made.base) - made.logits).mean() / 4
    for base in "bf16", q4:  # as the same numbers in fp32
        uzaleat.load(base).export(whole := f"{base}.hf", format="hf", dtype="float32")
        error = logits_of(base, adapter=adapter) - (expected := peft_logits(transformers_model(whole), made.peft))
        assert error.std() < 0.06 * expected.std()
    back = exported(tuned(q4, here / "m.uleat"), here / "back", "peft")
    uzaleat.load(made.base, adapter=back)


@pytest.mark.parametrize("form", ["peft", "lora"])
def test_another_base_of_the_same_shape_is_refused(form, made, here):
    tensors, other = load_file(made.base / "model.safetensors"), shutil.copytree(made.base, here / "other")
    others = {
        "norms and biases differ": {name: x * 1.001 for name, x in tensors.items()},  # as after a little full tuning
        "matrices differ": {name: x[::-1].copy() for name, x in tensors.items() if x.ndim == 2},
    }
    for reason, changed in others.items():
        save_file(tensors | changed, other / "model.safetensors")
        with pytest.raises(UzaleatError, match=f"is an adapter for another model: .*{reason}"):
            uzaleat.load(other, adapter=getattr(made, form))


def test_an_adapter_with_no_fingerprint_must_have_the_shapes(made, llama, here):
    save_peft(transformers_model(made.base), here / "a")
    with pytest.raises(
        UzaleatError, match=r"another model: its model.layers.0.\S+ is \[64, 64\], and this one's \[32, 48\]"
    ):
        uzaleat.load(llama, adapter="a")
    with pytest.raises(UzaleatError, match=r"another model: this one has no model.layers.1"):
        uzaleat.load(save_checkpoint(here / "short", "llama", num_hidden_layers=1, **SIZES), adapter="a")
    with pytest.raises(UzaleatError, match="another model: its architecture is llama, and this one's qwen2"):
        uzaleat.load(save_checkpoint(here / "qwen", "qwen2"), adapter=made.lora)


def test_names_on_the_hub_are_compared_and_an_adapter_is_fetched(hub, llama, here, heard):  # noqa: F811
    expected = save_peft(transformers_model(llama), here / "a")
    edit(here / "a" / CONFIG, base_model_name_or_path="maker/small-Instruct")
    with pytest.raises(UzaleatError, match="it was made for maker/small-Instruct, and this is maker/small"):
        uzaleat.load(NAME, adapter="a")
    uzaleat.load(llama, adapter="a", monitor=heard)
    assert "was made for maker/small-Instruct; of this model, only the shapes" in heard.notes
    edit(here / "a" / CONFIG, base_model_name_or_path="copier/Small-bnb-4bit")
    config = exported(NAME, here / "b", "peft", adapter="a") / CONFIG
    assert json.loads(config.read_text())["base_model_name_or_path"] == NAME
    shutil.rmtree(here / "cache")
    hub.folder = here / "a"
    assert_same_logits(logits_of(llama, adapter=NAME), expected)


def test_a_lora_on_a_merged_model_is_said_to_suit_no_published_one(made, here, heard):
    exported(made.model, here / "first", "peft", monitor=heard)
    assert heard.warnings == ""
    exported(tuned(made.model, here / "m.uleat"), here / "second", "peft", monitor=heard)
    assert "suits no published one" in heard.warnings


REFUSED = {
    "use_dora": True,
    "peft_type": "IA3",
    "task_type": "SEQ_CLS",
    "init_lora_weights": "pissa",
    "lora_bias": True,
}
REFUSED |= {
    "layer_replication": [[0, 2]],
    "alora_invocation_tokens": [3],
    "target_parameters": ["a"],
    "not_yet_known": 1,
}


@pytest.mark.parametrize("option", REFUSED)
def test_what_is_not_implemented_is_refused_by_name(option, made, here):
    edit(shutil.copytree(made.peft, here / "a") / CONFIG, **{option: REFUSED[option]})
    with pytest.raises(UzaleatError, match=f"has {option} = .*, which uzaLEAT does not implement"):
        uzaleat.load(made.base, adapter="a")


def test_damage_is_named(made, here):
    tensors, name = load_file(made.peft / WEIGHTS), "base_model.model.model.layers.0.mlp.up_proj.lora_B.weight"
    folder = shutil.copytree(made.peft, here / "a")
    for reason, changed in {
        "up_proj has no lora_B": {one: x for one, x in tensors.items() if one != name},
        "lack the rank": tensors | {name: tensors[name][:, :3].copy()},
        "not finite": tensors | {name: tensors[name] * np.nan},
        "no part of a plain LoRA": tensors | {name.replace("lora_B.weight", "lora_magnitude_vector"): tensors[name]},
        "holds no LoRA": {},
    }.items():
        save_file(changed, folder / WEIGHTS)
        with pytest.raises(UzaleatError, match=reason):
            uzaleat.load(made.base, adapter=folder)
    for name, reason in {
        "a.gguf": "does not exist",
        made.gguf: "no adapter",
        made.model: "no GGUF adapter",
        made.base: f"no {CONFIG}",
    }.items():
        with pytest.raises(UzaleatError, match=reason):
            uzaleat.load(made.base, adapter=name)


def _mutated(data, draw):
    """Mostly in its header."""
    if draw.random() < 0.15:
        return data[: draw.randrange(len(data))]
    place = draw.randrange(min(len(data), draw.choice([100, 6000, 6000, len(data)])))
    new = draw.choice([bytes([draw.randrange(256)]), bytes([draw.choice(b"0123456789")]), b"\xff" * 4, b"\0" * 4])
    return data[:place] + new + data[place + len(new) :]


@pytest.mark.parametrize("rounds", [6, pytest.param(60, marks=pytest.mark.full)])
@pytest.mark.parametrize("file", [CONFIG, WEIGHTS, "lora.gguf"])
def test_seeded_mutations_load_or_are_refused_clearly(file, rounds, made, here):
    folder, draw, refused = shutil.copytree(made.peft, here / "a"), random.Random(rounds), 0
    shutil.copy(made.lora, folder)
    good, options = (folder / file).read_bytes(), sorted(HONOURED)
    odd = [
        None,
        -1,
        0,
        2**70,
        1e300,
        "",
        "(",
        True,
        [],
        [[]],
        [-1],
        [1e9],
        {},
        {"(": 1},
        {"q_proj": "a"},
        {"q_proj": 0},
    ]
    for _ in range(rounds):
        (folder / file).write_bytes(good if file == CONFIG else _mutated(good, draw))
        if file == CONFIG:
            edit(folder / file, **{draw.choice(options): draw.choice(odd)})
        try:
            assert logits_of(made.base, adapter=folder / file).shape == made.logits.shape
        except UzaleatError as error:
            assert str(folder) in str(error) or "adapter's" in str(error), error
            refused += 1
    assert refused
