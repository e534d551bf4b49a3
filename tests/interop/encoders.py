"""Small random encoders as transformers saves them, with their kinds of vocabulary."""

from functools import cache

import numpy as np
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from tests.interop.checkpoints import SIZES, TEXT, USUAL, VOCAB

ENCODERS = ["bert", "distilbert", "roberta", "xlm-roberta", "modernbert"]
TEXTS = ["The class is an Object, isn't it?", "Caf\u00e9 \u5b57\u5b57  x+=1\nlambda", "a", "A suite of 12 statements."]
BERT_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
ROBERTA_TOKENS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
BERT = {"num_attention_heads": 4, "intermediate_size": 40}
OPTIONS = dict.fromkeys(ENCODERS, BERT) | {"distilbert": {"n_heads": 4, "hidden_dim": 40}}
OPTIONS["modernbert"] = USUAL["modernbert"] | {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
OPTIONS["modernbert"] |= {"cls_token_id": 0, "sep_token_id": 2}


def _trained(model, trainer, special, **parts):
    backend = tokenizers.Tokenizer(model)
    for name, part in parts.items():
        setattr(backend, name, part)
    backend.train_from_iterator([TEXT], trainer(vocab_size=VOCAB - 10, special_tokens=special, show_progress=False))
    return backend


@cache
def wordpiece():
    parts = {"normalizer": normalizers.BertNormalizer(), "pre_tokenizer": pre_tokenizers.BertPreTokenizer()}
    parts |= {"decoder": decoders.WordPiece(), "post_processor": processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))}
    return _trained(models.WordPiece(unk_token="[UNK]"), trainers.WordPieceTrainer, BERT_TOKENS, **parts)


@cache
def byte_level():
    def trainer(**options):
        return trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **options)

    parts = {"pre_tokenizer": pre_tokenizers.ByteLevel(False), "decoder": decoders.ByteLevel()}
    parts["post_processor"] = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    return _trained(models.BPE(), trainer, ROBERTA_TOKENS, **parts)


def precompiled():
    """SentencePiece's kind of normalizer: a double-array trie, here with one rule, from a line's end to a space."""
    units = np.zeros(1024, "<u4")
    units[0], units[256 ^ 10], units[256 ^ 10 ^ 512] = 256 << 10, 512 << 10 | 1 << 8 | 10, 1 << 31
    return normalizers.Precompiled(units.nbytes.to_bytes(4, "little") + units.tobytes() + b" \0")


@cache
def unigram():
    def trainer(**options):
        return trainers.UnigramTrainer(unk_token="<unk>", **options)

    parts = {"pre_tokenizer": pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])}
    parts |= {"decoder": decoders.Metaspace(), "post_processor": processors.RobertaProcessing(("</s>", 2), ("<s>", 0))}
    return _trained(models.Unigram(), trainer, ROBERTA_TOKENS, normalizer=precompiled(), **parts)


VOCABULARIES = dict(zip(ENCODERS, [wordpiece, wordpiece, byte_level, unigram, byte_level], strict=True))


def save_encoder(folder, model_type, task="ForMaskedLM", **options):
    """As in the published ones, its tokenizer's files leave the special tokens to its class, if it has one."""
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(model_type, **SIZES | OPTIONS[model_type] | options)
    torch.manual_seed(0)
    model = getattr(transformers, type(config).__name__.replace("Config", task))(config)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    VOCABULARIES[model_type]().save(str(folder / "tokenizer.json"))
    if model_type == "modernbert":
        (folder / "tokenizer_config.json").write_text('{"mask_token": "<mask>", "pad_token": "<pad>"}')
    return folder


def loaded(folder, spare=frozenset(), **options):
    """As the class that its config names. Every weight must be there, and no other but the `spare`."""
    import torch
    import transformers

    torch.set_num_threads(1)
    (name,) = transformers.AutoConfig.from_pretrained(folder).architectures
    options |= {"dtype": torch.float32, "output_loading_info": True}
    model, problems = getattr(transformers, name).from_pretrained(folder, **options)
    assert set(problems.pop("unexpected_keys")) == spare and not any(problems.values()), problems
    return model.eval()


def hidden_states(model, ids):
    import torch

    with torch.no_grad():
        return model.base_model(torch.tensor([ids])).last_hidden_state[0].numpy()
