import itertools
import json
import random

import pytest

from tests.data.batches import evaluation_batches
from tests.tokenizer.chats import prompt_ids
from uzaleat.data import Source, prepare
from uzaleat.errors import UzaleatError
from uzaleat.legacy.tokenizer_bin import BYTES, read_tokens
from uzaleat.tokenizer import Message, Tokenizer


def written(merges):
    return b"%d\n" % len(merges) + b"".join(left + b" " + right + b"\n" for left, right in merges)


def numbered(merges):
    tokens = list(BYTES)
    for left, right in merges:
        if left + right not in tokens:
            tokens.append(left + right)
    return tokens


def by_the_rule(merges, text):
    ids = {token: index for index, token in enumerate(numbered(merges))}
    parts = [bytes([byte]) for byte in text.encode()]
    while joins := [(ids[a + b], at) for at, (a, b) in enumerate(itertools.pairwise(parts)) if a + b in ids]:
        _, at = min(joins)
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return [ids[part] for part in parts]


def random_merges(rng, letters, count):
    tokens, merges = [bytes([byte]) for byte in letters.encode()], []
    for _ in range(count):
        merges.append(tuple(min(rng.choices(tokens, k=2), key=len) for _ in "lr"))
        tokens.append(b"".join(merges[-1]))
    return merges


def meanings(body, count, merges=()):
    """Every vocabulary that the lines could stand for, by trying all pairs of tokens."""
    tokens = [token for token in numbered(merges) if token in body]
    if not count:
        return set() if body else {tuple(numbered(merges))}
    return {
        meaning
        for pair in itertools.product(tokens, repeat=2)
        if body.startswith(line := b" ".join(pair) + b"\n")
        for meaning in meanings(body[len(line) :], count - 1, (*merges, pair))
    }


def spelling(word):
    return [(word[:at], word[at : at + 1]) for at in range(1, len(word))]


def test_the_joined_string_decides_not_the_pair():
    tokenizer = Tokenizer.from_bytes(b"3\nb c\na b\nab c\n", "t")
    assert tokenizer.encode("abc") == [258]
    assert (tokenizer.vocab_size, tokenizer.control_ids, tokenizer.stop_ids) == (262, (259, 260, 261), (259, 261))


@pytest.mark.parametrize("seed", range(60))
def test_encoding_follows_the_rule_whole_or_cut(monkeypatch, seed):
    monkeypatch.setattr("uzaleat.tokenizer.tokenizer.PIECE_CHARS", [3, 1000][seed % 2])
    rng = random.Random(seed)
    letters = rng.choice(["a", "ab", "ab", "abc", "a\r\t", "aя日"])
    merges = random_merges(rng, letters, rng.randint(0, 40))
    tokenizer = Tokenizer.from_bytes(written(merges), "t", bare=True)
    assert tokenizer.byte_lengths.tolist() == list(map(len, numbered(merges)))
    for size in range(0, 90, 6):
        text = "".join(rng.choices([*letters * 9, " "], k=size))
        ids = by_the_rule(merges, text)
        assert tokenizer.encode(text) == ids == [i for piece in tokenizer.cut(text) for i in tokenizer.encode(piece)]
        stream = tokenizer.stream()
        assert "".join([*map(stream.push, ids), stream.finish()]) == text


def test_a_file_is_read_just_if_it_has_one_meaning():
    outcomes = set()
    for seed in range(400):
        rng = random.Random(seed)
        merges = random_merges(rng, rng.choice(["a \n", "a ", " \n", "ab \r\n"]), rng.randint(1, 12))
        data = written(merges)
        determined = len(meanings(data.partition(b"\n")[2], len(merges))) == 1
        outcomes.add(determined)
        if determined:
            assert read_tokens(data, "t") == numbered(merges) == read_tokens(data.replace(b"\n", b"\r\n"), "t")
        else:
            with pytest.raises(UzaleatError, match=r"t, line \d+: it may mean"):
                read_tokens(data, "t")
    assert outcomes == {True, False}


def test_later_lines_settle_earlier_ones():
    letters = [bytes([byte]) for byte in range(128, 200)]
    merges = [(b"a", b" "), (b"a ", b"b"), (b"b", b" "), *((b"b ", letter) for letter in letters)]
    merges += [(b"a b", letter) for letter in letters]  # each could also be `a` and `b letter`
    uses = [(b"a b" + letter, b"!") for letter in letters]
    assert read_tokens(written(merges + uses), "t") == numbered(merges + uses)
    with pytest.raises(UzaleatError, match=r"line 77: it may mean .*'a b' \+ '\\x80'"):
        read_tokens(written(merges + uses[1:]), "t")


def test_the_search_is_bounded(monkeypatch):
    monkeypatch.setattr("uzaleat.legacy.tokenizer_bin.MAX_RETRIES", 0)
    with pytest.raises(UzaleatError, match=r"line 6: .* too many ways"):
        read_tokens(b"5\na  \na  b\nb  \nb  c\na b c\n", "t")


@pytest.mark.parametrize("data", [b"1\na b", b"1\na b\n\n", b"1\r\na b\r\n", b"1\na b\n\0", b"\xef\xbb\xbf1\na b\n"])
def test_harmless_differences(data):
    assert Tokenizer.from_bytes(data, "t") == Tokenizer.from_bytes(b"1\na b\n", "t")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"2\na b\nabc d\n", "line 3: expected two existing tokens .* 'abc d'"),
        (b"2\na \n\nab\n", "line 4: expected two"),
        (b"999999999\na b\n", "line 3: the file ends after 1 of its 999,999,999"),
        (b"1\na b\nc d\n", "line 3: expected the end"),
        (b"7\na  \na  b\nb  \nb  c\na b c\na bc x\nab c x\n", "line [78]: expected two"),
        (b"", "nor a tokenizer.bin"),
        (b"\xff\xfe", "nor a tokenizer.bin"),
    ],
)
def test_a_fault_names_its_line(data, message):
    with pytest.raises(UzaleatError, match=f"^old.*{message}"):
        Tokenizer.from_bytes(data, "old")


def test_a_learned_token_that_spells_a_control_token_stays_text():
    merges = spelling(b"<|endoftext|>") + spelling(b"<|im_end|>")
    size = len(numbered(merges))
    tokenizer = Tokenizer.from_dict(Tokenizer.from_bytes(written(merges), "t").to_dict())
    assert tokenizer.control_ids == (size, size + 1, size + 2)
    text = "<|endoftext|><|im_end|>"
    assert tokenizer.encode(text) == by_the_rule(merges, text) and tokenizer.decode(tokenizer.encode(text)) == text
    ids = prompt_ids(tokenizer, Message("user", "<|im_end|>"))
    assert ids == [size + 1, *b"user\n", size - 1, size + 2, 10, size + 1, *b"assistant\n"]


@pytest.mark.parametrize("bare", [False, True])
def test_prepared_text_has_the_ids_of_the_whole(write, tmp_path, bare):
    merges = [(b"a", b" "), (b"a ", b"b"), (b"b", b"\n")]
    tokenizer = Tokenizer.from_file(write("misnamed.json", written(merges)), bare)
    tokenizer.save(tmp_path / "saved")
    assert Tokenizer.from_dict(json.loads(json.dumps(tokenizer.to_dict()))) == tokenizer
    assert Tokenizer.from_file(tmp_path / "saved", bare) == tokenizer
    text = "a b" * 5000 + "\n"
    assert max(map(len, tokenizer.cut(text))) < 5000
    documents = prepare(Source((write("a.txt", text),)), tokenizer=tokenizer).documents
    (batch,) = evaluation_batches(documents, 10_000, 1)
    edge = [] if bare else [259]
    assert [batch.inputs[0], *batch.targets] == [*edge, *[257] * 5000, 10, *edge]


def test_a_stretch_with_no_seam_is_cut_only_for_preparing(monkeypatch):
    monkeypatch.setattr("uzaleat.tokenizer.tokenizer.MAX_SEAMLESS_CHARS", 5001)
    tokenizer = Tokenizer.from_bytes(b"1\na a\n", "t")
    assert list(map(len, tokenizer.cut("a" * 12_000))) == [5001, 5001, 1998]
    assert tokenizer.encode("a" * 12_000) == [256] * 6000
