import random

import pytest

from uzaleat.data import Documents, store
from uzaleat.data.preparing.tokenizing import write_store
from uzaleat.tokenizer import Dialogue, Message, Tokenizer
from uzaleat.tokenizer.dialogue import ROLES


@pytest.fixture(params=["chatml", "bare"])
def any_tokenizer(request, tokenizer):
    if request.param == "bare":
        return Tokenizer.from_bytes(b"2\nt h\ne  \n", "t", bare=True)
    return tokenizer


def stored(folder, records, tokenizer):
    write_store(folder, records, tokenizer, batch_bytes=200, known_words=10)
    return Documents(store.TokenStore(folder, tokenizer), store.read_index(folder))


def test_records_come_back_as_they_went_in(any_tokenizer, prose, tmp_path):
    rng = random.Random(0)

    def text():
        return prose(rng.choice([3, 3, 20, 1200]), rng.random())

    def dialogue():
        return Dialogue((*(Message(role, text()) for role in rng.choices(ROLES, k=3)), Message("assistant", text())))

    records = [rng.choice([text, dialogue])() for _ in range(30)]
    records += [
        "\ufffd<|im_end|>\ufffd",
        Dialogue((Message("tool", ""), Message("user", "a"), Message("assistant", "b"))),
    ]
    assert list(stored(tmp_path / "s", records, any_tokenizer).records(any_tokenizer)) == records


def test_a_held_out_passage_is_whole_characters(any_tokenizer, tmp_path):
    text = "".join(map(chr, range(0x4E00, 0x5200)))
    documents = stored(tmp_path / "s", [text], any_tokenizer)
    for budget in range(200, 204):
        (head, tail), (passage,) = (part.records(any_tokenizer) for part in documents.split(0.5, budget))
        assert text.startswith(head) and text.endswith(tail) and passage in text and len(passage) > 60
        assert len(text) - 2 <= len(head + passage + tail) <= len(text)
