import pytest
import tokenizers

from tests.data.batches import evaluation_batches
from tests.tokenizer.chats import learned, prompt_ids
from uzaleat.batch import UNSCORED
from uzaleat.data import Source, prepare, record_json
from uzaleat.errors import UzaleatError
from uzaleat.tokenizer import Dialogue, Message, Tokenizer
from uzaleat.tokenizer.dialogue import exchange


@pytest.fixture(params=["bin", "json"])
def bare(request):
    tokenizer = Tokenizer.from_bytes(b"1\na b\n", "t", bare=True)
    if request.param == "bin":
        return tokenizer
    backend = tokenizers.Tokenizer.from_str(tokenizer.to_dict()["tokenizer"])
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    return Tokenizer.from_bytes(backend.to_str().encode(), "t", bare=True)


def test_nothing_is_added(bare, tokenizer):
    assert (bare.vocab_size, bare.control_ids, bare.stop_ids, bare.start_id) == (257, (), (), 10)
    assert Tokenizer.from_dict(bare.to_dict()).bare
    assert not tokenizer.bare and "bare" not in tokenizer.to_dict()
    messages = [Message("system", "ab"), Message("user", "a"), Message("assistant", "bab")]
    assert learned(bare, *messages) == ([256, 97, 98, 256], [False, False, True, True])
    assert prompt_ids(bare, *messages) == [256, 97, 98, 256]


def test_records_are_just_their_ids_and_those_with_no_target_are_skipped(bare, write):
    dialogues = [Dialogue((Message("assistant", "ab"), Message("user", "x"))), exchange("xa", "b")]
    paths = write("t.jsonl", ["ab", "abc", "z"]), write("d.jsonl", list(map(record_json, dialogues)))
    corpus = prepare(Source(paths), tokenizer=bare)
    (batch,) = evaluation_batches(corpus.documents, 8, 1)
    assert (batch.inputs.tolist(), batch.targets.tolist()) == ([256, 120, 97], [99, UNSCORED, 98])
    assert corpus.report.notes() == ["records skipped for being a single token: 3"]
    assert list(corpus.documents.records(bare)) == ["abc", dialogues[1]]
    with pytest.raises(UzaleatError, match="single token"):
        prepare(Source((write("short.jsonl", ["ab", "z"]),)), tokenizer=bare)
