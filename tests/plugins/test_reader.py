import pytest

from uzaleat.plugins.decoding import Reader


class Memory:
    """A model whose logits are the tokens that it holds."""

    def __init__(self):
        self.tokens, self.read = [], 0

    def __call__(self, tokens, position):
        self.tokens[position:] = tokens.tolist()
        self.read += len(tokens)
        if -1 in tokens:
            raise KeyboardInterrupt
        return list(self.tokens)


def views(context, lengths, kept=0):
    reader = Reader(Memory(), context)
    return [reader.logits_after(range(length), kept) for length in lengths]


def test_only_new_tokens_are_read():
    reader = Reader(memory := Memory(), 8)
    reader.logits_after([1, 2])
    assert reader.logits_after([1, 2, 3, 4]) == [1, 2, 3, 4]
    assert memory.read == 4


@pytest.mark.parametrize("then", [[1, 2, 3], [1, 2], [1, 9, 3, 4]], ids=["same", "shorter", "changed"])
def test_tokens_that_do_not_go_on_are_read_afresh(then):
    reader = Reader(Memory(), 8)
    reader.logits_after([1, 2, 3])
    assert reader.logits_after(then) == then


def test_past_the_context_it_goes_on_from_the_last_half():
    assert views(4, [4, 5, 6, 7, 8]) == [[0, 1, 2, 3], [3, 4], [3, 4, 5], [3, 4, 5, 6], [6, 7]]


def test_a_long_prompt_fills_the_context():
    assert views(4, [9]) == [[5, 6, 7, 8]]


def test_a_context_of_one():
    assert views(1, [1, 2, 3], kept=1) == [[0], [1], [2]]


def test_kept_tokens_stay_in_view():
    assert views(6, [9, 10, 11], kept=2) == [[0, 1, 5, 6, 7, 8], [0, 1, 8, 9], [0, 1, 8, 9, 10]]


def test_kept_tokens_take_half_the_context_at_most():
    assert views(4, [9], kept=7) == [[0, 1, 7, 8]]


def test_a_text_that_fits_is_read_whole_even_if_it_ends_like_the_last():
    reader = Reader(Memory(), 8)
    reader.logits_after([7] * 8)
    reader.logits_after([7] * 9)
    assert reader.logits_after([1, 2, 3, 7, 7, 7, 7, 7]) == [1, 2, 3, 7, 7, 7, 7, 7]


def test_an_interrupted_read_is_not_built_on():
    reader = Reader(Memory(), 8)
    reader.logits_after([1, 2])
    with pytest.raises(KeyboardInterrupt):
        reader.logits_after([5, -1])
    assert reader.logits_after([1, 2, 3]) == [1, 2, 3]
